//! A stage's inputs and outputs.

use crate::Error;

/// Row-major f32 values with their shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub(crate) shape: Vec<usize>,
    pub(crate) data: Vec<f32>,
}

impl Tensor {
    /// A tensor, if `data` has as many elements as `shape` describes.
    pub fn new(shape: impl Into<Vec<usize>>, data: Vec<f32>) -> Result<Self, Error> {
        let shape = shape.into();
        if shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent)) != Some(data.len()) {
            return Err(Error::Request(format!("{} values do not fill the shape {shape:?}", data.len())));
        }
        Ok(Self { shape, data })
    }

    /// The extent of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements.
    pub fn data(&self) -> &[f32] {
        &self.data
    }
}
