//! Group normalisation in the three parts that `split` makes of it.

use crate::Tensor;

pub(super) fn moments(x: &Tensor, chunk: usize, shape: &[usize]) -> Tensor {
    let channels = shape[3];
    let pixels = x.data.len() / (shape[0] * channels);
    Tensor::from_fn(shape, |at| {
        let own = (at[1] * chunk..pixels).take(chunk);
        let values = own.map(|pixel| f64::from(x.data[(at[0] * pixels + pixel) * channels + at[3]]));
        let count = values.len() as f64;
        let mean = values.clone().sum::<f64>() / count;
        [count, mean, values.map(|value| (value - mean).powi(2)).sum()][at[2]] as f32
    })
}

pub(super) fn merge(
    moments: &Tensor,
    groups: usize,
    eps: f32,
    scale: &Tensor,
    shift: &Tensor,
    shape: &[usize],
) -> Tensor {
    let (chunks, channels) = (moments.shape[1], shape[2]);
    let width = channels / groups;
    Tensor::from_fn(shape, |at| {
        let part = |index: usize| {
            let (chunk, channel) = (at[0] * chunks + index / width, at[2] / width * width + index % width);
            [0, 1, 2].map(|row| f64::from(moments.data[(chunk * 3 + row) * channels + channel]))
        };
        let sum = |term: &dyn Fn([f64; 3]) -> f64| (0..chunks * width).map(part).map(term).sum::<f64>();
        let total = sum(&|[count, ..]| count);
        let mean = sum(&|[count, own, _]| count * own) / total;
        let variance = sum(&|[count, own, squares]| squares + count * (own - mean).powi(2)) / total;
        let factor = f64::from(scale.data[at[2]]) / (variance + f64::from(eps)).sqrt();
        [factor, f64::from(shift.data[at[2]]) - mean * factor][at[1]] as f32
    })
}

pub(super) fn apply(x: &Tensor, coefficients: &Tensor) -> Tensor {
    let (channels, per_item) = (coefficients.shape[2], x.data.len() / x.shape[0]);
    let data = x.data.iter().enumerate().map(|(index, value)| {
        let own = &coefficients.data[index / per_item * 2 * channels + index % channels..];
        value.mul_add(own[0], own[channels])
    });
    Tensor { shape: x.shape.clone(), data: data.collect() }
}
