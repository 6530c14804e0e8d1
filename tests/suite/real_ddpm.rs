//! `google/ddpm-cifar10-32`, with its real weights, against values stored from diffusers.

use crate::spellings::{listed, npz, tensorflow};
use crate::support::{Sandbox, in_repository, load, psnr, reference};

const MODEL: &str = "google/ddpm-cifar10-32";

/// Tests run side by side, and the hub's cache lets only one download a file.
fn sandbox() -> Sandbox {
    static DOWNLOAD: std::sync::Once = std::sync::Once::new();
    DOWNLOAD.call_once(|| drop(Sandbox::new().ok(&format!("inspect {MODEL}"))));
    Sandbox::new()
}

#[track_caller]
fn check_step(flags: &str, variant: &str, tolerance: f64) {
    let mut sandbox = sandbox();
    sandbox.ok(&format!("compile {MODEL} -o out {flags}"));
    sandbox.set("DIFFC_VARIANT", variant);
    let error = sandbox.step_error("out", "real-ddpm");
    assert!(error < tolerance, "{error}");
}

#[test]
fn a_native_step() {
    check_step("--precision f32 --target native", "", 1e-4);
}

#[test]
fn a_portable_step_from_small_files() {
    let sandbox = sandbox();
    sandbox.ok(&format!("compile {MODEL} --precision f32 --shard-size 3 -o out"));
    assert!(sandbox.tree("out").values().all(|bytes| bytes.len() <= 3 << 20));
    assert!(sandbox.step_error("out", "real-ddpm") < 1e-4);
}

#[test]
fn a_portable_step_with_the_gpu_schedules() {
    check_step("--precision f32", "hardware", 1e-4);
}

#[test]
fn a_step_without_fusing() {
    check_step("--precision f32 --target native --no-pass fuse", "", 1e-4);
}

#[test]
fn a_step_at_f16() {
    check_step("--target native", "", 5e-3);
}

#[test]
fn a_step_at_int8_from_a_small_pack() {
    let sandbox = sandbox();
    sandbox.ok(&format!("compile {MODEL} --precision int8 --target native -o out"));
    assert!(sandbox.step_error("out", "real-ddpm") < 3e-2);
    assert!(sandbox.inspect("out")["stages"][0]["weight_bytes"].as_u64().unwrap() < 42_000_000);
}

#[test]
fn a_step_from_tensorflows_listing_and_an_npz() {
    let sandbox = sandbox();
    sandbox.ok(&format!("convert {MODEL} --to safetensors -o values"));
    let tensors = tensorflow(&load(&sandbox.path("values")), 4);
    sandbox.write("listing", listed(&tensors, |name, shape| format!("{name} {shape:?}")));
    sandbox.write("values", npz(&tensors, false));
    sandbox.ok("compile listing --weights values --precision f32 --target native -o out");
    assert!(sandbox.step_error("out", "real-ddpm") < 1e-4);
}

/// The browser runtime's tests paint with the other sampler, and the conformance tests with both.
#[test]
fn it_paints_the_pipelines_picture() {
    let sandbox = sandbox();
    sandbox.ok(&format!("generate {MODEL} --precision f32 --seed 1 --sampler ddpm -o out.png"));
    let decibels = psnr(&sandbox.path("out.png"), &reference("real-ddpm-ddpm.png"));
    assert!(decibels > 45.0, "{decibels} dB");
}

/// A software adapter takes minutes over a whole picture in this variant, so the conformance tests paint that.
#[test]
fn a_step_with_products_in_f16() {
    check_step("--precision f16", "hardware-half", 5e-3);
}

#[test]
fn the_example_description_is_this_model() {
    let sandbox = sandbox();
    sandbox.write("example.json", std::fs::read(in_repository("examples/ddpm-cifar10.json")).unwrap());
    let summary = sandbox.inspect(MODEL);
    // As `sum(p.numel() for p in unet.parameters())` counts them.
    assert_eq!(summary["stages"][0]["parameters"], 35_746_307);
    assert_eq!(summary["stages"], sandbox.inspect("example.json")["stages"]);

    sandbox.ok(&format!("compile {MODEL} --random-weights 1 -o real"));
    sandbox.ok("compile example.json --random-weights 1 -o described");
    assert!(sandbox.tree("real") == sandbox.tree("described"));
}
