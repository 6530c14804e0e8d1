//! `fold-int8`: multiplies out the constant factors around quantised layers.
//!
//! A layer arrives as `x · premul · scale`, `quantize`, an integer contraction, `· rscale · d`, and a
//! bias. Each pair of factors becomes one vector. The first then moves to where `x` is made:
//!
//! - into a norm's scale and shift, or a layer's rescaling and bias, where it costs nothing;
//! - in front of upsampling, padding and concatenation, with `quantize`, so that those move bytes
//!   and become the contraction's addressing;
//! - for a float layer, into its matrix.
//!
//! What is left is pointwise, and `fuse` attaches it to the kernel that makes the activation.

use std::collections::HashSet;

use diffc_ir::{DType, Graph, MAX_OPERANDS, Node, Op, Pointwise, TypeError, Value, Weight, Window};

use crate::clean_up::clean_up;
use crate::fuse::window_over;
use crate::views::reshaped;

const MUL: Op = Op::Pointwise(Pointwise::Mul);
const QUANTIZE: Op = Op::Pointwise(Pointwise::Quantize);

/// Longer products are not a layer's, and would nest without bound.
const MAX_FACTORS: usize = 8;

/// Whether the graph has a quantised or a premultiplied layer.
pub(crate) fn applies(graph: &Graph) -> bool {
    graph.values().any(|value| match graph[value].op {
        Op::IntContract(_) => true,
        Op::Contract(_) => as_scaled(graph, graph[value].args[0]).is_some(),
        _ => false,
    })
}

pub(crate) fn fold_int8(graph: &Graph) -> Result<Graph, TypeError> {
    let graph = clean_up(&graph.rewrite(|new, _, node| match as_scaled_node(new, &node) {
        Some((x, factor)) => multiply_out(new, &node.label, x, factor),
        None => new.add(node),
    })?)?;
    let graph = clean_up(&graph.rewrite(|new, _, node| match node.op {
        Op::Contract(_) => into_matrix(new, node),
        Op::IntContract(window) => quantize_sources(new, node, window),
        _ => new.add(node),
    })?)?;
    into_producers(&graph)
}

/// A weight with one number, or one for each channel of a value of this shape.
#[derive(Clone)]
struct Factor {
    weight: Weight,
    length: usize,
}

impl Factor {
    /// In a shape that broadcasts along the last of `rank` axes.
    fn of_rank(self, rank: usize) -> Weight {
        self.weight.reshape(&[vec![1; rank - 1], vec![self.length]].concat())
    }

    fn slice(&self, start: usize, len: usize) -> Self {
        match self.length {
            1 => self.clone(),
            _ => Self {
                weight: Weight::Slice { inner: self.clone().of_rank(1).into(), axis: 0, start, len },
                length: len,
            },
        }
    }

    /// Another weight, times this along its last axis.
    fn onto(&self, graph: &mut Graph, weight: Value) -> Result<Value, TypeError> {
        let factor = self.clone().of_rank(graph.shape(weight).len());
        let product = graph.weight(weight).cloned().map(|own| own.times(factor));
        product.map_or(Ok(weight), |product| graph.add_weight(product))
    }
}

/// The value and the factor of `value · factor`.
fn as_scaled(graph: &Graph, value: Value) -> Option<(Value, Factor)> {
    as_scaled_node(graph, &graph[value])
}

fn as_scaled_node(graph: &Graph, node: &Node) -> Option<(Value, Factor)> {
    let (&MUL, &[x, factor], []) = (&node.op, &node.args[..], &node.epilogue[..]) else { return None };
    let (weight, (&length, rows)) = (graph.weight(factor)?, graph.shape(factor).split_last()?);
    let is_per_channel = rows.iter().all(|&extent| extent == 1) && length <= width(graph, x);
    (is_per_channel && weight.sources().len() < MAX_FACTORS)
        .then(|| (x, Factor { weight: weight.clone(), length }))
}

fn width(graph: &Graph, value: Value) -> usize {
    graph.shape(value)[graph.shape(value).len() - 1]
}

fn scaled(graph: &mut Graph, label: &str, x: Value, factor: Factor) -> Result<Value, TypeError> {
    let factor = graph.add_weight(factor.of_rank(graph.shape(x).len()))?;
    graph.add(Node::new(label, MUL, [x, factor]))
}

/// `x · factor`, as one multiplication if `x` is a product too.
fn multiply_out(graph: &mut Graph, label: &str, x: Value, factor: Factor) -> Result<Value, TypeError> {
    let Some((inner, first)) = as_scaled(graph, x).filter(|_| !factor.weight.sources().is_empty()) else {
        return scaled(graph, label, x, factor);
    };
    let (rank, length) = (graph.shape(x).len(), first.length.max(factor.length));
    scaled(graph, label, inner, Factor { weight: first.of_rank(rank).times(factor.of_rank(rank)), length })
}

fn into_matrix(graph: &mut Graph, mut node: Node) -> Result<Value, TypeError> {
    if let [source, matrix] = node.args[..]
        && let Some((x, factor)) = as_scaled(graph, source).filter(|_| graph.ty(matrix).dtype == DType::F32)
    {
        node.args = vec![x, factor.onto(graph, matrix)?];
    }
    graph.add(node)
}

/// Scaling and quantising keep zeros and treat all pixels alike, so they commute with addressing.
fn quantize_sources(graph: &mut Graph, mut node: Node, mut window: Window) -> Result<Value, TypeError> {
    let &[source] = node.sources() else { return graph.add(node) };
    let quantizer = graph[source].clone();
    let Some((mut x, factor)) =
        (quantizer.op == QUANTIZE).then(|| as_scaled(graph, quantizer.args[0])).flatten()
    else {
        return graph.add(node);
    };
    while let Some(wider) = window_over(&graph[x].op, window) {
        (x, window) = (graph[x].args[0], wider);
    }
    let joins_words = |parts: &[Value]| {
        parts.len() + node.operands().count() <= MAX_OPERANDS - 2
            && parts.iter().all(|&part| width(graph, part).is_multiple_of(4))
    };
    let parts = match &graph[x] {
        Node { op: Op::Concat { axis }, args, .. }
            if axis + 1 == graph.shape(x).len() && joins_words(args) =>
        {
            args.clone()
        }
        _ => vec![x],
    };

    let (label, mut sources, mut start) = (graph[quantizer.args[0]].label.clone(), Vec::new(), 0);
    for &part in &parts {
        let own = if parts.len() == 1 { factor.clone() } else { factor.slice(start, width(graph, part)) };
        start += width(graph, part);
        let part = scaled(graph, &label, part, own)?;
        sources.push(graph.add(quantizer.with_operands(&[part]))?);
    }
    node.args.splice(..1, sources);
    graph.add(Node { op: Op::IntContract(window), ..node })
}

/// Moves each factor that is about to be quantised into the weights of the node before it.
fn into_producers(old: &Graph) -> Result<Graph, TypeError> {
    let quantized: HashSet<Value> =
        old.values().filter(|&value| old[value].op == QUANTIZE).map(|value| old[value].args[0]).collect();
    // Values of the new graph that have one reader.
    let mut private = HashSet::new();
    old.rewrite(|new, value, node| {
        let absorbed = match as_scaled_node(new, &node).filter(|_| quantized.contains(&value)) {
            Some((x, factor)) => absorb(new, &private, x, &factor)?,
            None => None,
        };
        let replacement = absorbed.map_or_else(|| new.add(node), Ok)?;
        private.extend(old.is_used_once(value).then_some(replacement));
        Ok(replacement)
    })
}

/// `x · factor` without a multiplication, if `x` is made by weights that can take the factor.
fn absorb(
    graph: &mut Graph,
    private: &HashSet<Value>,
    x: Value,
    factor: &Factor,
) -> Result<Option<Value>, TypeError> {
    let (mut node, shape) = (graph[x].clone(), graph.shape(x).to_vec());
    let count = node.args.len();
    let ends_in_weights =
        |last: usize| node.args[count - last..].iter().all(|&arg| graph.weight(arg).is_some());
    match node.op {
        _ if !node.epilogue.is_empty() => return Ok(None),
        Op::Reshape { .. } if width(graph, node.args[0]) == width(graph, x) => {
            // A norm is run once for each of its readers, but only a private layer can be rescaled.
            let private = if private.contains(&x) { private } else { &HashSet::new() };
            let inner = absorb(graph, private, node.args[0], factor)?;
            return inner.map(|inner| reshaped(graph, inner, &shape)).transpose();
        }
        // Normalising again and writing bytes moves less than writing floats for another to read.
        Op::RowNorm { .. } | Op::Normalize { .. } if count > 2 && ends_in_weights(2) => {
            for position in count - 2..count {
                node.args[position] = factor.onto(graph, node.args[position])?;
            }
        }
        Op::Pointwise(Pointwise::Add) if private.contains(&x) && ends_in_weights(1) => {
            if as_scaled(graph, node.args[0]).is_none() || !private.contains(&node.args[0]) {
                return Ok(None);
            }
            let label = graph[node.args[0]].label.clone();
            node.args = vec![
                multiply_out(graph, &label, node.args[0], factor.clone())?,
                factor.onto(graph, node.args[1])?,
            ];
        }
        _ => return Ok(None),
    }
    graph.add(node).map(Some)
}
