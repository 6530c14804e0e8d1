//! How a contraction is divided among threads. It is plain data, so that it can be tuned.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Arithmetic;

/// `instances` products of a `rows` × K and a K × (4 · `quads`) matrix, with K = 4 · `taps` · `depth`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub(crate) instances: usize,
    pub(crate) rows: usize,
    pub(crate) quads: usize,
    pub(crate) taps: usize,
    pub(crate) depth: usize,
    pub(crate) arithmetic: Arithmetic,
    /// An extent of which only a part is needed, as known at run time: the first `counted_quads()`.
    pub(crate) counted: Option<Extent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Quads,
    /// Of a problem with one tap.
    Depth,
    /// Likewise. A tile for which `has_terms(first_row, rows)` is false sums nothing, and is still stored.
    Rows,
}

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
    /// Not at all. The team is one thread across, so all read the same weights at the same time.
    None,
    /// The team is one subgroup, and one thread across. Each lane loads a different quad of weights
    /// and broadcasts it, so `quads` is at most the team's size or a multiple of it.
    Subgroup,
    /// Both operands go through workgroup memory, `depth` quads of terms at a time.
    Workgroup { depth: usize },
    /// The team is four subgroups, which multiply cooperative matrices of this side.
    Matrices { side: usize },
}

impl Schedule {
    /// A square tile of 4×4 cooperative matrices, for subgroups of at most 8 · `side` lanes.
    pub(crate) fn matrices(side: usize, lanes: usize) -> Self {
        Self {
            rows: 8 * side / lanes,
            quads: side / 8,
            team: [lanes / 2, 8],
            sharing: Sharing::Matrices { side },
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
        problem.instances * self.tiles(problem).iter().product::<usize>()
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rows, columns) = (self.rows, self.quads * 4);
        write!(f, "Tiles of {}×{}, {rows}×{columns} per thread, ", self.tile_rows(), self.tile_quads() * 4)?;
        match self.sharing {
            Sharing::None => write!(f, "in registers."),
            Sharing::Subgroup => write!(f, "with weights broadcast across a subgroup of {}.", self.threads()),
            Sharing::Matrices { side } => write!(f, "as cooperative matrices of {side}×{side}."),
            Sharing::Workgroup { depth } => {
                write!(f, "staged in workgroup memory {} terms at a time.", depth * 4)
            }
        }
    }
}
