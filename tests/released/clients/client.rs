//! A program written against the first Rust interface. It is never changed.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;

use diffc::{Options, Precision, Prediction, Size, Target, Weights};
use diffc_runtime::{Error, Model, Picture, Progress, Sampler, Settings, Tensor};

pub(crate) fn paint(description: &Path, folder: &Path, seed: u64) -> Result<Picture, diffc::Error> {
    let mut options = Options::default();
    (options.weights, options.precision, options.target) =
        (Weights::Random(seed), Precision::F32, Target::Native);
    (options.sizes, options.stages) = (vec![Size { width: 7, height: 5 }], vec!["unet".into()]);
    (options.prediction, options.loras, options.ema) = (Some(Prediction::Epsilon), Vec::new(), None);
    let report = diffc::compile(description, folder, &options)?;
    assert!(report.assumptions.is_empty() && report.unused.is_empty() && report.notes.is_empty());

    let mut model = Model::load(folder)?;
    model.limit_memory(1 << 30);
    let inputs = BTreeMap::from([
        ("sample".into(), Tensor::new([1, 3, 5, 7], vec![0.5; 105])?),
        ("timestep".into(), Tensor::new([1], vec![9.0])?),
    ]);
    let outputs = model.run("unet", &inputs)?;
    assert_eq!((outputs["out_sample"].shape(), outputs["out_sample"].data().len()), (&[1, 3, 5, 7][..], 105));
    model.unload("unet")?;

    let text = Settings::default()
        .prompt("a")
        .negative("b")
        .guidance(2.0)
        .image(Vec::new())
        .mask(Vec::new())
        .strength(0.5);
    assert!(matches!(model.generate(&text), Err(Error::Request(_))) && !model.adapter().is_empty());
    let settings = Settings::default().seed(3).steps(7).sampler(Sampler::Ddpm).size(7, 5);
    Ok(model.generate_with(&settings, |progress| match progress {
        Progress::Loading { done, total, .. } | Progress::Sampling { done, total, .. } if done > total => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    })?)
}
