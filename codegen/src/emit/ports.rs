//! A port is one of a stage's inputs or outputs, as the artifact's index describes it.

use diffc_ir::{Graph, Op, Value};
use diffc_runtime::internal::Port;

use crate::Instance;

fn port(graph: &Graph, name: &str, value: Value) -> Port {
    let shape = graph.shape(value).to_vec();
    Port { name: name.into(), shape, optional: false, length: None, ids_below: None, preset: None }
}

pub(super) fn outputs(graph: &Graph) -> Vec<Port> {
    graph.outputs().map(|(name, value)| port(graph, name, value)).collect()
}

/// The inputs that a caller gives. The runtime fills an input that holds another's length, so that is left
/// out.
pub(super) fn inputs(Instance { graph, presets, .. }: &Instance) -> Vec<Port> {
    let mut ports = Vec::new();
    let mut lengths = Vec::new();
    for (name, value) in graph.inputs() {
        let mut input = port(graph, name, value);
        input.optional = matches!(graph[value].op, Op::Input { optional: true, .. });
        input.ids_below = ids_below(graph, value);
        input.preset = presets.get(name).cloned();
        if let Some((length, _)) = graph.length_of(value) {
            input.length = Some(length.into());
            lengths.push(length);
        }
        ports.push(input);
    }
    ports.retain(|port| !lengths.contains(&port.name.as_str()));
    ports
}

/// If an input holds ids for some tables, this is the first id past all of them. The kernel would silently
/// give zeros for such an id, so the runtime refuses it.
fn ids_below(graph: &Graph, input: Value) -> Option<u32> {
    let mut ends = Vec::new();
    for value in graph.values() {
        let first = match graph[value].op {
            Op::Gather { first } => first,
            Op::Lookup => 0,
            _ => continue,
        };
        if let [ids, table] = graph[value].args[..]
            && ids == input
        {
            ends.push(first + graph.shape(table)[0]);
        }
    }
    let end = ends.into_iter().max()?;
    Some(end as u32)
}
