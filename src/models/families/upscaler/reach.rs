//! Finds how far from a pixel a picture can change a graph's result.
//!
//! A graph may move a picture's rows and columns to any axes, so each value notes which of its axes run across the
//! picture. What mixes along such an axis, other than a convolution or a shift of planes, may see the whole picture.

use diffc_ir::{Graph, Node, Op, Value};

use crate::Size;

pub(super) struct Reach {
    /// It is infinite for a graph that looks at its whole picture.
    pub(super) pixels: f64,
    /// How many pixels the coarsest element spans.
    pub(super) coarsest: u32,
}

/// What is known of one value.
#[derive(Clone, Default)]
struct Dependence {
    pixels: f64,
    /// The axes that run across the picture.
    axes: Vec<usize>,
}

/// The axes of planes.
const ROWS_AND_COLUMNS: [usize; 2] = [2, 3];

/// `picture` is the name of the input that takes it.
pub(super) fn reach(graph: &Graph, picture: &str, tile: Size) -> Reach {
    let mut known: Vec<Dependence> = Vec::new();
    let mut coarsest: f64 = 1.0;
    for value in graph.values() {
        let node = &graph[value];
        let mut own = Dependence::default();
        for operand in node.operands() {
            own.pixels = own.pixels.max(known[operand.index()].pixels);
            own.axes.extend(&known[operand.index()].axes);
        }
        own.axes.sort_unstable();
        own.axes.dedup();
        if matches!(&node.op, Op::Input { name, .. } if name == picture) {
            own.axes = ROWS_AND_COLUMNS.into();
        } else if !own.axes.is_empty() {
            own.pixels += own_reach(graph, node, &own.axes, tile);
            own.axes = moved_axes(graph, value, own.axes);
            if matches!(node.op, Op::Conv2d { .. }) {
                coarsest = coarsest.max(span(graph.shape(value), tile));
            }
        }
        known.push(own);
    }
    let pixels = graph.outputs().map(|(_, output)| known[output.index()].pixels).fold(0.0, f64::max);
    Reach { pixels, coarsest: coarsest as u32 }
}

/// How many pixels an element of some planes spans. A few rows of padding do not change that.
fn span(planes: &[usize], tile: Size) -> f64 {
    let ratio = f64::from(tile.height) / planes[2] as f64;
    if ratio >= 1.0 { ratio.round() } else { ratio.recip().round().recip() }
}

/// The pixels that a node adds to the reach of its operands, which run across the picture along `axes`.
fn own_reach(graph: &Graph, node: &Node, axes: &[usize], tile: Size) -> f64 {
    let shape = graph.shape(node.args[0]);
    let shift = |axis: usize, elements: usize| match elements {
        0 => 0.0,
        _ if !axes.contains(&axis) => 0.0,
        _ if shape.len() == 4 && ROWS_AND_COLUMNS.contains(&axis) => elements as f64 * span(shape, tile),
        _ => f64::INFINITY,
    };
    match &node.op {
        Op::Conv2d { pad, .. } => {
            let kernel = graph.shape(node.args[1]);
            let sides = [pad[0], pad[1], kernel[2] as isize - 1 - pad[0], kernel[3] as isize - 1 - pad[1]];
            sides.into_iter().max().unwrap_or(0) as f64 * span(shape, tile)
        }
        Op::Pad { before, after } => {
            (0..shape.len()).map(|axis| shift(axis, before[axis].max(after[axis]))).fold(0.0, f64::max)
        }
        &Op::Slice { axis, len, .. } => shift(axis, shape[axis] - len),
        Op::Linear | Op::RowNorm { .. } if !axes.contains(&(shape.len() - 1)) => 0.0,
        Op::Pointwise(_) | Op::Upsample { .. } | Op::Concat { .. } | Op::Transpose { .. } | Op::Reshape { .. } => 0.0,
        _ => f64::INFINITY,
    }
}

/// The axes of a value that run across the picture, given those of its operands.
fn moved_axes(graph: &Graph, value: Value, axes: Vec<usize>) -> Vec<usize> {
    let (node, shape) = (&graph[value], graph.shape(value));
    match &node.op {
        Op::Conv2d { .. } => ROWS_AND_COLUMNS.into(),
        Op::Transpose { perm } => (0..perm.len()).filter(|&axis| axes.contains(&perm[axis])).collect(),
        Op::Reshape { .. } => {
            // An axis steps through the elements by strides from its own up to that of the axis before it.
            let strides = |shape: &[usize], axis: usize| {
                shape[axis + 1..].iter().product::<usize>()..shape[axis..].iter().product()
            };
            let old = graph.shape(node.args[0]);
            let is_across = |&axis: &usize| {
                let own = strides(shape, axis);
                let mut others = axes.iter().filter(|&&other| other < old.len()).map(|&other| strides(old, other));
                others.any(|other| own.start.max(other.start) < own.end.min(other.end))
            };
            (0..shape.len()).filter(is_across).collect()
        }
        _ => axes,
    }
}
