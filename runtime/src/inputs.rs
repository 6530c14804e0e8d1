//! Checks a stage's inputs against its ports, and writes them to the device.

use std::collections::BTreeMap;

use crate::executor::Executor;
use crate::format::{Port, Stage, StageSize};
use crate::gpu::Gpu;
use crate::{Error, Tensor};

pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// The size of a stage that takes exactly these inputs.
pub(crate) fn size_for<'a>(stage: &'a Stage, inputs: &Tensors) -> Result<&'a StageSize, Error> {
    let size = stage.sizes.iter().find(|size| mismatch(size, inputs).is_none()).ok_or_else(|| {
        let ports = |size: &StageSize| size.inputs.iter().map(describe).collect::<Vec<_>>().join(", ");
        Error::Request(format!(
            "{}. Stage `{}` takes {}",
            mismatch(&stage.sizes[0], inputs).unwrap_or_default(),
            stage.name,
            stage.sizes.iter().map(ports).collect::<Vec<_>>().join("; or ")
        ))
    })?;
    for (name, tensor) in inputs {
        if !tensor.data.iter().all(|value| value.is_finite()) {
            return Err(Error::Request(format!(
                "input {name:?} holds a value that is not finite; remove its NaNs and infinities"
            )));
        }
        if let Some(end) = size.input(name).and_then(|port| port.ids_below)
            && let Some(id) =
                tensor.data.iter().find(|id| id.fract() != 0.0 || !(0.0..end as f32).contains(*id))
        {
            return Err(Error::Request(format!(
                "input {name:?} holds {id}, but this model's ids are whole numbers below {end}"
            )));
        }
    }
    Ok(size)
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

fn mismatch(size: &StageSize, inputs: &Tensors) -> Option<String> {
    let wrong_port = size.inputs.iter().find_map(|port| match inputs.get(&port.name) {
        None => (!port.optional).then(|| format!("input {:?} is missing", port.name)),
        Some(tensor) => (!fits(port, &tensor.shape))
            .then(|| format!("input {:?} has shape {:?}", port.name, tensor.shape)),
    });
    let unknown = inputs.keys().find(|name| size.input(name).is_none());
    wrong_port.or_else(|| unknown.map(|name| format!("there is no input {name:?}")))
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
