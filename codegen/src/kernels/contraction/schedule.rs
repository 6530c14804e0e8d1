//! A problem gives the sizes of a contraction, and a schedule divides it among threads. A schedule is plain
//! data, so that the tuner can write it to a file.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Arithmetic, matrices};
use crate::kernels::cooperative::PARTS;

/// `instances` products of a `rows` × K and a K × (4 · `quads`) matrix, with K = 4 · `taps` · `depth`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub(crate) instances: usize,
    pub(crate) rows: usize,
    pub(crate) quads: usize,
    pub(crate) taps: usize,
    pub(crate) depth: usize,
    pub(crate) arithmetic: Arithmetic,
    /// The extent of which only a part is needed, if there is one. The shader learns how much at run time.
    pub(crate) counted: Option<Extent>,
    /// Whether the instances are shares of one longer sum. Each then takes the next `depth` quads of the
    /// operands' terms under every tap.
    pub(crate) is_one_sum: bool,
}

impl Problem {
    /// The multiplications and additions of all instances.
    pub(super) fn flops(self) -> u64 {
        let results = self.instances as u64 * self.rows as u64 * 4 * self.quads as u64;
        let terms = self.taps as u64 * 4 * self.depth as u64;
        2 * results * terms * self.arithmetic.products() as u64
    }
}

/// An extent that is cut short at run time. The caller writes the WGSL function that says where, and that
/// function must give the same answer in every thread of a workgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    /// Only the first `counted_quads()` quads of columns are needed.
    Quads,
    /// Only the first `counted_quads()` quads of terms are summed. The problem must have one tap.
    Depth,
    /// A tile for which `has_terms(first_row, rows)` is false sums nothing, but is still stored. The problem
    /// must have one tap.
    Rows,
}

/// How a problem is divided among workgroups and their threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Schedule {
    /// The rows that one thread computes.
    pub(crate) rows: usize,
    /// The groups of four columns that one thread computes.
    pub(crate) quads: usize,
    /// A workgroup's threads down the rows and across the columns.
    pub(crate) team: [usize; 2],
    pub(crate) sharing: Sharing,
}

/// How the threads of a workgroup share what they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Sharing {
    /// They share nothing. A team that is one thread across reads the same weights in every thread, and one
    /// that is one thread down reads the same activations.
    None,
    /// The team is one subgroup, and one thread across. Each lane loads a different quad of weights
    /// and broadcasts it, so `quads` is at most the team's size or a multiple of it.
    Subgroup,
    /// Both operands go through workgroup memory, `depth` quads of terms at a time.
    Workgroup { depth: usize },
    /// The same in f16. A stage's products are summed in f16 too, so `depth` is at most 8.
    Halves { depth: usize },
    /// The team is four subgroups of the widest size, which multiply cooperative matrices of this side.
    Matrices { side: usize },
}

impl Schedule {
    /// A tile of cooperative matrices that is 64 columns wide, for subgroups of at most `lanes` threads.
    pub(crate) fn matrices(side: usize, lanes: usize, tile_rows: usize) -> Self {
        let down = PARTS * lanes / 16;
        Self { rows: tile_rows / down, quads: 1, team: [down, 16], sharing: Sharing::Matrices { side } }
    }

    /// Whether it multiplies f16.
    pub(crate) fn takes_halves(self) -> bool {
        matches!(self.sharing, Sharing::Halves { .. } | Sharing::Matrices { .. })
    }

    /// The quads of terms in a stage, if the operands go through workgroup memory. A short sum has a short
    /// stage, except on matrices.
    pub(crate) fn stage_depth(self, problem: Problem) -> Option<usize> {
        match self.sharing {
            Sharing::None | Sharing::Subgroup => None,
            Sharing::Workgroup { depth } | Sharing::Halves { depth } => Some(depth.min(problem.depth)),
            Sharing::Matrices { .. } => Some(matrices::DEPTH),
        }
    }

    pub(crate) fn threads(self) -> usize {
        self.team[0] * self.team[1]
    }

    pub(crate) fn tile_rows(self) -> usize {
        self.rows * self.team[0]
    }

    pub(crate) fn tile_quads(self) -> usize {
        self.quads * self.team[1]
    }

    /// The tiles down and across one instance.
    pub(crate) fn tiles(self, problem: Problem) -> [usize; 2] {
        [problem.rows.div_ceil(self.tile_rows()), problem.quads.div_ceil(self.tile_quads())]
    }

    pub(crate) fn workgroups(self, problem: Problem) -> usize {
        let [row_tiles, quad_tiles] = self.tiles(problem);
        problem.instances * row_tiles * quad_tiles
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.rows;
        let columns = self.quads * 4;
        write!(f, "Tiles of {}×{}, {rows}×{columns} per thread, ", self.tile_rows(), self.tile_quads() * 4)?;
        match self.sharing {
            Sharing::None => write!(f, "in registers."),
            Sharing::Subgroup => write!(f, "with weights broadcast across a subgroup of {}.", self.threads()),
            Sharing::Matrices { side } => write!(f, "as cooperative matrices of {side}×{side}."),
            Sharing::Halves { depth } => {
                write!(
                    f,
                    "staged in workgroup memory and summed in f16, up to {} terms at a time.",
                    depth * 4
                )
            }
            Sharing::Workgroup { depth } => {
                write!(f, "staged in workgroup memory up to {} terms at a time.", depth * 4)
            }
        }
    }
}
