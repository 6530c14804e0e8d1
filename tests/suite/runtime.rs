//! The Rust APIs, as an app uses them.

use std::ops::ControlFlow;
use std::path::Path;
use std::process::Command;

use diffc::{Options, Size, Weights};
use diffc_runtime::{Error, Model, Progress, Sampler, Settings, wgpu};
use serde_json::json;

use crate::support::{
    Sandbox, cases, description, encode, in_repository, read_png, reference, seed, unet_config, weights,
};

pub(crate) fn model(sandbox: &Sandbox) -> Model {
    sandbox.write("model.json", description("one-level", &json!({})));
    let mut options = Options::default();
    options.weights = Weights::Random(seed());
    options.precision = diffc::Precision::F32;
    options.sizes = vec![Size { width: 7, height: 5 }, Size { width: 2, height: 3 }];
    let report = diffc::compile(sandbox.path("model.json"), sandbox.path("out"), &options).unwrap();
    assert!(report.assumptions.is_empty() && report.unused.is_empty());
    Model::load(sandbox.path("out")).unwrap()
}

pub(crate) fn settings() -> Settings {
    Settings::default().seed(3).sampler(Sampler::Ddpm).steps(cases()["steps"].as_u64().unwrap() as u32)
}

#[test]
fn progress_counts_the_bytes_and_then_every_step() {
    let sandbox = Sandbox::new();
    let (mut bytes, mut steps) = (Vec::new(), Vec::new());
    let record = |progress| {
        match progress {
            Progress::Loading { done, total, .. } if steps.is_empty() => bytes.push((done, total)),
            Progress::Sampling { done, total: 7, .. } => steps.push(done),
            other => panic!("{other:?}"),
        }
        ControlFlow::Continue(())
    };
    model(&sandbox).generate_with(&settings(), record).unwrap();
    let shard = sandbox.json("out/unet/manifest.json")["shards"][0]["bytes"].as_u64().unwrap();
    assert_eq!(bytes, [(0, shard), (shard, shard)]);
    assert_eq!(steps, [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn after_a_cancel_or_another_size_the_picture_is_a_fresh_runs() {
    let sandbox = Sandbox::new();
    let mut model = model(&sandbox);
    // The first report is from loading, and the fifth from sampling.
    for stop_at in [1, 5] {
        let mut reports = 0;
        let outcome = model.generate_with(&settings().seed(99), |_| {
            reports += 1;
            if reports == stop_at { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        assert!(matches!(outcome, Err(Error::Cancelled)) && reports == stop_at);
    }
    let after_cancel = model.generate(&settings()).unwrap();
    let expected = read_png(&reference("defaults-ddpm.png")).1;
    assert!(
        after_cancel.pixels.len() == expected.len()
            && after_cancel.pixels.iter().zip(expected).all(|(a, b)| a.abs_diff(b) <= 1)
    );

    let small = model.generate(&settings().size(2, 3)).unwrap();
    assert_eq!((small.width, small.height, small.pixels.len()), (2, 3, 18));
    assert_eq!(model.generate(&settings()).unwrap(), after_cancel);
}

#[test]
fn an_apps_own_device_paints_and_hears_of_no_error() {
    let sandbox = Sandbox::new();
    let expected = model(&sandbox).generate(&settings()).unwrap();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    // It has default limits and no feature, and wgpu's default handler, which panics.
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    let paint = || Model::with_device(sandbox.path("out"), &device, &queue)?.generate(&settings());
    assert!(paint().unwrap().pixels.iter().zip(expected.pixels).all(|(a, b)| a.abs_diff(b) <= 1));

    sandbox.unseal("out");
    let replace_update = |shader: &str| {
        for file in
            sandbox.tree("out").keys().filter(|file| file.to_str().unwrap().contains("sampler_update"))
        {
            sandbox.write(&format!("out/{}", file.display()), shader);
        }
    };
    // wgpu rejects both shaders. The first is a whole one, which lacks the plan's bindings.
    replace_update("@compute @workgroup_size(1) fn main() {}");
    assert!(matches!(paint(), Err(Error::Device(_))));
    replace_update("fn");
    assert!(matches!(paint(), Err(Error::Damaged { .. })));
}

#[test]
fn trusted_shaders_paint_the_same() {
    let sandbox = Sandbox::new();
    let mut model = model(&sandbox);
    let expected = model.generate(&settings()).unwrap();
    model.unload("unet").unwrap();
    // SAFETY: diffc has just written the artifact.
    unsafe { model.trust_shaders() };
    assert_eq!(model.generate(&settings()).unwrap(), expected);
}

#[test]
fn a_lost_device_is_an_error_and_the_next_call_recovers() {
    let sandbox = Sandbox::new();
    let mut model = model(&sandbox);
    let expected = model.generate(&settings()).unwrap();
    let device = diffc_runtime::internal::Tools(&mut model).gpu().device.clone();
    let outcome = model.generate_with(&settings(), |_| {
        device.destroy();
        ControlFlow::Continue(())
    });
    assert!(matches!(outcome, Err(Error::Device(_))), "{outcome:?}");
    assert_eq!(model.generate(&settings()).unwrap(), expected);
}

#[test]
fn the_examples_compile_and_paint() {
    let sandbox = Sandbox::new();
    sandbox.write("model/config.json", unet_config("one-level").to_string());
    sandbox.write(
        "model/diffusion_pytorch_model.safetensors",
        encode(&weights("one-level"), safetensors::Dtype::F32),
    );
    for (example, arguments) in [("compile", ["model", "site"]), ("embed", ["site", "embedded.png"])] {
        let program = Path::new(env!("CARGO_BIN_EXE_diffc")).with_file_name("examples").join(example);
        let output = Command::new(program).args(arguments).current_dir(sandbox.path("")).output();
        assert!(output.as_ref().is_ok_and(|output| output.status.success()), "{example}: {output:?}");
    }
    assert!(sandbox.step_error("site", "one-level") < 1e-4);
    sandbox.ok("generate site --seed 7 -o out.png");
    assert_eq!(read_png(&sandbox.path("embedded.png")).1, read_png(&sandbox.path("out.png")).1);
}

#[test]
fn the_first_client_paints_with_the_first_description() {
    let (sandbox, description) = (Sandbox::new(), in_repository("tests/released/format-1/description.json"));
    let (picture, expected) = (
        crate::client::paint(&description, &sandbox.path("out"), seed()).unwrap(),
        read_png(&reference("defaults-ddpm.png")).1,
    );
    assert!(
        picture.pixels.len() == expected.len()
            && picture.pixels.iter().zip(expected).all(|(a, b)| a.abs_diff(b) <= 1)
    );
}
