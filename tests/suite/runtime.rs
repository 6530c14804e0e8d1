//! The Rust APIs, as an app uses them.

use std::ops::ControlFlow;

use diffc::{Options, Size, Weights};
use diffc_runtime::{Error, Model, Progress, Sampler, Settings};
use serde_json::json;

use crate::support::{Sandbox, cases, description, read_png, reference, seed};

fn model(sandbox: &Sandbox) -> Model {
    sandbox.write("model.json", description("one-level", &json!({})));
    let mut options = Options::default();
    options.weights = Weights::Random(seed());
    options.precision = diffc::Precision::F32;
    options.sizes = vec![Size { width: 7, height: 5 }, Size { width: 2, height: 3 }];
    let report = diffc::compile(sandbox.path("model.json"), sandbox.path("out"), &options).unwrap();
    assert!(report.assumptions.is_empty() && report.unused.is_empty());
    Model::load(sandbox.path("out")).unwrap()
}

fn settings() -> Settings {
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
