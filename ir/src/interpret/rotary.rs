//! Rotary position embeddings: each pair of a head's channels turns by an angle that grows with the position.

use crate::{Pairing, Tensor};

/// For each pair of channels, the axis of the positions that turns it, and its angle for each unit along that axis.
pub fn rotation_frequencies(widths: &[usize], theta: f32) -> Vec<(usize, f32)> {
    let mut frequencies = Vec::new();
    for (axis, &width) in widths.iter().enumerate() {
        for pair in 0..width / 2 {
            frequencies.push((axis, f64::from(theta).powf(-2.0 * pair as f64 / width as f64) as f32));
        }
    }
    frequencies
}

pub(super) fn rotations(positions: &Tensor, widths: &[usize], theta: f32, shape: &[usize]) -> Tensor {
    let frequencies = rotation_frequencies(widths, theta);
    let mut data = Vec::new();
    for position in positions.data.chunks(widths.len()) {
        for &(axis, frequency) in &frequencies {
            let angle = f64::from(position[axis] * frequency);
            data.extend([angle.cos() as f32, angle.sin() as f32]);
        }
    }
    Tensor { shape: shape.to_vec(), data }
}

pub(super) fn rope(x: &Tensor, rotations: &Tensor, pairing: Pairing) -> Tensor {
    let width = x.shape[x.shape.len() - 1];
    let mut result = x.clone();
    for (row, rotations) in
        result.data.chunks_mut(width).zip(rotations.broadcast(&x.shape).data.chunks(width))
    {
        for (pair, &[cos, sin]) in rotations.as_chunks().0.iter().enumerate() {
            let (first, second) = match pairing {
                Pairing::Adjacent => (2 * pair, 2 * pair + 1),
                Pairing::Halves => (pair, pair + width / 2),
            };
            (row[first], row[second]) =
                (row[first] * cos - row[second] * sin, row[second] * cos + row[first] * sin);
        }
    }
    result
}
