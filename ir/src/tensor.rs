//! Tensors in host memory, and the rearrangements that weights and the interpreter share.

use crate::strides;

/// Row-major values. `data` has as many elements as `shape` describes.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// The extent of each axis.
    pub shape: Vec<usize>,
    /// The elements.
    pub data: Vec<f32>,
}

impl Tensor {
    /// Computes each element from its coordinates.
    pub fn from_fn(shape: &[usize], mut element: impl FnMut(&[usize]) -> f32) -> Self {
        let count = shape.iter().product();
        let mut data = Vec::with_capacity(count);
        let mut at = vec![0; shape.len()];
        for _ in 0..count {
            data.push(element(&at));
            for (coordinate, &extent) in at.iter_mut().zip(shape).rev() {
                *coordinate += 1;
                if *coordinate < extent {
                    break;
                }
                *coordinate = 0;
            }
        }
        Self { shape: shape.to_vec(), data }
    }

    /// ‖self − reference‖ / ‖reference‖, which is NaN or infinite where an element is.
    ///
    /// # Panics
    /// If the shapes differ.
    pub fn relative_error(&self, reference: &Self) -> f64 {
        assert_eq!(self.shape, reference.shape);
        let (mut error, mut norm) = (0.0, f64::MIN_POSITIVE);
        for (&actual, &expected) in self.data.iter().zip(&reference.data) {
            error += (f64::from(actual) - f64::from(expected)).powi(2);
            norm += f64::from(expected).powi(2);
        }
        (error / norm).sqrt()
    }

    /// A tensor of `shape` whose coordinate on each axis maps to one of `self`'s, or to a zero.
    pub(crate) fn remap(&self, shape: &[usize], source: impl Fn(usize, usize) -> Option<usize>) -> Self {
        let strides = strides(&self.shape);
        Self::from_fn(shape, |at| {
            let offsets = at.iter().enumerate().map(|(axis, &i)| Some(source(axis, i)? * strides[axis]));
            offsets.sum::<Option<usize>>().map_or(0.0, |index| self.data[index])
        })
    }

    /// The tensor with its axes of extent 1 repeated to fill `shape`.
    pub(crate) fn broadcast(&self, shape: &[usize]) -> Self {
        let step = |(stride, &extent): (usize, &usize)| if extent == 1 { 0 } else { stride };
        let steps: Vec<usize> = strides(&self.shape).into_iter().zip(&self.shape).map(step).collect();
        let mut data = Vec::with_capacity(shape.iter().product());
        gather_strided(&self.data, shape, &steps, &mut data);
        Self { shape: shape.to_vec(), data }
    }

    /// A range of one axis.
    pub fn slice(&self, axis: usize, start: usize, len: usize) -> Self {
        let inner: usize = self.shape[axis + 1..].iter().product();
        let runs = self.data.chunks(self.shape[axis] * inner);
        let data = runs.flat_map(|run| &run[start * inner..][..len * inner]).copied().collect();
        let mut shape = self.shape.clone();
        shape[axis] = len;
        Self { shape, data }
    }

    /// The tensor whose axis `i` is this one's axis `perm[i]`.
    pub fn transpose(&self, perm: &[usize]) -> Self {
        let strides = strides(&self.shape);
        let (shape, steps): (Vec<_>, Vec<_>) = perm.iter().map(|&a| (self.shape[a], strides[a])).unzip();
        let mut data = Vec::with_capacity(self.data.len());
        gather_strided(&self.data, &shape, &steps, &mut data);
        Self { shape, data }
    }

    /// The parts joined along an axis.
    pub fn concat(parts: &[&Self], axis: usize) -> Self {
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let outer: usize = shape[..axis].iter().product();
        let mut data = Vec::with_capacity(shape.iter().product());
        for index in 0..outer {
            for part in parts {
                let run = part.data.len() / outer;
                data.extend_from_slice(&part.data[index * run..][..run]);
            }
        }
        Self { shape, data }
    }
}

fn gather_strided(source: &[f32], shape: &[usize], steps: &[usize], out: &mut Vec<f32>) {
    if shape[1..].iter().all(|&extent| extent == 1) {
        out.extend((0..shape[0]).map(|i| source[i * steps[0]]));
    } else {
        for i in 0..shape[0] {
            gather_strided(&source[i * steps[0]..], &shape[1..], &steps[1..], out);
        }
    }
}
