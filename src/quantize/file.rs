//! The quantised model as one safetensors file, written a tensor at a time.
//!
//! The denoiser's tensors have sharktank's spelling. Every other part is stored in floats, and its tensors' names
//! start with the part's name.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;
use std::rc::Rc;

use diffc_ir::Weights;
use half::f16;
use safetensors::Dtype;

use super::Decision;
use super::smooth::Quantizer;
use crate::convert::safetensors_header;
use crate::error::{Failure, IoContext, Result};
use crate::models::sharktank::form::{BYTES, PREMUL, RSCALE, SCALE, STEPS, ZERO_POINTS};
use crate::models::{Model, Stage};

/// A tensor that will be written. Its bytes are made only when its turn comes.
struct Planned<'a> {
    shape: Vec<usize>,
    dtype: Dtype,
    bytes: Box<dyn Fn() -> Result<Vec<u8>> + 'a>,
}

/// The file's tensors, by name.
type Plan<'a> = BTreeMap<String, Planned<'a>>;

pub(super) fn values(stage: &Stage) -> Result<Rc<dyn Weights>> {
    stage.values.weights().ok_or_else(|| Failure::internal(format!("stage `{}` has no values", stage.name())))
}

fn encode(values: &[f32], dtype: Dtype) -> Vec<u8> {
    match dtype {
        Dtype::I8 => values.iter().map(|&value| value as i8 as u8).collect(),
        Dtype::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        _ => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
    }
}

/// Writes the model. With `narrow`, a float matrix whose values fit f16 is stored as f16.
pub(crate) fn write(
    model: &Model,
    decisions: &[Decision],
    narrow: bool,
    file: &mut dyn Write,
    path: &Path,
) -> Result<()> {
    let mut tensors: Vec<_> = plan(model, decisions, narrow)?.into_iter().collect();
    // Putting the wider types first keeps every tensor aligned.
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.bitsize()));

    let entries = tensors.iter().map(|(name, Planned { shape, dtype, .. })| {
        let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name.as_str(), shape.as_slice(), *dtype, bytes as u64)
    });
    file.write_all(&safetensors_header(&model.metadata(), entries)).writing(path)?;
    for (_, tensor) in &tensors {
        file.write_all(&(tensor.bytes)()?).writing(path)?;
    }
    Ok(())
}

fn plan<'a>(model: &'a Model, decisions: &'a [Decision], narrow: bool) -> Result<Plan<'a>> {
    let mut quantizers = HashMap::new();
    for decision in decisions.iter().filter(|decision| decision.float.is_none()) {
        quantizers.insert(decision.layer.as_str(), &decision.quantizer);
    }

    let denoiser = super::denoiser(model)?.name();
    let mut plan = Plan::new();
    for stage in model.stages.iter().filter(|stage| !stage.is_internal) {
        let is_denoiser = stage.name() == denoiser;
        let prefix = if is_denoiser { String::new() } else { format!("{}.", stage.part) };
        for (name, shape) in stage.source_tensors() {
            let weights = values(stage)?;
            if is_denoiser
                && let Some(layer) = name.strip_suffix(".weight")
                && let Some(&quantizer) = quantizers.get(layer)
            {
                let bytes = Box::new(move || Ok(quantizer.bytes(&weights.read(name, shape)?)));
                plan.insert(
                    format!("{layer}.{BYTES}"),
                    Planned { shape: shape.into(), dtype: Dtype::I8, bytes },
                );
                plan_quantizer(&mut plan, layer, shape, quantizer);
            } else {
                let is_half = narrow && shape.len() > 1 && weights.largest(name, shape)? <= f16::MAX.to_f32();
                let dtype = if is_half { Dtype::F16 } else { Dtype::F32 };
                let bytes = Box::new(move || Ok(encode(&weights.read(name, shape)?, dtype)));
                plan.insert(format!("{prefix}{name}"), Planned { shape: shape.into(), dtype, bytes });
            }
        }
    }
    Ok(plan)
}

/// Adds the scales and zero points of a layer whose matrix has the given shape.
fn plan_quantizer(plan: &mut Plan<'_>, layer: &str, shape: &[usize], quantizer: &Quantizer) {
    let mut by_row = vec![1; shape.len()];
    by_row[0] = shape[0];
    let by_channel = if shape.len() == 2 { vec![1, 1, shape[1]] } else { vec![1, shape[1], 1, 1] };
    for (kind, shape, dtype, values) in [
        (PREMUL, by_channel, Dtype::F32, quantizer.premul.clone()),
        (SCALE, vec![], Dtype::F32, vec![quantizer.rscale.recip()]),
        (RSCALE, vec![], Dtype::F32, vec![quantizer.rscale]),
        (STEPS, by_row.clone(), Dtype::F32, quantizer.steps.clone()),
        (ZERO_POINTS, by_row, Dtype::I8, quantizer.zero_points.clone()),
    ] {
        let bytes = Box::new(move || Ok(encode(&values, dtype)));
        plan.insert(format!("{layer}.{kind}"), Planned { shape, dtype, bytes });
    }
}
