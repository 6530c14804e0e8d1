//! The operations that sum over their inputs.

use crate::{Tensor, Window, strides};

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub(super) fn linear(x: &Tensor, weight: &Tensor, shape: &[usize]) -> Tensor {
    let depth = x.shape[x.shape.len() - 1];
    let data =
        x.data.chunks(depth).flat_map(|row| weight.data.chunks(depth).map(|column| dot(row, column) as f32));
    Tensor { shape: shape.to_vec(), data: data.collect() }
}

/// `x` is `[N,H,W,C]` and `weight` is `[O,kh,kw,C]`.
pub(super) fn contract(x: &Tensor, weight: &Tensor, window: Window, shape: &[usize]) -> Tensor {
    let (height, width, channels) = (x.shape[1], x.shape[2], x.shape[3]);
    let (taps_y, taps_x) = (weight.shape[1], weight.shape[2]);
    let source = |out: usize, tap: usize, before: isize, extent: usize| {
        let upsampled = (out * window.stride + tap).checked_add_signed(-before)?;
        Some(upsampled / window.upsample).filter(|&i| i < extent)
    };
    Tensor::from_fn(shape, |at| {
        let mut sum = 0.0;
        for tap in 0..taps_y * taps_x {
            let row = source(at[1], tap / taps_x, window.pad[0], height);
            let column = source(at[2], tap % taps_x, window.pad[1], width);
            if let (Some(row), Some(column)) = (row, column) {
                let pixel = (at[0] * height + row) * width + column;
                let filter = at[3] * taps_y * taps_x + tap;
                sum += dot(&x.data[pixel * channels..][..channels], &weight.data[filter * channels..]);
            }
        }
        sum as f32
    })
}

/// Normalises each group of the channels on `axis`, for each item of the batch.
pub(super) fn group_norm(
    x: &Tensor,
    axis: usize,
    groups: usize,
    eps: f32,
    scale: &Tensor,
    shift: &Tensor,
) -> Tensor {
    let strides = strides(&x.shape);
    let channel = |index: usize| index / strides[axis] % x.shape[axis];
    let group = |index: usize| index / strides[0] * groups + channel(index) / (x.shape[axis] / groups);
    let average = |term: &dyn Fn(usize) -> f64| {
        let mut averages = vec![0.0; x.shape[0] * groups];
        for index in 0..x.data.len() {
            averages[group(index)] += term(index) / (strides[0] / groups) as f64;
        }
        averages
    };
    let means = average(&|index| f64::from(x.data[index]));
    let centred = |index: usize| f64::from(x.data[index]) - means[group(index)];
    let variances = average(&|index| centred(index).powi(2));
    let data = (0..x.data.len()).map(|index| {
        let normal = centred(index) / (variances[group(index)] + f64::from(eps)).sqrt();
        normal as f32 * scale.data[channel(index)] + shift.data[channel(index)]
    });
    Tensor { shape: x.shape.clone(), data: data.collect() }
}

/// Normalises each row of the last axis. `affine` has any scale, and then any shift.
pub(super) fn row_norm(x: &Tensor, centred: bool, eps: f32, affine: &[&Tensor]) -> Tensor {
    let width = x.shape[x.shape.len() - 1];
    let mut data = Vec::new();
    for row in x.data.chunks(width) {
        let average =
            |term: &dyn Fn(f64) -> f64| row.iter().map(|&x| term(x.into())).sum::<f64>() / width as f64;
        let mean = if centred { average(&|x| x) } else { 0.0 };
        let deviation = (average(&|x| (x - mean).powi(2)) + f64::from(eps)).sqrt();
        for (channel, &value) in row.iter().enumerate() {
            let scale = affine.first().map_or(1.0, |scale| scale.data[channel]);
            let shift = affine.get(1).map_or(0.0, |shift| shift.data[channel]);
            data.push(((f64::from(value) - mean) / deviation) as f32 * scale + shift);
        }
    }
    Tensor { shape: x.shape.clone(), data }
}

pub(super) fn gather(ids: &Tensor, table: &Tensor, first: usize, shape: &[usize]) -> Tensor {
    let zeros = vec![0.0; table.shape[1]];
    let row = |&id: &f32| {
        let index = (id as usize).checked_sub(first).filter(|_| id >= 0.0);
        index.and_then(|index| table.data.chunks(zeros.len()).nth(index)).unwrap_or(&zeros)
    };
    Tensor { shape: shape.to_vec(), data: ids.data.iter().flat_map(row).copied().collect() }
}

pub(super) fn argmax(x: &Tensor, shape: &[usize]) -> Tensor {
    let place =
        |row: &[f32]| (0..row.len()).fold(0, |best, i| if row[i] > row[best] { i } else { best }) as f32;
    Tensor { shape: shape.to_vec(), data: x.data.chunks(x.shape[x.shape.len() - 1]).map(place).collect() }
}

pub(super) fn magnitudes(x: &Tensor, shape: &[usize]) -> Tensor {
    Tensor::from_fn(shape, |at| {
        let column = x.data[at[1]..].iter().step_by(shape[1]).map(|&value| f64::from(value));
        let mean_square = column.clone().map(|value| value * value).sum::<f64>() / column.len() as f64;
        [column.fold(0.0, |largest, value| value.abs().max(largest)), mean_square][at[0]] as f32
    })
}

/// The result, and for each query and head the logarithm of the softmax's denominator. `visible`
/// gives how many keys a query sees.
pub(super) fn attention(
    [q, k, v]: [&Tensor; 3],
    heads: usize,
    scale: f32,
    bias: Option<&Tensor>,
    visible: impl Fn(usize) -> usize,
) -> (Tensor, Tensor) {
    let (queries, keys, channels) = (q.shape[1], k.shape[1], q.shape[2]);
    let width = channels / heads;
    let key_channels = k.shape[2];
    let bias = bias.map(|bias| bias.broadcast(&[q.shape[0], heads, queries, keys]));
    let (mut data, mut logarithms) = (Vec::new(), Vec::new());
    for (index, query) in q.data.chunks(width).enumerate() {
        let (item, head) = (index / (queries * heads), index % heads);
        let token = index / heads % queries;
        let key_head = head / (channels / key_channels);
        let start = |key: usize| (item * keys + key) * key_channels + key_head * width;
        let first_bias = ((item * heads + head) * queries + token) * keys;
        let score = |key: usize| {
            let added = bias.as_ref().map_or(0.0, |bias| bias.data[first_bias + key]);
            dot(query, &k.data[start(key)..]) * f64::from(scale) + f64::from(added)
        };
        let scores: Vec<f64> = (0..visible(token).clamp(1, keys)).map(score).collect();
        let largest = scores.iter().copied().fold(f64::MIN, f64::max);
        let shares: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
        let total: f64 = shares.iter().sum();
        logarithms.push((largest + total.ln()) as f32);
        data.extend((0..width).map(|channel| {
            let terms =
                shares.iter().enumerate().map(|(key, share)| share * f64::from(v.data[start(key) + channel]));
            (terms.sum::<f64>() / total) as f32
        }));
    }
    (
        Tensor { shape: q.shape.clone(), data },
        Tensor { shape: vec![q.shape[0], queries, heads], data: logarithms },
    )
}

/// The timestep embedding's frequencies, rounded where diffusers rounds them. A timestep of 1,000
/// makes their last bit visible.
pub fn timestep_frequencies(width: usize, shift: f32) -> Vec<f32> {
    let half = width / 2;
    let exponent = |i: usize| -(10_000f64.ln() as f32) * i as f32 / (half as f32 - shift);
    (0..half).map(|i| f64::from(exponent(i)).exp() as f32).collect()
}

pub(super) fn timestep_embedding(t: &Tensor, width: usize, cos_first: bool, shift: f32) -> Tensor {
    let frequencies = timestep_frequencies(width, shift);
    let half = frequencies.len();
    Tensor::from_fn(&[t.shape[0], width], |at| {
        let angle = f64::from(t.data[at[0]] * frequencies[at[1] % half]);
        match at[1] / half {
            2.. => 0.0,
            part if (part == 0) == cos_first => angle.cos() as f32,
            _ => angle.sin() as f32,
        }
    })
}
