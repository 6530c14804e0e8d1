//! A layer's node as the separate operations that its stored form stands for.

use diffc_ir::{DType, Graph, Node, Op, Pointwise, TypeError, Value, Weight, Window};

use super::form::{
    BIAS, BIAS_COUNTS, BIAS_STEPS, BYTES, Form, PREMUL, RSCALE, SCALE, STEPS, WEIGHT, ZERO_POINTS,
};
use crate::models::Layer;

pub(super) struct Expansion<'a> {
    pub(super) layer: Layer<'a>,
    pub(super) form: &'a Form,
    /// Whether the bytes and zero points are stored 128 higher than a signed one's.
    pub(super) is_unsigned: bool,
}

impl Expansion<'_> {
    /// Adds the layer. `node` is as its architecture built it, and only its input is read.
    pub(super) fn add(&self, graph: &mut Graph, node: &Node) -> Result<Value, TypeError> {
        let Self { layer, form, .. } = self;
        let step = |graph: &mut Graph, role: &str, function, x: Value, operand: Weight, length: usize| {
            let mut shape = vec![1; graph.shape(x).len() - 1];
            shape.push(length);
            let operand = graph.add_weight(operand.reshape(&shape))?;
            graph.add(Node::new(format!("{}.{role}", node.label), Op::Pointwise(function), [x, operand]))
        };
        let bias = match (form.has(BIAS_COUNTS), form.has(BIAS) || node.args.len() > 2) {
            (true, _) => Some(self.by_row(BIAS_COUNTS).times(self.by_row(BIAS_STEPS))),
            (false, is_needed) => is_needed.then(|| self.by_row(BIAS)),
        };

        let mut x = layer.channels_last(graph, node.args[0])?;
        if form.has(PREMUL) {
            x = step(
                graph,
                "premultiplied",
                Pointwise::Mul,
                x,
                self.tensor(PREMUL, &layer.shape[1..2]),
                layer.shape[1],
            )?;
        }
        if !form.has(BYTES) {
            let mut args = vec![if form.has(PREMUL) { layer.as_published(graph, x)? } else { node.args[0] }];
            for weight in [layer.share(self.tensor(WEIGHT, layer.shape))].into_iter().chain(bias) {
                args.push(graph.add_weight(weight)?);
            }
            return graph.add(Node { args, ..node.clone() });
        }

        x = step(graph, "scaled", Pointwise::Mul, x, self.tensor(SCALE, &[1]), 1)?;
        x = graph.add(Node::new(format!("{}.bytes", node.label), Op::Pointwise(Pointwise::Quantize), [x]))?;
        let matrix = self.signed(self.tensor(BYTES, layer.shape), layer.shape.len());
        let (window, matrix) = match node.op {
            Op::Conv2d { stride, pad } => {
                (Window { stride, pad, upsample: 1 }, matrix.permute(&[0, 2, 3, 1]))
            }
            _ => (Window::default(), matrix.reshape(&[layer.shape[0], 1, 1, layer.shape[1]])),
        };
        let zero_points = match form.has(ZERO_POINTS) {
            true => self.tensor(ZERO_POINTS, &layer.shape[..1]),
            false => Weight::Fill { value: 0.0, shape: layer.shape[..1].into() },
        };
        let zero_points = Weight::Cast(self.signed(zero_points, 1).into(), DType::F32);
        let args = [x, graph.add_weight(layer.share(zero_points))?, graph.add_weight(layer.share(matrix))?];
        let outputs = graph.shape(args[1])[0];
        x = graph.add(Node::new(&node.label, Op::IntContract(window), args))?;
        x = step(graph, "rescaled", Pointwise::Mul, x, self.tensor(RSCALE, &[1]), 1)?;
        x = step(graph, "sums", Pointwise::Mul, x, self.by_row(STEPS), outputs)?;
        if let Some(bias) = bias {
            x = step(graph, "bias", Pointwise::Add, x, bias, outputs)?;
        }
        layer.as_published(graph, x)
    }

    fn tensor(&self, kind: &str, shape: &[usize]) -> Weight {
        Weight::Source { name: self.form.name(self.layer.name, kind), shape: shape.into() }
    }

    fn by_row(&self, kind: &str) -> Weight {
        self.layer.share(self.tensor(kind, &self.layer.shape[..1]))
    }

    /// Lowering bytes and zero points alike leaves their differences as they are.
    fn signed(&self, mut stored: Weight, rank: usize) -> Weight {
        if self.is_unsigned {
            stored = Weight::Sum([stored, Weight::Fill { value: -128.0, shape: vec![1; rank] }].into());
        }
        Weight::Cast(stored.into(), DType::I8)
    }
}
