//! Reshapes and transposes, added in their simplest form.

use diffc_ir::{Graph, Node, Op, TypeError, Value};

/// `value` in another shape: itself, a weight, or one reshape of something that is not a reshape.
pub(crate) fn reshaped(graph: &mut Graph, value: Value, shape: &[usize]) -> Result<Value, TypeError> {
    let node = &graph[value];
    match &node.op {
        _ if graph.shape(value) == shape => Ok(value),
        Op::Weight(weight) => graph.add_weight(weight.clone().reshape(shape)),
        Op::Reshape { .. } => reshaped(graph, node.args[0], shape),
        // A hoisted node may come to read it, so a view of a fixed input is hoisted too.
        _ => view(graph, value, "view", Op::Reshape { shape: shape.to_vec() }, graph.is_invariant(value)),
    }
}

/// `value` with its axes reordered. A transpose is added only where elements have to move.
pub(crate) fn transposed(graph: &mut Graph, value: Value, perm: &[usize]) -> Result<Value, TypeError> {
    let (node, shape) = (&graph[value], graph.shape(value));
    match &node.op {
        Op::Transpose { perm: first } => {
            let both: Vec<usize> = perm.iter().map(|&axis| first[axis]).collect();
            transposed(graph, node.args[0], &both)
        }
        _ if perm.iter().filter(|&&axis| shape[axis] > 1).is_sorted() => {
            let shape: Vec<usize> = perm.iter().map(|&axis| shape[axis]).collect();
            reshaped(graph, value, &shape)
        }
        Op::Weight(weight) => graph.add_weight(weight.clone().permute(perm)),
        _ => view(graph, value, "transposed", Op::Transpose { perm: perm.to_vec() }, node.hoisted),
    }
}

fn view(graph: &mut Graph, value: Value, suffix: &str, op: Op, hoisted: bool) -> Result<Value, TypeError> {
    graph.add(Node { hoisted, ..Node::new(format!("{}.{suffix}", graph[value].label), op, [value]) })
}
