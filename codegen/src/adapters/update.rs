//! The bytes of one update, and the shader that reads them. One shader serves every shape and type, so an adapter
//! costs one pipeline.

use std::ops::Range;

use diffc_ir::{DType, Tensor};
use half::f16;

use super::factors::{Factors, largest, padded};
use crate::kernels::{NARROW, WIDEN};

/// The threads on each side of the shader's workgroup.
const TEAM: usize = 8;

pub(crate) fn shader() -> String {
    let helpers = [WIDEN, NARROW].join("\n").replace("\n    ", "\n");
    format!("{}{helpers}\n", include_str!("update.wgsl"))
}

pub(crate) struct Update {
    /// The shader's `Update`.
    pub(crate) bytes: Vec<u8>,
    pub(crate) workgroups: [u32; 3],
}

/// A factor as quads, without those at its ends that are zero at every rank.
struct Trimmed {
    quads: Range<usize>,
    /// What its stored values are multiplied by. They are at most 1, which keeps f16's precision.
    scale: f32,
    bytes: Vec<u8>,
}

impl Trimmed {
    /// A factor's axis of channels is padded to whole quads, as a matrix's is. There is none if all of it is zero.
    fn new(factor: &Tensor, channel_axis: usize, dtype: DType) -> Option<Self> {
        let factor = padded(factor, channel_axis, 0, factor.shape[channel_axis].next_multiple_of(4));
        let rows = || factor.data.chunks(factor.data.len() / factor.shape[0]);
        let first = rows().filter_map(|row| row.iter().position(|&value| value != 0.0)).min()?;
        let last = rows().filter_map(|row| row.iter().rposition(|&value| value != 0.0)).max()?;
        let quads = first / 4..last / 4 + 1;
        let scale = largest(&factor);
        let mut bytes = Vec::new();
        for value in rows().flat_map(|row| &row[4 * quads.start..4 * quads.end]) {
            match dtype {
                DType::F16 => bytes.extend(f16::from_f32(value / scale).to_le_bytes()),
                _ => bytes.extend((value / scale).to_le_bytes()),
            }
        }
        Some(Self { quads, scale, bytes })
    }
}

impl Update {
    /// The update of a matrix `[O, kh, kw, C]` that is stored as `matrix_type`. There is none for a change of zeros.
    pub(crate) fn new(factors: &Factors, matrix_type: DType, factor_type: DType) -> Option<Self> {
        let up = Trimmed::new(&factors.up, 1, factor_type)?;
        let down = Trimmed::new(&factors.down, 4, factor_type)?;
        let shape = &factors.down.shape;
        let terms = shape[2] * shape[3] * shape[4].next_multiple_of(4);
        let numbers = [
            usize::from(factors.is_weighted),
            factors.rank(),
            up.quads.start,
            up.quads.len(),
            down.quads.start,
            down.quads.len(),
            terms,
            usize::from(matrix_type == DType::F16),
            usize::from(factor_type == DType::F16),
            0,
        ];
        // The runtime writes the user's weight over the first word.
        let mut bytes = [0.0, up.scale * down.scale].map(f32::to_le_bytes).concat();
        bytes.extend(numbers.iter().flat_map(|&number| (number as u32).to_le_bytes()));
        let groups = |factor: &Trimmed| factor.quads.len().div_ceil(TEAM) as u32;
        let workgroups = [groups(&up), groups(&down), 1];
        bytes.extend(up.bytes.into_iter().chain(down.bytes));
        Some(Self { bytes, workgroups })
    }
}
