//! `channels-last`: turns the published NCHW operations into contractions and norms on NHWC.
//!
//! Each old value is represented by a new one and the order of its axes, so a transpose in the
//! source costs nothing until an operation needs another order. Operations that work in any order
//! follow their operands. What is left are transposes at the stage's inputs and outputs.

use diffc_ir::{DType, Graph, Node, Op, Pointwise, TypeError, Value, Window};

use crate::views::{reshaped, transposed};

/// A value of the new graph that stands for one of the old: its axis `i` is the old `order[i]`.
#[derive(Clone)]
struct Placed {
    value: Value,
    order: Vec<usize>,
}

pub(crate) fn channels_last(old: &Graph) -> Result<Graph, TypeError> {
    let mut pass = Pass {
        old,
        new: Graph::new(old.stage()),
        placed: Vec::new(),
        inputs_are_nchw: old
            .values()
            .any(|value| matches!(old[value].op, Op::Conv2d { .. } | Op::GroupNorm { .. })),
    };
    for value in old.values() {
        let placed = pass.place(value)?;
        pass.placed.push(placed);
    }
    for (name, value) in old.outputs() {
        let value = pass.as_published(value)?;
        pass.new.add_output(name, value);
    }
    Ok(pass.new)
}

struct Pass<'a> {
    old: &'a Graph,
    new: Graph,
    placed: Vec<Placed>,
    inputs_are_nchw: bool,
}

impl Pass<'_> {
    fn place(&mut self, value: Value) -> Result<Placed, TypeError> {
        let old = self.old;
        let (node, shape) = (&old[value], old.shape(value));
        let (label, args) = (node.label.as_str(), node.args.as_slice());
        let published: Vec<usize> = (0..shape.len()).collect();
        let channels_last: Vec<usize> = [0].into_iter().chain(2..shape.len()).chain([1]).collect();

        let (value, order) = match &node.op {
            // Bytes are packed along their last axis, and cannot be transposed.
            _ if old.ty(value).dtype == DType::I8 => (self.copy(node, Self::as_published)?, published),
            Op::Input { .. } if self.inputs_are_nchw && shape.len() == 4 => {
                let input = self.new.add(node.clone())?;
                (transposed(&mut self.new, input, &channels_last)?, channels_last)
            }
            &Op::Conv2d { stride, pad } => {
                let operands =
                    vec![self.in_order(args[0], &channels_last)?, self.in_order(args[1], &channels_last)?];
                (self.contract(node, Window { stride, pad, upsample: 1 }, operands)?, channels_last)
            }
            Op::Linear => {
                let (x, matrix) = (self.as_published(args[0])?, self.as_published(args[1])?);
                let sides = old.shape(args[1]);
                let matrix = reshaped(&mut self.new, matrix, &[sides[0], 1, 1, sides[1]])?;
                (self.contract(node, Window::default(), vec![x, matrix])?, published)
            }
            &Op::GroupNorm { groups, eps } => {
                let x = self.in_order(args[0], &channels_last)?;
                let operands = [x, self.as_published(args[1])?, self.as_published(args[2])?];
                (self.new.add(Node::new(label, Op::Normalize { groups, eps }, operands))?, channels_last)
            }
            Op::Transpose { perm } => {
                let Placed { value, order } = &self.placed[args[0].index()];
                (*value, order.iter().map(|&axis| position(perm, axis)).collect())
            }
            Op::Reshape { .. } => {
                let source = self.placed[args[0].index()].clone();
                match order_after_reshape(old.shape(args[0]), &source.order, shape) {
                    Some(order) => (reshaped(&mut self.new, source.value, &permuted(shape, &order))?, order),
                    None => {
                        let source = self.as_published(args[0])?;
                        (reshaped(&mut self.new, source, shape)?, published)
                    }
                }
            }
            Op::Pointwise(_)
            | Op::Pad { .. }
            | Op::Upsample { .. }
            | Op::Concat { .. }
            | Op::Slice { .. } => {
                let order = self.leading_order(args);
                let node = Node { op: reordered(&node.op, &order), ..node.clone() };
                (self.copy(&node, |pass, operand| pass.in_order(operand, &order))?, order)
            }
            Op::Input { .. }
            | Op::Weight(_)
            | Op::RowNorm { .. }
            | Op::Lookup
            | Op::Iota { .. }
            | Op::Rotations { .. }
            | Op::Rope { .. }
            | Op::Gather { .. }
            | Op::ArgMax
            | Op::Magnitudes
            | Op::Contract(_)
            | Op::IntContract(_)
            | Op::Normalize { .. }
            | Op::Moments { .. }
            | Op::MergeMoments { .. }
            | Op::ApplyNorm
            | Op::Attention { .. }
            | Op::PartialAttention { .. }
            | Op::TimestepEmbedding { .. } => (self.copy(node, Self::as_published)?, published),
        };
        Ok(Placed { value, order })
    }

    /// The contraction of a `conv2d` or `linear` node, then the addition of its bias.
    fn contract(&mut self, node: &Node, window: Window, operands: Vec<Value>) -> Result<Value, TypeError> {
        let sums = self.new.add(Node::new(&node.label, Op::Contract(window), operands))?;
        let Some(&bias) = node.args.get(2) else { return Ok(sums) };
        let mut shape = vec![1; self.new.shape(sums).len() - 1];
        shape.extend(self.old.shape(bias));
        let bias = self.as_published(bias)?;
        let bias = reshaped(&mut self.new, bias, &shape)?;
        self.new.add(Node::new(format!("{}.bias", node.label), Op::Pointwise(Pointwise::Add), [sums, bias]))
    }

    /// Adds a node with each operand converted. `hoist` decides afresh what runs once.
    fn copy(
        &mut self,
        node: &Node,
        mut convert: impl FnMut(&mut Self, Value) -> Result<Value, TypeError>,
    ) -> Result<Value, TypeError> {
        let converted =
            node.operands().map(|operand| convert(self, operand)).collect::<Result<Vec<_>, _>>()?;
        self.new.add(Node { hoisted: false, ..node.with_operands(&converted) })
    }

    /// The order of the operand that would cost most to transpose. Weights cost nothing.
    fn leading_order(&self, args: &[Value]) -> Vec<usize> {
        let cost = |&&arg: &&Value| {
            let Placed { value, order } = &self.placed[arg.index()];
            (
                self.new.weight(*value).is_none(),
                self.old.shape(arg).iter().product::<usize>(),
                !order.is_sorted(),
            )
        };
        let leader = args.iter().rev().max_by_key(cost).unwrap_or(&args[0]);
        self.placed[leader.index()].order.clone()
    }

    fn in_order(&mut self, old: Value, order: &[usize]) -> Result<Value, TypeError> {
        let placed = &self.placed[old.index()];
        let perm: Vec<usize> = order.iter().map(|&axis| position(&placed.order, axis)).collect();
        transposed(&mut self.new, placed.value, &perm)
    }

    fn as_published(&mut self, old: Value) -> Result<Value, TypeError> {
        self.in_order(old, &(0..self.old.shape(old).len()).collect::<Vec<_>>())
    }
}

fn position(order: &[usize], axis: usize) -> usize {
    order.iter().take_while(|&&other| other != axis).count()
}

fn permuted(per_axis: &[usize], order: &[usize]) -> Vec<usize> {
    order.iter().map(|&axis| per_axis[axis]).collect()
}

/// The operation that does the same to operands whose axes are in `order`.
fn reordered(op: &Op, order: &[usize]) -> Op {
    match op {
        Op::Pad { before, after } => {
            Op::Pad { before: permuted(before, order), after: permuted(after, order) }
        }
        Op::Upsample { factors } => Op::Upsample { factors: permuted(factors, order) },
        &Op::Concat { axis } => Op::Concat { axis: position(order, axis) },
        &Op::Slice { axis, start, len } => Op::Slice { axis: position(order, axis), start, len },
        _ => op.clone(),
    }
}

/// The order of `to`'s axes under which a tensor of shape `from`, stored in `order`, can be
/// reshaped without moving an element. There is one when each run of axes that the reshape merges
/// or splits is stored together. Axes of extent 1 can go anywhere, and go first.
fn order_after_reshape(from: &[usize], order: &[usize], to: &[usize]) -> Option<Vec<usize>> {
    if order.is_sorted() {
        return Some((0..to.len()).collect());
    }
    let stored: Vec<usize> = order.iter().copied().filter(|&axis| from[axis] > 1).collect();
    let mut old_axes = (0..from.len()).filter(|&axis| from[axis] > 1);
    let mut new_axes = (0..to.len()).filter(|&axis| to[axis] > 1);
    let mut runs: Vec<(usize, Vec<usize>)> = Vec::new();
    while let Some(first) = old_axes.next() {
        let (start, mut run) = (position(&stored, first), Vec::new());
        let (mut last, mut old_size, mut new_size) = (start, from[first], 1);
        while old_size != new_size {
            if new_size < old_size {
                run.push(new_axes.next()?);
                new_size *= to[run[run.len() - 1]];
            } else {
                last += 1;
                let axis = old_axes.next().filter(|axis| stored.get(last) == Some(axis))?;
                old_size *= from[axis];
            }
        }
        runs.push((start, run));
    }
    runs.sort();
    Some(
        (0..to.len())
            .filter(|&axis| to[axis] == 1)
            .chain(runs.into_iter().flat_map(|(_, run)| run))
            .collect(),
    )
}
