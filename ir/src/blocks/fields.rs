//! Where each format keeps the bits of a block.

use super::BlockFormat;

/// A block's numbers, as unsigned integers. Those that its format lacks are zero.
pub struct Fields {
    /// One for each weight.
    pub codes: [u8; 256],
    /// One for each group of weights.
    pub scales: [u8; 16],
    /// Likewise.
    pub mins: [u8; 16],
    /// The bits of an f16, except in `int4`.
    pub factor: u16,
    /// The bits of an f16.
    pub offset: u16,
}

impl Fields {
    /// The bits of the smallest step of `int4`, which is 2⁻²⁴, as an f32.
    pub const SMALLEST_STEP: u32 = 103 << 23;

    /// What the factor of an `int4` block holds. Its top ten bits are the step, as a float with five bits of
    /// exponent and five of fraction. Its low six are the code that stands for zero, in quarters.
    pub fn step_and_zero(&self) -> (f32, f32) {
        (step_of(self.factor >> 6), f32::from(self.factor & 63) / 4.0)
    }
}

/// The step of an `int4` block, by its ten bits.
pub(super) fn step_of(bits: u16) -> f32 {
    f32::from_bits((u32::from(bits) << 18) + Fields::SMALLEST_STEP)
}

/// Adds some bits to each code, from bit `shift` up. `bytes` is cut into runs of `run`. A run holds the lowest `bits`
/// of each byte for its first `run` codes, the next `bits` for the codes after those, and so on.
fn spread(codes: &mut [u8], bytes: &[u8], run: usize, bits: usize, shift: usize) {
    let mut lines = codes.chunks_mut(run);
    for run_bytes in bytes.chunks(run) {
        for (place, line) in (0..8).step_by(bits).zip(&mut lines) {
            for (code, byte) in line.iter_mut().zip(run_bytes) {
                *code |= (byte >> place & ((1 << bits) - 1)) << shift;
            }
        }
    }
}

/// The eight scales and eight mins of Q4_K and Q5_K, from twelve bytes.
fn six_bit_pairs(fields: &mut Fields, bytes: &[u8]) {
    for group in 0..4 {
        fields.scales[group] = bytes[group] & 63;
        fields.mins[group] = bytes[group + 4] & 63;
        fields.scales[group + 4] = bytes[group + 8] & 15 | bytes[group] >> 6 << 4;
        fields.mins[group + 4] = bytes[group + 8] >> 4 | bytes[group + 4] >> 6 << 4;
    }
}

impl BlockFormat {
    /// A block's factor and its offset.
    pub(super) fn heads(self, block: &[u8]) -> [u16; 2] {
        let start = match self {
            Self::Q2_K => 80,
            Self::Q3_K => 108,
            Self::Q6_K => 208,
            _ => 0,
        };
        let half = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        [half(start), if self.structure().has_offset { half(start + 2) } else { 0 }]
    }

    /// Reads one whole block.
    pub fn fields(self, block: &[u8]) -> Fields {
        let [factor, offset] = self.heads(block);
        let mut fields = Fields { codes: [0; 256], scales: [0; 16], mins: [0; 16], factor, offset };
        let codes = &mut fields.codes;
        match self {
            Self::Q8_0 => {
                for (code, byte) in codes.iter_mut().zip(&block[2..]) {
                    *code = byte ^ 128;
                }
            }
            Self::Int4 | Self::Q4_0 | Self::Q4_1 => spread(codes, &block[block.len() - 16..], 16, 4, 0),
            Self::Q5_0 | Self::Q5_1 => {
                let (high, low) = block[block.len() - 20..].split_at(4);
                spread(codes, low, 16, 4, 0);
                spread(codes, high, 1, 1, 4);
            }
            Self::Q2_K => {
                spread(codes, &block[16..80], 32, 2, 0);
                for (group, byte) in block[..16].iter().enumerate() {
                    fields.scales[group] = byte & 15;
                    fields.mins[group] = byte >> 4;
                }
            }
            Self::Q3_K => {
                spread(codes, &block[32..96], 32, 2, 0);
                spread(codes, &block[..32], 32, 1, 2);
                spread(&mut fields.scales, &block[96..104], 8, 4, 0);
                spread(&mut fields.scales, &block[104..108], 4, 2, 4);
            }
            Self::Q4_K => {
                spread(codes, &block[16..], 32, 4, 0);
                six_bit_pairs(&mut fields, &block[4..16]);
            }
            Self::Q5_K => {
                spread(codes, &block[48..], 32, 4, 0);
                spread(codes, &block[16..48], 32, 1, 4);
                six_bit_pairs(&mut fields, &block[4..16]);
            }
            Self::Q6_K => {
                spread(codes, &block[..128], 64, 4, 0);
                spread(codes, &block[128..192], 32, 2, 4);
                for (scale, byte) in fields.scales.iter_mut().zip(&block[192..208]) {
                    *scale = byte ^ 128;
                }
            }
        }
        fields
    }
}
