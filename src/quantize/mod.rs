//! Calibrated int8 weights and activations for a model's denoiser, by SmoothQuant.

mod calibrate;
mod file;
mod smooth;

use std::collections::BTreeMap;

use diffc_ir::{Graph, Op};

use self::calibrate::Statistics;
pub(crate) use self::calibrate::calibrate;
pub(crate) use self::file::write;
use self::smooth::Quantizer;
use crate::models::sharktank::is_quantisers;
use crate::models::{Layer, Model, Stage};
use crate::{Failure, Result};

/// A layer whose estimated error is larger stays float.
const LARGEST_ERROR: f64 = 0.1;

/// What becomes of one layer of the denoiser.
pub(crate) struct Decision {
    pub(crate) layer: String,
    /// Of the arithmetic in a step.
    pub(crate) share: f64,
    /// The relative L2 error that int8 is estimated to add to the layer's output.
    pub(crate) error: f64,
    /// Why it stays float, if it does.
    pub(crate) float: Option<&'static str>,
    quantizer: Quantizer,
}

/// Fails unless the model has a float denoiser with values, and can paint.
pub(crate) fn denoiser(model: &Model) -> Result<&Stage> {
    let refuse = |why: &str| Err(Failure::options(format!("this model cannot be quantised: {why}")));
    match model.denoiser() {
        _ if model.stages.iter().flat_map(Stage::source_tensors).any(|(name, _)| is_quantisers(name)) => {
            refuse("it is quantised already; give the float model")
        }
        _ if model.description.is_none() => refuse("a graph has no description to save with it"),
        _ if model.lacks_weights().is_some() => {
            refuse("it has no weights; give the option `weights` or the option `random_weights`")
        }
        Some(stage) => Ok(stage),
        None => refuse(&format!(
            "calibration paints pictures, and {}",
            model.cannot_paint.as_deref().unwrap_or("it has no denoiser that does")
        )),
    }
}

/// `kept` are parts of the names of layers that the user wants float.
pub(crate) fn decide(stage: &Stage, statistics: &Statistics, kept: &[String]) -> Result<Vec<Decision>> {
    let (graph, weights) = (&stage.instances[0].graph, file::values(stage)?);
    let (flops, total) = arithmetic(graph);
    let mut decisions: Vec<Decision> = Vec::new();
    for (value, Layer { name, shape, .. }) in Layer::all(graph) {
        if decisions.last().is_some_and(|last| last.layer == name) {
            continue;
        }
        let (quantizer, error) =
            Quantizer::best(&weights.read(&format!("{name}.weight"), shape)?, shape, statistics.of(name));
        let float = if kept.iter().any(|part| name.contains(part)) {
            Some("as asked")
        } else if let Some(why) = (stage.stays_float)(name) {
            Some(why)
        } else if graph.shape(value).len() == 2 {
            Some("an embedding")
        } else {
            (error > LARGEST_ERROR).then_some("too large an error")
        };
        decisions.push(Decision { layer: name.into(), share: flops[name] / total, error, float, quantizer });
    }
    Ok(decisions)
}

/// The multiplications of each layer, and of all layers and attention together.
fn arithmetic(graph: &Graph) -> (BTreeMap<&str, f64>, f64) {
    let count = |shape: &[usize]| shape.iter().map(|&extent| extent as f64).product::<f64>();
    let mut layers = BTreeMap::new();
    for (value, layer) in Layer::all(graph) {
        *layers.entry(layer.name).or_default() += count(graph.shape(value)) * count(&layer.shape[1..]);
    }
    let attention = graph.values().filter(|&value| matches!(graph[value].op, Op::Attention { .. }));
    let attention =
        attention.map(|value| 2.0 * count(graph.shape(value)) * graph.shape(graph[value].args[1])[1] as f64);
    let total = attention.chain(layers.values().copied()).sum();
    (layers, total)
}
