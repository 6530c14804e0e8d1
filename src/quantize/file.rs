//! The quantised model as one safetensors file, written a tensor at a time.
//!
//! The denoiser has sharktank's spelling. Any other part is in floats, behind its name.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;
use std::rc::Rc;

use diffc_ir::Weights;
use half::f16;
use safetensors::Dtype;

use super::Decision;
use crate::convert::safetensors_header;
use crate::error::{Failure, IoContext, Result};
use crate::models::sharktank::form::{BYTES, PREMUL, RSCALE, SCALE, STEPS, ZERO_POINTS};
use crate::models::{Model, Stage};

struct Planned<'a> {
    shape: Vec<usize>,
    dtype: Dtype,
    bytes: Box<dyn Fn() -> Result<Vec<u8>> + 'a>,
}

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

/// With `narrow`, float matrices that fit f16 are stored so.
pub(crate) fn write(
    model: &Model,
    decisions: &[Decision],
    narrow: bool,
    file: &mut dyn Write,
    path: &Path,
) -> Result<()> {
    let quantised = decisions.iter().filter(|decision| decision.float.is_none());
    let quantizers: HashMap<&str, _> =
        quantised.map(|decision| (decision.layer.as_str(), &decision.quantizer)).collect();
    let mut planned: BTreeMap<String, Planned<'_>> = BTreeMap::new();
    let denoiser = super::denoiser(model)?.name();
    for stage in model.stages.iter().filter(|stage| !stage.is_internal) {
        let prefix = if stage.name() == denoiser { String::new() } else { format!("{}.", stage.part) };
        for (name, shape) in stage.source_tensors() {
            let weights = values(stage)?;
            let layer = name.strip_suffix(".weight").filter(|_| prefix.is_empty());
            let Some((layer, &quantizer)) = layer.and_then(|layer| quantizers.get_key_value(layer)) else {
                let is_half = narrow && shape.len() > 1 && weights.largest(name, shape)? <= f16::MAX.to_f32();
                let dtype = if is_half { Dtype::F16 } else { Dtype::F32 };
                let bytes = Box::new(move || Ok(encode(&weights.read(name, shape)?, dtype)));
                planned.insert(format!("{prefix}{name}"), Planned { shape: shape.into(), dtype, bytes });
                continue;
            };

            let bytes = Box::new(move || Ok(quantizer.bytes(&weights.read(name, shape)?)));
            planned
                .insert(format!("{layer}.{BYTES}"), Planned { shape: shape.into(), dtype: Dtype::I8, bytes });
            let by_row = [&shape[..1], &vec![1; shape.len() - 1]].concat();
            let by_channel = if shape.len() == 2 { vec![1, 1, shape[1]] } else { vec![1, shape[1], 1, 1] };
            for (kind, shape, dtype, values) in [
                (PREMUL, by_channel, Dtype::F32, quantizer.premul.clone()),
                (SCALE, vec![], Dtype::F32, vec![quantizer.rscale.recip()]),
                (RSCALE, vec![], Dtype::F32, vec![quantizer.rscale]),
                (STEPS, by_row.clone(), Dtype::F32, quantizer.steps.clone()),
                (ZERO_POINTS, by_row, Dtype::I8, quantizer.zero_points.clone()),
            ] {
                let bytes = Box::new(move || Ok(encode(&values, dtype)));
                planned.insert(format!("{layer}.{kind}"), Planned { shape, dtype, bytes });
            }
        }
    }

    // Wider types first keep every tensor aligned.
    let mut tensors: Vec<_> = planned.into_iter().collect();
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.bitsize()));
    let entries = tensors.iter().map(|(name, Planned { shape, dtype, .. })| {
        (name.as_str(), &shape[..], *dtype, (shape.iter().product::<usize>() * dtype.bitsize() / 8) as u64)
    });
    let metadata = model.metadata();
    file.write_all(&safetensors_header(&metadata, entries)).writing(path)?;
    tensors.iter().try_for_each(|(_, tensor)| file.write_all(&(tensor.bytes)()?).writing(path))
}
