//! A tuning holds every choice that the kernels of one variant make.
//!
//! There are two families. `hardware` stages its operands in workgroup memory, which suits a GPU.
//! `software` loads them straight from storage, which suits a CPU. A variant is a family and the optional
//! features that it uses, and is named after both:
//!
//! ```
//! # use diffc_codegen::{Features, Tuning};
//! let features = Features { subgroups: true, f16: true, ..Features::default() };
//! assert_eq!(Tuning::hardware().using(features).name(), "hardware-subgroups-f16");
//! ```

use std::collections::BTreeMap;

use diffc_ir::{DType, Graph, Op};
use diffc_runtime::internal::{AdapterKind, PACKED_DOT, SHADER_F16, SUBGROUPS, matrices_feature};

use super::contraction::{Arithmetic, Problem, Schedule, Sharing};
use super::cost::Costs;
use super::reduce::{Method, Team};
use super::{Choice, Shape};
use crate::Traits;

/// A GPU's [`Tuning::band_bytes`] for a stage that has large activations.
const WIDE_BAND_BYTES: usize = 64 << 20;

/// The choices that were measured to be fastest, by the names of their shapes.
pub type Winners = BTreeMap<String, Choice>;

/// Every choice that the kernels of one variant make.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// The start of the variant's name.
    pub family: String,
    /// The kind of adapter that it suits.
    pub kind: AdapterKind,
    /// The optional features that its shaders use.
    pub uses: Features,
    /// The tuner's choices, which come before the estimates.
    pub winners: Winners,
    /// Whether weights may be transformed when they are loaded, which takes more memory.
    pub(crate) derives: bool,
    /// Whether a plan that derives weights gets a twin that derives none, for devices short of memory.
    pub(crate) has_lean_twin: bool,
    /// In a stage that fits f16, activations of this size or more may be stored as f16.
    pub(crate) least_narrowed_bytes: usize,
    /// The schedules that the estimates choose from.
    pub(crate) schedules: Vec<Schedule>,
    /// Further schedules, which are used only where they were measured to be faster.
    pub(crate) alternatives: Vec<Schedule>,
    /// How many threads share one reduction. It is a power of two.
    pub(crate) reducers: usize,
    /// How many attention scores to hold at once. A band has at least 64 queries, so it may hold more.
    pub(crate) band_scores: usize,
    /// The widest head that tiled attention takes. A wider head stores its scores, which then cost little
    /// beside its two products.
    pub(crate) widest_tiled_head: usize,
    /// The scratch memory for a band of Winograd's tiles, or for the shares of a sum.
    pub(crate) band_bytes: usize,
    pub(crate) costs: Costs,
}

/// The optional features of a device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    /// Reductions or broadcasts use subgroup operations.
    pub subgroups: bool,
    /// The exact size that subgroups must have.
    pub subgroup_size: Option<u32>,
    /// f16 weights are loaded and staged as they are.
    pub f16: bool,
    /// The side of the cooperative matrices. They need all of the above.
    pub matrices: Option<usize>,
    /// Integer sums use `dot4I8Packed`.
    pub packed_dot: bool,
}

impl Features {
    /// The features' names, as an artifact lists them.
    pub fn names(self) -> Vec<String> {
        let mut names = Vec::new();
        for (name, is_used) in
            [(SUBGROUPS, self.subgroups), (SHADER_F16, self.f16), (PACKED_DOT, self.packed_dot)]
        {
            if is_used {
                names.push(name.into());
            }
        }
        if let Some(side) = self.matrices {
            names.push(matrices_feature(side));
        }
        names
    }
}

fn staged(rows: usize, quads: usize, team: [usize; 2], depth: usize) -> Schedule {
    Schedule { rows, quads, team, sharing: Sharing::Workgroup { depth } }
}

impl Tuning {
    /// For GPUs. It needs nothing beyond WebGPU's defaults.
    pub fn hardware() -> Self {
        Self {
            family: "hardware".into(),
            kind: AdapterKind::Hardware,
            uses: Features::default(),
            derives: true,
            has_lean_twin: true,
            least_narrowed_bytes: 4 << 20,
            winners: Winners::new(),
            schedules: vec![
                staged(8, 2, [8, 8], 4),
                staged(4, 1, [8, 8], 4),
                staged(2, 1, [8, 8], 4),
                staged(1, 1, [64, 1], 4),
            ],
            alternatives: vec![
                staged(8, 2, [16, 16], 2),
                staged(8, 2, [16, 8], 3),
                staged(4, 2, [16, 8], 4),
                staged(4, 1, [16, 16], 4),
            ],
            reducers: 64,
            band_scores: 1 << 22,
            widest_tiled_head: 160,
            band_bytes: 16 << 20,
            costs: Costs::HARDWARE,
        }
    }

    /// For software adapters. It needs nothing beyond WebGPU's defaults.
    pub(crate) fn software() -> Self {
        let tiles = [(4, 4), (2, 4), (1, 8), (4, 2), (4, 1)];
        Self::direct(8, &tiles.map(|(rows, quads)| (rows, quads, Sharing::None)))
    }

    /// For software adapters whose subgroups have exactly `lanes` threads.
    pub(crate) fn software_subgroups(lanes: u32) -> Self {
        let tiles = [
            (4, 8, Sharing::Subgroup),
            (2, 8, Sharing::Subgroup),
            (1, 8, Sharing::Subgroup),
            (4, 2, Sharing::None),
            (4, 1, Sharing::None),
        ];
        let uses = Features { subgroups: true, subgroup_size: Some(lanes), ..Features::default() };
        Self { uses, ..Self::direct(lanes as usize, &tiles) }
    }

    /// The same tuning with subgroups only in its reductions. The schedules that broadcast become
    /// alternatives, which the tuner may still pick.
    pub(crate) fn without_broadcasts(self) -> Self {
        let mut alternatives = self.schedules.clone();
        alternatives.retain(|schedule| schedule.sharing == Sharing::Subgroup);
        let mut schedules = Self::software().schedules;
        for schedule in &mut schedules {
            schedule.team = [self.reducers, 1];
        }
        Self { schedules, alternatives, ..self }
    }

    /// A software tuning whose tiles have these rows, quads and sharing.
    ///
    /// No tile has more than 128 sums in a thread. Twice as many gain little, and Mesa 22.3 takes four times
    /// as long to compile them.
    fn direct(lanes: usize, tiles: &[(usize, usize, Sharing)]) -> Self {
        let mut schedules = Vec::new();
        for &(rows, quads, sharing) in tiles {
            schedules.push(Schedule { rows, quads, team: [lanes, 1], sharing });
        }
        Self {
            family: "software".into(),
            kind: AdapterKind::Software,
            alternatives: vec![Schedule { rows: 2 * schedules[0].rows, ..schedules[0] }],
            schedules,
            reducers: lanes,
            widest_tiled_head: 0,
            band_bytes: 8 << 20,
            costs: Costs::SOFTWARE,
            ..Self::hardware()
        }
    }

    /// The same tuning with other features, and without a lean twin.
    pub fn using(&self, uses: Features) -> Self {
        Self { uses, has_lean_twin: false, ..self.clone() }
    }

    /// The same tuning without derived weights.
    pub(crate) fn lean(&self) -> Self {
        Self { derives: false, ..self.using(self.uses) }
    }

    pub(crate) fn with_packed_dot(&self) -> Self {
        self.using(Features { packed_dot: true, ..self.uses })
    }

    /// The same tuning for one graph, without the features that the graph has no use for.
    ///
    /// Cooperative matrices multiply f16 by f16. So their tuning is for no graph whose weights are all wider,
    /// or whose activations may not fit.
    pub(crate) fn for_graph(&self, graph: &Graph, traits: Traits) -> Option<Self> {
        let mut tuning = self.clone();
        tuning.uses.f16 &= graph.values().any(|value| graph.ty(value).dtype == DType::F16);
        tuning.uses.packed_dot &= graph.values().any(|value| matches!(graph[value].op, Op::IntContract(_)));
        if tuning.uses.matrices.is_some() && !(tuning.uses.f16 && traits.fits_f16) {
            return None;
        }
        if tuning.kind == AdapterKind::Hardware && traits.has_large_activations {
            tuning.band_bytes = WIDE_BAND_BYTES;
        }
        Some(tuning)
    }

    /// The variant's name in an artifact.
    pub fn name(&self) -> String {
        let mut name = self.family.clone();
        if self.uses.matrices.is_some() {
            // Matrices need subgroups and f16, so the name leaves those out.
            name += "-matrices";
        } else {
            if self.uses.subgroups {
                name += "-subgroups";
            }
            if self.uses.f16 {
                name += "-f16";
            }
        }
        if self.uses.packed_dot {
            name += "-dot";
        }
        if !self.derives {
            name += "-lean";
        }
        name
    }

    /// The threads that share a reduction, and how they share it.
    pub(super) fn team(&self) -> Team {
        let method = match self.uses.subgroup_size {
            Some(lanes) if lanes as usize == self.reducers => Method::OneSubgroup,
            _ if self.uses.subgroups => Method::Subgroups,
            _ => Method::Tree,
        };
        Team { threads: self.reducers, method }
    }

    /// The schedules that the estimates choose from for a problem.
    pub(super) fn schedules(&self, problem: Problem) -> impl Iterator<Item = Schedule> {
        let matrices = if problem.arithmetic == Arithmetic::HalfWeights { self.matrices() } else { None };
        self.schedules.iter().copied().chain(matrices)
    }

    /// Whether a choice's schedule is one of this variant's.
    pub fn offers(&self, Choice { schedule, .. }: &Choice) -> bool {
        self.schedules.contains(schedule)
            || self.alternatives.contains(schedule)
            || self.matrices() == Some(*schedule)
    }

    fn matrices(&self) -> Option<Schedule> {
        Some(Schedule::matrices(self.uses.matrices?, self.uses.subgroup_size? as usize))
    }

    /// The schedule with the least estimated time for a problem.
    pub(super) fn schedule(&self, problem: Problem) -> Schedule {
        self.schedules(problem)
            .min_by_key(|&schedule| self.costs.product(problem, schedule) as u64)
            .unwrap_or(self.schedules[0])
    }

    /// How to compute a contraction: by the tuner's winner if there is one, and else by the best estimate.
    ///
    /// A winner that is not among the shape's candidates is ignored, so no tuning file can make a kernel wrong.
    pub fn choose(&self, shape: &Shape) -> Choice {
        let candidates = shape.candidates(self);
        match self.winners.get(&shape.to_string()) {
            Some(winner) if candidates.contains(winner) => *winner,
            _ => candidates[0],
        }
    }
}
