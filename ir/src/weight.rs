//! Weights as lazy expressions over a checkpoint's tensors.
//!
//! Passes rewrite expressions and never see a value. Only [`Weight::evaluate`] reads bytes, so a
//! model without weights goes through every pass, and memory holds one weight at a time.

use half::f16;

use crate::infer::{self, Shape};
use crate::{DType, Tensor};

/// Why a tensor's values could not be had, in words for the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WeightError(pub String);

/// Where the values of source tensors come from.
pub trait Weights {
    /// The named tensor's elements in row-major order: exactly as many as `shape` holds.
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError>;

    /// A bound on the magnitudes of those elements.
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
    /// Every element rounded to the nearest of a type, and stored as that type.
    Cast(Box<Weight>, DType),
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

    /// The checkpoint's tensors that the expression reads, in order.
    pub fn sources(&self) -> Vec<(&str, &[usize])> {
        match self {
            Self::Source { name, shape } => vec![(name, shape)],
            _ => self.operands().iter().flat_map(Self::sources).collect(),
        }
    }

    fn operands(&self) -> &[Self] {
        match self {
            Self::Source { .. } | Self::Fill { .. } => &[],
            Self::Permute(inner, _)
            | Self::Reshape(inner, _)
            | Self::Scale(inner, _)
            | Self::Slice { inner, .. }
            | Self::Cast(inner, _) => std::slice::from_ref(inner),
            Self::Concat(parts, _) => parts,
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        match self {
            Self::Cast(_, dtype) => *dtype,
            Self::Permute(inner, _) | Self::Reshape(inner, _) | Self::Slice { inner, .. } => inner.dtype(),
            _ => DType::F32,
        }
    }

    pub(crate) fn checked_shape(&self) -> Shape {
        infer::bounded(match self {
            Self::Source { shape, .. } | Self::Fill { shape, .. } => shape.clone(),
            Self::Permute(inner, perm) => infer::transpose(&inner.checked_shape()?, perm)?,
            Self::Reshape(inner, shape) => infer::reshape(&inner.checked_shape()?, shape)?,
            &Self::Slice { ref inner, axis, start, len } => {
                infer::slice(&inner.checked_shape()?, axis, start, len)?
            }
            Self::Scale(inner, _) | Self::Cast(inner, _) => inner.checked_shape()?,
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
        match self {
            Self::Source { name, shape } => {
                Ok(Tensor { shape: shape.clone(), data: weights.read(name, shape)? })
            }
            Self::Fill { value, shape } => Ok(Tensor::from_fn(shape, |_| *value)),
            Self::Permute(inner, perm) => Ok(inner.evaluate(weights)?.transpose(perm)),
            Self::Reshape(inner, shape) => Ok(Tensor { shape: shape.clone(), ..inner.evaluate(weights)? }),
            &Self::Slice { ref inner, axis, start, len } => {
                Ok(inner.evaluate(weights)?.slice(axis, start, len))
            }
            Self::Scale(inner, factor) => map(inner, &|x| x * factor),
            Self::Cast(inner, DType::F16) => map(inner, &|x| f16::from_f32(x).to_f32()),
            Self::Cast(inner, DType::F32) => inner.evaluate(weights),
            Self::Concat(parts, axis) => {
                let parts = parts.iter().map(|part| part.evaluate(weights)).collect::<Result<Vec<_>, _>>()?;
                Ok(Tensor::concat(&parts.iter().collect::<Vec<_>>(), *axis))
            }
        }
    }
}

/// Weights from a formula of a seed, the tensor's name and the element's index.
///
/// A matrix has variance 1 / fan-in, so a layer keeps its input's scale at any depth. A norm's
/// scale and a variance are near 1, and a bias is small. `tests/conformance/seeded.py` repeats the formula.
#[derive(Clone, Copy, Debug)]
pub struct SeededWeights(pub u64);

impl SeededWeights {
    /// Values in [−1, 1): SplitMix64, started from the seed and the name's FNV-1a hash.
    pub fn uniform(self, name: &str, count: usize) -> impl Iterator<Item = f32> + use<> {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |z: u64| {
            let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            z ^ (z >> 31)
        };
        let hash = name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        let start = hash ^ mix(self.0);
        (0..count).map(move |index| {
            let bits = mix(start.wrapping_add(GOLDEN.wrapping_mul(index as u64 + 1)));
            (bits >> 40) as i32 as f32 / (1 << 23) as f32 - 1.0
        })
    }
}

impl Weights for SeededWeights {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        let count: usize = shape.iter().product();
        let (centre, spread) = match shape {
            [_] if name.ends_with("weight") || name.ends_with("running_var") => (1.0, 0.25),
            [_] => (0.0, 0.125),
            _ => (0.0, (3.0 / (count / shape[0]) as f64).sqrt() as f32),
        };
        Ok(self.uniform(name, count).map(|u| centre + spread * u).collect())
    }

    fn largest(&self, _: &str, _: &[usize]) -> Result<f32, WeightError> {
        Ok(3f32.sqrt())
    }
}
