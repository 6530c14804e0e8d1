//! `order`: runs the nodes in the order that holds the least memory at once.
//!
//! `split` leaves each layer's bands side by side, so all of one layer's exist before any of the next.
//! Computing each value only when it is first needed lets a band be consumed while its neighbours do not
//! exist yet. That order is taken if its peak is lower.

use diffc_ir::{Graph, Op, TypeError, Value};

pub(crate) fn order(old: &Graph) -> Result<Graph, TypeError> {
    let (given, on_demand) = (old.values().collect::<Vec<_>>(), on_demand(old));
    let order = if peak(old, &on_demand) < peak(old, &given) { on_demand } else { given };

    let (mut new, mut replacements) = (Graph::new(old.stage()), old.values().collect::<Vec<_>>());
    for value in order {
        let operands: Vec<Value> =
            old[value].operands().map(|operand| replacements[operand.index()]).collect();
        replacements[value.index()] = new.add(old[value].with_operands(&operands))?;
    }
    old.outputs().for_each(|(name, value)| new.add_output(name, replacements[value.index()]));
    Ok(new)
}

/// Depth first from the outputs, and among operands the earliest first.
fn on_demand(graph: &Graph) -> Vec<Value> {
    let (mut order, mut is_seen) = (Vec::new(), vec![false; graph.values().len()]);
    let mut stack: Vec<(Value, bool)> =
        graph.inputs().chain(graph.outputs()).map(|(_, value)| (value, false)).collect();
    stack.sort_by(|a, b| b.cmp(a));
    while let Some((value, is_ready)) = stack.pop() {
        if is_ready {
            order.push(value);
        } else if !std::mem::replace(&mut is_seen[value.index()], true) {
            stack.push((value, true));
            let first = stack.len();
            stack.extend(graph[value].operands().map(|operand| (operand, false)));
            stack[first..].sort_by(|a, b| b.cmp(a));
        }
    }
    order
}

/// The most bytes that the step's values take at once. A slice or a reshape is a view of its operand.
fn peak(graph: &Graph, order: &[Value]) -> usize {
    let mut holder: Vec<Value> = graph.values().collect();
    let mut last_use = vec![0; holder.len()];
    for (time, &value) in order.iter().enumerate() {
        if let Op::Slice { .. } | Op::Reshape { .. } = graph[value].op {
            holder[value.index()] = holder[graph[value].args[0].index()];
        }
        graph[value].operands().for_each(|operand| last_use[holder[operand.index()].index()] = time);
    }
    graph.outputs().for_each(|(_, value)| last_use[holder[value.index()].index()] = order.len());

    let (mut freed, mut held, mut most) = (vec![0; order.len() + 1], 0, 0);
    for (time, &value) in order.iter().enumerate() {
        if holder[value.index()] == value && !graph.is_invariant(value) {
            let bytes = graph.ty(value).dtype.bytes(graph.shape(value).iter().product());
            held += bytes;
            freed[last_use[value.index()].max(time)] += bytes;
        }
        most = most.max(held);
        held -= freed[time];
    }
    most
}
