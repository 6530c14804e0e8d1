//! Rounds float weights into blocks of `int4` or of Q8_0. The other formats are only ever read.
//!
//! The levels of an `int4` block need not span its weights. A finer step that clips the outermost weight often
//! leaves less error, and so does a step that happens to fall near many weights. So several steps are tried.

use half::f16;
use rayon::prelude::*;

use super::fields::step_of;
use super::{BlockFormat, Fields};
use crate::nearest;

const LENGTH: usize = 32;
type Block = [f32; LENGTH];

/// Sums are taken in this many lanes, since a compiler may not reorder a single sum of floats to vectorise it.
const LANES: usize = 4;

/// How many steps a block's range is taken to span, and where the levels lie in it. At −1 the lowest level is the
/// least weight, at 1 the highest level is the greatest weight, and at 0 the levels are centred.
const TRIES: [(f32, f32); 12] = [
    (14.2, -1.0),
    (14.2, 1.0),
    (14.6, -1.0),
    (14.6, 1.0),
    (15.0, 0.0),
    (15.35, -1.0),
    (15.35, 1.0),
    (15.7, -1.0),
    (15.7, 0.0),
    (15.7, 1.0),
    (16.2, -0.4),
    (16.2, 0.4),
];

/// The levels `step · (code − zero)`, and the sum of the squared errors that they leave.
#[derive(Clone, Copy)]
struct Levels {
    step: f32,
    zero: f32,
    error: f32,
}

impl BlockFormat {
    /// The nearest blocks to whole rows. There are none if the format is only read, or a weight is too large for it.
    pub fn encode(self, rows: &[f32], row_length: usize) -> Option<Vec<u8>> {
        let encode_block = match self {
            Self::Int4 => encode_int4,
            Self::Q8_0 => encode_q8,
            _ => return None,
        };
        let row_bytes = self.row_bytes(row_length);
        let mut bytes = vec![0; rows.len() / row_length * row_bytes];
        bytes.par_chunks_mut(row_bytes).zip(rows.par_chunks(row_length)).try_for_each(|(stored, row)| {
            for (stored, weights) in stored.chunks_mut(self.block_bytes()).zip(row.chunks(LENGTH)) {
                let mut block = [0.0; LENGTH];
                block[..weights.len()].copy_from_slice(weights);
                encode_block(&block, stored)?;
            }
            Some(())
        })?;
        Some(bytes)
    }
}

/// The least and the greatest of the weights and zero.
fn range(block: &Block) -> (f32, f32) {
    let mut least = [0.0; LANES];
    let mut greatest = [0.0; LANES];
    for weights in block.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            least[lane] = if weights[lane] < least[lane] { weights[lane] } else { least[lane] };
            greatest[lane] = if weights[lane] > greatest[lane] { weights[lane] } else { greatest[lane] };
        }
    }
    (least.into_iter().fold(0.0, f32::min), greatest.into_iter().fold(0.0, f32::max))
}

fn dot(a: &Block, b: &Block) -> f32 {
    let mut sums = [0.0; LANES];
    for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.into_iter().sum()
}

fn encode_q8(block: &Block, stored: &mut [u8]) -> Option<()> {
    let (least, greatest) = range(block);
    let exact = greatest.max(-least) / 127.0;
    // A step that f16 had rounded down would clip the largest weight, badly so among its subnormal numbers.
    let mut step = f16::from_f32(exact);
    if step.to_f32() < exact {
        step = f16::from_bits(step.to_bits() + 1);
    }
    let inverse = if exact > 0.0 { step.to_f32().recip() } else { 0.0 };
    stored[..2].copy_from_slice(&step.to_le_bytes());
    for (byte, weight) in stored[2..].iter_mut().zip(block) {
        *byte = nearest(weight * inverse) as i8 as u8;
    }
    step.is_finite().then_some(())
}

/// Each weight's nearest code.
fn codes(block: &Block, step: f32, zero: f32) -> Block {
    let inverse = step.recip();
    let mut codes = [0.0; LENGTH];
    for (code, weight) in codes.iter_mut().zip(block) {
        *code = nearest((weight * inverse + zero).clamp(0.0, 15.0));
    }
    codes
}

/// The levels that suit some codes best, by least squares. The block's weights have this `mean`, and `deviations`
/// from it. The error lacks a term that is the same for all codes.
fn fit(codes: &Block, deviations: &Block, mean: f32) -> Levels {
    let mean_code = dot(codes, &[1.0; LENGTH]) / LENGTH as f32;
    let spread = dot(codes, codes) - LENGTH as f32 * mean_code * mean_code;
    let covariance = dot(codes, deviations);
    let step = covariance / spread;
    Levels { step, zero: mean_code - mean / step, error: -covariance * step }
}

fn encode_int4(block: &Block, stored: &mut [u8]) -> Option<()> {
    const LARGEST_STEP_BITS: u16 = 1023;
    let (least, greatest) = range(block);
    let width = (greatest - least).max(16.0 * step_of(0));
    if !(0.0..=14.0 * step_of(LARGEST_STEP_BITS)).contains(&width) {
        return None;
    }

    let mean = dot(block, &[1.0; LENGTH]) / LENGTH as f32;
    let deviations = block.map(|weight| weight - mean);
    let mut best = Levels { step: width / 15.0, zero: -15.0 * least / width, error: 0.0 };
    for (steps, place) in TRIES {
        let step = width / steps;
        let zero = -least / step - (steps - 15.0) * (1.0 + place) / 2.0;
        let levels = fit(&codes(block, step, zero), &deviations, mean);
        // Equal codes give NaN, which passes no test.
        if levels.error < best.error && (0.0..16.0).contains(&levels.zero) {
            best = levels;
        }
    }

    // The block can hold only some steps and zeros. The best of the four around those that were found is taken.
    let step_below = (best.step.to_bits().saturating_sub(Fields::SMALLEST_STEP) >> 18).min(1022) as u16;
    let zero_below = ((4.0 * best.zero) as u16).min(62);
    let mut chosen = (f32::INFINITY, 0, [0.0; LENGTH]);
    for step_bits in [step_below, step_below + 1] {
        for quarters in [zero_below, zero_below + 1] {
            let step = step_of(step_bits);
            let zero = f32::from(quarters) / 4.0;
            let codes = codes(block, step, zero);
            let errors: Block = std::array::from_fn(|index| step * (codes[index] - zero) - block[index]);
            let error = dot(&errors, &errors);
            if error < chosen.0 {
                chosen = (error, step_bits << 6 | quarters, codes);
            }
        }
    }

    let (_, factor, codes) = chosen;
    stored[..2].copy_from_slice(&factor.to_le_bytes());
    for (index, byte) in stored[2..].iter_mut().enumerate() {
        *byte = (codes[index] + 16.0 * codes[index + LENGTH / 2]) as u8;
    }
    Some(())
}
