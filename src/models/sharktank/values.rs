//! The values of quantised layers: which types their tensors may have, what an archive without types is
//! taken to hold, and the seeded values that stand in for them.

use std::ops::Range;

use diffc_ir::{SeededWeights, WeightError, Weights};
use safetensors::Dtype;

use super::form::{BIAS_COUNTS, BIAS_STEPS, BYTES, PREMUL, RSCALE, SCALE, STEPS, ZERO_POINTS, kind_of};
use crate::source::Checkpoint;
use crate::{Failure, Result};

/// How many bytes of the largest matrix are looked at to tell signed from unsigned.
const SAMPLE_BYTES: usize = 1 << 16;

/// The step of a seeded int8 weight, and the scale of a seeded layer's input.
const WEIGHT_STEP: f32 = 1.0 / 512.0;
const INPUT_SCALE: f32 = 32.0;

/// Reads a tensor of a quantised layer that need not be floats. Gives `None` for any other tensor.
pub(crate) fn read_integers(
    file: &Checkpoint,
    name: &str,
    count: usize,
) -> Option<Result<Vec<f32>, WeightError>> {
    let kind = kind_of(name);
    if ![BYTES, ZERO_POINTS, BIAS_COUNTS].contains(&kind) {
        return None;
    }
    Some(match file.dtype(name, count) {
        Some(dtype) if kind == BYTES && !matches!(dtype, Dtype::I8 | Dtype::U8) => {
            Err(file.fault(name, &format!("has type {dtype}; int8 weights must be i8 or u8")))
        }
        _ => file.finite_values(name, count),
    })
}

/// Settles the types that an archive does not give. `listing` is the model that it has values for, and
/// `signed` is what the user says of its bytes.
pub(crate) fn assume_types(
    file: &mut Checkpoint,
    listing: Option<&Checkpoint>,
    signed: Option<bool>,
) -> Result<()> {
    let mut largest_untyped: Option<(&str, u64)> = None;
    for (name, _, dtype, bytes) in file.stored().filter(|(name, ..)| kind_of(name) == BYTES) {
        if file.shape(name).is_none() {
            if largest_untyped.is_none_or(|(_, most)| bytes >= most) {
                largest_untyped = Some((name, bytes));
            }
        } else if signed.is_some_and(|signed| signed != (dtype == Dtype::I8)) {
            let message =
                format!("{:?} says that {name:?} is {dtype}; leave out the option `int8_bytes`", file.path);
            return Err(Failure::options(message).with_setting("int8_bytes").with_tensor(name));
        }
    }

    let mut is_signed = signed.unwrap_or(false);
    if let (None, Some((name, _))) = (signed, largest_untyped) {
        is_signed = file.with_bytes(name, look_signed)?;
        let why = if is_signed {
            "signed, since they cluster around zero"
        } else {
            "unsigned, as sharktank first wrote them"
        };
        file.notes.push(format!(
            "the archive gives no types, and its int8 weights are {why}; the option `int8_bytes` signed|unsigned sets it"
        ));
    }
    file.assume_integers(|name| match kind_of(name) {
        BYTES | ZERO_POINTS if is_signed => Some(Dtype::I8),
        BYTES | ZERO_POINTS => Some(Dtype::U8),
        BIAS_COUNTS => Some(Dtype::I32),
        _ => None,
    });

    // sharktank's own entries hold JSON, and have no shape in any archive.
    if file.names().any(|name| file.shape(name).is_none() && !name.starts_with("__")) {
        file.assume_floats(listing)?;
    }
    Ok(())
}

/// A layer's weights are bell-shaped: around 0 as signed bytes, and around 128 as unsigned ones.
fn look_signed(bytes: &[u8]) -> bool {
    let sample = &bytes[..bytes.len().min(SAMPLE_BYTES)];
    let near_zero = sample.iter().filter(|&&byte| (-64..64).contains(&(byte as i8))).count();
    3 * near_zero > 2 * sample.len()
}

/// The seeded values of a model. A quantised layer's tensors stand for the values that a float layer would
/// have. `tests/conformance/seeded.py` repeats the formula.
#[derive(Clone, Copy, Debug)]
pub struct Seeded(pub u64);

impl Weights for Seeded {
    fn read_rows(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Vec<f32>, WeightError> {
        if name.ends_with(".weight") {
            return SeededWeights(self.0).read_rows(name, shape, rows);
        }
        let row_length: usize = shape[1..].iter().product();
        Ok(self.read(name, shape)?[rows.start * row_length..rows.end * row_length].to_vec())
    }

    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        let floats = SeededWeights(self.0);
        let count: usize = shape.iter().product();
        let around =
            |centre: f32, spread: f32| floats.uniform(name, count).map(move |unit| centre + spread * unit);
        Ok(match kind_of(name) {
            BYTES => {
                let row_length = count / shape[0];
                let spread = (3.0 / row_length as f64).sqrt() as f32;
                let zero_points = self.read(&name.replace(BYTES, ZERO_POINTS), &shape[..1])?;
                let mut bytes: Vec<f32> = around(0.0, spread / WEIGHT_STEP).collect();
                for (row, zero_point) in bytes.chunks_mut(row_length).zip(zero_points) {
                    for byte in row {
                        *byte = (diffc_ir::nearest(*byte) + zero_point).clamp(-128.0, 127.0);
                    }
                }
                bytes
            }
            ZERO_POINTS => around(0.0, 2.0).map(diffc_ir::nearest).collect(),
            STEPS => around(WEIGHT_STEP, WEIGHT_STEP / 4.0).collect(),
            SCALE => vec![INPUT_SCALE; count],
            RSCALE => vec![INPUT_SCALE.recip(); count],
            BIAS_COUNTS => around(0.0, 0.125 * INPUT_SCALE / WEIGHT_STEP).map(diffc_ir::nearest).collect(),
            BIAS_STEPS => vec![WEIGHT_STEP / INPUT_SCALE; count],
            PREMUL => around(1.0, 0.25).collect(),
            _ => floats.read(name, shape)?,
        })
    }

    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        if name.contains(':') {
            Ok(INPUT_SCALE / WEIGHT_STEP)
        } else {
            SeededWeights(self.0).largest(name, shape)
        }
    }
}
