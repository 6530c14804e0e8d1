//! What the runtime does on a driver that fails, and what it asks of one. `tests/driver/layer.rs` is that driver.

use std::path::Path;
use std::process::Command;

use diffc_runtime::{Error, Model, Settings};
use serde_json::json;

use crate::stable_diffusion::{self, seeded};
use crate::support::{Sandbox, assert_within_a_level, read_png, reference};

const LAYER: &str = "VK_LAYER_DIFFC_faults";

/// Has the sandbox's commands run on the layer.
fn add_layer(sandbox: &mut Sandbox) {
    let library = Path::new(env!("CARGO_BIN_EXE_diffc")).with_file_name("examples/libdriver_layer.so");
    assert!(library.exists(), "build it with `cargo build --examples`");
    let layer = json!({
        "name": LAYER, "type": "GLOBAL", "library_path": library, "api_version": "1.4.0",
        "implementation_version": "1", "description": "Faults for diffc's tests",
    });
    sandbox
        .write("layers/faults.json", json!({ "file_format_version": "1.0.0", "layer": layer }).to_string());
    sandbox.set("WGPU_BACKEND", "vulkan");
    sandbox.set("VK_INSTANCE_LAYERS", LAYER);
    for (variable, path) in [("VK_LAYER_PATH", "layers"), ("DRIVER_REPORT", "report")] {
        let path = sandbox.path(path);
        sandbox.set(variable, path.to_str().unwrap());
    }
}

/// The submissions of the last command, and the most bytes that its buffers held.
fn report(sandbox: &Sandbox) -> (u64, u64) {
    let text = std::fs::read_to_string(sandbox.path("report")).unwrap();
    let (submissions, bytes) = text.split_once(' ').unwrap();
    (submissions.parse().unwrap(), bytes.parse().unwrap())
}

/// Has the fault strike each submission of a picture in turn.
#[track_caller]
fn every_submission_fails(fault: &str, cause: &str) {
    let mut sandbox = Sandbox::with_tiny_artifact();
    add_layer(&mut sandbox);
    sandbox.set("DRIVER_FAULT", fault);
    let mut struck = 0;
    loop {
        sandbox.set("DRIVER_FAULT_AT", &struck.to_string());
        let output = sandbox.run("generate tiny --steps 2 -o out.png");
        // Submissions are sized by time, so each run has a count of its own.
        if report(&sandbox).0 <= struck {
            assert!(output.code == Some(0) && struck > 4, "{struck}: {}", output.stderr);
            return;
        }
        assert_eq!(output.code, Some(1), "{struck}: {}", output.stderr);
        let has_cause = output.stderr.contains("the device failed") && output.stderr.contains(cause);
        assert!(has_cause && !sandbox.path("out.png").exists(), "{struck}: {}", output.stderr);
        struck += 1;
    }
}

#[test]
fn a_dropped_submission_is_an_error_and_never_a_picture() {
    every_submission_fails("drop", "did not run all the work");
}

#[test]
fn a_device_that_is_lost_during_a_wait_is_an_error_and_never_a_panic() {
    every_submission_fails("lose", "lost");
}

/// Only a new process gets the layer, so a test of the Rust API runs itself in one.
#[track_caller]
fn run_on_layer(sandbox: &Sandbox, test: &str) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("driver::{test}")]);
    sandbox.write("pixels", "");
    let output = sandbox.within(command).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

fn is_on_layer() -> bool {
    std::env::var_os("DRIVER_REPORT").is_some()
}

#[test]
fn after_either_fault_the_next_call_paints() {
    let settings = Settings::default().steps(2);
    if is_on_layer() {
        let mut model = Model::load("tiny").unwrap();
        let outcome = model.generate(&settings);
        assert!(matches!(outcome, Err(Error::Device(_))), "{outcome:?}");
        return std::fs::write("pixels", model.generate(&settings).unwrap().pixels).unwrap();
    }

    let mut sandbox = Sandbox::with_tiny_artifact();
    sandbox.ok("generate tiny --steps 2 -o sound.png");
    add_layer(&mut sandbox);
    sandbox.set("DRIVER_FAULT_AT", "4");
    for fault in ["drop", "lose"] {
        sandbox.set("DRIVER_FAULT", fault);
        run_on_layer(&sandbox, "after_either_fault_the_next_call_paints");
        assert_eq!(std::fs::read(sandbox.path("pixels")).unwrap(), read_png(&sandbox.path("sound.png")).1);
    }
}

#[test]
fn live_buffers_keep_within_the_limit() {
    if is_on_layer() {
        let mut model = Model::load("out").unwrap();
        model.limit_memory(std::env::var("LIMIT").unwrap().parse().unwrap());
        let settings = Settings::default().prompt("a red kite!").steps(5);
        model.generate(&settings.clone().guidance(1.0)).unwrap();
        return std::fs::write("pixels", model.generate(&settings).unwrap().pixels).unwrap();
    }

    let mut sandbox = stable_diffusion::sandbox("sd1");
    sandbox.ok(&format!("compile {} --size 16x16 -o out", seeded()));
    add_layer(&mut sandbox);
    let least = sandbox.inspect("out")["least_memory_bytes"].as_u64().unwrap();
    let expected = read_png(&reference("stable-diffusion/sd1.png")).1;
    for limit in [u64::MAX, least * 6 / 5, least] {
        sandbox.set("LIMIT", &limit.to_string());
        run_on_layer(&sandbox, "live_buffers_keep_within_the_limit");
        let held = report(&sandbox).1;
        let has_mattered = limit < u64::MAX || held > least * 6 / 5;
        assert!(held <= limit && held > least / 2 && has_mattered, "{held} of {limit}, for {least}");
        assert_within_a_level(&std::fs::read(sandbox.path("pixels")).unwrap(), &expected);
    }
}
