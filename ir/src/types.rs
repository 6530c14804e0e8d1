//! The type of a value: an element type and a static shape.

use std::fmt;

/// The most axes that a value may have.
pub const MAX_RANK: usize = 6;

/// The most elements that a value may have. Kernels index with 32 bits.
pub const MAX_ELEMENTS: usize = u32::MAX as usize;

/// How one element is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision: activations and weights, by default.
    #[default]
    F32,
    /// IEEE half precision: the matrix of a contraction, after a cast.
    F16,
    /// A signed byte: a quantised matrix, or the result of `quantize`.
    I8,
}

impl DType {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
            Self::I8 => 1,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::I8 => "i8",
        })
    }
}

/// A row-major tensor's element type and shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The extent of each axis, outermost first.
    pub shape: Vec<usize>,
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, List(&self.shape))
    }
}

/// Prints numbers as the text form does: `[1,3,32,32]`.
pub struct List<'a, T = usize>(pub &'a [T]);

impl<T: ToString> fmt::Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers: Vec<String> = self.0.iter().map(T::to_string).collect();
        write!(f, "[{}]", numbers.join(","))
    }
}

/// The distance in elements between neighbours along each axis of a row-major tensor.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|next| shape[next..].iter().product()).collect()
}
