//! What a target means for this compile: the variants to make, and the limits that they must keep.

use diffc_ir::{Graph, Op};
use diffc_passes::Limits;
use diffc_runtime::internal::{
    AdapterKind, Capabilities, Gpu, MAX_BINDING_SIZE, MAX_BUFFER_SIZE, PACKED_DOT,
};

use crate::kernels::Tuning;
use crate::{Error, Result, Target};

/// The most attention scores in one stage. Each 4 Mi of them take three dispatches in its plan.
const MAX_SCORES: u64 = 1 << 36;

#[derive(Debug)]
pub(crate) struct Platform {
    pub(crate) target: Target,
    /// One variant each, in order of preference.
    pub(crate) tunings: Vec<Tuning>,
    /// Whether a device of the target may have `dot4I8Packed`.
    pub(crate) offers_packed_dot: bool,
    pub(crate) offered: Capabilities,
    pub(crate) limits: Limits,
}

impl Platform {
    /// Every platform has the hardware variant, which needs no feature, for the loader to fall back on.
    pub(crate) fn new(target: Target) -> Result<Self> {
        if target == Target::Portable {
            let tunings = vec![Tuning::hardware(), Tuning::software()];
            return Ok(Self::offering(target, tunings, Capabilities::webgpu_default()));
        }
        let gpu = Gpu::open()?;
        let tunings = match (gpu.kind, gpu.capabilities.subgroup_size) {
            (AdapterKind::Software, Some(lanes)) => {
                vec![Tuning::software_subgroups(lanes), Tuning::hardware()]
            }
            (AdapterKind::Software, None) => vec![Tuning::software(), Tuning::hardware()],
            (AdapterKind::Hardware, _) => vec![Tuning::hardware()],
        };
        Ok(Self::offering(target, tunings, gpu.capabilities))
    }

    fn offering(target: Target, tunings: Vec<Tuning>, offered: Capabilities) -> Self {
        let binding_bytes = offered.limit(MAX_BINDING_SIZE).min(offered.limit(MAX_BUFFER_SIZE));
        let offers_packed_dot =
            target == Target::Portable || offered.features.iter().any(|own| own == PACKED_DOT);
        Self {
            target,
            tunings,
            offers_packed_dot,
            offered,
            limits: Limits { binding_bytes, ..Limits::default() },
        }
    }

    /// The tunings for a graph. Where it has integer sums, each is preceded by one with packed dot
    /// products, which the loader takes if it can.
    pub(super) fn variants(&self, graph: &Graph) -> Vec<Tuning> {
        let has_integers = graph.values().any(|value| matches!(graph[value].op, Op::IntContract(_)));
        let packed =
            |tuning: &Tuning| (has_integers && self.offers_packed_dot).then(|| tuning.with_packed_dot());
        self.tunings.iter().flat_map(|tuning| packed(tuning).into_iter().chain([tuning.clone()])).collect()
    }

    /// Refuses at once what no splitting can make fit.
    pub(crate) fn admit(&self, graph: &Graph) -> Result<()> {
        let count = |shape: &[usize]| shape.iter().map(|&extent| extent as u64).product::<u64>();
        let most = self.offered.limit(MAX_BINDING_SIZE);
        if let Some((name, value)) =
            graph.inputs().chain(graph.outputs()).find(|&(_, value)| 4 * count(graph.shape(value)) > most)
        {
            let bytes = 4 * count(graph.shape(value));
            return Err(
                self.too_large(graph, &format!("`{name}` takes {bytes} bytes, but one binding holds {most}"))
            );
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
