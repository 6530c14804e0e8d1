//! Strided views of device memory. Slices, heads, bands and broadcasts are all views, so kernels
//! need no case for any of them.

use diffc_ir::{DType, strides};

/// An allocation, before the memory plan places it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Memory {
    Activation(usize),
    Weight(usize),
    /// Made from a weight when the stage is loaded.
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
        view.strides[..last].iter_mut().for_each(|stride| *stride /= 4);
        (view.shape[last], view.strides[last]) = (self.quads(), 1);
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
        self.offset + 1 + self.axes().map(|(extent, stride)| (extent - 1) * stride).sum::<usize>()
    }

    /// Each axis's extent and stride.
    pub(super) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + ExactSizeIterator + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    pub(crate) fn is_dense_from_start(&self) -> bool {
        self.offset == 0
            && self.axes().zip(strides(&self.shape)).all(|((extent, own), dense)| extent == 1 || own == dense)
    }

    pub(crate) fn slice(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut view = self.clone();
        view.offset += start * self.strides[axis];
        view.shape[axis] = len;
        view
    }

    pub(super) fn transpose(&self, perm: &[usize]) -> Self {
        let (shape, strides) = perm.iter().map(|&axis| (self.shape[axis], self.strides[axis])).unzip();
        Self { shape, strides, ..self.clone() }
    }

    pub(super) fn broadcast(&self, shape: &[usize]) -> Self {
        let strides =
            self.axes().zip(shape).map(|((own, stride), &extent)| if own == extent { stride } else { 0 });
        Self { shape: shape.to_vec(), strides: strides.collect(), ..self.clone() }
    }

    /// After each axis whose factor is above 1, an axis that repeats its elements that often.
    pub(super) fn repeat(&self, factors: &[usize]) -> Self {
        let with_repeats = |(axis, &factor)| [Some(axis), (factor > 1).then_some((factor, 0))];
        let (shape, strides) = self.axes().zip(factors).flat_map(with_repeats).flatten().unzip();
        Self { shape, strides, ..self.clone() }
    }

    /// `[batch, tokens, channels]` as `[batch, heads, tokens, channels / heads]`.
    pub(super) fn split_heads(&self, heads: usize) -> Self {
        let (shape, strides, width) = (&self.shape, &self.strides, self.columns() / heads);
        Self {
            shape: vec![shape[0], heads, shape[1], width],
            strides: vec![strides[0], width * strides[2], strides[1], strides[2]],
            ..self.clone()
        }
    }

    /// A picture `[N, 2H, 2W, C]` as its pixels of each parity: `[2, 2, N, H, W, C]`.
    pub(super) fn phases(&self) -> Self {
        let (shape, strides) = (&self.shape, &self.strides);
        Self {
            shape: vec![2, 2, shape[0], shape[1] / 2, shape[2] / 2, shape[3]],
            strides: vec![strides[1], strides[2], strides[0], 2 * strides[1], 2 * strides[2], strides[3]],
            ..self.clone()
        }
    }

    /// The same elements in another shape, if strides can describe them.
    pub(crate) fn reshape(&self, shape: &[usize]) -> Option<Self> {
        // Bytes keep their columns, whose padding must not merge with the rows.
        let kept = usize::from(self.dtype == DType::I8);
        let mut runs = merged(self.axes().take(self.shape.len() - kept));
        let mut strides = vec![1; shape.len()];
        for (axis, &extent) in
            shape[..shape.len() - kept].iter().enumerate().rev().filter(|&(_, &extent)| extent > 1)
        {
            let (left, stride) = runs.pop().filter(|(left, _)| left.is_multiple_of(extent))?;
            strides[axis] = stride;
            if left > extent {
                runs.push((left / extent, stride * extent));
            }
        }
        Some(Self { shape: shape.to_vec(), strides, ..self.clone() })
    }
}

/// The fewest axes that address the same elements in the same order.
pub(super) fn merged(axes: impl Iterator<Item = (usize, usize)>) -> Vec<(usize, usize)> {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for (extent, stride) in axes.filter(|&(extent, _)| extent > 1) {
        match runs.last_mut() {
            Some(outer) if outer.1 == extent * stride => *outer = (outer.0 * extent, stride),
            _ => runs.push((extent, stride)),
        }
    }
    runs
}
