//! The type of a value: an element type and a static shape.

use std::fmt;

use crate::BlockFormat;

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
    /// Each row of a matrix or a table in blocks.
    Blocks(BlockFormat),
}

impl DType {
    /// The size of a row of so many elements.
    pub fn bytes(self, elements: usize) -> usize {
        match self {
            Self::F32 => 4 * elements,
            Self::F16 => 2 * elements,
            Self::I8 => elements,
            Self::Blocks(format) => format.row_bytes(elements),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F32 => f.write_str("f32"),
            Self::F16 => f.write_str("f16"),
            Self::I8 => f.write_str("i8"),
            Self::Blocks(format) => format.fmt(f),
        }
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
