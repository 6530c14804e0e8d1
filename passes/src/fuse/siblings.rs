//! Contractions that read the same input become one, and slices of its channels. That joins q, k
//! and v, and the projections of the timestep for every block.

use std::collections::HashMap;

use diffc_ir::{DType, Graph, Node, Op, Pointwise, TypeError, Value, Weight, Window};

/// The most elements in a merged matrix. It bounds what the pack writer holds at once.
const MAX_MERGED_ELEMENTS: usize = 1 << 23;
/// Nor may one that has more than so many be over this share of all the matrices. A device must hold at least the
/// largest, even when it streams the weights.
const FEW_ELEMENTS: usize = 1 << 18;
const LEAST_MATRICES: usize = 16;

/// What contractions must share to be merged: sources, window, the matrix's type and taps, and the
/// epilogue's functions.
type Signature<'a> = (&'a [Value], Window, DType, &'a [usize], Vec<Pointwise>);

fn signature(graph: &Graph, value: Value) -> Option<Signature<'_>> {
    let node = &graph[value];
    let (window, sources, matrix) = (node.op.window()?, node.sources(), graph.ty(*node.args.last()?));
    let channels = matrix.shape[0];
    let is_channel_vector = |operand: Value| {
        let shape = graph.shape(operand);
        graph.weight(operand).is_some()
            && shape.last() == Some(&channels)
            && shape.iter().product::<usize>() == channels
    };
    let functions = node.epilogue.iter().map(|step| step.function).collect();
    let zero_points = node.args[sources.len()..node.args.len() - 1].iter().copied();
    let mut operands = zero_points.chain(node.epilogue.iter().filter_map(|step| step.operand));
    let can_be_sliced = graph.ty(value).dtype != DType::I8 || channels.is_multiple_of(4);
    (can_be_sliced && operands.all(is_channel_vector))
        .then(|| (sources, window, matrix.dtype, &matrix.shape[1..], functions))
}

/// The sets of two or more contractions to merge, each in the graph's order.
fn families(graph: &Graph) -> Vec<Vec<Value>> {
    // What lies behind a gate neither joins the rest nor changes how that is merged, so the rest keeps its weights.
    let gates = graph.gates();
    let matrices =
        graph.values().filter(|&value| graph.weight(value).is_some() && gates[value.index()].is_none());
    let all: usize = matrices.map(|value| graph.shape(value).iter().product::<usize>()).sum();
    let most = (all / LEAST_MATRICES).clamp(FEW_ELEMENTS, MAX_MERGED_ELEMENTS);
    let mut families: Vec<Vec<Value>> = Vec::new();
    let mut open: HashMap<(Signature<'_>, Option<Value>), (usize, usize)> = HashMap::new();
    for value in graph.values() {
        let Some(signature) = signature(graph, value) else { continue };
        let elements: usize = signature.3.iter().chain(graph.shape(value).last()).product();
        let key = (signature, gates[value.index()]);
        match open.get_mut(&key) {
            Some((family, total)) if *total + elements <= most => {
                families[*family].push(value);
                *total += elements;
            }
            _ => {
                open.insert(key, (families.len(), elements));
                families.push(vec![value]);
            }
        }
    }
    families.retain(|family| family.len() > 1);
    families
}

pub(super) fn merge_contractions(old: &Graph) -> Result<Graph, TypeError> {
    let families = families(old);
    let led_by: HashMap<Value, &[Value]> = families.iter().map(|family| (family[0], &family[..])).collect();
    // For each member of a merged family: the merged value, and the member's first channel in it.
    let mut ranges: HashMap<Value, (Value, usize)> = HashMap::new();
    old.rewrite(|new, value, node| {
        let axis = old.shape(value).len() - 1;
        if let Some(family) = led_by.get(&value) {
            let merged = merge(old, family, new, &node)?;
            let mut start = 0;
            for &member in *family {
                ranges.insert(member, (merged, start));
                start += old.shape(member)[axis];
            }
        }
        match ranges.get(&value) {
            Some(&(merged, start)) => {
                let op = Op::Slice { axis, start, len: old.shape(value)[axis] };
                new.add(Node { op, args: vec![merged], epilogue: Vec::new(), ..node })
            }
            None => new.add(node),
        }
    })
}

/// Adds `first`, the family's first node, with each of its weights joined to its siblings'.
fn merge(old: &Graph, family: &[Value], new: &mut Graph, first: &Node) -> Result<Value, TypeError> {
    let matrix = first.args.len() - 1;
    let mut operands: Vec<Value> = first.operands().collect();
    for (position, operand) in operands.iter_mut().enumerate().skip(first.sources().len()) {
        let parts = family.iter().filter_map(|&member| old.weight(old[member].operands().nth(position)?));
        let axis = if position == matrix { 0 } else { new.shape(*operand).len() - 1 };
        *operand = new.add_weight(Weight::Concat(parts.cloned().collect(), axis))?;
    }
    let label = format!("{}.and_{}_more", first.label, family.len() - 1);
    let mut merged = Node { label, fused: Vec::new(), ..first.with_operands(&operands) };
    family.iter().for_each(|&member| merged.note_fusion(&old[member]));
    new.add(merged)
}
