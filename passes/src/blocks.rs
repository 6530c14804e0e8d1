//! The two passes that store matrices in blocks. `keep-blocks` leaves those that arrive in blocks as they are, and
//! `round-blocks` rounds those that arrive as floats.

use std::collections::{HashMap, HashSet};

use diffc_ir::{BlockFormat, DType, Graph, Node, Op, Pointwise, TypeError, Value, Weight, Weights};

use crate::narrow::wide_matrix;
use crate::round_weights::FEWEST_CHANNELS;

/// A layer with at most this many rows works on a timestep or a pooled prompt, once for each item of a batch.
const FEW_ROWS: usize = 2;
/// Such layers get 8 bits only if those that read one value are at most this share of all the matrices. In FLUX.1 and
/// SD 3 they are a third.
const WIDE_SHARE: f64 = 0.15;

/// Whether any matrix of the graph arrives in blocks.
pub(crate) fn has_stored_blocks(graph: &Graph, weights: &dyn Weights) -> bool {
    graph.source_tensors().any(|(name, shape)| weights.block_format(name, shape).is_some())
}

pub(crate) fn keep_blocks(old: &Graph, weights: &dyn Weights) -> Result<Graph, TypeError> {
    cast_matrices(old, |_, matrix| matrix.stored_format(weights))
}

/// Sensitive layers get 8 bits, and the narrowest are left to `narrow`.
pub(crate) fn round_blocks(old: &Graph, format: BlockFormat) -> Result<Graph, TypeError> {
    let last_layers: HashSet<Value> = old.outputs().map(|(_, output)| origin(old, output)).collect();
    let mut elements_read_from: HashMap<Value, f64> = HashMap::new();
    for node in old.values().map(|value| &old[value]).filter(|node| node.op.window().is_some()) {
        let elements: usize = old.shape(node.args[node.args.len() - 1]).iter().product();
        *elements_read_from.entry(node.args[0]).or_default() += elements as f64;
    }
    let most_wide = WIDE_SHARE * elements_read_from.values().sum::<f64>();
    cast_matrices(old, |value, _| {
        let node = &old[value];
        let matrix = old.shape(node.args[node.args.len() - 1]);
        let outputs = matrix[0];
        let inputs = matrix[matrix.len() - 1];
        if outputs.min(inputs) < FEWEST_CHANNELS {
            return None;
        }
        let is_sensitive = match node.op {
            Op::Lookup => false,
            Op::Gather { .. } => true,
            // The error of a layer with few rows is the same at every pixel, so it never averages out. A layer that
            // the whole signal passes through has no residual to dilute its error.
            _ => {
                let has_few_rows = old.shape(value).iter().product::<usize>() / outputs <= FEW_ROWS;
                if has_few_rows {
                    elements_read_from[&node.args[0]] <= most_wide
                } else {
                    last_layers.contains(&value)
                        || node.sources().iter().any(|&source| is_whole_signal(old, source))
                }
            }
        };
        Some(if is_sensitive { BlockFormat::Q8_0 } else { format })
    })
}

/// Casts each float matrix and table to the format that `choose` gives it, if any.
fn cast_matrices(
    old: &Graph,
    choose: impl Fn(Value, &Weight) -> Option<BlockFormat>,
) -> Result<Graph, TypeError> {
    old.rewrite(|new, value, mut node: Node| {
        if let Some(matrix) = wide_matrix(new, &node)
            && let last = node.args.len() - 1
            && let [.., inputs] = *new.shape(node.args[last])
            && inputs.is_multiple_of(4)
            && let Some(format) = choose(value, matrix)
        {
            node.args[last] = new.add_weight(Weight::Cast(matrix.clone().into(), DType::Blocks(format)))?;
        }
        new.add(node)
    })
}

/// The value that another is only a rearrangement of, or that with a bias or a scale.
fn origin(graph: &Graph, mut value: Value) -> Value {
    let elements = |value: Value| graph.shape(value).iter().product::<usize>();
    loop {
        let node = &graph[value];
        value = match (&node.op, &node.args[..]) {
            (Op::Pointwise(Pointwise::Add | Pointwise::Mul), &[a, b]) if elements(a) != elements(b) => {
                if elements(a) > elements(b) {
                    a
                } else {
                    b
                }
            }
            (
                Op::Reshape { .. }
                | Op::Transpose { .. }
                | Op::Slice { .. }
                | Op::Pad { .. }
                | Op::Upsample { .. }
                | Op::Concat { .. },
                &[first, ..],
            ) => first,
            _ => return value,
        };
    }
}

/// Whether a value is an input or the residual stream, and has not been through a norm or an activation.
fn is_whole_signal(graph: &Graph, value: Value) -> bool {
    matches!(
        graph[origin(graph, value)].op,
        Op::Input { .. } | Op::Contract(_) | Op::Pointwise(Pointwise::Add)
    )
}
