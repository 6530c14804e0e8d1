//! The RMS norm of a head's queries or keys runs in the kernel that rotates them, so they are stored only once.

use diffc_ir::{Graph, Op, Role, TypeError};

pub(super) fn absorb_norms(old: &Graph) -> Result<Graph, TypeError> {
    old.rewrite(|new, value, mut node| {
        if let Op::Rope { pairing, eps: None } = node.op
            && let norm = &new[node.args[0]]
            && let Op::RowNorm { centred: false, eps } = norm.op
            && old.is_used_once(old[value].args[0])
            && norm.epilogue.is_empty()
            && norm.arg(Role::Shift).is_none()
            && norm.hoisted == node.hoisted
            && node.epilogue.is_empty()
        {
            node.op = Op::Rope { pairing, eps: Some(eps) };
            node.args[0] = norm.args[0];
            node.args.extend(norm.arg(Role::Scale));
            node.note_fusion(norm);
        }
        new.add(node)
    })
}
