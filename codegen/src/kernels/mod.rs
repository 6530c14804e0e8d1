//! The kernels write the WGSL for one node of an optimised graph.
//!
//! [`compute`] takes a node, a [`View`] of each operand and of the result, and a [`Tuning`]. It sends
//! dispatches to a [`Queue`], which also lends it scratch memory. Each family of kernels has a module, and
//! the simplest kernel is written like this:
//!
//! ```text
//! let mut shader = Shader::new(name, "Doubles each element.");
//! let value = Bound::quads(&mut shader, "input", input, Access::Read).quad("row", "quad");
//! epilogue.write(&mut shader, output);
//! shader.quad_entry(output);
//! wgsl!(shader, "finish(row, quad, 2.0 * {value});");
//! queue.launch(shader.finish())
//! ```
//!
//! Shapes and strides are written into the code, as the holes that `template` describes. A layer's name
//! never is. So equal layers give equal kernels, and no text of the user's reaches a shader.

mod access;
mod arithmetic;
mod attention;
mod contraction;
mod convolution;
mod cooperative;
mod cost;
mod epilogue;
mod group_norm;
mod lookup;
mod magnitudes;
mod map;
mod matrix;
mod planes;
mod reduce;
mod rotary;
mod row_norm;
mod sampler;
mod shader;
mod template;
mod timestep;
mod trial;
mod tuning;
mod view;

use diffc_ir::{DType, Graph, MAX_OPERANDS, Node, Op, Pointwise, Role, Value};

pub(crate) use self::access::{NARROW, WIDEN};
#[cfg(test)]
pub(crate) use self::contraction::{Schedule, Sharing};
pub(crate) use self::convolution::Algorithm;
use self::convolution::Convolution;
pub use self::convolution::{Choice, Shape};
use self::epilogue::Epilogue;
pub(crate) use self::lookup::table_row_bytes;
pub(crate) use self::map::copy;
pub(crate) use self::matrix::BlockedMatrix;
pub(crate) use self::planes::interleave;
pub(crate) use self::sampler::{SamplerViews, sampler_update};
pub(crate) use self::shader::{Access, Binding, Kernel, LOOP_BUDGET, Launch};
pub(crate) use self::template::{Gap, Hole, HoleKind};
#[cfg(test)]
pub(crate) use self::template::{Template, loop_bound, offset, size};
pub(crate) use self::trial::trial;
pub use self::tuning::{Features, Tuning, Winners};
pub(crate) use self::tuning::{attention_scores, hides_nan};
pub(crate) use self::view::{Memory, View};
use crate::Result;

/// Where kernels get temporary memory and send their dispatches.
pub(crate) trait Queue {
    /// A dense f32 view of new memory, which holds anything until it is written.
    fn scratch(&mut self, shape: &[usize]) -> View;
    /// Adds a dispatch after all earlier ones.
    fn launch(&mut self, launch: Launch) -> Result<()>;
    /// A view of a weight in another layout. The dispatch from `make` writes it once, when the stage is
    /// loaded.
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
    /// If the first operand is an input that may be given short, this holds its length. The rest is zeros.
    pub(crate) length: Option<View>,
    /// If the node is the [`moments_producer`] of a norm, its kernel stores those moments here.
    pub(crate) moments: Option<View>,
}

impl Operands<'_> {
    /// The arguments' views, and the epilogue.
    fn split(&self) -> (&[View], Epilogue) {
        let steps = self.node.epilogue.iter().filter(|step| step.operand.is_some()).count();
        let (args, step_operands) = self.views.split_at(self.views.len() - steps);
        (args, Epilogue::new(&self.node.epilogue, step_operands))
    }
}

/// The norm before a convolution, if the convolution's kernel applies that norm as it reads. The norm's
/// result is then never stored. Only Winograd's input transform does so, since it reads each pixel few times.
pub(crate) fn absorbed_source(graph: &Graph, value: Value, tuning: &Tuning) -> Option<Value> {
    let &[source] = graph[value].sources() else { return None };
    let shape = Shape::of(graph, value)?;
    let norm = &graph[source];
    if norm.op != Op::ApplyNorm || norm.epilogue.iter().any(|step| step.function != Pointwise::Silu) {
        return None;
    }
    if !graph.is_used_once(source) || norm.hoisted != graph[value].hoisted {
        return None;
    }
    match tuning.choose(&shape).algorithm {
        Algorithm::Winograd { .. } => Some(source),
        Algorithm::Direct { .. } | Algorithm::Phases => None,
    }
}

/// The convolution whose kernel also computes a node of moments, if one can. The moments then need no dispatch.
pub(crate) fn moments_producer(graph: &Graph, value: Value, tuning: &Tuning) -> Option<Value> {
    let node = &graph[value];
    let (&Op::Moments { chunk }, &[source]) = (&node.op, &node.args[..]) else { return None };
    let producer = &graph[source];
    // The kernel binds its points, its result, the moments, and the operands of its epilogue.
    let has_binding = producer.epilogue.len() + 2 <= MAX_OPERANDS;
    let can_take =
        convolution::can_take_moments(&Shape::of(graph, source)?, graph.shape(source), chunk, tuning);
    let is_float = graph.ty(source).dtype == DType::F32;
    (has_binding && can_take && is_float && producer.hoisted == node.hoisted).then_some(source)
}

/// Queues the dispatches that compute a node into `output`.
///
/// If the node has an [`absorbed_source`], then `absorbed` is that norm with its operands, and `operands`
/// has no view of the source.
pub(crate) fn compute(
    operands: &Operands<'_>,
    absorbed: Option<&Operands<'_>>,
    output: &View,
    tuning: &Tuning,
    queue: &mut dyn Queue,
) -> Result<()> {
    let node = operands.node;
    let (args, epilogue) = operands.split();
    let arg = |role| node.position(role).map(|position| &args[position]);
    match &node.op {
        &(Op::Contract(window) | Op::IntContract(window)) => {
            let weight_count = node.args.len() - node.sources().len();
            let (mut sources, weights) = args.split_at(args.len() - weight_count);
            let mut norm = None;
            if let Some(([norm_sources @ .., coefficients], steps)) = absorbed.map(Operands::split) {
                sources = norm_sources;
                norm = Some((coefficients, steps));
            }
            let length = operands.length.as_ref();
            let moments = operands.moments.as_ref();
            Convolution { sources, norm, weights, length, window, epilogue, output, moments, tuning }
                .compute(queue)
        }
        Op::Magnitudes => queue.launch(magnitudes::magnitudes(&args[0], output, tuning.team())),
        &Op::Moments { chunk } => queue.launch(group_norm::moments(args, chunk, output)),
        &Op::MergeMoments { groups, eps } => {
            let parts = args[0].shape[1] * output.columns() / groups;
            queue.launch(group_norm::merge(args, groups, eps, output, tuning.team_for(parts)))
        }
        Op::ApplyNorm => queue.launch(group_norm::apply(args, &epilogue, output)),
        &Op::RowNorm { centred, eps } => {
            let norm = row_norm::RowNorm {
                input: &args[0],
                scale: arg(Role::Scale),
                shift: arg(Role::Shift),
                centred,
                eps,
            };
            queue.launch(norm.kernel(&epilogue, output, tuning.team()))
        }
        &Op::Rope { pairing, eps } => {
            let rope =
                rotary::Rope { input: &args[0], rotations: &args[1], pairing, eps, scale: arg(Role::Scale) };
            queue.launch(rope.kernel(&epilogue, output, tuning.team_within(output.quads())))
        }
        Op::Rotations { widths, theta } => queue.launch(rotary::rotations(&args[0], widths, *theta, output)),
        &Op::Iota { axis, start, .. } => queue.launch(lookup::iota(axis, start, output)),
        Op::Lookup => queue.launch(lookup::fetched_rows(&args[1], &epilogue, output)),
        &Op::Gather { first } => queue.launch(lookup::gather(&args[0], &args[1], first, &epilogue, output)),
        Op::ArgMax => queue.launch(lookup::argmax(&args[0], output)),
        &(Op::Attention { heads, scale, .. } | Op::PartialAttention { heads, scale }) => {
            let causal = matches!(node.op, Op::Attention { causal: true, .. });
            let attributes = attention::Attributes {
                heads,
                scale,
                causal,
                bias: arg(Role::Bias),
                count: arg(Role::Count),
            };
            attention::attention(args, attributes, &epilogue, output, tuning, queue)
        }
        &Op::TimestepEmbedding { cos_first, shift, .. } => {
            queue.launch(timestep::embedding(&args[0], cos_first, shift, output))
        }
        &Op::Pointwise(function) => {
            queue.launch(map::pointwise(&args[0], &epilogue.after(function, args.get(1)), output))
        }
        Op::Pad { before, .. } => {
            queue.launch(map::zeros(output))?;
            let mut interior = output.clone();
            for (axis, &start) in before.iter().enumerate() {
                interior = interior.slice(axis, start, args[0].shape[axis]);
            }
            queue.launch(copy("pad", &args[0], &interior))
        }
        Op::Upsample { factors } => {
            let repeated = args[0].repeat(factors);
            queue.launch(copy("upsample", &repeated, &View::dense(output.memory, &repeated.shape)))
        }
        &Op::Concat { axis } => {
            let mut start = 0;
            for part in args {
                queue.launch(copy("concat", part, &output.slice(axis, start, part.shape[axis])))?;
                start += part.shape[axis];
            }
            Ok(())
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
