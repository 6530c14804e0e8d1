//! These estimates of time choose among algorithms and schedules. Their unit is the time that one thread
//! takes to multiply and add a quad.

use super::contraction::{Problem, Schedule, Sharing};

/// What a kind of adapter spends on things other than arithmetic.
#[derive(Clone, Debug)]
pub(crate) struct Costs {
    /// With fewer threads than this, part of the device idles.
    pub(super) saturation: usize,
    /// The cost of loading or storing a quad, in a kernel that does little else.
    pub(super) moved_quad: f64,
    /// The cost of bringing a quad of weights from memory.
    pub(super) weight_quad: f64,
    /// The time that a quad of derived weights must save in each run, to be worth storing and making.
    pub(super) derived_quad: f64,
    /// The cost of starting a dispatch.
    pub(super) dispatch: f64,
}

impl Costs {
    /// A GPU does about 30 FLOP in the time that it moves a byte, and 30 million between dispatches.
    pub(super) const HARDWARE: Self =
        Self { saturation: 16_384, moved_quad: 60.0, weight_quad: 60.0, derived_quad: 120.0, dispatch: 4e6 };
    pub(super) const SOFTWARE: Self =
        Self { saturation: 32, moved_quad: 16.0, weight_quad: 8.0, derived_quad: 2.0, dispatch: 3e5 };

    /// A product's time, which counts the waste in ragged tiles and idle cores.
    pub(super) fn product(&self, problem: Problem, schedule: Schedule) -> f64 {
        let threads = (schedule.workgroups(problem) * schedule.threads()).max(self.saturation);
        threads as f64 * (problem.taps * problem.depth * four_terms(schedule)) as f64
    }
}

/// What one thread spends on four terms.
fn four_terms(schedule: Schedule) -> usize {
    const STORAGE_LOAD: usize = 8;
    const WORKGROUP_LOAD: usize = 2;
    /// A load of one address by every lane costs as little as a broadcast.
    const BROADCAST: usize = 1;
    const MATRIX_UNITS_GAIN: usize = 4;
    let Schedule { rows, quads, .. } = schedule;
    let threads = schedule.threads();
    let products = 4 * rows * quads;
    let staging = STORAGE_LOAD * (schedule.tile_rows() + 4 * schedule.tile_quads()) / threads;
    match schedule.sharing {
        Sharing::None => products + STORAGE_LOAD * rows + BROADCAST * 4 * quads,
        Sharing::Subgroup => {
            products + STORAGE_LOAD * (rows + 4 * quads.div_ceil(threads)) + BROADCAST * 4 * quads
        }
        Sharing::Workgroup { .. } => products + staging + WORKGROUP_LOAD * (rows + 4 * quads),
        Sharing::Matrices { .. } => products / MATRIX_UNITS_GAIN + 2 * staging,
    }
}
