//! Takes a change of low rank through a weight's expression, without multiplying it out.

use diffc_ir::{Tensor, Weight, WeightError, Weights};

/// A change to a tensor: the sum over the first axis of `up · down`.
///
/// After that axis, both have the tensor's rank. Each of the tensor's axes is whole in one of them and has extent 1 in
/// the other, so whatever is done to an axis is done to one factor.
pub(crate) struct Factors {
    pub(super) up: Tensor,
    pub(super) down: Tensor,
    /// Whether the user's weight multiplies it. Of a side branch's two matrices, only one takes that.
    pub(super) is_weighted: bool,
}

/// Gives the changes to a source tensor, by its name and shape.
type Sources<'a> = &'a dyn Fn(&str, &[usize]) -> Result<Vec<Factors>, WeightError>;

/// The changes to an expression's value that the changes to its sources come to.
///
/// `values` are the stage's, if it has any.
pub(super) fn through(
    weight: &Weight,
    sources: Sources<'_>,
    values: Option<&dyn Weights>,
) -> Result<Vec<Factors>, WeightError> {
    let unsupported =
        || WeightError::new(format!("an adapter cannot change {weight}; give it as the option `lora`"));
    let each = |inner: &Weight, change: &dyn Fn(Factors) -> Option<Factors>| {
        through(inner, sources, values)?
            .into_iter()
            .map(|factors| change(factors).ok_or_else(unsupported))
            .collect()
    };
    match weight {
        Weight::Source { name, shape } => sources(name, shape),
        // A side branch is added after the scales of the rows, so bytes stand for the values that they came from.
        Weight::Cast(inner, _) | Weight::RowBytes(inner) => through(inner, sources, values),
        Weight::Permute(inner, perm) => each(inner, &|factors| Some(factors.permuted(perm))),
        Weight::Reshape(inner, shape) => each(inner, &|factors| factors.reshaped(shape)),
        Weight::Scale(inner, scale) => each(inner, &|mut factors| {
            multiply(&mut factors.up, *scale);
            Some(factors)
        }),
        &Weight::Slice { ref inner, axis, start, len } => each(inner, &|mut factors| {
            let owner = factors.owner(axis);
            *owner = owner.slice(axis + 1, start, len);
            Some(factors)
        }),
        Weight::Concat(parts, axis) => {
            let extent =
                |weight: &Weight| weight.checked_shape().map(|shape| shape[*axis]).map_err(WeightError::new);
            let whole = extent(weight)?;
            let mut start = 0;
            let mut changes = Vec::new();
            for part in parts {
                for mut factors in through(part, sources, values)? {
                    let owner = factors.owner(*axis);
                    *owner = padded(owner, axis + 1, start, whole);
                    changes.push(factors);
                }
                start += extent(part)?;
            }
            Ok(changes)
        }
        // Unsigned bytes are lowered by a constant.
        Weight::Sum(pair) if matches!(pair[1], Weight::Fill { .. }) => through(&pair[0], sources, values),
        // A factor for each input channel is folded into the matrix.
        Weight::Product(pair) if is_by_column(&pair[1]) => {
            let mut changes = through(&pair[0], sources, values)?;
            if let Some(values) = values.filter(|_| !changes.is_empty()) {
                let by_column = pair[1].evaluate(values)?.data;
                for Factors { down, .. } in &mut changes {
                    down.data
                        .iter_mut()
                        .zip(by_column.iter().cycle())
                        .for_each(|(own, factor)| *own *= factor);
                }
            }
            Ok(changes)
        }
        Weight::Fill { .. } | Weight::Sum(_) | Weight::Product(_) | Weight::RowScales(_) => {
            for (name, shape) in weight.sources() {
                if !sources(name, shape)?.is_empty() {
                    return Err(unsupported());
                }
            }
            Ok(Vec::new())
        }
    }
}

fn is_by_column(factor: &Weight) -> bool {
    factor.checked_shape().is_ok_and(|shape| shape.iter().rev().skip(1).all(|&extent| extent == 1))
}

impl Factors {
    /// `up` is [O, rank] and `down` is [rank, the rest], for a tensor of this shape.
    pub(super) fn new([up, down]: [Tensor; 2], shape: &[usize]) -> Self {
        let rank = down.shape[0];
        let mut up = up.transpose(&[1, 0]);
        up.shape.resize(shape.len() + 1, 1);
        let mut down = Tensor { shape: [&[rank, 1], &shape[1..]].concat(), ..down };
        // Trained factors differ a thousandfold. At equal sizes, neither is too small for a blank of f16.
        let ratio = (largest(&up) / largest(&down)).sqrt();
        if ratio.is_normal() {
            multiply(&mut up, ratio.recip());
            multiply(&mut down, ratio);
        }
        Self { up, down, is_weighted: true }
    }

    pub(super) fn rank(&self) -> usize {
        self.up.shape[0]
    }

    /// The factor in which one of the tensor's axes is whole.
    fn owner(&mut self, axis: usize) -> &mut Tensor {
        if axis == 0 || self.up.shape[axis + 1] > 1 { &mut self.up } else { &mut self.down }
    }

    fn permuted(self, perm: &[usize]) -> Self {
        let perm: Vec<usize> = [0].into_iter().chain(perm.iter().map(|axis| axis + 1)).collect();
        Self { up: self.up.transpose(&perm), down: self.down.transpose(&perm), ..self }
    }

    /// There is none if the shape would mix the axes of the two factors.
    fn reshaped(mut self, shape: &[usize]) -> Option<Self> {
        let last_of_up = self.up.shape.iter().rposition(|&extent| extent > 1).unwrap_or(0);
        if self.down.shape[1..=last_of_up.max(1)].iter().any(|&extent| extent > 1) {
            return None;
        }
        let rank = self.rank();
        let rows = self.up.data.len() / rank;
        let axes = (1..=shape.len()).find(|&axes| shape[..axes].iter().product::<usize>() == rows)?;
        self.up.shape = [&[rank], &shape[..axes], &vec![1; shape.len() - axes]].concat();
        self.down.shape = [&[rank], &vec![1; axes][..], &shape[axes..]].concat();
        Some(self)
    }

    /// The change that puts `down` into the rows from `first` on, of a blank that has so many.
    pub(super) fn into_down_blank(self, first: usize, rows: usize) -> Self {
        let up =
            Tensor::from_fn(&[self.rank(), rows, 1, 1, 1], |index| f32::from(index[1] == first + index[0]));
        Self { up, is_weighted: false, ..self }
    }

    /// The change that puts `up` into the columns from `first` on, of a blank that has so many.
    pub(super) fn into_up_blank(self, first: usize, columns: usize) -> Self {
        let down = Tensor::from_fn(&[self.rank(), 1, 1, 1, columns], |index| {
            f32::from(index[4] == first + index[0])
        });
        Self { down, ..self }
    }
}

pub(super) fn largest(tensor: &Tensor) -> f32 {
    tensor.data.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

fn multiply(tensor: &mut Tensor, factor: f32) {
    for value in &mut tensor.data {
        *value *= factor;
    }
}

/// A tensor from `start` on along an axis of `extent`, with zeros around it.
pub(super) fn padded(tensor: &Tensor, axis: usize, start: usize, extent: usize) -> Tensor {
    let stride: usize = tensor.shape[axis + 1..].iter().product();
    let mut whole = Tensor { shape: tensor.shape.clone(), data: Vec::new() };
    whole.shape[axis] = extent;
    for block in tensor.data.chunks(tensor.shape[axis] * stride) {
        let first = whole.data.len();
        whole.data.resize(first + extent * stride, 0.0);
        whole.data[first + start * stride..][..block.len()].copy_from_slice(block);
    }
    whole
}
