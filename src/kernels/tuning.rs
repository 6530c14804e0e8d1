//! The families of schedules, and the optional features that their variants use.

use std::collections::BTreeMap;

use diffc_ir::{DType, Graph, Op};
use diffc_runtime::internal::legacy::{DECODER, DENOISER, ENCODER};
use diffc_runtime::internal::{AdapterKind, PACKED_DOT, SHADER_F16, SUBGROUPS, matrices_feature};

use super::contraction::{Arithmetic, Problem, Schedule, Sharing};
use super::cost::Costs;
use super::reduce::{Method, Team};
use super::{Choice, Shape};

/// What was measured to be fastest, by shape.
pub(crate) type Winners = BTreeMap<String, Choice>;

/// Every choice that the kernels of one variant make.
#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    /// Starts the variant's name.
    pub(crate) family: String,
    pub(crate) kind: AdapterKind,
    pub(crate) uses: Features,
    /// Whether weights may be transformed when they are loaded, which takes more memory.
    pub(super) derives: bool,
    /// Whether a variant that derives none goes with it, for where memory is short.
    pub(crate) has_lean_twin: bool,
    /// A denoiser's activations of this size or more may be stored as f16.
    pub(crate) least_narrowed_bytes: usize,
    pub(crate) winners: Winners,
    /// Those that the estimates choose from.
    pub(super) schedules: Vec<Schedule>,
    /// Those that are used only where they were measured to be faster.
    pub(super) alternatives: Vec<Schedule>,
    /// The threads that share one reduction: a power of two.
    pub(super) reducers: usize,
    /// How many attention scores to hold at once, where a band of 64 queries allows.
    pub(super) band_scores: usize,
    /// Wider heads go through two products and their scores, whose traffic then counts for little.
    pub(super) widest_tiled_head: usize,
    /// The memory for a band of Winograd's tiles, or for the shares of a sum.
    pub(super) band_bytes: usize,
    pub(super) costs: Costs,
}

/// What a device may lack.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Features {
    pub(crate) subgroups: bool,
    /// The exact size that they must have.
    pub(crate) subgroup_size: Option<u32>,
    /// f16 weights are loaded and staged as they are.
    pub(crate) f16: bool,
    /// The side of the cooperative matrices. They need all of the above.
    pub(crate) matrices: Option<usize>,
    /// Integer sums use `dot4I8Packed`.
    pub(crate) packed_dot: bool,
}

impl Features {
    /// As an artifact lists them.
    pub(crate) fn names(self) -> Vec<String> {
        let uses = [(SUBGROUPS, self.subgroups), (SHADER_F16, self.f16), (PACKED_DOT, self.packed_dot)];
        let names = uses.into_iter().filter(|&(_, is_used)| is_used).map(|(feature, _)| feature.into());
        names.chain(self.matrices.map(matrices_feature)).collect()
    }
}

fn staged(rows: usize, quads: usize, team: [usize; 2], depth: usize) -> Schedule {
    Schedule { rows, quads, team, sharing: Sharing::Workgroup { depth } }
}

impl Tuning {
    /// For GPUs. It needs nothing beyond WebGPU's defaults.
    pub(crate) fn hardware() -> Self {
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
        let (broadcast, narrow) = (Sharing::Subgroup, Sharing::None);
        let tiles = [(4, 8, broadcast), (2, 8, broadcast), (1, 8, broadcast), (4, 2, narrow), (4, 1, narrow)];
        let uses = Features { subgroups: true, subgroup_size: Some(lanes), ..Features::default() };
        Self { uses, ..Self::direct(lanes as usize, &tiles) }
    }

    /// The same with subgroups only for reductions, and its broadcasts left to the tuner.
    pub(crate) fn without_broadcasts(self) -> Self {
        let alternatives =
            self.schedules.iter().copied().filter(|own| own.sharing == Sharing::Subgroup).collect();
        let schedules = Self::software()
            .schedules
            .into_iter()
            .map(|own| Schedule { team: [self.reducers, 1], ..own })
            .collect();
        Self { schedules, alternatives, ..self }
    }

    /// Tiles stop at 128 sums a thread. Twice that gains little, and Mesa 22.3 takes four times as
    /// long to compile it.
    fn direct(lanes: usize, tiles: &[(usize, usize, Sharing)]) -> Self {
        let schedule = |&(rows, quads, sharing)| Schedule { rows, quads, team: [lanes, 1], sharing };
        let schedules: Vec<Schedule> = tiles.iter().map(schedule).collect();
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

    /// The same for a device with more features.
    pub(crate) fn using(&self, uses: Features) -> Self {
        Self { uses, has_lean_twin: false, ..self.clone() }
    }

    /// The same without derived weights.
    pub(crate) fn lean(&self) -> Self {
        Self { derives: false, ..self.using(self.uses) }
    }

    pub(crate) fn with_packed_dot(&self) -> Self {
        self.using(Features { packed_dot: true, ..self.uses })
    }

    /// The same without the features that a graph has no use for. Cooperative matrices take f16, which
    /// only a denoiser's activations fit, so other graphs have no such variant.
    pub(crate) fn for_graph(&self, graph: &Graph) -> Option<Self> {
        let has_integers = graph.values().any(|value| matches!(graph[value].op, Op::IntContract(_)));
        let has_halves = graph.values().any(|value| graph.ty(value).dtype == DType::F16);
        let uses = Features {
            f16: self.uses.f16 && has_halves,
            packed_dot: self.uses.packed_dot && has_integers,
            ..self.uses
        };
        // An autoencoder's activations dwarf any band, and longer bands keep a GPU full.
        let has_room = self.kind == AdapterKind::Hardware && [ENCODER, DECODER].contains(&graph.stage());
        let band_bytes = if has_room { 64 << 20 } else { self.band_bytes };
        (uses.matrices.is_none() || uses.f16 && graph.stage() == DENOISER).then(|| Self {
            uses,
            band_bytes,
            ..self.clone()
        })
    }

    /// Names the variant in an artifact.
    pub(crate) fn name(&self) -> String {
        let Features { subgroups, f16, matrices, packed_dot, .. } = self.uses;
        let words = [
            (subgroups && matrices.is_none(), "-subgroups"),
            (f16 && matrices.is_none(), "-f16"),
            (matrices.is_some(), "-matrices"),
            (packed_dot, "-dot"),
            (!self.derives, "-lean"),
        ];
        words.iter().filter(|(is_used, _)| *is_used).fold(self.family.clone(), |name, (_, word)| name + word)
    }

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
        self.schedules
            .iter()
            .copied()
            .chain(self.matrices().filter(|_| problem.arithmetic == Arithmetic::HalfWeights))
    }

    /// Whether a choice's schedule is one of this variant's.
    pub(crate) fn offers(&self, Choice { schedule, .. }: &Choice) -> bool {
        self.schedules.contains(schedule)
            || self.alternatives.contains(schedule)
            || self.matrices() == Some(*schedule)
    }

    fn matrices(&self) -> Option<Schedule> {
        Some(Schedule::matrices(self.uses.matrices?, self.uses.subgroup_size? as usize))
    }

    /// The one of least estimated time.
    pub(super) fn schedule(&self, problem: Problem) -> Schedule {
        self.schedules(problem)
            .min_by_key(|&schedule| self.costs.product(problem, schedule) as u64)
            .unwrap_or(self.schedules[0])
    }

    /// How to compute a convolution: as was measured to be fastest, else as is estimated. A winner that
    /// is no candidate is never used, so no tuning file can make a kernel wrong.
    pub(crate) fn choose(&self, shape: &Shape) -> Choice {
        let candidates = shape.candidates(self);
        let winner = self.winners.get(&shape.to_string()).filter(|winner| candidates.contains(winner));
        *winner.unwrap_or(&candidates[0])
    }
}
