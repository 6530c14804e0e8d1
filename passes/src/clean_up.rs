//! The clean-ups that follow every pass, so that a pass may leave dead and repeated nodes behind.

use std::collections::HashMap;

use diffc_ir::{Graph, Op, TypeError};

/// Drops what no output needs, and computes equal nodes once. Inputs stay, used or not: they are
/// the stage's interface.
pub(crate) fn clean_up(old: &Graph) -> Result<Graph, TypeError> {
    let live = old.live();
    let mut seen = HashMap::new();
    old.rewrite(|new, value, node| {
        if !live[value.index()] && !matches!(node.op, Op::Input { .. }) {
            // Only dead nodes read this stand-in, and none of them is added.
            return Ok(value);
        }
        // Floats are not `Hash`, but their debug form tells any two apart.
        let key = (format!("{:?}", node.op), node.args.clone(), node.epilogue.clone(), node.hoisted);
        if let Some(&equal) = seen.get(&key) {
            return Ok(equal);
        }
        let added = new.add(node)?;
        seen.insert(key, added);
        Ok(added)
    })
}
