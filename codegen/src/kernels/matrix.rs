//! A contraction's matrix is stored in blocks. This module lays it out for the pack, and writes the WGSL that
//! reads it.

use diffc_ir::{DType, List, Tensor};

use super::contraction::Stored;
use super::planes;
use super::shader::{Access, Shader, wgsl};
use super::template::size;
use super::view::View;

/// The layout of a matrix `[O, kh, kw, C]` that every schedule reads: `[O / 32, kh · kw · C, 32]`,
/// with O padded to a multiple of 32 and C to one of 4, by zeros. For integer sums an element is a
/// word of four input channels, so the layout has a last axis of 4, and C is padded to a multiple of 16.
/// A matrix whose rows are in blocks has those of each 32 rows interleaved, as `planes` describes.
pub(crate) struct BlockedMatrix {
    outputs: usize,
    taps: usize,
    inputs: usize,
    /// The input channels in one element.
    packing: usize,
}

impl BlockedMatrix {
    pub(crate) const BLOCK: usize = 32;

    pub(crate) fn new(shape: &[usize], in_words: bool) -> Self {
        Self {
            outputs: shape[0],
            taps: shape[1] * shape[2],
            inputs: shape[3],
            packing: if in_words { 4 } else { 1 },
        }
    }

    /// The quads of elements under one tap.
    pub(super) fn depth(&self) -> usize {
        self.inputs.div_ceil(4 * self.packing)
    }

    /// Its shape in the pack. For rows in blocks, the last axis counts bytes.
    pub(crate) fn stored_shape(&self, dtype: DType) -> Vec<usize> {
        if let DType::Blocks(format) = dtype {
            let blocks = (self.taps * self.inputs).div_ceil(format.length());
            return vec![self.outputs.div_ceil(Self::BLOCK), blocks, Self::BLOCK * format.block_bytes()];
        }
        let mut shape = vec![self.outputs.div_ceil(Self::BLOCK), self.taps * self.depth() * 4, Self::BLOCK];
        if self.packing > 1 {
            shape.push(self.packing);
        }
        shape
    }

    /// The matrix's values, a block at a time.
    pub(crate) fn blocks<'a>(&'a self, matrix: &'a Tensor) -> impl Iterator<Item = Vec<f32>> + 'a {
        matrix.data.chunks(Self::BLOCK * self.taps * self.inputs).map(|filters| self.block(filters))
    }

    /// Lays out the filters of at most 32 outputs as one block.
    fn block(&self, filters: &[f32]) -> Vec<f32> {
        // A line holds one term of every output.
        let line = Self::BLOCK * self.packing;
        let lines_per_tap = self.depth() * 4;
        let mut block = vec![0.0; self.taps * lines_per_tap * line];
        for (index, channels) in filters.chunks(self.inputs).enumerate() {
            let output = index / self.taps;
            let tap = index % self.taps;
            for byte in 0..self.packing {
                let first = tap * lines_per_tap * line + output * self.packing + byte;
                let slots = block[first..].iter_mut().step_by(line);
                let values = channels.iter().skip(byte).step_by(self.packing);
                for (slot, &value) in slots.zip(values) {
                    *slot = value;
                }
            }
        }
        block
    }

    /// Binds the matrix, which `matrix` views under its unblocked shape, and writes `load_right`.
    /// Gives the form of its quads.
    pub(super) fn write_loader(&self, shader: &mut Shader, matrix: &View) -> Stored {
        let blocked = self.stored_shape(matrix.dtype);
        let terms = size(blocked[1]);
        let block_quads = Self::BLOCK / 4;
        let stored = match matrix.dtype {
            _ if self.packing > 1 => Stored::Words,
            DType::F32 => Stored::Floats,
            DType::F16 if shader.has_f16() => Stored::Halves,
            DType::F16 => Stored::PackedHalves,
            DType::I8 => Stored::Bytes,
            DType::Blocks(_) => Stored::Blocks,
        };
        shader.describe(&format!(
            "weights: {}{}, stored in blocks as {}",
            matrix.dtype,
            List(&matrix.shape),
            List(&blocked)
        ));
        let view = View::dense(matrix.memory, &blocked);
        if let DType::Blocks(format) = matrix.dtype {
            shader.bind("weights", "array<u32>", &view.stored_as(DType::I8), Access::Read);
            planes::write_matrix_loader(shader, format, blocked[1]);
            return stored;
        }
        let ty = stored.ty();
        shader.bind("weights", &format!("array<{ty}>"), &view.stored_as(matrix.dtype), Access::Read);
        wgsl!(
            shader,
            "
            fn load_right(k: u32, quad: u32) -> {ty} {{
                return weights[(quad / {block_quads}u * {terms} + k) * {block_quads}u + quad % {block_quads}u];
            }}"
        );
        stored
    }
}
