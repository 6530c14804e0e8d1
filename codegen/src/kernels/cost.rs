//! These estimates of time choose among algorithms and schedules. Their unit is the time that one thread
//! takes to multiply and add a quad of f32.

use super::contraction::{Problem, Schedule, Sharing};

/// The FLOP in the unit.
pub(super) const UNIT_FLOPS: f64 = 8.0;

/// What a kind of adapter spends on things other than arithmetic.
#[derive(Clone, Debug)]
pub(crate) struct Costs {
    /// With fewer threads than this, part of the device idles.
    pub(super) saturation: usize,
    /// The same for workgroups, since a core runs only whole ones.
    pub(super) least_workgroups: usize,
    /// While a dispatch's last workgroups finish, the device could have run this many more.
    pub(super) tail_workgroups: usize,
    /// The cost of loading or storing a quad, in a kernel that does little else.
    pub(super) moved_quad: f64,
    /// The cost of bringing a quad of weights from memory.
    pub(super) weight_quad: f64,
    /// The cost of a quad of transformed weights in each run. For weights that are transformed once, it is
    /// the time that the quad must save to be worth storing.
    pub(super) transformed_quad: f64,
    /// The cost of starting a dispatch.
    pub(super) dispatch: f64,
}

impl Costs {
    /// A GPU does about 30 FLOP in the time that it moves a byte, and 30 million between dispatches.
    pub(super) const HARDWARE: Self = Self {
        saturation: 16_384,
        least_workgroups: 128,
        tail_workgroups: 20,
        moved_quad: 60.0,
        weight_quad: 60.0,
        transformed_quad: 75.0,
        dispatch: 4e6,
    };
    pub(super) const SOFTWARE: Self = Self {
        saturation: 32,
        least_workgroups: 1,
        tail_workgroups: 0,
        moved_quad: 16.0,
        weight_quad: 8.0,
        transformed_quad: 2.0,
        dispatch: 3e5,
    };

    /// A product's time, which counts the waste in ragged tiles and idle cores.
    pub(super) fn product(&self, problem: Problem, schedule: Schedule) -> f64 {
        let workgroups = schedule.workgroups(problem).max(self.least_workgroups);
        let threads = (workgroups * schedule.threads()).max(self.saturation);
        let time = match schedule.stage_depth(problem) {
            Some(depth) => Busy::of(problem, schedule, depth).time(),
            None => (problem.taps * problem.depth * unstaged_terms(schedule)) as f64,
        };
        (threads + self.tail_workgroups * schedule.threads()) as f64 * time
    }
}

/// What one thread of a software adapter spends on four terms.
fn unstaged_terms(schedule: Schedule) -> usize {
    const STORAGE_LOAD: usize = 8;
    /// A load of one address by every lane costs as little as a broadcast.
    const BROADCAST: usize = 1;
    let Schedule { rows, quads, .. } = schedule;
    let mut loads = rows;
    if schedule.sharing == Sharing::Subgroup {
        loads += 4 * quads.div_ceil(schedule.threads());
    }
    4 * rows * quads + STORAGE_LOAD * loads + BROADCAST * 4 * quads
}

/// How long one thread of a staged schedule keeps each of a GPU's units busy. The units work side by side.
pub(super) struct Busy {
    pub(super) arithmetic: f64,
    pub(super) workgroup_memory: f64,
    /// A tile loads its operands again, however many tiles have loaded them before. The cache serves that.
    cache: f64,
}

impl Busy {
    /// The instructions that find and convert a staged quad.
    const STAGED_QUAD: f64 = 1.0;
    /// The instructions of an epilogue for one quad.
    const FINISHED_QUAD: f64 = 4.0;
    /// A read or a write of 16 bytes of workgroup memory.
    const SHARED_QUAD: f64 = 2.0;
    /// A load of four f16 from the cache.
    const CACHED_HALVES: f64 = 12.0;
    /// How many times faster than f32 the products are.
    const HALVES_GAIN: f64 = 2.0;
    const MATRICES_GAIN: f64 = 4.0;

    pub(super) fn of(problem: Problem, schedule: Schedule, depth: usize) -> Self {
        let threads = schedule.threads() as f64;
        let sums = (schedule.rows * schedule.quads) as f64;
        let products = 4.0 * depth as f64 * sums;
        let left_quads = (schedule.tile_rows() * depth) as f64 / threads;
        let right_quads = (4 * schedule.tile_quads() * depth) as f64 / threads;
        let staged = 4.0 * (left_quads / 4.0).ceil() + right_quads.ceil();
        let reads = (depth * (schedule.rows + 4 * schedule.quads)) as f64;

        let (multiplying, shared_quads, left_width) = match schedule.sharing {
            Sharing::Halves { .. } => (products / Self::HALVES_GAIN + sums, (reads + staged) / 2.0, 1.0),
            // Reading the matrices takes about as long as multiplying them.
            Sharing::Matrices { .. } => {
                let multiplying = products / Self::MATRICES_GAIN;
                (multiplying, multiplying / Self::SHARED_QUAD + staged / 2.0, 1.0)
            }
            _ => (products, reads + staged, 2.0),
        };
        let stages = (problem.taps * problem.depth.div_ceil(depth)) as f64;
        Self {
            arithmetic: stages * (multiplying + Self::STAGED_QUAD * staged) + Self::FINISHED_QUAD * sums,
            workgroup_memory: stages * Self::SHARED_QUAD * shared_quads,
            cache: stages * Self::CACHED_HALVES * (left_width * left_quads + right_quads),
        }
    }

    /// The busiest unit sets the time. The units never overlap perfectly, so the others add a little.
    fn time(&self) -> f64 {
        let longest = self.arithmetic.max(self.workgroup_memory).max(self.cache);
        let others = self.arithmetic + self.workgroup_memory + self.cache - longest;
        longest + 0.15 * others
    }
}
