//! WGSL generation: a node, views of its operands and a [`Tuning`] in, dispatches out.
//!
//! Shapes and strides are constants in the text. Layer names never are, so equal layers get equal
//! text and share a pipeline, and no user's text reaches a shader.

mod access;
mod arithmetic;
mod attention;
mod contraction;
mod convolution;
mod cost;
mod epilogue;
mod group_norm;
mod layer_norm;
mod lookup;
mod magnitudes;
mod map;
mod matrix;
mod reduce;
mod sampler;
mod shader;
mod timestep;
mod tuning;
mod view;

use diffc_ir::{DType, Graph, Node, Op, Pointwise, Value};

#[cfg(test)]
pub(crate) use self::contraction::{Schedule, Sharing};
pub(crate) use self::convolution::Algorithm;
use self::convolution::Convolution;
pub use self::convolution::{Choice, Shape};
use self::epilogue::Epilogue;
pub(crate) use self::map::copy;
pub(crate) use self::matrix::BlockedMatrix;
pub(crate) use self::sampler::{SamplerViews, sampler_update};
pub(crate) use self::shader::{Access, Binding, LOOP_BUDGET, Launch};
pub use self::tuning::{Features, Tuning, Winners};
pub(crate) use self::view::{Memory, View};
use crate::Result;

/// Where kernels get temporary memory and send their dispatches.
pub(crate) trait Queue {
    fn scratch(&mut self, shape: &[usize]) -> View;
    fn launch(&mut self, launch: Launch) -> Result<()>;
    /// A weight in another layout, which `make` writes once, when the stage is loaded.
    fn derive(
        &mut self,
        source: &View,
        layout: &str,
        shape: &[usize],
        make: &dyn Fn(&View) -> Launch,
    ) -> Result<View>;
}

/// A node, and views of its operands in the order of [`Node::operands`].
pub(crate) struct Operands<'a> {
    pub(crate) node: &'a Node,
    pub(crate) views: Vec<View>,
    /// Where the first operand is an input that may be short, and is then padded with zeros: its length.
    pub(crate) length: Option<View>,
}

impl Operands<'_> {
    /// The arguments' views, and the epilogue.
    fn split(&self) -> (&[View], Epilogue) {
        let steps = self.node.epilogue.iter().filter(|step| step.operand.is_some()).count();
        let (args, step_operands) = self.views.split_at(self.views.len() - steps);
        (args, Epilogue::new(&self.node.epilogue, step_operands))
    }
}

/// The norm that a node's kernel applies as it reads its source, so that its result is never stored.
pub(crate) fn absorbed_source(graph: &Graph, value: Value, tuning: &Tuning) -> Option<Value> {
    let (&[source], shape) = (graph[value].sources(), Shape::of(graph, value)?) else { return None };
    let norm = &graph[source];
    let is_plain_norm =
        norm.op == Op::ApplyNorm && norm.epilogue.iter().all(|step| step.function == Pointwise::Silu);
    let is_private = graph.is_used_once(source) && norm.hoisted == graph[value].hoisted;
    (is_plain_norm && is_private && matches!(tuning.choose(&shape).algorithm, Algorithm::Winograd { .. }))
        .then_some(source)
}

/// Queues the dispatches that compute a node into `output`. With an [`absorbed_source`], the node
/// has no view of that.
pub(crate) fn compute(
    operands: &Operands<'_>,
    absorbed: Option<&Operands<'_>>,
    output: &View,
    tuning: &Tuning,
    queue: &mut dyn Queue,
) -> Result<()> {
    let (node, (args, epilogue)) = (operands.node, operands.split());
    match &node.op {
        &(Op::Contract(window) | Op::IntContract(window)) => {
            let (sources, weights) = args.split_at(args.len() + node.sources().len() - node.args.len());
            let (sources, norm) = match absorbed.map(Operands::split) {
                Some(([sources @ .., coefficients], steps)) => (sources, Some((coefficients, steps))),
                _ => (sources, None),
            };
            Convolution { sources, norm, weights, length: operands.length.as_ref(), window, epilogue, output }
                .compute(tuning, queue)
        }
        Op::Magnitudes => queue.launch(magnitudes::magnitudes(&args[0], output, tuning.team())),
        &Op::Moments { chunk } => queue.launch(group_norm::moments(args, chunk, output)),
        &Op::MergeMoments { groups, eps } => {
            queue.launch(group_norm::merge(args, groups, eps, output, tuning.team()))
        }
        Op::ApplyNorm => queue.launch(group_norm::apply(args, &epilogue, output)),
        &Op::LayerNorm { eps } => {
            queue.launch(layer_norm::layer_norm(args, eps, &epilogue, output, tuning.team()))
        }
        &Op::Gather { first } => queue.launch(lookup::gather(&args[0], &args[1], first, &epilogue, output)),
        Op::ArgMax => queue.launch(lookup::argmax(&args[0], output)),
        &(Op::Attention { heads, scale, .. } | Op::PartialAttention { heads, scale }) => {
            let causal = matches!(node.op, Op::Attention { causal: true, .. });
            attention::attention(args, (heads, scale, causal), &epilogue, output, tuning, queue)
        }
        &Op::TimestepEmbedding { cos_first, shift, .. } => {
            queue.launch(timestep::embedding(&args[0], cos_first, shift, output))
        }
        &Op::Pointwise(function) => {
            queue.launch(map::pointwise(&args[0], &epilogue.after(function, args.get(1)), output))
        }
        Op::Pad { before, .. } => {
            queue.launch(map::zeros(output))?;
            let interior = (0..before.len())
                .fold(output.clone(), |view, axis| view.slice(axis, before[axis], args[0].shape[axis]));
            queue.launch(copy("pad", &args[0], &interior))
        }
        Op::Upsample { factors } => {
            let repeated = args[0].repeat(factors);
            queue.launch(copy("upsample", &repeated, &View::dense(output.memory, &repeated.shape)))
        }
        &Op::Concat { axis } => {
            let mut start = 0;
            args.iter().try_for_each(|part| {
                let range = output.slice(axis, start, part.shape[axis]);
                start += part.shape[axis];
                queue.launch(copy("concat", part, &range))
            })
        }
        Op::Transpose { perm } => queue.launch(copy("transpose", &args[0].transpose(perm), output)),
        Op::Reshape { .. } => {
            let dense = if output.dtype == DType::I8 { View::bytes } else { View::dense };
            queue.launch(copy("reshape", &args[0], &dense(output.memory, &args[0].shape)))
        }
        Op::Input { .. } | Op::Weight(_) | Op::Slice { .. } => {
            unreachable!("inputs, weights and slices are views")
        }
        Op::Conv2d { .. } | Op::Linear | Op::GroupNorm { .. } | Op::Normalize { .. } => {
            unreachable!("`channels-last` and `split` always run")
        }
    }
}
