//! A view describes a tensor in device memory by its strides. Slices, heads, bands and broadcasts are all
//! views, so kernels need no case for any of them.

use diffc_ir::{DType, strides};

/// An allocation, before the memory plan places it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Memory {
    Activation(usize),
    Weight(usize),
    /// A weight that is made from one of the pack's when the stage is loaded.
    Derived(usize),
}

/// Element `[i, j, …]` lies at `offset + i·strides[0] + j·strides[1] + …`.
///
/// Kernels see a view as a matrix: its last axis is the columns, and all others are the rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub(crate) memory: Memory,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(super) strides: Vec<usize>,
    pub(super) offset: usize,
}

impl View {
    /// Row-major f32 from the start of `memory`.
    pub(crate) fn dense(memory: Memory, shape: &[usize]) -> Self {
        Self { memory, dtype: DType::F32, shape: shape.to_vec(), strides: strides(shape), offset: 0 }
    }

    /// Row-major bytes whose rows are padded to whole words.
    pub(crate) fn bytes(memory: Memory, shape: &[usize]) -> Self {
        let mut padded = shape.to_vec();
        padded[shape.len() - 1] = shape[shape.len() - 1].next_multiple_of(4);
        Self { dtype: DType::I8, strides: strides(&padded), ..Self::dense(memory, shape) }
    }

    /// A view of bytes as a view of its words: a column for each quad. Words are as wide as f32.
    pub(super) fn words(&self) -> Self {
        let mut view = Self { dtype: DType::F32, offset: self.offset / 4, ..self.clone() };
        let last = self.shape.len() - 1;
        for stride in &mut view.strides[..last] {
            *stride /= 4;
        }
        view.shape[last] = self.quads();
        view.strides[last] = 1;
        view
    }

    pub(crate) fn stored_as(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub(super) fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// The groups of four columns, of which the last may be short.
    pub(super) fn quads(&self) -> usize {
        self.columns().div_ceil(4)
    }

    pub(super) fn rows(&self) -> usize {
        self.shape[..self.shape.len() - 1].iter().product()
    }

    /// One past the last element that the view reaches.
    pub(super) fn end(&self) -> usize {
        let mut last = self.offset;
        for (extent, stride) in self.axes() {
            last += (extent - 1) * stride;
        }
        last + 1
    }

    /// Each axis's extent and stride.
    pub(super) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + ExactSizeIterator + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the view is row-major and without gaps, from the start of its memory.
    pub(crate) fn is_dense_from_start(&self) -> bool {
        for ((extent, stride), dense_stride) in self.axes().zip(strides(&self.shape)) {
            if extent != 1 && stride != dense_stride {
                return false;
            }
        }
        self.offset == 0
    }

    pub(crate) fn slice(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut view = self.clone();
        view.offset += start * self.strides[axis];
        view.shape[axis] = len;
        view
    }

    pub(super) fn transpose(&self, perm: &[usize]) -> Self {
        let shape = perm.iter().map(|&axis| self.shape[axis]).collect();
        let strides = perm.iter().map(|&axis| self.strides[axis]).collect();
        Self { shape, strides, ..self.clone() }
    }

    /// The view stretched to a shape of the same rank. A stretched axis gets the stride 0.
    pub(super) fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides = Vec::new();
        for ((extent, stride), &wanted) in self.axes().zip(shape) {
            strides.push(if extent == wanted { stride } else { 0 });
        }
        Self { shape: shape.to_vec(), strides, ..self.clone() }
    }

    /// Repeats each element along each axis. An axis whose factor is above 1 is followed by a new axis,
    /// which has that factor as its extent and the stride 0.
    pub(super) fn repeat(&self, factors: &[usize]) -> Self {
        let mut shape = Vec::new();
        let mut strides = Vec::new();
        for ((extent, stride), &factor) in self.axes().zip(factors) {
            shape.push(extent);
            strides.push(stride);
            if factor > 1 {
                shape.push(factor);
                strides.push(0);
            }
        }
        Self { shape, strides, ..self.clone() }
    }

    /// `[batch, tokens, channels]` as `[batch, heads, tokens, channels / heads]`.
    pub(super) fn split_heads(&self, heads: usize) -> Self {
        let Self { shape, strides, .. } = self;
        let width = self.columns() / heads;
        Self {
            shape: vec![shape[0], heads, shape[1], width],
            strides: vec![strides[0], width * strides[2], strides[1], strides[2]],
            ..self.clone()
        }
    }

    /// One item of `[batch, heads, tokens, channels]`, as `[groups, heads / groups, tokens, channels]`.
    pub(super) fn heads_in_groups(&self, item: usize, groups: usize) -> Self {
        let mut view = self.slice(0, item, 1);
        view.shape[0] = groups;
        view.shape[1] /= groups;
        view.strides[0] = view.strides[1] * view.shape[1];
        view
    }

    /// A picture `[N, 2H, 2W, C]` as its pixels of each parity: `[2, 2, N, H, W, C]`.
    pub(super) fn phases(&self) -> Self {
        let Self { shape, strides, .. } = self;
        Self {
            shape: vec![2, 2, shape[0], shape[1] / 2, shape[2] / 2, shape[3]],
            strides: vec![strides[1], strides[2], strides[0], 2 * strides[1], 2 * strides[2], strides[3]],
            ..self.clone()
        }
    }

    /// The same elements in another shape, if strides can describe them.
    pub(crate) fn reshape(&self, shape: &[usize]) -> Option<Self> {
        // The last axis of bytes stays as it is, because its padding must not merge with the rows.
        let kept_axes = if self.dtype == DType::I8 { 1 } else { 0 };
        let mut runs = merged(self.axes().take(self.shape.len() - kept_axes));
        let mut strides = vec![1; shape.len()];
        // From the innermost outwards, each new axis is cut from the innermost run that is left.
        for axis in (0..shape.len() - kept_axes).rev() {
            let extent = shape[axis];
            if extent <= 1 {
                continue;
            }
            let (run_extent, stride) = runs.pop()?;
            if !run_extent.is_multiple_of(extent) {
                return None;
            }
            strides[axis] = stride;
            if run_extent > extent {
                runs.push((run_extent / extent, stride * extent));
            }
        }
        Some(Self { shape: shape.to_vec(), strides, ..self.clone() })
    }
}

/// The fewest axes that address the same elements in the same order. Each axis is an extent and a stride.
pub(super) fn merged(axes: impl Iterator<Item = (usize, usize)>) -> Vec<(usize, usize)> {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for (extent, stride) in axes {
        if extent <= 1 {
            continue;
        }
        if let Some((outer_extent, outer_stride)) = runs.last_mut()
            && *outer_stride == extent * stride
        {
            *outer_extent *= extent;
            *outer_stride = stride;
        } else {
            runs.push((extent, stride));
        }
    }
    runs
}
