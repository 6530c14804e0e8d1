//! The reference interpreter: each operation by its definition, with sums in f64.
//!
//! Passes and kernels are tested against it, so it is written to be obviously right, not fast.

mod layers;
mod norm_parts;
mod rotary;

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;

pub use layers::timestep_frequencies;
pub use rotary::rotation_frequencies;

use crate::{Graph, List, Op, Pointwise, Role, Tensor, Value, WeightError, Weights, Window};

/// Why a graph could not be interpreted.
#[derive(Debug, thiserror::Error)]
pub enum InterpretError {
    /// An input is absent or has another shape.
    #[error("input `{name}` must be given, with shape {}", List(shape))]
    Input {
        /// The input's name.
        name: String,
        /// The shape that the graph takes.
        shape: Vec<usize>,
    },
    /// A weight could not be read.
    #[error(transparent)]
    Weight(#[from] WeightError),
}

/// Computes a graph's outputs.
pub fn interpret(
    graph: &Graph,
    weights: &dyn Weights,
    inputs: &BTreeMap<String, Tensor>,
) -> Result<BTreeMap<String, Tensor>, InterpretError> {
    let mut outputs = BTreeMap::new();
    interpret_each(graph, weights, inputs, |value, result| {
        for (name, _) in graph.outputs().filter(|&(_, output)| output == value) {
            outputs.insert(name.to_owned(), result.clone());
        }
        ControlFlow::Continue(())
    })?;
    Ok(outputs)
}

/// Shows `observe` every value in order, until that breaks. A value is held only while a later one reads it.
pub fn interpret_each(
    graph: &Graph,
    weights: &dyn Weights,
    inputs: &BTreeMap<String, Tensor>,
    mut observe: impl FnMut(Value, &Tensor) -> ControlFlow<()>,
) -> Result<(), InterpretError> {
    let mut last_readers = HashMap::new();
    for value in graph.values() {
        last_readers.extend(graph[value].operands().map(|operand| (operand, value)));
    }
    let mut results: HashMap<Value, Tensor> = HashMap::new();
    for value in graph.values() {
        let node = &graph[value];
        let args: Vec<&Tensor> = node.args.iter().map(|arg| &results[arg]).collect();
        let shape = graph.shape(value);
        let arg = |role| node.position(role).map(|position| args[position]);
        let mut result = match &node.op {
            Op::Input { name, optional, .. } => match inputs.get(name) {
                None if *optional => Tensor::from_fn(shape, |_| 0.0),
                Some(tensor) if tensor.shape == shape => tensor.clone(),
                _ => return Err(InterpretError::Input { name: name.clone(), shape: shape.to_vec() }),
            },
            Op::Weight(weight) => weight.evaluate(weights)?,
            &Op::Conv2d { stride, pad } => {
                let (x, weight) = (args[0].transpose(&[0, 2, 3, 1]), args[1].transpose(&[0, 2, 3, 1]));
                let window = Window { stride, pad, upsample: 1 };
                let channels_last = [shape[0], shape[2], shape[3], shape[1]];
                let sums = layers::contract(&x, &weight, window, &channels_last);
                add_bias(sums, args.get(2)).transpose(&[0, 3, 1, 2])
            }
            Op::Linear => add_bias(layers::linear(args[0], args[1], shape), args.get(2)),
            &Op::GroupNorm { groups, eps } => layers::group_norm(args[0], 1, groups, eps, args[1], args[2]),
            &Op::RowNorm { centred, eps } => layers::row_norm(args[0], centred, eps, &args[1..]),
            Op::Lookup => layers::gather(args[0], args[1], 0, shape),
            &Op::Iota { axis, start, .. } => Tensor::from_fn(shape, |at| (start + at[axis]) as f32),
            Op::Rotations { widths, theta } => rotary::rotations(args[0], widths, *theta, shape),
            &Op::Rope { pairing, eps } => {
                let normal =
                    eps.map(|eps| layers::row_norm(args[0], false, eps, arg(Role::Scale).as_slice()));
                rotary::rope(normal.as_ref().unwrap_or(args[0]), args[1], pairing)
            }
            &Op::Gather { first } => layers::gather(args[0], args[1], first, shape),
            Op::ArgMax => layers::argmax(args[0], shape),
            Op::Magnitudes => layers::magnitudes(args[0], shape),
            &(Op::Contract(window) | Op::IntContract(window)) => {
                let x = Tensor::concat(&args[..node.sources().len()], shape.len() - 1);
                let mut weight = args[args.len() - 1].clone();
                if let [zero_points, _] = args[node.sources().len()..] {
                    let rows =
                        weight.data.chunks_mut(args[args.len() - 1].data.len() / zero_points.data.len());
                    rows.zip(&zero_points.data)
                        .for_each(|(row, zero)| row.iter_mut().for_each(|x| *x -= zero));
                }
                match shape.len() {
                    4 => layers::contract(&x, &weight, window, shape),
                    _ => layers::linear(&x, &weight, shape),
                }
            }
            &Op::Normalize { groups, eps } => {
                let (sources, affine) = args.split_at(args.len() - 2);
                let last = shape.len() - 1;
                layers::group_norm(&Tensor::concat(sources, last), last, groups, eps, affine[0], affine[1])
            }
            &Op::Moments { chunk } => {
                norm_parts::moments(&Tensor::concat(&args, args[0].shape.len() - 1), chunk, shape)
            }
            &Op::MergeMoments { groups, eps } => {
                norm_parts::merge(args[0], groups, eps, args[1], args[2], shape)
            }
            Op::ApplyNorm => norm_parts::apply(
                &Tensor::concat(&args[..args.len() - 1], shape.len() - 1),
                args[args.len() - 1],
            ),
            &Op::Attention { heads, scale, causal, .. } => {
                let count = arg(Role::Count).map_or(usize::MAX, |count| count.data[0] as usize);
                let visible = |query: usize| if causal { count.min(query + 1) } else { count };
                layers::attention([args[0], args[1], args[2]], heads, scale, arg(Role::Bias), visible).0
            }
            &Op::PartialAttention { heads, scale } => {
                let (mixed, logarithms) =
                    layers::attention([args[0], args[1], args[2]], heads, scale, None, |_| usize::MAX);
                let repeated = logarithms.remap(&[shape[0], shape[1], 4 * heads], |axis, i| {
                    Some(if axis == 2 { i / 4 } else { i })
                });
                Tensor::concat(&[&mixed, &repeated], 2)
            }
            &Op::TimestepEmbedding { width, cos_first, shift } => {
                layers::timestep_embedding(args[0], width, cos_first, shift)
            }
            &Op::Pointwise(function) => pointwise(function, args[0], args.get(1).copied(), shape),
            Op::Pad { before, .. } => args[0]
                .remap(shape, |axis, i| i.checked_sub(before[axis]).filter(|&i| i < args[0].shape[axis])),
            Op::Upsample { factors } => args[0].remap(shape, |axis, i| Some(i / factors[axis])),
            &Op::Concat { axis } => Tensor::concat(&args, axis),
            &Op::Slice { axis, start, len } => args[0].slice(axis, start, len),
            Op::Transpose { perm } => args[0].transpose(perm),
            Op::Reshape { .. } => Tensor { shape: shape.to_vec(), data: args[0].data.clone() },
        };
        for step in &node.epilogue {
            result = pointwise(step.function, &result, step.operand.map(|v| &results[&v]), shape);
        }
        if observe(value, &result).is_break() {
            break;
        }
        if last_readers.contains_key(&value) {
            results.insert(value, result);
        }
        for operand in node.operands().filter(|operand| last_readers[operand] == value) {
            results.remove(&operand);
        }
    }
    Ok(())
}

fn add_bias(mut sums: Tensor, bias: Option<&&Tensor>) -> Tensor {
    if let Some(bias) = bias {
        sums.data.iter_mut().zip(bias.data.iter().cycle()).for_each(|(sum, bias)| *sum += bias);
    }
    sums
}

fn pointwise(function: Pointwise, a: &Tensor, b: Option<&Tensor>, shape: &[usize]) -> Tensor {
    let (mut result, b) = (a.broadcast(shape), b.unwrap_or(a).broadcast(shape));
    for (a, b) in result.data.iter_mut().zip(b.data) {
        *a = match function {
            Pointwise::Add => *a + b,
            Pointwise::Mul => *a * b,
            Pointwise::Sub => *a - b,
            Pointwise::SubFrom => b - *a,
            Pointwise::Div => *a / b,
            Pointwise::DivInto => b / *a,
            Pointwise::Tanh => f64::from(*a).tanh() as f32,
            Pointwise::Sigmoid => (1.0 + f64::from(-*a).exp()).recip() as f32,
            Pointwise::GeluTanh => {
                let x = f64::from(*a);
                let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
                (x * (1.0 + inner.tanh()) / 2.0) as f32
            }
            Pointwise::Min => a.min(b),
            Pointwise::Max => a.max(b),
            Pointwise::Exp => a.exp(),
            Pointwise::Relu if *a < 0.0 => 0.0,
            Pointwise::Prelu if *a < 0.0 => *a * b,
            Pointwise::Relu | Pointwise::Prelu => *a,
            Pointwise::Gate if b == 0.0 => 0.0,
            Pointwise::Gate => *a * b,
            Pointwise::Rsqrt => a.sqrt().recip(),
            Pointwise::Quantize => a.round_ties_even().clamp(-128.0, 127.0),
            Pointwise::Silu => (f64::from(*a) / (1.0 + f64::from(-*a).exp())) as f32,
            Pointwise::Gelu => (f64::from(*a) * (1.0 + libm::erf(f64::from(*a) / 2f64.sqrt())) / 2.0) as f32,
            Pointwise::QuickGelu => (f64::from(*a) / (1.0 + (-1.702 * f64::from(*a)).exp())) as f32,
        };
    }
    result
}
