//! A stage's inputs and outputs, as the artifact's index describes them.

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

/// An input that holds another's length is the runtime's to fill, so it is no port.
pub(super) fn inputs(Instance { graph, presets, .. }: &Instance) -> Vec<Port> {
    let input = |(name, value): (&str, Value)| Port {
        optional: matches!(graph[value].op, Op::Input { optional: true, .. }),
        length: graph.length_of(value).map(|(name, _)| name.into()),
        ids_below: ids_below(graph, value),
        preset: presets.get(name).cloned(),
        ..port(graph, name, value)
    };
    let mut ports: Vec<Port> = graph.inputs().map(input).collect();
    let lengths: Vec<String> = ports.iter().filter_map(|port| port.length.clone()).collect();
    ports.retain(|port| !lengths.contains(&port.name));
    ports
}

/// Where the tables that an input indexes end. The kernel would give zeros for an id past them.
fn ids_below(graph: &Graph, input: Value) -> Option<u32> {
    let ends = graph.values().filter_map(|value| match (&graph[value].op, &graph[value].args[..]) {
        (&Op::Gather { first }, &[ids, table]) if ids == input => Some(first + graph.shape(table)[0]),
        _ => None,
    });
    ends.max().map(|end| end as u32)
}
