//! The families of schedules, and the cost model that picks one for each contraction.

use diffc_runtime::internal::AdapterKind;

use super::contraction::{Problem, Schedule, Sharing};

/// Every choice that kernels make for a kind of adapter.
#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    /// Names the variant in an artifact.
    pub(crate) name: &'static str,
    pub(crate) kind: AdapterKind,
    /// The exact subgroup size that the schedules need, if they use subgroups.
    pub(crate) subgroup_size: Option<u32>,
    pub(super) schedules: Vec<Schedule>,
    /// The threads that share one reduction: a power of two.
    pub(super) team: usize,
    /// How many attention scores to hold at once, where a band of 64 queries allows.
    pub(super) band_scores: usize,
    /// With fewer threads than this, part of the device idles.
    saturation: usize,
}

const BAND_SCORES: usize = 1 << 22;

impl Tuning {
    /// For GPUs. It needs nothing beyond WebGPU's defaults.
    pub(crate) fn hardware() -> Self {
        let staged =
            |rows, quads, team, depth| Schedule { rows, quads, team, sharing: Sharing::Workgroup { depth } };
        Self {
            name: "hardware",
            kind: AdapterKind::Hardware,
            subgroup_size: None,
            schedules: vec![
                staged(8, 2, [8, 8], 4),
                staged(4, 1, [8, 8], 4),
                staged(2, 1, [8, 8], 4),
                staged(1, 1, [64, 1], 4),
            ],
            team: 64,
            band_scores: BAND_SCORES,
            saturation: 4096,
        }
    }

    /// For software adapters. It needs nothing beyond WebGPU's defaults.
    pub(crate) fn software() -> Self {
        Self::direct("software", 8, Sharing::None)
    }

    /// For software adapters whose subgroups have exactly `lanes` threads.
    pub(crate) fn software_subgroups(lanes: u32) -> Self {
        Self {
            subgroup_size: Some(lanes),
            ..Self::direct("software-subgroups", lanes as usize, Sharing::Subgroup)
        }
    }

    fn direct(name: &'static str, lanes: usize, sharing: Sharing) -> Self {
        let direct = |rows, quads, sharing| Schedule { rows, quads, team: [lanes, 1], sharing };
        Self {
            name,
            kind: AdapterKind::Software,
            subgroup_size: None,
            schedules: vec![
                direct(8, 8, sharing),
                direct(4, 8, sharing),
                direct(2, 8, sharing),
                direct(1, 8, sharing),
                direct(4, 2, Sharing::None),
                direct(4, 1, Sharing::None),
            ],
            team: 8,
            band_scores: BAND_SCORES,
            saturation: 32,
        }
    }

    /// The schedule of least estimated time, which counts the waste in ragged tiles and idle cores.
    pub(super) fn schedule(&self, problem: Problem) -> Schedule {
        if let Ok(spec) = std::env::var("SCHED") {
            let n: Vec<usize> = spec.split(',').map(|x| x.parse().unwrap()).collect();
            let sharing = match n[4] {
                0 => Sharing::None,
                99 => Sharing::Subgroup,
                depth => Sharing::Workgroup { depth },
            };
            return Schedule { rows: n[0], quads: n[1], team: [n[2], n[3]], sharing };
        }
        let time = |schedule: &&Schedule| {
            let threads = schedule.workgroups(problem) * schedule.threads();
            threads.max(self.saturation) * thread_cost(**schedule)
        };
        *self.schedules.iter().min_by_key(time).unwrap_or(&self.schedules[0])
    }
}

/// What one thread spends on four terms, in multiply-adds of a quad.
fn thread_cost(schedule: Schedule) -> usize {
    let Schedule { rows, quads, .. } = schedule;
    let loads = match schedule.sharing {
        Sharing::None => 24 * rows + 16 * quads,
        Sharing::Subgroup => 24 * (rows + 4 * quads.div_ceil(schedule.threads())) + 4 * quads,
        Sharing::Workgroup { .. } => {
            2 * (rows + 4 * quads)
                + 8 * (schedule.tile_rows() + 4 * schedule.tile_quads()) / schedule.threads()
        }
    };
    4 * rows * quads + loads
}
