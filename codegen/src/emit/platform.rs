//! A platform says which variants a compile makes, and which limits those must keep.
//!
//! The portable platform keeps to WebGPU's default limits, and has variants for GPUs and for software
//! adapters, such as `hardware-half`, `hardware` and `software`. A native platform has the limits
//! and features of one adapter. Both have the variant `hardware`, which needs no feature, so that a loader
//! always has one to fall back on.

use diffc_ir::Graph;
use diffc_passes::Limits;
use diffc_runtime::internal::recipe::SamplerPorts;
use diffc_runtime::internal::{
    AdapterKind, Capabilities, Coefficients, FLOP_BUDGET, MAX_BINDING_SIZE, MAX_BUFFER_SIZE, PACKED_DOT,
    SHADER_F16, SUBGROUPS, matrices_feature,
};

use crate::kernels::{Features, Tuning, Winners, attention_scores};
use crate::{Error, Limit, Program, Result, Traits};

/// The most attention scores in one stage. Each band of them may take three dispatches in its plan.
const MAX_SCORES: u64 = 1 << 38;

/// The sides of cooperative matrices, each with the widest subgroup of the GPUs that have it. AMD's have 16 and
/// Apple's have 8.
const MATRICES: [(usize, usize); 2] = [(16, 64), (8, 32)];

/// The subgroups of NVIDIA's and Apple's GPUs.
const NARROW_LANES: u32 = 32;

/// The devices that an artifact is for.
#[derive(Clone, Debug)]
pub struct Platform {
    /// The target's name: `portable` or `native`.
    pub target: &'static str,
    /// Each gives one variant. They are in order of preference.
    pub tunings: Vec<Tuning>,
    pub(crate) offered: Capabilities,
    pub(crate) limits: Limits,
}

/// What a native platform needs to know about its adapter.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// Whether it is a GPU or a CPU.
    pub kind: AdapterKind,
    /// Its features and limits.
    pub capabilities: Capabilities,
    /// Whether a software adapter loads a value only once when all lanes of a subgroup ask for it. Plain
    /// loads of weights are then faster than broadcasts.
    pub merges_equal_loads: bool,
}

impl Platform {
    /// For any WebGPU device.
    pub fn portable() -> Self {
        let hardware = Tuning::hardware();
        let software = Tuning::software();
        let features = Features { subgroups: true, packed_dot: true, ..Features::default() };
        let mut tunings = Vec::from(MATRICES.map(|(side, lanes)| Tuning::on_matrices(side, lanes)));
        tunings.extend([
            Tuning::half(),
            hardware.using(features),
            hardware.with_packed_dot(),
            hardware,
            software.with_packed_dot(),
            software,
        ]);
        Self::new("portable", tunings, Capabilities::webgpu_default())
    }

    /// For one adapter.
    pub fn native(adapter: Adapter) -> Self {
        Self::new("native", native_tunings(&adapter), adapter.capabilities)
    }

    fn new(target: &'static str, tunings: Vec<Tuning>, offered: Capabilities) -> Self {
        let binding_bytes = offered.limit(MAX_BINDING_SIZE).min(offered.limit(MAX_BUFFER_SIZE));
        let limits = Limits { binding_bytes, flops: FLOP_BUDGET, ..Limits::default() };
        Self { target, tunings, offered, limits }
    }

    /// The same limits with other variants.
    pub fn with_tunings(&self, tunings: Vec<Tuning>) -> Self {
        Self { tunings, ..self.clone() }
    }

    /// The tunings for an optimised graph. Where several differ only in features that the graph does not
    /// use, the first of them is kept.
    pub fn variants(&self, graph: &Graph, traits: Traits) -> Vec<Tuning> {
        let mut variants: Vec<Tuning> = Vec::new();
        for tuning in &self.tunings {
            let Some(tuning) = tuning.for_graph(graph, traits) else { continue };
            match variants.iter_mut().find(|earlier| earlier.name() == tuning.name()) {
                Some(earlier) => earlier.has_twin |= tuning.has_twin,
                None => variants.push(tuning),
            }
        }
        // Where the graph allows no f16 products, a variant that is named for them has nothing to offer.
        variants.sort_by_key(|tuning| tuning.uses.f16 && !tuning.takes_halves());
        variants
    }

    /// Gives the tuner's winners to the variants for one kind of adapter.
    pub fn adopt(&mut self, kind: AdapterKind, winners: &Winners) {
        for tuning in &mut self.tunings {
            if tuning.kind == kind {
                tuning.winners.clone_from(winners);
            }
        }
    }

    /// Fails if no splitting can make the program fit. This is quick, so callers ask before any other work.
    pub fn admit(&self, program: &Program) -> Result<(), Error> {
        for stage in &program.stages {
            for instance in &stage.instances {
                self.admit_graph(&instance.graph, stage.sampler.as_ref())?;
            }
        }
        Ok(())
    }

    fn admit_graph(&self, graph: &Graph, sampler: Option<&SamplerPorts>) -> Result<()> {
        let binding_bytes = self.limits.binding_bytes;
        for (name, value) in graph.inputs().chain(graph.outputs()) {
            let bytes = 4 * elements(graph.shape(value));
            self.check(graph, Limit::PortBytes(name.into()), bytes, binding_bytes)?;
        }
        for (name, value) in graph.outputs() {
            if sampler.is_some_and(|ports| ports.prediction == name) {
                let state_bytes = 4 * elements(&graph.shape(value)[1..]);
                let history_bytes = Coefficients::SLOTS as u64 * state_bytes;
                self.check(graph, Limit::HistoryBytes, history_bytes, binding_bytes)?;
            }
        }
        self.check(graph, Limit::AttentionScores, attention_scores(graph), MAX_SCORES)
    }

    /// Fails if a graph needs more of something than is allowed.
    pub(super) fn check(&self, graph: &Graph, limit: Limit, needed: u64, allowed: u64) -> Result<()> {
        if needed <= allowed {
            return Ok(());
        }
        Err(Error::TooLarge { stage: graph.stage().into(), target: self.target, limit, needed, allowed })
    }
}

fn elements(shape: &[usize]) -> u64 {
    shape.iter().map(|&extent| extent as u64).product()
}

fn native_tunings(adapter: &Adapter) -> Vec<Tuning> {
    let capabilities = &adapter.capabilities;
    let has = |feature: &str| capabilities.features.iter().any(|offered| offered == feature);
    let features = Features { subgroups: has(SUBGROUPS), packed_dot: has(PACKED_DOT), ..Features::default() };

    let mut in_f16 = Vec::new();
    if has(SHADER_F16) {
        for (side, widest) in MATRICES {
            if features.subgroups && has(&matrices_feature(side)) {
                let is_narrow = capabilities.subgroup_size.is_some_and(|lanes| lanes <= NARROW_LANES);
                in_f16
                    .push(Tuning::on_matrices(side, if is_narrow { NARROW_LANES as usize } else { widest }));
                break;
            }
        }
        in_f16.push(Tuning::half());
    }

    let hardware = Tuning::hardware();
    match adapter.kind {
        AdapterKind::Hardware => [in_f16, vec![hardware.using(features), hardware]].concat(),
        AdapterKind::Software => {
            let software = software_tuning(adapter);
            let with_dot = software.using(Features { packed_dot: features.packed_dot, ..software.uses });
            [vec![with_dot, software], in_f16, vec![hardware]].concat()
        }
    }
}

fn software_tuning(adapter: &Adapter) -> Tuning {
    let Some(lanes) = adapter.capabilities.subgroup_size else { return Tuning::software() };
    let tuning = Tuning::software_subgroups(lanes);
    if adapter.merges_equal_loads { tuning.without_broadcasts() } else { tuning }
}
