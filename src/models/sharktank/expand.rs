//! Replaces a layer's node with the separate operations that its stored form stands for.

use diffc_ir::{DType, Graph, Node, Op, Pointwise, TypeError, Value, Weight, Window};

use super::form::{
    BIAS, BIAS_COUNTS, BIAS_STEPS, BYTES, Form, PREMUL, RSCALE, SCALE, STEPS, WEIGHT, ZERO_POINTS,
};
use crate::models::Layer;

pub(super) struct Expansion<'a> {
    pub(super) layer: Layer<'a>,
    pub(super) form: &'a Form,
    /// Whether the bytes and zero points are stored as u8, and so are 128 higher than their signed values.
    pub(super) is_unsigned: bool,
}

impl Expansion<'_> {
    /// Adds the layer to a graph. `node` is the float layer that the network built. Its weights are not read.
    pub(super) fn add(&self, graph: &mut Graph, node: &Node) -> Result<Value, TypeError> {
        let mut x = self.layer.channels_last(graph, node.args[0])?;
        if self.form.has(PREMUL) {
            let channels = self.layer.shape[1];
            let factors = self.tensor(PREMUL, &[channels]);
            x = with_vector(graph, label(node, "premultiplied"), Pointwise::Mul, x, factors, channels)?;
        }
        if self.form.has(BYTES) {
            return self.add_int8(graph, node, x);
        }
        let input = if self.form.has(PREMUL) { self.layer.as_published(graph, x)? } else { node.args[0] };
        self.add_float(graph, node, input)
    }

    fn add_float(&self, graph: &mut Graph, node: &Node, input: Value) -> Result<Value, TypeError> {
        let matrix = self.layer.share(self.tensor(WEIGHT, self.layer.shape));
        let mut args = vec![input, graph.add_weight(matrix)?];
        if let Some(bias) = self.bias(node) {
            args.push(graph.add_weight(bias)?);
        }
        graph.add(Node { args, ..node.clone() })
    }

    /// Quantises `x`, contracts it in integers, and scales the sums back. `x` has its channels last.
    fn add_int8(&self, graph: &mut Graph, node: &Node, mut x: Value) -> Result<Value, TypeError> {
        x = with_vector(graph, label(node, "scaled"), Pointwise::Mul, x, self.tensor(SCALE, &[1]), 1)?;
        x = graph.add(Node::new(label(node, "bytes"), Op::Pointwise(Pointwise::Quantize), [x]))?;

        let (window, matrix) = self.int8_matrix(node);
        let zero_points = graph.add_weight(self.layer.share(self.zero_points()))?;
        let matrix = graph.add_weight(self.layer.share(matrix))?;
        let outputs = graph.shape(zero_points)[0];
        x = graph.add(Node::new(&node.label, Op::IntContract(window), [x, zero_points, matrix]))?;

        x = with_vector(graph, label(node, "rescaled"), Pointwise::Mul, x, self.tensor(RSCALE, &[1]), 1)?;
        x = with_vector(graph, label(node, "sums"), Pointwise::Mul, x, self.by_row(STEPS), outputs)?;
        if let Some(bias) = self.bias(node) {
            x = with_vector(graph, label(node, "bias"), Pointwise::Add, x, bias, outputs)?;
        }
        self.layer.as_published(graph, x)
    }

    /// The contraction's window, and its matrix with the input channels last. A linear layer is a 1×1
    /// convolution.
    fn int8_matrix(&self, node: &Node) -> (Window, Weight) {
        let shape = self.layer.shape;
        let matrix = self.signed(self.tensor(BYTES, shape), shape.len());
        match node.op {
            Op::Conv2d { stride, pad } => {
                (Window { stride, pad, upsample: 1 }, matrix.permute(&[0, 2, 3, 1]))
            }
            _ => (Window::default(), matrix.reshape(&[shape[0], 1, 1, shape[1]])),
        }
    }

    fn zero_points(&self) -> Weight {
        let shape = &self.layer.shape[..1];
        let stored = if self.form.has(ZERO_POINTS) {
            self.tensor(ZERO_POINTS, shape)
        } else {
            Weight::Fill { value: 0.0, shape: shape.into() }
        };
        Weight::Cast(self.signed(stored, 1).into(), DType::F32)
    }

    /// The layer's bias, if the file or the network has one. A file that lacks the network's is refused later.
    fn bias(&self, node: &Node) -> Option<Weight> {
        if self.form.has(BIAS_COUNTS) {
            Some(self.by_row(BIAS_COUNTS).times(self.by_row(BIAS_STEPS)))
        } else if self.form.has(BIAS) || node.args.len() > 2 {
            Some(self.by_row(BIAS))
        } else {
            None
        }
    }

    fn tensor(&self, kind: &str, shape: &[usize]) -> Weight {
        Weight::Source { name: self.form.name(self.layer.name, kind), shape: shape.into() }
    }

    /// This node's share of a tensor that has one value for each of the layer's outputs.
    fn by_row(&self, kind: &str) -> Weight {
        self.layer.share(self.tensor(kind, &self.layer.shape[..1]))
    }

    /// Converts stored bytes or zero points to i8. Unsigned ones are all lowered by 128, which leaves the
    /// differences between bytes and zero points as they are.
    fn signed(&self, mut stored: Weight, rank: usize) -> Weight {
        if self.is_unsigned {
            stored = Weight::Sum([stored, Weight::Fill { value: -128.0, shape: vec![1; rank] }].into());
        }
        Weight::Cast(stored.into(), DType::I8)
    }
}

fn label(node: &Node, step: &str) -> String {
    format!("{}.{step}", node.label)
}

/// Applies a pointwise function to `x` and to a vector of `length` values, which lies along the last axis.
fn with_vector(
    graph: &mut Graph,
    label: String,
    function: Pointwise,
    x: Value,
    vector: Weight,
    length: usize,
) -> Result<Value, TypeError> {
    let mut shape = vec![1; graph.shape(x).len() - 1];
    shape.push(length);
    let operand = graph.add_weight(vector.reshape(&shape))?;
    graph.add(Node::new(label, Op::Pointwise(function), [x, operand]))
}
