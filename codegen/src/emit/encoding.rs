//! Turns a weight into the bytes that a pack stores, a range of its rows at a time.

use diffc_ir::{DType, Node, Op, Type, Weight, Weights};
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::kernels::{BlockedMatrix, interleave, table_row_bytes};

/// About how many of a weight's elements are in memory at once.
const ELEMENTS_AT_ONCE: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Layout {
    /// The elements are in row-major order. A row in blocks is padded to whole words.
    Dense,
    /// The weight is a contraction's matrix, in the layout of [`BlockedMatrix`].
    Blocked { in_words: bool },
}

impl Layout {
    /// That of one of a node's operands.
    pub(super) fn of(node: &Node, position: usize) -> Self {
        let is_matrix = node.op.window().is_some() && position + 1 == node.args.len();
        if is_matrix {
            Self::Blocked { in_words: matches!(node.op, Op::IntContract(_)) }
        } else {
            Self::Dense
        }
    }
}

/// A weight with its place in a pack.
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) weight: Weight,
    pub(super) layout: Layout,
    /// The type that its graph gives it.
    pub(super) ty: Type,
}

impl Entry {
    /// Its shape in the pack. That of a weight in blocks counts bytes.
    pub(super) fn stored_shape(&self) -> Vec<usize> {
        let Type { dtype, shape } = &self.ty;
        match (self.layout, dtype) {
            (Layout::Blocked { in_words }, _) => BlockedMatrix::new(shape, in_words).stored_shape(*dtype),
            (Layout::Dense, DType::Blocks(_)) => vec![shape[0], table_row_bytes(*dtype, shape[1])],
            (Layout::Dense, _) => shape.clone(),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        let elements: u64 = self.stored_shape().iter().map(|&extent| extent as u64).product();
        match self.ty.dtype {
            DType::Blocks(_) => elements,
            dtype => elements * dtype.bytes(1) as u64,
        }
    }

    /// Gives `write` all its bytes, in order.
    pub(super) fn write(
        &self,
        weights: &dyn Weights,
        write: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let height = self.ty.shape[0];
        let rows_at_once = (ELEMENTS_AT_ONCE / self.row_length() + 1).next_multiple_of(BlockedMatrix::BLOCK);
        let starts = (0..height).step_by(rows_at_once);
        let parts: Option<Vec<Weight>> =
            starts.map(|start| self.weight.rows(&(start..height.min(start + rows_at_once)))).collect();
        for part in parts.unwrap_or_else(|| vec![self.weight.clone()]) {
            self.write_rows(&part, weights, write)?;
        }
        Ok(())
    }

    fn row_length(&self) -> usize {
        self.ty.shape[1..].iter().product()
    }

    fn write_rows(
        &self,
        rows: &Weight,
        weights: &dyn Weights,
        write: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if let DType::Blocks(format) = self.ty.dtype {
            let row_bytes = format.row_bytes(self.row_length());
            let lanes = if self.layout == Layout::Dense { 1 } else { BlockedMatrix::BLOCK };
            let blocks = rows.blocks(format, weights)?;
            let stride = (lanes * row_bytes).next_multiple_of(4);
            let mut bytes = vec![0; blocks.len().div_ceil(lanes * row_bytes) * stride];
            let groups = blocks.par_chunks(lanes * row_bytes).zip(bytes.par_chunks_mut(stride));
            groups.for_each(|(rows, out)| interleave(format, rows, row_bytes, lanes, out));
            return write(&bytes);
        }
        let tensor = rows.evaluate(weights)?;
        match self.layout {
            Layout::Dense => {
                for values in tensor.data.chunks(1 << 16) {
                    write(&self.encode(values)?)?;
                }
            }
            Layout::Blocked { in_words } => {
                for block in BlockedMatrix::new(&tensor.shape, in_words).blocks(&tensor) {
                    write(&self.encode(&block)?)?;
                }
            }
        }
        Ok(())
    }

    /// Some of its values as bytes, for a type that stores each by itself.
    fn encode(&self, values: &[f32]) -> Result<Vec<u8>> {
        // The loop has no early exit, so that the compiler can vectorise it.
        let mut all_finite = true;
        for value in values {
            all_finite &= value.is_finite();
        }
        if !all_finite {
            return Err(Error::Overflow { weight: self.name.clone(), dtype: self.ty.dtype });
        }
        Ok(match self.ty.dtype {
            DType::F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            DType::I8 => values.iter().map(|&value| value as i32 as u8).collect(),
            DType::F16 => {
                let mut halves = vec![f16::ZERO; values.len()];
                halves.convert_from_f32_slice(values);
                halves.iter().flat_map(|half| half.to_le_bytes()).collect()
            }
            DType::Blocks(_) => unreachable!("blocks are interleaved as they are"),
        })
    }
}
