//! Padding, upsampling and concatenation only choose which element is read, so a contraction can
//! do them as it loads, and a norm can do the last. That is free however many nodes read them.

use diffc_ir::{Graph, MAX_OPERANDS, Node, Op, TypeError, Window};

pub(super) fn absorb_addressing(old: &Graph) -> Result<Graph, TypeError> {
    old.rewrite(|new, _, mut node| {
        while absorb_window(new, &mut node) || absorb_concat(new, &mut node) {}
        new.add(node)
    })
}

fn absorb_window(graph: &Graph, node: &mut Node) -> bool {
    let (&[source], Op::Contract(window)) = (node.sources(), node.op.clone()) else { return false };
    let Some(window) = window_over(&graph[source].op, window) else { return false };
    (node.op, node.args[0]) = (Op::Contract(window), graph[source].args[0]);
    node.note_fusion(&graph[source]);
    true
}

/// The window that reads an operation's operand as `window` reads its result, if there is one.
pub(crate) fn window_over(op: &Op, mut window: Window) -> Option<Window> {
    match op {
        // A window upsamples before it pads, so padding cannot go under its upsampling.
        Op::Pad { before, after } if window.upsample == 1 => {
            let (&[0, top, left, 0], &[0, bottom, right, 0]) = (&before[..], &after[..]) else { return None };
            for (own, more) in window.pad.iter_mut().zip([top, left, bottom, right]) {
                *own += more as isize;
            }
        }
        Op::Upsample { factors } => match factors[..] {
            [1, rows, columns, 1] if rows == columns => window.upsample *= rows,
            _ => return None,
        },
        _ => return None,
    }
    Some(window)
}

fn absorb_concat(graph: &Graph, node: &mut Node) -> bool {
    let sources = node.sources().len();
    let room = MAX_OPERANDS + 1 - node.operands().count();
    let joined = node.args[..sources].iter().position(|&source| {
        let producer = &graph[source];
        producer.op == Op::Concat { axis: graph.shape(source).len() - 1 } && producer.args.len() <= room
    });
    let Some(position) = joined else { return false };
    let concat = &graph[node.args[position]];
    node.args.splice(position..=position, concat.args.clone());
    node.note_fusion(concat);
    true
}
