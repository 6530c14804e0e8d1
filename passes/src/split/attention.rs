//! Attention over too many keys becomes attention over ranges of them. Weighing each range's result
//! by its softmax's denominator gives exactly the whole.

use std::ops::Range;

use diffc_ir::{Node, Op, Pointwise, Step, TypeError, Value, Weight};

use super::pieces::Piece;
use super::{Splitter, ranges};

/// The kernel holds the scores of at least this many queries at once, in rows padded to whole quads.
const QUERIES_HELD: usize = 64;

impl Splitter<'_> {
    /// The ranges of keys for an attention node of the old graph. Keys that a mask may hide are a
    /// prompt's, which are few, and stay whole.
    pub(super) fn key_ranges(&self, node: &Node) -> impl Iterator<Item = Range<usize>> + use<> {
        let shape = self.old.shape(node.args[1]);
        let (batch, keys, channels) = (shape[0], shape[1], shape[2]);
        let most =
            (self.limits.elements() / (batch * channels.max(QUERIES_HELD))).min(self.limits.terms) / 4 * 4;
        let is_masked = node.args.len() > 3 || matches!(node.op, Op::Attention { causal: true, .. });
        ranges(keys, if is_masked { keys } else { most.max(4) })
    }

    pub(super) fn attention(&mut self, piece: &Piece, heads: usize, scale: f32) -> Result<Value, TypeError> {
        let (node, ranges) = (&piece.node, self.key_ranges(&piece.node).collect::<Vec<_>>());
        if ranges.len() == 1 {
            let operands = self.gather_operands(piece)?;
            return self.add(node.with_operands(&operands));
        }
        let queries = self.gather(node.args[0], piece.operands().next().and_then(|(_, region)| region))?;
        let shape = self.new.shape(queries).to_vec();
        let label = node.label.as_str();
        let by_head = |width: usize| Op::Reshape { shape: vec![shape[0], shape[1], heads, width] };

        // Each range's result, [N,T,heads,width], and the logarithm of its weight, [N,T,heads,1].
        let (mut results, mut logarithms) = (Vec::new(), Vec::new());
        for range in ranges {
            let region = (1, range);
            let args = [
                queries,
                self.gather(node.args[1], Some(&region))?,
                self.gather(node.args[2], Some(&region))?,
            ];
            let part =
                self.add(Node::new(format!("{label}.partial"), Op::PartialAttention { heads, scale }, args))?;
            let (result, logarithm) =
                (self.slice(part, 2, 0..shape[2])?, self.slice(part, 2, shape[2]..shape[2] + 4 * heads)?);
            results.push(self.add(Node::new(label, by_head(shape[2] / heads), [result]))?);
            let repeated = self.add(Node::new(label, by_head(4), [logarithm]))?;
            logarithms.push(self.slice(repeated, 3, 0..1)?);
        }

        let minus_one = self.new.add_weight(Weight::Fill { value: -1.0, shape: vec![1; 4] })?;
        let mut chain = |function, args: &[Value], steps: &[(Pointwise, Option<Value>)]| {
            let epilogue = steps.iter().map(|&(function, operand)| Step { function, operand }).collect();
            self.add(Node { epilogue, ..Node::new(format!("{label}.merged"), Op::Pointwise(function), args) })
        };
        let largest =
            logarithms[1..].iter().try_fold(logarithms[0], |a, &b| chain(Pointwise::Max, &[a, b], &[]))?;
        let mut weigh = |index: usize, earlier: Option<(Value, Value)>| {
            let steps = [(Pointwise::Add, Some(logarithms[index])), (Pointwise::Exp, None)];
            let weight = chain(Pointwise::Mul, &[largest, minus_one], &steps)?;
            let Some((sum, total)) = earlier else {
                return Ok((chain(Pointwise::Mul, &[results[index], weight], &[])?, weight));
            };
            let sum = chain(Pointwise::Mul, &[results[index], weight], &[(Pointwise::Add, Some(sum))])?;
            Ok((sum, chain(Pointwise::Add, &[total, weight], &[])?))
        };
        let first = weigh(0, None)?;
        let (sum, total) =
            (1..results.len()).try_fold(first, |earlier, index| weigh(index, Some(earlier)))?;
        // Dividing is multiplying twice by the inverse root.
        let root = chain(Pointwise::Rsqrt, &[total], &[])?;
        let mixed = chain(Pointwise::Mul, &[sum, root], &[(Pointwise::Mul, Some(root))])?;
        let mixed = self.add(Node::new(label, Op::Reshape { shape: shape.clone() }, [mixed]))?;

        let mut operands = node.args.clone();
        for (operand, region) in piece.operands().skip(node.args.len()) {
            operands.push(self.gather(operand, region)?);
        }
        self.finish(&node.with_operands(&operands), mixed)
    }
}
