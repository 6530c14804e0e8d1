//! `hoist`: marks what does not change between sampling steps, so that it runs once.

use diffc_ir::{Graph, Node, Op, TypeError};

pub(crate) fn hoist(old: &Graph) -> Result<Graph, TypeError> {
    old.rewrite(|new, _, node| {
        let is_leaf = matches!(node.op, Op::Input { .. } | Op::Weight(_));
        let hoisted = !is_leaf && node.operands().all(|operand| new.is_invariant(operand));
        new.add(Node { hoisted, ..node })
    })
}
