//! What a target means for this compile: the variants to make, and the limits that they must keep.

use diffc_ir::{Graph, Op};
use diffc_passes::Limits;
use diffc_runtime::internal::legacy::SAMPLE;
use diffc_runtime::internal::{
    AdapterKind, Capabilities, Coefficients, FLOP_BUDGET, Gpu, MAX_BINDING_SIZE, MAX_BUFFER_SIZE,
    MAX_WORKGROUP_BYTES, PACKED_DOT, SHADER_F16, SUBGROUPS, matrices_feature,
};

use crate::kernels::{Choice, Features, Tuning, Winners};
use crate::models::can_paint;
use crate::{Error, Result, Target};

/// The most attention scores in one stage. Each 4 Mi of them take three dispatches in its plan.
const MAX_SCORES: u64 = 1 << 36;

/// What the largest tile of cooperative matrices stages.
const MATRICES_WORKGROUP_BYTES: u64 = 24 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Platform {
    pub(crate) target: Target,
    /// One variant each, in order of preference.
    pub(crate) tunings: Vec<Tuning>,
    pub(crate) offered: Capabilities,
    pub(crate) limits: Limits,
}

impl Platform {
    /// Every platform has the hardware variant, which needs no feature, for the loader to fall back on.
    pub(crate) fn new(target: Target) -> Result<Self> {
        let (hardware, software) = (Tuning::hardware(), Tuning::software());
        let (tunings, offered) = if target == Target::Portable {
            let all = hardware.using(Features {
                subgroups: true,
                f16: true,
                packed_dot: true,
                ..Features::default()
            });
            (
                vec![all, hardware.with_packed_dot(), hardware, software.with_packed_dot(), software],
                Capabilities::webgpu_default(),
            )
        } else {
            let gpu = Gpu::open(true)?;
            (native_tunings(&gpu), gpu.capabilities)
        };
        let binding_bytes = offered.limit(MAX_BINDING_SIZE).min(offered.limit(MAX_BUFFER_SIZE));
        Ok(Self {
            target,
            tunings,
            offered,
            limits: Limits { binding_bytes, flops: FLOP_BUDGET, ..Limits::default() },
        })
    }

    /// The tunings for a graph. Of those that it cannot tell apart, the first stands for all.
    pub(crate) fn variants(&self, graph: &Graph) -> Vec<Tuning> {
        let mut variants: Vec<Tuning> = Vec::new();
        for tuning in self.tunings.iter().filter_map(|tuning| tuning.for_graph(graph)) {
            match variants.iter_mut().find(|earlier| earlier.name() == tuning.name()) {
                Some(earlier) => earlier.has_lean_twin |= tuning.has_lean_twin,
                None => variants.push(tuning),
            }
        }
        variants
    }

    /// Gives the variants for one kind of adapter what was measured on it. Cooperative matrices are not
    /// faster on every GPU, so their variant comes first only once they have won.
    pub(crate) fn adopt(&mut self, kind: AdapterKind, winners: &Winners) {
        self.tunings
            .iter_mut()
            .filter(|tuning| tuning.kind == kind)
            .for_each(|tuning| tuning.winners.clone_from(winners));
        if winners.values().any(Choice::uses_matrices) {
            self.tunings.sort_by_key(|tuning| tuning.uses.matrices.is_none());
        }
    }

    /// Refuses at once what no splitting can make fit.
    pub(crate) fn admit(&self, graph: &Graph) -> Result<()> {
        let count = |shape: &[usize]| shape.iter().map(|&extent| extent as u64).product::<u64>();
        let most = self.limits.binding_bytes;
        for (name, value) in graph.inputs().chain(graph.outputs()) {
            let bytes = 4 * count(graph.shape(value));
            if bytes > most {
                let problem = format!("`{name}` takes {bytes} bytes, but one binding holds {most}");
                return Err(self.too_large(graph, &problem));
            }
            let copies = Coefficients::SLOTS as u64;
            if name == SAMPLE && copies * bytes > most && can_paint(graph) {
                let problem = format!(
                    "the {copies} samples that samplers keep take {} bytes, but one binding holds {most}",
                    copies * bytes
                );
                return Err(self.too_large(graph, &problem));
            }
        }
        let scores = graph.values().fold(0u64, |total, value| match graph[value].op {
            Op::Attention { heads, .. } | Op::PartialAttention { heads, .. } => {
                let rows = count(&graph.shape(value)[..2]) * heads as u64;
                total.saturating_add(rows.saturating_mul(graph.shape(graph[value].args[1])[1] as u64))
            }
            _ => total,
        });
        if scores > MAX_SCORES {
            return Err(self.too_large(
                graph,
                &format!("its attention has {scores} scores, and the limit is {MAX_SCORES}"),
            ));
        }
        Ok(())
    }

    pub(super) fn too_large(&self, graph: &Graph, problem: &str) -> Error {
        let (stage, target) = (graph.stage(), self.target.name());
        Error::TooLarge(format!(
            "stage `{stage}` is too large for the {target} target at this size: {problem}. Use a smaller --size"
        ))
    }
}

fn native_tunings(Gpu { kind, capabilities, description, .. }: &Gpu) -> Vec<Tuning> {
    let (hardware, has) =
        (Tuning::hardware(), |feature: &str| capabilities.features.iter().any(|own| own == feature));
    let uses = Features {
        subgroups: has(SUBGROUPS),
        f16: has(SHADER_F16),
        packed_dot: has(PACKED_DOT),
        ..Features::default()
    };
    let mut tunings = match (kind, capabilities.subgroup_size) {
        (AdapterKind::Hardware, _) => vec![hardware.using(uses), hardware.clone()],
        (AdapterKind::Software, lanes) => {
            let mut own = lanes.map_or_else(Tuning::software, Tuning::software_subgroups);
            if lanes.is_some() && loads_once_for_all_lanes(description) {
                own = own.without_broadcasts();
            }
            vec![
                own.using(Features { packed_dot: uses.packed_dot, ..own.uses }),
                own,
                hardware.using(Features::default()),
            ]
        }
    };
    let has_room = capabilities.limit(MAX_WORKGROUP_BYTES) >= MATRICES_WORKGROUP_BYTES;
    if let Some(lanes @ ..=64) = capabilities.subgroup_size.filter(|_| uses.f16 && has_room)
        && let Some(side) = [16, 8].into_iter().find(|&side| has(&matrices_feature(side)))
    {
        tunings.push(hardware.using(Features { matrices: Some(side), subgroup_size: Some(lanes), ..uses }));
    }
    tunings
}

/// Mesa 26 does, which makes plain loads of weights 10% faster than broadcasts. Mesa 22 does not, and
/// there they take several times as long.
fn loads_once_for_all_lanes(description: &str) -> bool {
    let major = description
        .split_once("Mesa ")
        .and_then(|(_, version)| version.split('.').next()?.parse::<u32>().ok());
    major.is_some_and(|major| major >= 26)
}
