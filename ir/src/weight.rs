//! Weights as lazy expressions over a checkpoint's tensors.
//!
//! Passes rewrite expressions and never see a value. Only [`Weight::evaluate`] reads bytes, so a
//! model without weights goes through every pass, and memory holds one weight at a time.

use std::ops::Range;

use half::f16;

use crate::infer;
use crate::{BlockFormat, DType, Tensor};

/// Why a tensor's values could not be had, in words for the user.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct WeightError {
    /// The cause, and the way out.
    pub message: String,
    /// The tensor at fault as its file names it, where one is.
    pub tensor: Option<String>,
}

impl WeightError {
    /// An error that is about no one tensor.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), tensor: None }
    }
}

/// Where the values of source tensors come from.
pub trait Weights {
    /// The named tensor's elements in row-major order: exactly as many as `shape` holds.
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError>;

    /// A range of the tensor's first axis. A source that can read just that should.
    fn read_rows(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Vec<f32>, WeightError> {
        let whole = Tensor { shape: shape.to_vec(), data: self.read(name, shape)? };
        Ok(if rows.len() == shape[0] { whole.data } else { whole.slice(0, rows.start, rows.len()).data })
    }

    /// The format of the tensor, if each of its rows is stored as whole blocks.
    fn block_format(&self, _name: &str, _shape: &[usize]) -> Option<BlockFormat> {
        None
    }

    /// The blocks of a range of rows, for a tensor that has a [format](Self::block_format).
    fn read_blocks(&self, name: &str, _shape: &[usize], _rows: Range<usize>) -> Result<Vec<u8>, WeightError> {
        Err(WeightError::new(format!("{name:?} is not stored in blocks")))
    }

    /// A bound on the magnitudes of the tensor's elements.
    fn largest(&self, name: &str, shape: &[usize]) -> Result<f32, WeightError> {
        Ok(self.read(name, shape)?.iter().fold(0.0, |max, x| x.abs().max(max)))
    }
}

/// A constant tensor, described by how to make it.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Weight {
    /// A tensor of the checkpoint, under the name that it has there.
    Source { name: String, shape: Vec<usize> },
    /// One number throughout.
    Fill { value: f32, shape: Vec<usize> },
    /// Axis `i` of the result is axis `perm[i]` of the operand.
    Permute(Box<Weight>, Vec<usize>),
    /// The same elements in another shape.
    Reshape(Box<Weight>, Vec<usize>),
    /// Every element times a number.
    Scale(Box<Weight>, f32),
    /// A range of one axis.
    Slice { inner: Box<Weight>, axis: usize, start: usize, len: usize },
    /// The parts joined along an axis.
    Concat(Vec<Weight>, usize),
    /// The elements stored as a type. For f16 they are rounded; for i8 they must fit as they are. For blocks, see
    /// [`Self::blocks`].
    Cast(Box<Weight>, DType),
    /// Of operands of equal rank, whose axes of extent 1 broadcast.
    Sum(Box<[Weight; 2]>),
    /// Likewise.
    Product(Box<[Weight; 2]>),
    /// `[O,..]` to `[O]`: each row's largest magnitude, over 127.
    RowScales(Box<Weight>),
    /// Each row over its scale, rounded, as i8.
    RowBytes(Box<Weight>),
}

/// Rounds a number below 2²² with ties to even. Unlike `round_ties_even`, it vectorises on every x86.
pub fn nearest(x: f32) -> f32 {
    const NO_FRACTION: f32 = (3 << 22) as f32;
    x + NO_FRACTION - NO_FRACTION
}

fn row_scale(row: &[f32]) -> f32 {
    (row.iter().fold(0.0, |max: f32, x| x.abs().max(max)) / 127.0).max(f32::MIN_POSITIVE)
}

impl Weight {
    /// The expression with its axes reordered.
    pub fn permute(self, perm: &[usize]) -> Self {
        if perm.is_sorted() { self } else { Self::Permute(Box::new(self), perm.to_vec()) }
    }

    /// The expression in another shape.
    pub fn reshape(self, shape: &[usize]) -> Self {
        match self {
            Self::Reshape(inner, _) => inner.reshape(shape),
            Self::Fill { value, .. } => Self::Fill { value, shape: shape.to_vec() },
            _ if self.checked_shape().is_ok_and(|own| own == shape) => self,
            _ => Self::Reshape(Box::new(self), shape.to_vec()),
        }
    }

    /// The expression times another.
    pub fn times(self, other: Self) -> Self {
        Self::Product([self, other].into())
    }

    /// The checkpoint's tensors that the expression reads, in order.
    pub fn sources(&self) -> Vec<(&str, &[usize])> {
        match self {
            Self::Source { name, shape } => vec![(name, shape)],
            _ => self.operands().iter().flat_map(Self::sources).collect(),
        }
    }

    /// The same expression over other tensors.
    pub fn renamed(&self, rename: &dyn Fn(&str) -> String) -> Self {
        let mut renamed = self.clone();
        let mut pending = vec![&mut renamed];
        while let Some(weight) = pending.pop() {
            match weight {
                Self::Source { name, .. } => *name = rename(name),
                Self::Fill { .. } => {}
                Self::Permute(inner, _)
                | Self::Reshape(inner, _)
                | Self::Scale(inner, _)
                | Self::Slice { inner, .. }
                | Self::RowScales(inner)
                | Self::RowBytes(inner)
                | Self::Cast(inner, _) => pending.push(inner),
                Self::Sum(pair) | Self::Product(pair) => pending.extend(pair.iter_mut()),
                Self::Concat(parts, _) => pending.extend(parts),
            }
        }
        renamed
    }

    fn operands(&self) -> &[Self] {
        match self {
            Self::Source { .. } | Self::Fill { .. } => &[],
            Self::Permute(inner, _)
            | Self::Reshape(inner, _)
            | Self::Scale(inner, _)
            | Self::Slice { inner, .. }
            | Self::RowScales(inner)
            | Self::RowBytes(inner)
            | Self::Cast(inner, _) => std::slice::from_ref(inner),
            Self::Sum(pair) | Self::Product(pair) => &pair[..],
            Self::Concat(parts, _) => parts,
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        match self {
            Self::Cast(_, dtype) => *dtype,
            Self::Permute(inner, _) | Self::Reshape(inner, _) | Self::Slice { inner, .. } => {
                let keeps_rows = match self {
                    Self::Slice { axis, .. } => *axis == 0,
                    Self::Reshape(_, shape) => inner.height() == shape[0],
                    _ => false,
                };
                match inner.dtype() {
                    // What is left of the blocks is their values.
                    DType::Blocks(_) if !keeps_rows => DType::F32,
                    dtype => dtype,
                }
            }
            Self::RowBytes(_) => DType::I8,
            Self::Concat(parts, axis) => {
                let dtypes: Vec<DType> = parts.iter().map(Self::dtype).collect();
                match dtypes[..] {
                    [first, ..] if dtypes.iter().any(|&other| other != first) => DType::F32,
                    [DType::I8, ..] => DType::I8,
                    [blocks @ DType::Blocks(_), ..] if *axis == 0 => blocks,
                    _ => DType::F32,
                }
            }
            _ => DType::F32,
        }
    }

    /// The shape of its value, or why it has none.
    pub fn checked_shape(&self) -> Result<Vec<usize>, String> {
        infer::bounded(match self {
            Self::Source { shape, .. } | Self::Fill { shape, .. } => shape.clone(),
            Self::Permute(inner, perm) => infer::transpose(&inner.checked_shape()?, perm)?,
            Self::Reshape(inner, shape) => infer::reshape(&inner.checked_shape()?, shape)?,
            &Self::Slice { ref inner, axis, start, len } => {
                infer::slice(&inner.checked_shape()?, axis, start, len)?
            }
            Self::Scale(inner, _) | Self::Cast(inner, _) | Self::RowBytes(inner) => inner.checked_shape()?,
            Self::RowScales(inner) => inner.checked_shape()?[..1].to_vec(),
            Self::Sum(pair) | Self::Product(pair) => {
                infer::broadcast(&pair[0].checked_shape()?, &pair[1].checked_shape()?)?
            }
            Self::Concat(parts, axis) => {
                let shapes = parts.iter().map(Self::checked_shape).collect::<Result<Vec<_>, _>>()?;
                infer::concat(&shapes.iter().map(Vec::as_slice).collect::<Vec<_>>(), *axis)?
            }
        })
    }

    /// A bound on the elements' magnitudes, found without rearranging them.
    pub fn largest(&self, weights: &dyn Weights) -> Result<f32, WeightError> {
        Ok(match self {
            Self::Source { name, shape } => weights.largest(name, shape)?,
            Self::Fill { value, .. } => value.abs(),
            Self::Scale(inner, factor) => inner.largest(weights)? * factor.abs(),
            Self::Sum(pair) => pair[0].largest(weights)? + pair[1].largest(weights)?,
            Self::Product(pair) => pair[0].largest(weights)? * pair[1].largest(weights)?,
            Self::RowBytes(_) => 127.0,
            _ => {
                self.operands().iter().try_fold(0.0, |max, part| part.largest(weights).map(|x| x.max(max)))?
            }
        })
    }

    /// Computes the values of an expression that a graph has accepted.
    pub fn evaluate(&self, weights: &dyn Weights) -> Result<Tensor, WeightError> {
        let map = |inner: &Self, function: &dyn Fn(f32) -> f32| {
            let mut tensor = inner.evaluate(weights)?;
            tensor.data.iter_mut().for_each(|x| *x = function(*x));
            Ok(tensor)
        };
        let combine = |[a, b]: &[Self; 2], function: fn(f32, f32) -> f32| {
            let shape = self.checked_shape().map_err(WeightError::new)?;
            let [mut a, b] = [a.evaluate(weights)?, b.evaluate(weights)?]
                .map(|own| if own.shape == shape { own } else { own.broadcast(&shape) });
            a.data.iter_mut().zip(b.data).for_each(|(a, b)| *a = function(*a, b));
            Ok(a)
        };
        match self {
            Self::Source { name, shape } => {
                Ok(Tensor { shape: shape.clone(), data: weights.read(name, shape)? })
            }
            Self::Fill { value, shape } => Ok(Tensor::from_fn(shape, |_| *value)),
            Self::Permute(inner, perm) => Ok(inner.evaluate(weights)?.transpose(perm)),
            Self::Reshape(inner, shape) => Ok(Tensor { shape: shape.clone(), ..inner.evaluate(weights)? }),
            &Self::Slice { ref inner, axis, start, len } => match (&**inner, axis) {
                (Self::Source { name, shape }, 0) => {
                    let data = weights.read_rows(name, shape, start..start + len)?;
                    Ok(Tensor { shape: [&[len], &shape[1..]].concat(), data })
                }
                _ => Ok(inner.evaluate(weights)?.slice(axis, start, len)),
            },
            &Self::Cast(ref inner, DType::Blocks(format)) => {
                let shape = self.checked_shape().map_err(WeightError::new)?;
                let data = format.decode(&inner.blocks(format, weights)?, shape[1..].iter().product());
                Ok(Tensor { shape, data })
            }
            Self::Scale(inner, factor) => map(inner, &|x| x * factor),
            Self::Cast(inner, DType::F16) => map(inner, &|x| f16::from_f32(x).to_f32()),
            Self::Cast(inner, DType::F32) => inner.evaluate(weights),
            Self::Cast(inner, DType::I8) => {
                let tensor = inner.evaluate(weights)?;
                let fit =
                    tensor.data.iter().fold(true, |fit, &x| fit & (nearest(x).clamp(-128.0, 127.0) == x));
                fit.then_some(tensor).ok_or_else(|| {
                    WeightError::new(format!(
                        "{inner} is cast to i8, but is not whole numbers from -128 to 127"
                    ))
                })
            }
            Self::Sum(pair) => combine(pair, |a, b| a + b),
            Self::Product(pair) => combine(pair, |a, b| a * b),
            Self::RowScales(inner) => {
                let Tensor { shape, data } = inner.evaluate(weights)?;
                let data = data.chunks(data.len() / shape[0]).map(row_scale).collect();
                Ok(Tensor { shape: shape[..1].to_vec(), data })
            }
            Self::RowBytes(inner) => {
                let Tensor { shape, mut data } = inner.evaluate(weights)?;
                for row in data.chunks_mut(shape[1..].iter().product()) {
                    let scale = row_scale(row);
                    row.iter_mut().for_each(|x| *x = nearest(*x / scale));
                }
                Ok(Tensor { shape, data })
            }
            Self::Concat(parts, axis) => {
                let parts = parts.iter().map(|part| part.evaluate(weights)).collect::<Result<Vec<_>, _>>()?;
                Ok(Tensor::concat(&parts.iter().collect::<Vec<_>>(), *axis))
            }
        }
    }
}
