//! A matrix that is too large is cut by its rows, which are the result's channels. Where a block of
//! rows is still too large, or its sums too long, the input's channels are cut as well. An embedding
//! table is cut by its rows too.

use std::ops::Range;

use diffc_ir::{DType, Node, Op, Pointwise, Step, TypeError, Value};

use super::bands::overlap;
use super::{Splitter, ranges};

/// The pack pads a matrix's rows to a multiple of this, and its input channels to a multiple of 4,
/// or of 16 for integer sums.
const ROW_BLOCK: usize = 32;
/// So many products of at most 128 · 255 fit an i32.
const MAX_INTEGER_TERMS: usize = 1 << 16;

impl Splitter<'_> {
    /// Adds a contraction whose operands are already in the new graph.
    pub(super) fn contract(&mut self, node: Node) -> Result<Value, TypeError> {
        let matrix = self.new.ty(node.args[node.args.len() - 1]).clone();
        let (outputs, taps, inputs) = (matrix.shape[0], matrix.shape[1] * matrix.shape[2], matrix.shape[3]);
        let (unit, terms) = match node.op {
            Op::IntContract(_) => (16, self.limits.terms.min(MAX_INTEGER_TERMS)),
            _ => (4, self.limits.terms),
        };
        let binding_bytes = self.limits.elements() * 4;
        let mut dtype = matrix.dtype;
        let mut depth = inputs.next_multiple_of(unit);
        if taps * depth > terms || ROW_BLOCK * dtype.bytes(taps * depth) > binding_bytes {
            // Blocks that are cut across their rows become floats.
            if matches!(dtype, DType::Blocks(_)) && depth > unit {
                dtype = DType::F32;
            }
            let room = binding_bytes / ROW_BLOCK / dtype.bytes(1);
            depth = (terms.min(room) / taps / unit * unit).clamp(unit, depth);
        }
        let rows = (binding_bytes / dtype.bytes(taps * depth) / ROW_BLOCK * ROW_BLOCK).max(ROW_BLOCK);

        let mut parts = Vec::new();
        for channels in ranges(outputs, rows) {
            let mut part = node.clone();
            for operand in part.epilogue.iter_mut().filter_map(|step| step.operand.as_mut()) {
                let shape = self.new.shape(*operand);
                if shape[shape.len() - 1] == outputs {
                    *operand = self.slice(*operand, shape.len() - 1, channels.clone())?;
                }
            }
            for by_row in &mut part.args[node.sources().len()..] {
                *by_row = self.slice(*by_row, 0, channels.clone())?;
            }
            parts.push(if depth >= inputs {
                self.add(part)?
            } else {
                self.sum_in_stages(part, ranges(inputs, depth))?
            });
        }
        let axis = self.new.shape(parts[0]).len() - 1;
        self.join(&node.label, parts, axis)
    }

    /// One contraction for each range of input channels, then their sum and the epilogue.
    fn sum_in_stages(
        &mut self,
        node: Node,
        stages: impl Iterator<Item = Range<usize>>,
    ) -> Result<Value, TypeError> {
        let (sources, matrix) = (node.sources(), node.args[node.args.len() - 1]);
        let axis = self.new.shape(matrix).len() - 1;
        let mut sums = Vec::new();
        for channels in stages {
            let (mut args, mut start) = (Vec::new(), 0);
            for &source in sources {
                let last = self.new.shape(source).len() - 1;
                let own = start..start + self.new.shape(source)[last];
                start = own.end;
                if let Some(shared) = overlap(&own, &channels) {
                    args.push(self.slice(source, last, shared)?);
                }
            }
            args.extend(&node.args[sources.len()..node.args.len() - 1]);
            args.push(self.slice(matrix, axis, channels)?);
            sums.push(self.add(Node::new(format!("{}.partial", node.label), node.op.clone(), args))?);
        }
        self.sum(&node, &sums)
    }

    /// Adds a `gather` whose operands are already in the new graph. Each range of the table's rows
    /// gives zeros for the ids of the others.
    pub(super) fn look_up(&mut self, node: Node, first: usize) -> Result<Value, TypeError> {
        let table = self.new.ty(node.args[1]).clone();
        let most = self.limits.elements() * 4 / table.dtype.bytes(table.shape[1]).next_multiple_of(4);
        if table.shape[0] <= most {
            return self.add(node);
        }
        let mut parts = Vec::new();
        for rows in ranges(table.shape[0], most) {
            let op = Op::Gather { first: first + rows.start };
            let args = [node.args[0], self.slice(node.args[1], 0, rows)?];
            parts.push(self.add(Node::new(format!("{}.partial", node.label), op, args))?);
        }
        self.sum(&node, &parts)
    }

    /// The sum of a node's partial results, then its epilogue.
    fn sum(&mut self, node: &Node, sums: &[Value]) -> Result<Value, TypeError> {
        let add = |earlier: Value, next: Value| {
            Node::new(&node.label, Op::Pointwise(Pointwise::Add), [earlier, next])
        };
        let total = sums[1..].iter().try_fold(sums[0], |earlier, &next| self.add(add(earlier, next)))?;
        self.finish(node, total)
    }

    /// Applies a node's epilogue to a result that was computed without it.
    pub(super) fn finish(&mut self, node: &Node, result: Value) -> Result<Value, TypeError> {
        let Some((&Step { function, operand }, rest)) = node.epilogue.split_first() else {
            return Ok(result);
        };
        let args: Vec<Value> = [result].into_iter().chain(operand).collect();
        self.add(Node { epilogue: rest.to_vec(), ..Node::new(&node.label, Op::Pointwise(function), args) })
    }
}
