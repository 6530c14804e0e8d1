//! A pointwise node becomes a step in the epilogue of a node that only it reads.
//!
//! The fused node takes the pointwise node's place in the order, where all operands of both exist.

use std::collections::HashSet;

use diffc_ir::{Graph, MAX_OPERANDS, Node, Op, Pointwise, Step, TypeError, Value};

use crate::views::reshaped;

pub(super) fn attach_pointwise(old: &Graph) -> Result<Graph, TypeError> {
    // Values of the new graph that have one reader, and so need not be stored as they are.
    let mut private = HashSet::new();
    old.rewrite(|new, value, node| {
        let replacement = match (0..node.args.len())
            .find_map(|side| host(new, &private, &node, side, old.shape(value)))
        {
            Some(Host { node: mut fused, shape, step, step_shape }) => {
                let operand = step.operand.map(|operand| reshaped(new, operand, &step_shape)).transpose()?;
                fused.epilogue.push(Step { operand, ..step });
                fused.note_fusion(&node);
                let fused = new.add(fused)?;
                if shape != old.shape(value) {
                    private.insert(fused);
                }
                reshaped(new, fused, old.shape(value))?
            }
            None => new.add(node)?,
        };
        if old.is_used_once(value) {
            private.insert(replacement);
        }
        Ok(replacement)
    })
}

/// A node that can take `step`, once the step's operand has `step_shape`.
struct Host {
    node: Node,
    shape: Vec<usize>,
    step: Step,
    step_shape: Vec<usize>,
}

/// Longer epilogues would only make kernels longer, and copying them quadratic.
const MAX_STEPS: usize = 16;

/// The node behind argument `side` of `reader`, if `reader` is pointwise and can ride on it.
fn host(
    graph: &Graph,
    private: &HashSet<Value>,
    reader: &Node,
    side: usize,
    result: &[usize],
) -> Option<Host> {
    let Op::Pointwise(function) = reader.op else { return None };
    // A gate stays apart from what it reads, so that all of that can be skipped.
    if function == Pointwise::Gate {
        return None;
    }
    let function = if side == 0 { function } else { function.reversed()? };
    let mut value = reader.args[side];
    if !reader.epilogue.is_empty() || !private.contains(&value) || graph.shape(value) != result {
        return None;
    }
    // Attention's residual is added to a reshape of its last contraction.
    if matches!(graph[value].op, Op::Reshape { .. }) {
        value = Some(graph[value].args[0]).filter(|inner| private.contains(inner))?;
    }

    let (node, shape) = (&graph[value], graph.shape(value));
    let operand = reader.args.get(1 - side).copied();
    let fits = node.op.takes_epilogue()
        && (function != Pointwise::Quantize || fills_words(node, shape, result))
        && node.hoisted == reader.hoisted
        && node.epilogue.len() < MAX_STEPS
        && node.operands().chain(operand).count() <= MAX_OPERANDS;
    let step_shape =
        broadcast_after_reshape(operand.map_or(result, |operand| graph.shape(operand)), result, shape)?;
    fits.then(|| Host {
        node: node.clone(),
        shape: shape.to_vec(),
        step: Step { function, operand },
        step_shape,
    })
}

/// Whether a node of this shape can write its result as bytes, and these be viewed as `result`.
fn fills_words(node: &Node, shape: &[usize], result: &[usize]) -> bool {
    shape.last() == result.last()
        && !matches!(node.op, Op::Attention { heads, .. } if !(shape[2] / heads).is_multiple_of(4))
}

/// The shape that an operand which broadcasts to `from` needs, to do the same to a reshape `to`.
fn broadcast_after_reshape(operand: &[usize], from: &[usize], to: &[usize]) -> Option<Vec<usize>> {
    let (rows, channels) = operand.split_at(operand.len() - 1);
    if from == to {
        Some(operand.to_vec())
    } else if operand == from {
        Some(to.to_vec())
    } else if rows.iter().all(|&extent| extent == 1) && from.last() == to.last() {
        Some([&vec![1; to.len() - 1], channels].concat())
    } else {
        None
    }
}
