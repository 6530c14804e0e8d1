//! Matrices in blocks: each row is cut into runs of weights, and each run is small whole numbers with a few scales.
//!
//! A row's last block is filled up with zeros. Ten formats are GGUF's, and `int4` is diffc's own. They differ in
//! where they keep their bits, which only `fields` knows. Once read as [`Fields`], they all mean this:
//!
//! ```text
//! weight = factor · (scale − scale zero) · (code − code zero) − offset · min
//! ```

mod fields;
mod rounding;

use std::fmt;

use half::f16;

pub use self::fields::Fields;

/// How a block's weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, non_camel_case_types, reason = "GGUF's formats have its names")]
pub enum BlockFormat {
    /// 32 codes of 4 bits, and 16 bits that hold a step and a zero point. See [`Fields::step_and_zero`].
    Int4,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
}

/// The fields that a format's blocks have. Every block has a factor of 16 bits.
#[derive(Clone, Copy, Debug)]
pub struct Structure {
    /// The weights in a block.
    pub length: usize,
    /// The width of each weight's code.
    pub code_bits: usize,
    /// The code that stands for zero.
    pub code_zero: u8,
    /// The weights that share a scale and a min.
    pub group: usize,
    /// The width of a scale. Without one, the scale is 1.
    pub scale_bits: usize,
    /// What is subtracted from a scale, which makes it signed.
    pub scale_zero: u8,
    /// The width of a min. Without one, the min is −1, so any offset is added.
    pub min_bits: usize,
    /// Whether a block has an offset of 16 bits.
    pub has_offset: bool,
}

impl BlockFormat {
    /// Every format.
    pub const ALL: [Self; 11] = [
        Self::Int4,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
    ];

    /// The fields of its blocks.
    pub fn structure(self) -> Structure {
        let short = |code_bits, code_zero, has_offset| Structure {
            length: 32,
            code_bits,
            code_zero,
            group: 32,
            scale_bits: 0,
            scale_zero: 0,
            min_bits: 0,
            has_offset,
        };
        let with_mins = |code_bits, group, bits| Structure {
            length: 256,
            group,
            scale_bits: bits,
            min_bits: bits,
            ..short(code_bits, 0, true)
        };
        let signed = |code_bits: usize, scale_bits: usize| Structure {
            length: 256,
            group: 16,
            scale_bits,
            scale_zero: 1 << (scale_bits - 1),
            ..short(code_bits, 1 << (code_bits - 1), false)
        };
        match self {
            Self::Int4 => short(4, 0, false),
            Self::Q8_0 => short(8, 128, false),
            Self::Q4_0 => short(4, 8, false),
            Self::Q4_1 => short(4, 0, true),
            Self::Q5_0 => short(5, 16, false),
            Self::Q5_1 => short(5, 0, true),
            Self::Q2_K => with_mins(2, 16, 4),
            Self::Q3_K => signed(3, 6),
            Self::Q4_K => with_mins(4, 32, 6),
            Self::Q5_K => with_mins(5, 32, 6),
            Self::Q6_K => signed(6, 8),
        }
    }

    /// The weights in a block.
    pub fn length(self) -> usize {
        self.structure().length
    }

    /// The size of a block.
    pub fn block_bytes(self) -> usize {
        let Structure { length, code_bits, group, scale_bits, min_bits, has_offset, .. } = self.structure();
        let heads = if has_offset { 4 } else { 2 };
        heads + (length * code_bits + length / group * (scale_bits + min_bits)) / 8
    }

    /// The size of a row of so many weights.
    pub fn row_bytes(self, weights: usize) -> usize {
        weights.div_ceil(self.length()) * self.block_bytes()
    }

    /// The weights of whole rows, each of which has `row_length` of them.
    pub fn decode(self, rows: &[u8], row_length: usize) -> Vec<f32> {
        let row_bytes = self.row_bytes(row_length);
        let mut values = Vec::with_capacity(rows.len() / row_bytes * row_length + self.length());
        for row in rows.chunks(row_bytes) {
            let end = values.len() + row_length;
            for block in row.chunks(self.block_bytes()) {
                self.decode_block(&self.fields(block), &mut values);
            }
            values.truncate(end);
        }
        values
    }

    fn decode_block(self, fields: &Fields, values: &mut Vec<f32>) {
        let structure = self.structure();
        let (factor, code_zero) = match self {
            Self::Int4 => fields.step_and_zero(),
            _ => (f16::from_bits(fields.factor).to_f32(), structure.code_zero.into()),
        };
        let offset = f16::from_bits(fields.offset).to_f32();
        for (group, codes) in fields.codes[..structure.length].chunks(structure.group).enumerate() {
            let mut step = factor;
            if structure.scale_bits > 0 {
                step *= f32::from(fields.scales[group]) - f32::from(structure.scale_zero);
            }
            let min = if structure.min_bits > 0 { fields.mins[group].into() } else { -1.0 };
            values.extend(codes.iter().map(|&code| step * (f32::from(code) - code_zero) - offset * min));
        }
    }

    /// Whether the factor and the offset of every block are finite, as they are in a file that is whole.
    pub fn are_finite(self, blocks: &[u8]) -> bool {
        let is_finite = |block: &[u8]| self.heads(block).iter().all(|&bits| f16::from_bits(bits).is_finite());
        self == Self::Int4 || blocks.chunks(self.block_bytes()).all(is_finite)
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
