//! The typing rule of each operation.
//!
//! Attributes can come from a user's text, so sums and products of them saturate, and the
//! result's size is checked last.

use crate::elements::element_type;
use crate::{Graph, List, MAX_ELEMENTS, MAX_RANK, Node, Op, Type, Value, Window};

/// Why a node's operands or attributes do not suit it.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("{op}{}: {problem}", if label.is_empty() { String::new() } else { format!(" `{label}`") })]
pub struct TypeError {
    op: &'static str,
    label: String,
    problem: String,
    is_too_large: bool,
}

impl TypeError {
    /// Whether the node's result would have more than [`MAX_ELEMENTS`] elements.
    pub fn is_too_large(&self) -> bool {
        self.is_too_large
    }
}

pub(crate) type Shape = Result<Vec<usize>, String>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}

pub(crate) use require;

pub(crate) fn infer(graph: &Graph, node: &Node) -> Result<Type, TypeError> {
    let error = |problem, is_too_large| TypeError {
        op: node.op.name(),
        label: node.label.clone(),
        problem,
        is_too_large,
    };
    let shape = op_shape(graph, node).map_err(|problem| error(problem, false))?;
    let is_too_large = element_count(&shape) > MAX_ELEMENTS;
    node_type(graph, node, shape).map_err(|problem| error(problem, is_too_large))
}

fn node_type(graph: &Graph, node: &Node, shape: Vec<usize>) -> Result<Type, String> {
    let shape = bounded(shape)?;
    require!(node.epilogue.is_empty() || node.op.takes_epilogue(), "it takes no epilogue");
    for step in &node.epilogue {
        let name = step.function.name();
        require!(
            step.function.is_binary() == step.operand.is_some(),
            "`{name}` in its epilogue has the wrong number of operands"
        );
        if let Some(operand) = step.operand {
            require!(
                broadcast(&shape, graph.shape(operand))? == shape,
                "`{name}` in its epilogue would make it larger than {}",
                List(&shape)
            );
        }
    }

    Ok(Type { dtype: element_type(graph, node, &shape)?, shape })
}

fn op_shape(graph: &Graph, node: &Node) -> Shape {
    let args: Vec<&[usize]> = node.args.iter().map(|&arg: &Value| graph.shape(arg)).collect();
    match (&node.op, args.as_slice()) {
        (Op::Input { shape, .. }, []) => Ok(shape.clone()),
        (Op::Weight(weight), []) => weight.checked_shape(),
        (&Op::Conv2d { stride, pad }, [x, weight, bias @ ..]) if bias.len() <= 1 => {
            let (&[n, c, h, w], &[o, i, kh, kw]) = (*x, *weight) else {
                return Err("its input and weight must have 4 axes".into());
            };
            per_channel(bias, o)?;
            let window = Window { stride, pad, upsample: 1 };
            transpose(&contract(&[n, h, w, c], &[o, kh, kw, i], window)?, &[0, 3, 1, 2])
        }
        (Op::Linear, [x, weight, bias @ ..]) if bias.len() <= 1 => {
            let &[o, i] = *weight else { return Err("its weight must have 2 axes".into()) };
            per_channel(bias, o)?;
            contract(x, &[o, 1, 1, i], Window::default())
        }
        (&Op::GroupNorm { groups, eps }, [x, scale, shift]) => normalize(x, 1, groups, eps, &[scale, shift]),
        (&Op::RowNorm { eps, .. }, [x, affine @ ..]) if affine.len() <= 2 => {
            normalize(x, x.len() - 1, 1, eps, affine)
        }
        (Op::Lookup, [ids, table]) => {
            let is_input = matches!(graph[node.args[0]].op, Op::Input { optional: false, .. });
            require!(
                is_input && graph.weight(node.args[1]).is_some(),
                "its ids must be an input that is not optional, and its table a weight"
            );
            gather(ids, table, 0)
        }
        (&Op::Iota { ref shape, axis, start }, []) => {
            let extent = *shape.get(axis).ok_or_else(|| format!("{} has no axis {axis}", List(shape)))?;
            require!(start.saturating_add(extent) <= MAX_INDEX, "its numbers must stay below {MAX_INDEX}");
            Ok(shape.clone())
        }
        (Op::Rotations { widths, theta }, [positions]) => rotations(positions, widths, *theta),
        (&Op::Rope { eps, .. }, [x, rotations, scale @ ..]) if scale.len() <= usize::from(eps.is_some()) => {
            let width = x[x.len() - 1];
            require!(
                width.is_multiple_of(2) && rotations.last() == Some(&width) && broadcast(x, rotations)? == *x,
                "its rotations {} must broadcast to {}, and have the same even width",
                List(rotations),
                List(x)
            );
            normalize(x, x.len() - 1, 1, eps.unwrap_or(1.0), scale)
        }
        (&Op::Gather { first }, [ids, table]) => gather(ids, table, first),
        (Op::ArgMax, [x]) => {
            require!(x[x.len() - 1] <= MAX_INDEX, "its rows must have at most {MAX_INDEX} elements");
            Ok([&x[..x.len() - 1], &[1]].concat())
        }
        (&Op::Contract(window), [sources @ .., weight]) if !sources.is_empty() => {
            contract(&concat(sources, sources[0].len() - 1)?, weight, window)
        }
        (&Op::IntContract(window), [sources @ .., zero_points, weight]) if !sources.is_empty() => {
            per_channel(&[zero_points], weight[0])?;
            contract(&concat(sources, sources[0].len() - 1)?, weight, window)
        }
        (Op::Magnitudes, [x]) => Ok(vec![2, x[x.len() - 1]]),
        (&Op::Normalize { groups, eps }, [sources @ .., scale, shift]) if !sources.is_empty() => {
            let last = sources[0].len() - 1;
            normalize(&concat(sources, last)?, last, groups, eps, &[scale, shift])
        }
        (&Op::Moments { chunk }, [first, ..]) => {
            let x = concat(&args, first.len() - 1)?;
            require!(
                x.len() >= 2 && chunk > 0,
                "it needs a batch axis, a channel axis and a chunk of at least 1"
            );
            let pixels: usize = x[1..x.len() - 1].iter().product();
            Ok(vec![x[0], pixels.div_ceil(chunk), 3, x[x.len() - 1]])
        }
        (&Op::MergeMoments { groups, eps }, [moments, scale, shift]) => {
            let &[n, _, 3, c] = *moments else {
                return Err("its moments must be [batch,chunks,3,channels]".into());
            };
            normalize(&[n, 2, c], 2, groups, eps, &[scale, shift])
        }
        (Op::ApplyNorm, [sources @ .., coefficients]) if !sources.is_empty() => {
            let x = concat(sources, sources[0].len() - 1)?;
            require!(
                x.len() >= 2 && *coefficients == [x[0], 2, x[x.len() - 1]],
                "its coefficients must be [batch,2,channels]"
            );
            Ok(x)
        }
        (&Op::Attention { heads, scale, has_bias, .. }, [q, k, v, rest @ ..]) => {
            let shape = attention([q, k, v], heads, scale)?;
            let (bias, count) = rest.split_at_checked(has_bias.into()).ok_or("it lacks its bias")?;
            require!(matches!(count, [] | [[1]]), "a count of keys must be [1]; a bias is written `bias=`");
            let scores = [q[0], heads, q[1], k[1]];
            if let [bias] = bias {
                require!(broadcast(&scores, bias)? == scores, "its bias must broadcast to {}", List(&scores));
            }
            Ok(shape)
        }
        (&Op::PartialAttention { heads, scale }, [q, k, v]) => {
            let mut shape = attention([q, k, v], heads, scale)?;
            shape[2] += 4 * heads;
            Ok(shape)
        }
        (&Op::TimestepEmbedding { width, shift, .. }, [t]) => {
            require!(t.len() == 1, "its input must have 1 axis, not {}", List(t));
            require!((2..=MAX_EMBEDDING).contains(&width), "its width must be 2 to {MAX_EMBEDDING}");
            require!(
                shift.is_finite() && shift < (width / 2) as f32,
                "its shift must be below half its width"
            );
            Ok(vec![t[0], width])
        }
        (Op::Pointwise(function), [x]) if !function.is_binary() => Ok(x.to_vec()),
        (Op::Pointwise(function), [a, b]) if function.is_binary() => broadcast(a, b),
        (Op::Pad { before, after }, [x]) => {
            require!(before.len() == x.len() && after.len() == x.len(), "it needs an amount for each axis");
            Ok((0..x.len()).map(|i| x[i].saturating_add(before[i]).saturating_add(after[i])).collect())
        }
        (Op::Upsample { factors }, [x]) => {
            require!(factors.len() == x.len(), "it needs a factor for each axis");
            Ok(x.iter().zip(factors).map(|(extent, &factor)| extent.saturating_mul(factor)).collect())
        }
        (&Op::Concat { axis }, parts) => concat(parts, axis),
        (&Op::Slice { axis, start, len }, [x]) => slice(x, axis, start, len),
        (Op::Transpose { perm }, [x]) => transpose(x, perm),
        (Op::Reshape { shape }, [x]) => reshape(x, shape),
        _ => Err(format!("it cannot take {} operands", args.len())),
    }
}

/// Indices are held as f32, which has every whole number up to this.
const MAX_INDEX: usize = 1 << 24;

/// The frequencies of an embedding or of rotations are a table in the kernel's text.
const MAX_EMBEDDING: usize = 4094;

fn element_count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
}

pub(crate) fn bounded(shape: Vec<usize>) -> Shape {
    require!((1..=MAX_RANK).contains(&shape.len()), "{} must have 1 to {MAX_RANK} axes", List(&shape));
    let elements = element_count(&shape);
    require!(elements > 0, "{} is empty", List(&shape));
    require!(elements <= MAX_ELEMENTS, "{} has more than {MAX_ELEMENTS} elements", List(&shape));
    Ok(shape)
}

fn per_channel(vectors: &[&[usize]], channels: usize) -> Result<(), String> {
    for vector in vectors {
        require!(*vector == [channels], "expected a vector [{channels}], found {}", List(vector));
    }
    Ok(())
}

fn gather(ids: &[usize], table: &[usize], first: usize) -> Shape {
    let &[rows, width] = table else { return Err("its table must have 2 axes".into()) };
    require!(first.saturating_add(rows) <= MAX_INDEX, "its ids must stay below {MAX_INDEX}");
    Ok([ids, &[width]].concat())
}

fn rotations(positions: &[usize], widths: &[usize], theta: f32) -> Shape {
    let last = positions.len() - 1;
    let width = widths.iter().fold(0, |total: usize, &width| total.saturating_add(width));
    require!(positions[last] == widths.len(), "it needs a width for each of {} axes", positions[last]);
    require!(
        width <= MAX_EMBEDDING && widths.iter().all(|width| width.is_multiple_of(2)),
        "its widths must be even, and at most {MAX_EMBEDDING} together"
    );
    require!(theta.is_finite() && theta >= 1.0, "its theta must be at least 1");
    Ok([&positions[..last], &[width]].concat())
}

fn attention([q, k, v]: [&[usize]; 3], heads: usize, scale: f32) -> Shape {
    let (&[n, _, c], &[key_n, _, key_c]) = (q, k) else {
        return Err("its operands must be [batch,tokens,channels]".into());
    };
    require!(heads > 0 && c.is_multiple_of(heads), "{c} channels are not {heads} equal heads");
    require!(
        n == key_n && k == v && c.is_multiple_of(key_c) && key_c.is_multiple_of(c / heads),
        "q {}, k {} and v {} do not match",
        List(q),
        List(k),
        List(v)
    );
    require!(scale.is_finite() && scale > 0.0, "its scale must be positive");
    Ok(q.to_vec())
}

fn contract(x: &[usize], weight: &[usize], window: Window) -> Shape {
    let &[o, kh, kw, i] = weight else { return Err("its weight must have 4 axes".into()) };
    let last = x.len() - 1;
    require!(x[last] == i, "its input has {} channels, but its weight takes {i}", x[last]);
    if (kh, kw, window) == (1, 1, Window::default()) {
        return Ok([&x[..last], &[o]].concat());
    }
    let &[n, h, w, _] = x else { return Err("a window needs an input of 4 axes".into()) };
    let Window { upsample, pad: [top, left, bottom, right], stride } = window;
    require!(stride > 0 && upsample > 0, "its stride and upsampling must be at least 1");
    let side = |extent: usize, before: isize, after: isize, taps: usize| {
        let upsampled = extent.saturating_mul(upsample);
        let numbers = [upsampled, before.unsigned_abs(), after.unsigned_abs(), stride];
        require!(numbers.iter().all(|&number| number < 1 << 30), "its input, padding or stride is too large");
        let padded = upsampled.saturating_add_signed(before + after);
        require!(padded >= taps, "its window is larger than its input");
        Ok((padded - taps) / stride + 1)
    };
    Ok(vec![n, side(h, top, bottom, kh)?, side(w, left, right, kw)?, o])
}

fn normalize(x: &[usize], axis: usize, groups: usize, eps: f32, affine: &[&[usize]]) -> Shape {
    require!(x.len() >= 2, "its input needs a batch axis and a channel axis");
    let channels = x[axis];
    require!(
        groups > 0 && channels.is_multiple_of(groups),
        "{channels} channels are not {groups} equal groups"
    );
    require!(eps.is_finite() && eps > 0.0, "its eps must be positive");
    per_channel(affine, channels)?;
    Ok(x.to_vec())
}

pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Shape {
    require!(
        a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| a == b || a == 1 || b == 1),
        "{} and {} do not broadcast: they need equal ranks, and extents that are equal or 1",
        List(a),
        List(b)
    );
    Ok(a.iter().zip(b).map(|(&a, &b)| a.max(b)).collect())
}

pub(crate) fn concat(parts: &[&[usize]], axis: usize) -> Shape {
    let Some((first, rest)) = parts.split_first() else { return Err("it has nothing to join".into()) };
    require!(axis < first.len(), "{} has no axis {axis}", List(first));
    let mut shape = first.to_vec();
    for part in rest {
        require!(
            part.len() == first.len() && (0..part.len()).all(|i| i == axis || part[i] == first[i]),
            "{} and {} do not join along axis {axis}",
            List(first),
            List(part)
        );
        shape[axis] += part[axis];
    }
    Ok(shape)
}

pub(crate) fn slice(x: &[usize], axis: usize, start: usize, len: usize) -> Shape {
    require!(
        axis < x.len() && start.saturating_add(len) <= x[axis],
        "{} has no {len} elements from {start} on axis {axis}",
        List(x)
    );
    let mut shape = x.to_vec();
    shape[axis] = len;
    Ok(shape)
}

pub(crate) fn transpose(x: &[usize], perm: &[usize]) -> Shape {
    require!(
        perm.len() == x.len() && (0..x.len()).all(|axis| perm.contains(&axis)),
        "{} is not an order of the axes of {}",
        List(perm),
        List(x)
    );
    Ok(perm.iter().map(|&axis| x[axis]).collect())
}

pub(crate) fn reshape(x: &[usize], shape: &[usize]) -> Shape {
    let shape = bounded(shape.to_vec())?;
    require!(
        x.iter().product::<usize>() == shape.iter().product::<usize>(),
        "{} and {} hold different numbers of elements",
        List(x),
        List(&shape)
    );
    Ok(shape)
}
