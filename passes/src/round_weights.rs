//! `round-weights`: stores each float matrix as bytes, with a scale for each row. Activations and
//! sums stay f32.

use diffc_ir::{BlockFormat, DType, Graph, Node, Op, Pointwise, TypeError, Weight};

use crate::narrow::wide_matrix;

/// A matrix with fewer channels on a side is a network's first or last. It saves next to nothing,
/// and its error reaches the result undiluted.
pub(crate) const FEWEST_CHANNELS: usize = 17;

pub(crate) fn round_weights(old: &Graph) -> Result<Graph, TypeError> {
    old.rewrite(|new, value, mut node| {
        // A row of a table has no epilogue to be scaled in, so it gets blocks, which hold their own scales.
        if node.op == Op::Lookup
            && let Some(table) = wide_matrix(new, &node).cloned()
        {
            node.args[1] = new.add_weight(Weight::Cast(table.into(), DType::Blocks(BlockFormat::Q8_0)))?;
        }
        let Some(matrix) = float_matrix(new, &node).cloned() else { return new.add(node) };
        let mut per_channel = old.shape(value).to_vec();
        per_channel[..old.shape(value).len() - 1].fill(1);
        let scales = new.add_weight(Weight::RowScales(matrix.clone().into()).reshape(&per_channel))?;
        node.args.pop();
        node.args.push(new.add_weight(Weight::RowBytes(matrix.into()))?);
        let label = format!("{}.rescaled", node.label);
        let sums = new.add(node)?;
        new.add(Node::new(label, Op::Pointwise(Pointwise::Mul), [sums, scales]))
    })
}

/// A contraction that already has an epilogue comes from a dump, and is left as it is.
fn float_matrix<'a>(graph: &'a Graph, node: &Node) -> Option<&'a Weight> {
    let &matrix =
        node.args.last().filter(|_| matches!(node.op, Op::Contract(_)) && node.epilogue.is_empty())?;
    let ty = graph.ty(matrix);
    graph.weight(matrix).filter(|_| ty.dtype == DType::F32 && ty.shape[0].min(ty.shape[3]) >= FEWEST_CHANNELS)
}
