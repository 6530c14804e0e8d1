//! `narrow`: stores each contraction's matrix and each embedding table as f16. Vectors are small, and stay f32.

use std::collections::HashSet;

use diffc_ir::{DType, Graph, Node, Op, TypeError, Value, Weight, WeightError, Weights};

const LARGEST_F16: f32 = 65504.0;

/// A node's matrix or table, unless it is narrow already.
pub(crate) fn wide_matrix<'a>(graph: &'a Graph, node: &Node) -> Option<&'a Weight> {
    let &matrix = node.args.last().filter(|&&last| match node.op {
        Op::Contract(_) => true,
        Op::Gather { .. } | Op::Lookup => graph.shape(last)[1].is_multiple_of(4),
        _ => false,
    })?;
    graph.weight(matrix).filter(|_| graph.ty(matrix).dtype == DType::F32)
}

/// The nodes whose matrices f16 cannot hold, or are made from a tensor whose name has one of some `starts`.
pub(crate) fn staying_wide(
    graph: &Graph,
    weights: Option<&dyn Weights>,
    starts: &[&str],
) -> Result<HashSet<Value>, WeightError> {
    let mut found = HashSet::new();
    for value in graph.values() {
        let Some(matrix) = wide_matrix(graph, &graph[value]) else { continue };
        let is_named =
            matrix.sources().into_iter().any(|(name, _)| starts.iter().any(|start| name.starts_with(start)));
        if is_named || weights.map(|weights| matrix.largest(weights)).transpose()? > Some(LARGEST_F16) {
            found.insert(value);
        }
    }
    Ok(found)
}

pub(crate) fn narrow(old: &Graph, except: &HashSet<Value>) -> Result<Graph, TypeError> {
    old.rewrite(|new, value, mut node| {
        if let Some(matrix) = wide_matrix(new, &node).filter(|_| !except.contains(&value)) {
            let matrix = Weight::Cast(Box::new(matrix.clone()), DType::F16);
            node.args.pop();
            node.args.push(new.add_weight(matrix)?);
        }
        new.add(node)
    })
}
