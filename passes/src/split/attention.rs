//! Attention whose keys are too large becomes attention in groups of heads. Where that is not enough, it becomes
//! attention over ranges of the keys. Weighing each range's result by its softmax's denominator gives exactly the whole.

use diffc_ir::{Node, Op, Pointwise, Role, Step, TypeError, Value};

use super::pieces::Piece;
use super::{Splitter, ranges};

/// The kernel holds the scores of at least this many queries at once, in rows padded to whole quads.
const QUERIES_HELD: usize = 64;

/// How an attention's keys and values are cut.
pub(super) enum Cut {
    Whole,
    /// Into groups of so many of their own heads.
    Heads(usize),
    /// Into ranges of so many keys.
    Keys(usize),
}

impl Splitter<'_> {
    /// The cut for an attention node of the old graph. Keys that have a mask or a bias are never cut into ranges.
    pub(super) fn attention_cut(&self, node: &Node, heads: usize) -> Cut {
        let shape = self.old.shape(node.args[1]);
        let (batch, keys, channels) = (shape[0], shape[1], shape[2]);
        let width = self.old.shape(node.args[0])[2] / heads;
        let most_keys = |channels: usize| {
            (self.limits.elements() / (batch * channels.max(QUERIES_HELD))).min(self.limits.terms) / 4 * 4
        };
        let is_masked = node.arg(Role::Count).is_some()
            || matches!(node.op, Op::Attention { causal, has_bias, .. } if causal || has_bias);
        if keys <= most_keys(channels).max(4) {
            Cut::Whole
        } else if is_masked || keys <= most_keys(width) {
            let key_heads = channels / width;
            let groups = key_heads.div_ceil((self.limits.elements() / (batch * keys * width)).max(1));
            if groups == 1 { Cut::Whole } else { Cut::Heads(key_heads.div_ceil(groups)) }
        } else {
            Cut::Keys(most_keys(channels).max(4))
        }
    }

    pub(super) fn attention(&mut self, piece: &Piece, heads: usize, scale: f32) -> Result<Value, TypeError> {
        let node = &piece.node;
        let mixed = match self.attention_cut(node, heads) {
            Cut::Whole => {
                let operands = self.gather_operands(piece)?;
                return self.add(node.with_operands(&operands));
            }
            Cut::Heads(count) => self.by_heads(piece, heads, count)?,
            Cut::Keys(count) => self.by_keys(piece, heads, scale, count)?,
        };
        let mut operands = node.args.clone();
        for (operand, region) in piece.operands().skip(node.args.len()) {
            operands.push(self.gather(operand, region)?);
        }
        self.finish(&node.with_operands(&operands), mixed)
    }

    /// The piece's attention without its epilogue, for `count` heads of the keys at a time.
    fn by_heads(&mut self, piece: &Piece, all_heads: usize, count: usize) -> Result<Value, TypeError> {
        let node = &piece.node;
        let width = self.old.shape(node.args[0])[2] / all_heads;
        let key_heads = self.old.shape(node.args[1])[2] / width;
        let sharers = all_heads / key_heads;
        let mut results = Vec::new();
        for group in ranges(key_heads, count) {
            let own_heads = group.start * sharers..group.end * sharers;
            let mut args = Vec::new();
            for ((operand, region), role) in piece.operands().zip(node.op.roles(node.args.len())) {
                if matches!(role, Role::Keys | Role::Values) {
                    args.push(self.gather(operand, Some(&(2, group.start * width..group.end * width)))?);
                    continue;
                }
                let whole = self.gather(operand, region)?;
                args.push(match role {
                    Role::Queries => self.slice(whole, 2, own_heads.start * width..own_heads.end * width)?,
                    Role::Bias if self.new.shape(whole)[1] > 1 => self.slice(whole, 1, own_heads.clone())?,
                    _ => whole,
                });
            }
            let mut op = node.op.clone();
            if let Op::Attention { heads, .. } = &mut op {
                *heads = own_heads.len();
            }
            results.push(self.add(Node::new(&node.label, op, args))?);
        }
        self.join(&node.label, results, 2)
    }

    /// The piece's attention without its epilogue, over `count` keys at a time.
    fn by_keys(&mut self, piece: &Piece, heads: usize, scale: f32, count: usize) -> Result<Value, TypeError> {
        let node = &piece.node;
        let queries = self.gather(node.args[0], piece.operands().next().and_then(|(_, region)| region))?;
        let shape = self.new.shape(queries).to_vec();
        let label = node.label.as_str();
        let by_head = |width: usize| Op::Reshape { shape: vec![shape[0], shape[1], heads, width] };

        // Each range's result, [N,T,heads,width], and the logarithm of its weight, [N,T,heads,1].
        let (mut results, mut logarithms) = (Vec::new(), Vec::new());
        for range in ranges(self.old.shape(node.args[1])[1], count) {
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

        let mut chain = |function, args: &[Value], steps: &[(Pointwise, Option<Value>)]| {
            let epilogue = steps.iter().map(|&(function, operand)| Step { function, operand }).collect();
            self.add(Node { epilogue, ..Node::new(format!("{label}.merged"), Op::Pointwise(function), args) })
        };
        let largest =
            logarithms[1..].iter().try_fold(logarithms[0], |a, &b| chain(Pointwise::Max, &[a, b], &[]))?;
        let mut weigh = |index: usize, earlier: Option<(Value, Value)>| {
            let weight = chain(Pointwise::Sub, &[logarithms[index], largest], &[(Pointwise::Exp, None)])?;
            let Some((sum, total)) = earlier else {
                return Ok((chain(Pointwise::Mul, &[results[index], weight], &[])?, weight));
            };
            let sum = chain(Pointwise::Mul, &[results[index], weight], &[(Pointwise::Add, Some(sum))])?;
            Ok((sum, chain(Pointwise::Add, &[total, weight], &[])?))
        };
        let first = weigh(0, None)?;
        let (sum, total) =
            (1..results.len()).try_fold(first, |earlier, index| weigh(index, Some(earlier)))?;
        let mixed = chain(Pointwise::Div, &[sum, total], &[])?;
        self.add(Node::new(label, Op::Reshape { shape: shape.clone() }, [mixed]))
    }
}
