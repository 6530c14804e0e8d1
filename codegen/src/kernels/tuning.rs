//! A tuning holds every choice that the kernels of one variant make.
//!
//! There are two families. `hardware` stages its operands in workgroup memory, which suits a GPU.
//! `software` loads them straight from storage, which suits a CPU. A variant is a family and the optional
//! features that it uses, and is named after both:
//!
//! ```
//! # use diffc_codegen::{Features, Tuning};
//! let features = Features { subgroups: true, ..Features::default() };
//! assert_eq!(Tuning::hardware().using(features).name(), "hardware-subgroups");
//! ```

use std::collections::BTreeMap;

use diffc_ir::{Graph, Op, Pointwise};
use diffc_runtime::internal::{AdapterKind, PACKED_DOT, SHADER_F16, SUBGROUPS, matrices_feature};

use super::contraction::{Problem, Schedule, Sharing};
use super::cooperative::{Matrices, PARTS};
use super::cost::Costs;
use super::reduce::{Method, Team};
use super::{Choice, Shape};
use crate::Traits;

/// A GPU's [`Tuning::band_bytes`] and [`Tuning::transformed_bytes`] for a stage that has large activations.
const WIDE_BAND_BYTES: usize = 64 << 20;

const BAND_SCORES: usize = 1 << 22;
/// A stage with more attention scores than so many bands hold gets larger bands, which keeps its plan short.
const FEW_BANDS: u64 = 2048;
/// Those still fit WebGPU's default binding.
const MOST_BAND_SCORES: u64 = 1 << 25;

/// WebGPU's default limit on the threads of a workgroup.
const WIDE_TEAM: usize = 256;

/// When a convolution's weights are transformed for a faster algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transforming {
    /// Once, when the stage is loaded. They then take several times the memory that the pack does.
    AtLoad,
    /// Into scratch memory, just before each use.
    AsNeeded,
    Never,
}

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
    pub(crate) transforming: Transforming,
    /// The most that one convolution's transformed weights may take.
    pub(crate) transformed_bytes: usize,
    /// Whether it is a last resort, which gets a twin for what it may fail at. If its plan derives weights, the
    /// twin is lean. If its plan may overflow on a GPU, the twin is wide.
    pub(crate) has_twin: bool,
    /// In a stage that fits f16, activations of this size or more may be stored as f16. A wide twin has none.
    pub(crate) least_narrowed_bytes: Option<usize>,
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
    /// Products are f16.
    pub f16: bool,
    /// The side of the cooperative matrices. They need subgroups and f16.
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

fn halves(rows: usize, quads: usize, team: [usize; 2], depth: usize) -> Schedule {
    Schedule { rows, quads, team, sharing: Sharing::Halves { depth } }
}

impl Tuning {
    /// For GPUs. It needs nothing beyond WebGPU's defaults.
    pub fn hardware() -> Self {
        Self {
            family: "hardware".into(),
            kind: AdapterKind::Hardware,
            uses: Features::default(),
            transforming: Transforming::AsNeeded,
            transformed_bytes: 32 << 20,
            has_twin: true,
            least_narrowed_bytes: Some(4 << 20),
            winners: Winners::new(),
            schedules: vec![
                staged(8, 2, [16, 8], 4),
                staged(8, 2, [8, 8], 4),
                staged(4, 2, [8, 8], 4),
                staged(4, 1, [8, 8], 4),
                staged(4, 1, [4, 16], 4),
                staged(4, 1, [1, 32], 4),
                staged(4, 1, [32, 1], 4),
            ],
            alternatives: vec![
                staged(8, 2, [16, 16], 2),
                staged(8, 2, [16, 8], 3),
                staged(4, 2, [16, 8], 4),
                staged(4, 1, [16, 16], 4),
            ],
            reducers: 64,
            band_scores: BAND_SCORES,
            widest_tiled_head: 160,
            band_bytes: 16 << 20,
            costs: Costs::HARDWARE,
        }
    }

    /// For GPUs with `shader-f16`. Their products are f16, which many GPUs do two at a time.
    ///
    /// A thread has at most 32 sums, since each is held twice: in f16 for a run of terms, and in f32. Small
    /// activations stay f32, because f16 would save them nothing.
    pub(crate) fn half() -> Self {
        let mut tuning = Self::hardware().using(Features { f16: true, ..Features::default() });
        tuning.schedules.extend([
            halves(8, 1, [16, 16], 8),
            halves(8, 1, [8, 16], 8),
            halves(4, 1, [8, 16], 8),
            halves(4, 1, [8, 8], 8),
        ]);
        tuning.alternatives =
            vec![halves(8, 2, [16, 8], 8), halves(8, 2, [16, 16], 4), halves(8, 2, [8, 8], 8)];
        Self { least_narrowed_bytes: Some(64 << 10), ..tuning }
    }

    /// For GPUs with cooperative matrices of this side, whose subgroups have at most `lanes` threads. That is
    /// 32 or 64.
    pub(crate) fn on_matrices(side: usize, lanes: usize) -> Self {
        let mut tuning = Self::half();
        tuning.uses = Features { subgroups: true, matrices: Some(side), ..tuning.uses };
        // A subgroup holds at most 16 matrices of sums.
        for tile_rows in [128, 64] {
            if tile_rows <= 8 * side {
                tuning.schedules.push(Schedule::matrices(side, lanes, tile_rows));
            }
        }
        tuning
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
            transforming: Transforming::AtLoad,
            // A derived weight must fit one binding, and this is WebGPU's default limit on a binding.
            transformed_bytes: 128 << 20,
            costs: Costs::SOFTWARE,
            ..Self::hardware()
        }
    }

    /// The same tuning with other features, and without a twin.
    pub fn using(&self, uses: Features) -> Self {
        Self { uses, has_twin: false, ..self.clone() }
    }

    /// The same tuning without derived weights.
    pub(crate) fn lean(&self) -> Self {
        Self { transforming: Transforming::Never, ..self.using(self.uses) }
    }

    /// The same tuning with every activation in f32.
    pub(crate) fn wide(&self) -> Self {
        Self { least_narrowed_bytes: None, ..self.using(self.uses) }
    }

    pub(crate) fn with_packed_dot(&self) -> Self {
        self.using(Features { packed_dot: true, ..self.uses })
    }

    /// The same tuning for one graph, without the features that the graph has no use for. A tuning with f16
    /// products is for no stage whose activations may not fit.
    pub(crate) fn for_graph(&self, graph: &Graph, traits: Traits) -> Option<Self> {
        if self.uses.f16 && !traits.fits_f16 {
            return None;
        }
        let mut tuning = self.clone();
        tuning.uses.packed_dot &= graph.values().any(|value| matches!(graph[value].op, Op::IntContract(_)));
        if hides_nan(graph) {
            tuning.schedules.retain(|schedule| !schedule.takes_halves());
            tuning.alternatives.retain(|schedule| !schedule.takes_halves());
        }
        if tuning.kind == AdapterKind::Hardware && traits.has_large_activations {
            tuning.band_bytes = WIDE_BAND_BYTES;
            tuning.transformed_bytes = WIDE_BAND_BYTES;
        }
        let scores = attention_scores(graph) / FEW_BANDS;
        if scores > BAND_SCORES as u64 {
            tuning.band_scores = scores.min(MOST_BAND_SCORES) as usize;
        }
        Some(tuning)
    }

    /// The variant's name in an artifact.
    pub fn name(&self) -> String {
        let mut name = self.family.clone();
        // Matrices need subgroups and f16, so their name leaves those out.
        if let Some(side) = self.uses.matrices {
            name += &format!("-matrices{side}");
        } else if self.uses.f16 {
            name += "-half";
        } else if self.uses.subgroups {
            name += "-subgroups";
        }
        if self.uses.packed_dot {
            name += "-dot";
        }
        if self.transforming == Transforming::Never {
            name += "-lean";
        }
        if self.least_narrowed_bytes.is_none() {
            name += "-wide";
        }
        name
    }

    /// The names under which the first release had the variant that this one replaces.
    pub(crate) fn former_names(&self) -> Vec<String> {
        let former: &[&str] = match self.name().as_str() {
            "hardware" => &["hardware-lean"],
            "hardware-subgroups" => &["hardware-subgroups-f16", "hardware-f16"],
            "hardware-subgroups-dot" => &["hardware-subgroups-f16-dot"],
            "hardware-matrices8" | "hardware-matrices16" => &["hardware-matrices", "hardware-matrices-dot"],
            _ => &[],
        };
        former.iter().map(|&name| name.into()).collect()
    }

    /// Whether any of its products are f16.
    pub(crate) fn takes_halves(&self) -> bool {
        self.schedules.iter().any(|schedule| schedule.takes_halves())
    }

    /// The cooperative matrices that its schedules use, if any do.
    pub(super) fn matrices(&self) -> Option<Matrices> {
        for schedule in &self.schedules {
            if let Sharing::Matrices { side } = schedule.sharing {
                return Some(Matrices { side, lanes: schedule.threads() / PARTS });
            }
        }
        None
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

    /// The team for one of a few long reductions, each of `count` values. A GPU has threads to spare for those.
    pub(super) fn team_for(&self, count: usize) -> Team {
        let is_long = self.kind == AdapterKind::Hardware && count >= 4 * WIDE_TEAM;
        Team { threads: if is_long { WIDE_TEAM } else { self.reducers }, ..self.team() }
    }

    /// The team for one of many short reductions, each of `quads` quads. Threads beyond those would only wait.
    pub(super) fn team_within(&self, quads: usize) -> Team {
        const NARROW_TEAM: usize = 32;
        let is_short = self.kind == AdapterKind::Hardware && quads <= NARROW_TEAM;
        Team { threads: if is_short { NARROW_TEAM } else { self.reducers }, ..self.team() }
    }

    /// Whether a choice's schedule is one of this variant's.
    pub fn offers(&self, Choice { schedule, .. }: &Choice) -> bool {
        self.schedules.contains(schedule) || self.alternatives.contains(schedule)
    }

    /// The schedule with the least estimated time for a problem.
    pub(super) fn schedule(&self, problem: Problem, allows_halves: bool) -> Schedule {
        let allowed = self.schedules.iter().filter(|schedule| allows_halves || !schedule.takes_halves());
        let best = allowed.min_by_key(|&&schedule| self.costs.product(problem, schedule) as u64);
        *best.unwrap_or(&self.schedules[0])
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

/// How many scores all of a graph's attention has.
pub(crate) fn attention_scores(graph: &Graph) -> u64 {
    let mut scores: u64 = 0;
    for value in graph.values() {
        let node = &graph[value];
        if let Op::Attention { heads, .. } | Op::PartialAttention { heads, .. } = node.op {
            let shape = graph.shape(value);
            let rows = shape[0] as u64 * shape[1] as u64 * heads as u64;
            scores = scores.saturating_add(rows.saturating_mul(graph.shape(node.args[1])[1] as u64));
        }
    }
    scores
}

/// Whether a graph has a function that can turn NaN into a number. An overflow of f16 shows as NaN, so such a
/// graph could hide one, and nothing in it may be f16 but its weights.
pub(crate) fn hides_nan(graph: &Graph) -> bool {
    let hides = |function| matches!(function, Pointwise::Min | Pointwise::Max | Pointwise::Quantize);
    for value in graph.values() {
        let node = &graph[value];
        let is_hiding = matches!(node.op, Op::Pointwise(function) if hides(function));
        if is_hiding || node.epilogue.iter().any(|step| hides(step.function)) {
            return true;
        }
    }
    false
}
