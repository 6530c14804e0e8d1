//! `branch`: gives each rounded matrix that an adapter changes a side branch of two narrow contractions.
//!
//! A small change to a matrix of 8 or 4 bits would be lost in its rounding, so the change is computed beside it. The
//! pass runs after `fuse` and `narrow`, and so leaves every weight of the model as it would be without adapters.

use std::collections::HashMap;

use diffc_ir::{DType, Graph, MAX_OPERANDS, Node, Op, Pointwise, Step, TypeError, Value, Weight, Window};

const QUANTIZE: Op = Op::Pointwise(Pointwise::Quantize);

/// The two matrices of a side branch.
pub struct Branch {
    /// `[rank, kh, kw, C]`
    pub down: Weight,
    /// `[O, 1, 1, rank]`
    pub up: Weight,
}

/// Gives the branch of a matrix of some shape, if it needs one.
pub type Branches<'a> = &'a dyn Fn(&Weight, &[usize]) -> Option<Branch>;

pub(crate) fn branch(old: &Graph, branches: Branches<'_>) -> Result<Graph, TypeError> {
    // Without `fuse`, the scales of a matrix of bytes are the next node's. The change waits for that node.
    let mut waiting: HashMap<Value, Value> = HashMap::new();
    old.rewrite(|new, _, mut node| {
        if let Some(change) = node.args.first().and_then(|sums| waiting.remove(sums)) {
            return add_with_change(new, node, 0, change);
        }
        let Some(change) = add_branch(new, &mut node, branches)? else { return new.add(node) };
        // An integer contraction's change is in the units of its sums, so it comes before every step.
        let is_scaled =
            matches!(node.op, Op::Contract(_)) && new.ty(node.args[node.args.len() - 1]).dtype == DType::I8;
        if is_scaled && node.epilogue.is_empty() {
            let sums = new.add(node)?;
            waiting.insert(sums, change);
            return Ok(sums);
        }
        add_with_change(new, node, usize::from(is_scaled), change)
    })
}

/// Adds a node's branch, if it has one, and gives the branch's result.
fn add_branch(
    graph: &mut Graph,
    node: &mut Node,
    branches: Branches<'_>,
) -> Result<Option<Value>, TypeError> {
    let (Some(window), Some(&matrix)) = (node.op.window(), node.args.last()) else { return Ok(None) };
    let ty = graph.ty(matrix);
    let rounded = graph.weight(matrix).filter(|_| matches!(ty.dtype, DType::I8 | DType::Blocks(_)));
    let Some(parts) = rounded.and_then(|weight| branches_of(weight, &ty.shape, branches)) else {
        return Ok(None);
    };
    let mut args = node.sources().to_vec();
    let hoisted = node.hoisted;
    if matches!(node.op, Op::IntContract(_)) {
        // The layer and its branch read one float, which is rounded for the layer alone.
        for (bytes, float) in node.args.iter_mut().zip(&mut args) {
            let label = graph[*bytes].label.clone();
            *float = unrounded(graph, *bytes)?;
            let hoisted = graph[*float].hoisted;
            *bytes = graph.add(Node { hoisted, ..Node::new(label, QUANTIZE, [*float]) })?;
        }
    }
    let (mut downs, ups): (Vec<_>, Vec<_>) = parts.into_iter().map(|Branch { down, up }| (down, up)).unzip();
    args.push(graph.add_weight(if downs.len() == 1 { downs.remove(0) } else { Weight::Concat(downs, 0) })?);
    let add = |graph: &mut Graph, suffix: &str, op, args: Vec<Value>| {
        graph.add(Node { hoisted, ..Node::new(format!("{}.{suffix}", node.label), op, args) })
    };
    let narrow = add(graph, "down", Op::Contract(window), args)?;
    let axis = graph.shape(narrow).len() - 1;
    let (mut changes, mut start) = (Vec::new(), 0);
    for up in ups {
        let up = graph.add_weight(up)?;
        let len = graph.shape(up)[3];
        let is_whole = len == graph.shape(narrow)[axis];
        let own =
            if is_whole { narrow } else { add(graph, "down", Op::Slice { axis, start, len }, vec![narrow])? };
        changes.push(add(graph, "up", Op::Contract(Window::default()), vec![own, up])?);
        start += len;
    }
    match changes[..] {
        [change] => Ok(Some(change)),
        _ => add(graph, "up", Op::Concat { axis }, changes).map(Some),
    }
}

/// The one branch of a matrix, or one for each of the many layers that were merged into it.
///
/// In a single branch, each layer's rows would multiply the other layers' ranks by zeros. That waste grows with the
/// square of the number of layers, so it is cheaper than more dispatches only for a few.
fn branches_of(matrix: &Weight, shape: &[usize], branches: Branches<'_>) -> Option<Vec<Branch>> {
    const FEW_LAYERS: usize = 3;
    if let Weight::Concat(layers, 0) = matrix
        && layers.len() > FEW_LAYERS
        && let Some(own) = layers.iter().map(|layer| branches(layer, &layer.checked_shape().ok()?)).collect()
    {
        return Some(own);
    }
    Some(vec![branches(matrix, shape)?])
}

/// The floats that some bytes are rounded from.
fn unrounded(graph: &mut Graph, bytes: Value) -> Result<Value, TypeError> {
    let mut node = graph[bytes].clone();
    // Nothing follows a rounding in an epilogue.
    if node.epilogue.pop().is_some() {
        return graph.add(node);
    }
    if node.op == QUANTIZE {
        return Ok(node.args[0]);
    }
    // Any other node that gives bytes only moves them.
    for operand in &mut node.args {
        *operand = unrounded(graph, *operand)?;
    }
    graph.add(node)
}

/// Adds a node whose epilogue adds `change` after so many of its steps.
fn add_with_change(
    graph: &mut Graph,
    mut node: Node,
    steps: usize,
    change: Value,
) -> Result<Value, TypeError> {
    node.epilogue.insert(steps, Step { function: Pointwise::Add, operand: Some(change) });
    if node.operands().count() <= MAX_OPERANDS {
        return graph.add(node);
    }
    let epilogue = node.epilogue.split_off(steps + 1);
    node.epilogue.pop();
    let (label, hoisted) = (format!("{}.adapted", node.label), node.hoisted);
    let args = vec![graph.add(node)?, change];
    graph.add(Node { epilogue, hoisted, ..Node::new(label, Op::Pointwise(Pointwise::Add), args) })
}
