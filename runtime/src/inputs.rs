//! Checks a stage's inputs against its ports, and writes them to the device.

use std::collections::BTreeMap;

use crate::executor::Executor;
use crate::format::{Port, Stage, StageSize};
use crate::gpu::Gpu;
use crate::{Error, Failure, Tensor};

pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// The shape of each input, by its port's name.
pub(crate) type Shapes<'a> = BTreeMap<&'a str, Vec<usize>>;

/// Why a size does not take some inputs.
pub(crate) struct Mismatch {
    input: String,
    pub(crate) problem: String,
}

/// The size of a stage that takes exactly these inputs.
pub(crate) fn size_for<'a>(stage: &'a Stage, inputs: &Tensors) -> Result<&'a StageSize, Failure> {
    let shapes: Shapes<'_> =
        inputs.iter().map(|(name, tensor)| (name.as_str(), tensor.shape.clone())).collect();
    let mut mismatches = Vec::new();
    let mut offers = Vec::new();
    for size in &stage.sizes {
        let Some(mismatch) = mismatch(size, &shapes) else {
            check_values(stage, size, inputs)?;
            return Ok(size);
        };
        mismatches.push(mismatch);
        offers.push(size.inputs.iter().map(describe).collect::<Vec<_>>().join(", "));
    }
    // Every stage of an open artifact has a size.
    let Mismatch { input, problem } = &mismatches[0];
    Err(refusal(stage, input, format!("{problem}. Stage `{}` takes {}", stage.name, offers.join("; or "))))
}

/// Fails on a value that is not finite, and on an id that the stage has no row for.
pub(crate) fn check_values(stage: &Stage, size: &StageSize, inputs: &Tensors) -> Result<(), Failure> {
    for (name, tensor) in inputs {
        if !tensor.data.iter().all(|value| value.is_finite()) {
            let problem =
                format!("input {name:?} holds a value that is not finite; remove its NaNs and infinities");
            return Err(refusal(stage, name, problem));
        }
        if let Some(end) = size.input(name).and_then(|port| port.ids_below)
            && let Some(&id) =
                tensor.data.iter().find(|id| id.fract() != 0.0 || !(0.0..end as f32).contains(*id))
        {
            let problem =
                format!("input {name:?} holds {id}, but this model's ids are whole numbers below {end}");
            let mut failure = refusal(stage, name, problem);
            failure.limit = u64::from(end).checked_sub(1);
            if id >= end as f32 {
                failure.needed = Some(id as u64);
            }
            return Err(failure);
        }
    }
    Ok(())
}

fn refusal(stage: &Stage, input: &str, problem: String) -> Failure {
    Failure { tensor: Some(input.into()), ..Error::Request(problem).into() }.in_stage(&stage.name)
}

fn describe(port: &Port) -> String {
    let optionally = if port.optional { "optionally " } else { "" };
    let shorter = if port.length.is_some() { " or with fewer tokens" } else { "" };
    format!("{optionally}{} {:?}{shorter}", port.name, port.shape)
}

fn fits(port: &Port, shape: &[usize]) -> bool {
    match (shape, &port.shape[..]) {
        ([batch, tokens, rest @ ..], [own_batch, most, own_rest @ ..]) if port.length.is_some() => {
            (batch, rest) == (own_batch, own_rest) && (1..=*most).contains(tokens)
        }
        _ => shape == port.shape,
    }
}

pub(crate) fn mismatch(size: &StageSize, shapes: &Shapes<'_>) -> Option<Mismatch> {
    for port in &size.inputs {
        let problem = match shapes.get(port.name.as_str()) {
            None if !port.optional => format!("input {:?} is missing", port.name),
            Some(shape) if !fits(port, shape) => format!("input {:?} has shape {shape:?}", port.name),
            _ => continue,
        };
        return Some(Mismatch { input: port.name.clone(), problem });
    }
    let unknown = shapes.keys().find(|name| size.input(name).is_none())?;
    Some(Mismatch { input: unknown.to_string(), problem: format!("there is no input {unknown:?}") })
}

/// Writes every port. One that is not given is zero.
pub(crate) fn write(gpu: &Gpu, executor: &Executor, size: &StageSize, inputs: &Tensors) -> Result<(), Error> {
    for port in &size.inputs {
        let region = executor.input(&port.name)?;
        match (inputs.get(&port.name), &port.length) {
            (None, _) => executor.clear(gpu, region)?,
            (Some(Tensor { shape, data }), Some(length))
                if shape.len() > 1 && !data.is_empty() && fits(port, shape) =>
            {
                let mut padded = vec![0.0; region.bytes as usize / 4];
                let (room, used) = (padded.len() / shape[0], data.len() / shape[0]);
                for (item, values) in padded.chunks_mut(room).zip(data.chunks(used)) {
                    item[..used].copy_from_slice(values);
                }
                executor.write(gpu, region, &padded)?;
                executor.write(gpu, executor.input(length)?, &[shape[1] as f32])?;
            }
            (Some(tensor), _) => executor.write(gpu, region, &tensor.data)?,
        }
    }
    Ok(())
}
