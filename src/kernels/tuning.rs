//! The families of schedules, and the cost model that picks one for each contraction.

use diffc_runtime::internal::{AdapterKind, PACKED_DOT, SUBGROUPS};

use super::contraction::{Problem, Schedule, Sharing};

/// Every choice that kernels make for a kind of adapter.
#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    /// Names the variant in an artifact.
    pub(crate) name: String,
    pub(crate) kind: AdapterKind,
    /// The exact subgroup size that the schedules need, if they use subgroups.
    pub(crate) subgroup_size: Option<u32>,
    /// Whether integer sums use `dot4I8Packed`.
    pub(crate) packed_dot: bool,
    pub(super) schedules: Vec<Schedule>,
    /// The threads that share one reduction: a power of two.
    pub(super) team: usize,
    /// How many attention scores to hold at once, where a band of 64 queries allows.
    pub(super) band_scores: usize,
    /// With fewer threads than this, part of the device idles.
    pub(super) saturation: usize,
}

const BAND_SCORES: usize = 1 << 22;

impl Tuning {
    /// For GPUs. It needs nothing beyond WebGPU's defaults.
    pub(crate) fn hardware() -> Self {
        let staged =
            |rows, quads, team, depth| Schedule { rows, quads, team, sharing: Sharing::Workgroup { depth } };
        Self {
            name: "hardware".into(),
            kind: AdapterKind::Hardware,
            subgroup_size: None,
            packed_dot: false,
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
        let tiles = [(8, 4), (4, 4), (2, 8), (1, 8), (4, 2), (4, 1)];
        Self::direct("software", 8, &tiles.map(|(rows, quads)| (rows, quads, Sharing::None)))
    }

    /// For software adapters whose subgroups have exactly `lanes` threads.
    pub(crate) fn software_subgroups(lanes: u32) -> Self {
        let (broadcast, narrow) = (Sharing::Subgroup, Sharing::None);
        let tiles = [(4, 8, broadcast), (2, 8, broadcast), (1, 8, broadcast), (4, 2, narrow), (4, 1, narrow)];
        Self { subgroup_size: Some(lanes), ..Self::direct("software-subgroups", lanes as usize, &tiles) }
    }

    /// Tiles stop at 128 sums a thread. Twice that gains little, and Mesa 22.3 takes four times as
    /// long to compile it.
    fn direct(name: &'static str, lanes: usize, tiles: &[(usize, usize, Sharing)]) -> Self {
        let schedule = |&(rows, quads, sharing)| Schedule { rows, quads, team: [lanes, 1], sharing };
        Self {
            name: name.into(),
            kind: AdapterKind::Software,
            subgroup_size: None,
            packed_dot: false,
            schedules: tiles.iter().map(schedule).collect(),
            team: 8,
            band_scores: BAND_SCORES,
            saturation: 32,
        }
    }

    pub(crate) fn with_packed_dot(&self) -> Self {
        Self { name: format!("{}-dot", self.name), packed_dot: true, ..self.clone() }
    }

    /// The features of an adapter, and of its WGSL, that the kernels need.
    pub(crate) fn features(&self) -> Vec<String> {
        let uses = [(SUBGROUPS, self.subgroup_size.is_some()), (PACKED_DOT, self.packed_dot)];
        uses.into_iter().filter(|&(_, is_used)| is_used).map(|(feature, _)| feature.into()).collect()
    }

    /// The schedule of least estimated time, which counts the waste in ragged tiles and idle cores.
    pub(super) fn schedule(&self, problem: Problem) -> Schedule {
        let time = |schedule: &&Schedule| {
            let threads = schedule.workgroups(problem) * schedule.threads();
            threads.max(self.saturation) * thread_cost(**schedule)
        };
        *self.schedules.iter().min_by_key(time).unwrap_or(&self.schedules[0])
    }
}

/// What one thread spends on four terms, in multiply-adds of a quad.
fn thread_cost(schedule: Schedule) -> usize {
    const STORAGE_LOAD: usize = 8;
    const WORKGROUP_LOAD: usize = 2;
    const BROADCAST: usize = 1;
    let (Schedule { rows, quads, .. }, threads) = (schedule, schedule.threads());
    let loads = match schedule.sharing {
        Sharing::None => STORAGE_LOAD * (rows + 4 * quads),
        Sharing::Subgroup => STORAGE_LOAD * (rows + 4 * quads.div_ceil(threads)) + BROADCAST * 4 * quads,
        Sharing::Workgroup { .. } => {
            let staging = STORAGE_LOAD * (schedule.tile_rows() + 4 * schedule.tile_quads()) / threads;
            staging + WORKGROUP_LOAD * (rows + 4 * quads)
        }
    };
    4 * rows * quads + loads
}
