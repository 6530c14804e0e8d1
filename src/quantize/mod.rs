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
use crate::models::{Layer, Model, Stage, TRANSFORMER};
use crate::{Failure, Result};

/// A layer whose estimated error is larger stays float.
const LARGEST_ERROR: f64 = 0.1;

/// What becomes of one layer of the denoiser.
pub(crate) struct Decision {
    pub(crate) layer: String,
    /// The layer's share of the arithmetic in a step.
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
    if model.stages.iter().flat_map(Stage::source_tensors).any(|(name, _)| is_quantisers(name)) {
        return refuse("it is quantised already; give the float model");
    }
    if model.description.is_none() {
        return refuse("a graph in the text form has no description to save with it");
    }
    if model.lacks_weights().is_some() {
        return refuse("it has no weights; give the option `weights` or the option `random_weights`");
    }
    let Some(stage) = model.denoiser() else {
        let why = model.cannot_paint.as_deref().unwrap_or("it has no denoiser that does");
        return refuse(&format!("calibration paints pictures, and {why}"));
    };
    if stage.part == TRANSFORMER {
        return refuse(
            "calibration is only for UNets; compile a transformer with the option `precision` int8 or int4",
        );
    }
    Ok(stage)
}

/// Decides for each layer whether it becomes int8. A layer whose name contains any of `kept` stays float.
pub(crate) fn decide(stage: &Stage, statistics: &Statistics, kept: &[String]) -> Result<Vec<Decision>> {
    let graph = &stage.instances[0].graph;
    let weights = file::values(stage)?;
    let (multiplications, total) = arithmetic(graph);
    let mut decisions: Vec<Decision> = Vec::new();
    for (value, Layer { name, shape, .. }) in Layer::all(graph) {
        // GEGLU's layer has two nodes, and the first has decided for both.
        if decisions.last().is_some_and(|last| last.layer == name) {
            continue;
        }
        let matrix = weights.read(&format!("{name}.weight"), shape)?;
        let (quantizer, error) = Quantizer::best(&matrix, shape, statistics.of(name));
        let float = if kept.iter().any(|part| name.contains(part)) {
            Some("as asked")
        } else if let Some(why) = (stage.stays_float)(name) {
            Some(why)
        } else if graph.shape(value).len() == 2 {
            Some("an embedding")
        } else if error > LARGEST_ERROR {
            Some("too large an error")
        } else {
            None
        };
        let share = multiplications[name] / total;
        decisions.push(Decision { layer: name.into(), share, error, float, quantizer });
    }
    Ok(decisions)
}

/// Counts the multiplications of each layer, and of all layers and attention together.
fn arithmetic(graph: &Graph) -> (BTreeMap<&str, f64>, f64) {
    let elements = |shape: &[usize]| shape.iter().map(|&extent| extent as f64).product::<f64>();
    let mut layers: BTreeMap<&str, f64> = BTreeMap::new();
    for (value, layer) in Layer::all(graph) {
        *layers.entry(layer.name).or_default() += elements(graph.shape(value)) * elements(&layer.shape[1..]);
    }
    let mut total = 0.0;
    for value in graph.values() {
        if matches!(graph[value].op, Op::Attention { .. }) {
            let keys = graph.shape(graph[value].args[1])[1];
            total += 2.0 * elements(graph.shape(value)) * keys as f64;
        }
    }
    for multiplications in layers.values() {
        total += multiplications;
    }
    (layers, total)
}
