//! Which element types each operation takes and gives.
//!
//! Kernels hold an i8 activation as words of four channels, and write whole words. So only
//! operations that leave every row starting on a word may move one.

use crate::infer::require;
use crate::{DType, Graph, Node, Op, Pointwise, Value};

/// The element type of a node whose shape is known to be `shape`.
pub(crate) fn element_type(graph: &Graph, node: &Node, shape: &[usize]) -> Result<DType, String> {
    let dtype = |value: Value| graph.ty(value).dtype;
    let (args, last) = (&node.args[..], shape.len() - 1);
    if let Op::Weight(weight) = &node.op {
        return Ok(weight.dtype());
    }
    if matches!(node.op, Op::Slice { .. } | Op::Concat { .. } | Op::Reshape { .. })
        && args.iter().all(|&arg| is_bytes(graph, arg))
    {
        let channels = width(graph, args[0]);
        let keeps_words = match node.op {
            Op::Slice { axis, start, len } if axis == last => {
                start.is_multiple_of(4) && (len.is_multiple_of(4) || start + len == channels)
            }
            Op::Concat { axis } if axis == last => join_on_words(graph, args),
            _ => shape[last] == channels,
        };
        require!(keeps_words, "it would divide an i8 value's channels other than in fours");
        return Ok(DType::I8);
    }

    let matrix = match node.op {
        Op::Conv2d { .. } | Op::Linear => Some(1),
        _ => node.op.window().map(|_| args.len() - 1),
    };
    let is_integer = matches!(node.op, Op::IntContract(_));
    for (position, operand) in node.operands().enumerate() {
        if matrix == Some(position) {
            require!(graph.weight(operand).is_some(), "its matrix must be a weight");
            require!(!is_integer || dtype(operand) == DType::I8, "its matrix must be i8");
            // Kernels pad each tap's channels to fours, and blocks run on from one tap to the next.
            if let (DType::Blocks(_), Some(_), &[_, down, across, channels]) =
                (dtype(operand), node.op.window(), graph.shape(operand))
            {
                require!(
                    down * across == 1 || channels.is_multiple_of(4),
                    "a convolution's matrix in blocks must take a multiple of 4 channels"
                );
            }
        } else if is_integer && position < node.sources().len() {
            require!(is_bytes(graph, operand), "operand {} must come from `quantize`", position + 1);
        } else if matches!(node.op, Op::Gather { .. } | Op::Lookup) && position == 1 {
            require!(
                dtype(operand) == DType::F32 || width(graph, operand).is_multiple_of(4),
                "an {} table's width must be a multiple of 4",
                dtype(operand)
            );
        } else {
            require!(dtype(operand) == DType::F32, "operand {} must be f32", position + 1);
        }
    }
    require!(
        !is_integer || join_on_words(graph, node.sources()),
        "its sources must join in fours of channels"
    );

    let own = if let Op::Pointwise(function) = node.op { Some(function) } else { None };
    let functions: Vec<Pointwise> =
        own.into_iter().chain(node.epilogue.iter().map(|step| step.function)).collect();
    let Some(place) = functions.iter().position(|&function| function == Pointwise::Quantize) else {
        return Ok(DType::F32);
    };
    require!(place + 1 == functions.len(), "nothing can follow `quantize` in an epilogue");
    if let Op::Attention { heads, .. } = node.op {
        require!(
            (shape[last] / heads).is_multiple_of(4),
            "to be quantised, its heads must be fours of channels"
        );
    }
    Ok(DType::I8)
}

fn is_bytes(graph: &Graph, value: Value) -> bool {
    graph.ty(value).dtype == DType::I8 && graph.weight(value).is_none()
}

fn width(graph: &Graph, value: Value) -> usize {
    graph.shape(value)[graph.shape(value).len() - 1]
}

fn join_on_words(graph: &Graph, parts: &[Value]) -> bool {
    parts[..parts.len() - 1].iter().all(|&part| width(graph, part).is_multiple_of(4))
}
