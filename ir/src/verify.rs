//! The verifier, which runs on parsed graphs and after every pass.
//!
//! [`Graph::add`] already keeps a graph well typed and acyclic. A graph verifies when, besides:
//!
//! 1. the stage, its inputs and its outputs have plain names, since they reach files and plans;
//! 2. no two inputs, and no two outputs, share a name;
//! 3. it has an output, and every output is f32;
//! 4. a hoisted node reads only weights, fixed inputs and other hoisted nodes;
//! 5. no node but a concatenation, which copies one operand at a time, has more than [`MAX_OPERANDS`] operands;
//! 6. every mention of a source tensor gives it the same shape;
//! 7. an input is the ids of at most one `lookup`, and is then never given short.

use std::collections::{HashMap, HashSet};

use crate::{DType, Graph, List, Op, Value};

/// With its result, a node of this many operands fills WebGPU's default 8 storage buffers.
pub const MAX_OPERANDS: usize = 7;

/// The first broken invariant of a graph.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("stage {stage:?}: {problem}")]
pub struct VerifyError {
    stage: String,
    problem: String,
}

/// Checks the invariants that this module lists.
pub fn verify(graph: &Graph) -> Result<(), VerifyError> {
    check_interface(graph)
        .and_then(|()| graph.values().try_for_each(|value| check_node(graph, value)))
        .and_then(|()| check_sources(graph))
        .and_then(|()| check_lookups(graph))
        .map_err(|problem| VerifyError { stage: graph.stage().to_owned(), problem })
}

fn check_interface(graph: &Graph) -> Result<(), String> {
    check_names("stage", [graph.stage()].into_iter())?;
    check_names("input", graph.inputs().map(|(name, _)| name))?;
    check_names("output", graph.outputs().map(|(name, _)| name))?;
    if graph.outputs().next().is_none() {
        return Err("it has no output".into());
    }
    match graph.outputs().find(|&(_, value)| graph.ty(value).dtype != DType::F32) {
        Some((name, _)) => Err(format!("output `{name}` is not f32")),
        None => Ok(()),
    }
}

fn check_names<'a>(kind: &str, names: impl Iterator<Item = &'a str>) -> Result<(), String> {
    let mut seen = HashSet::new();
    for name in names {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        if !(1..=64).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err(format!("{kind} name {name:?} must be 1 to 64 letters, digits and underscores"));
        }
        if !seen.insert(name) {
            return Err(format!("two {kind}s are named `{name}`"));
        }
    }
    Ok(())
}

fn check_node(graph: &Graph, value: Value) -> Result<(), String> {
    let node = &graph[value];
    let label = &node.label;
    if node.operands().count() > MAX_OPERANDS && !matches!(node.op, Op::Concat { .. }) {
        return Err(format!("`{label}` has more than {MAX_OPERANDS} operands"));
    }
    if node.hoisted {
        if matches!(node.op, Op::Input { .. }) {
            return Err(format!("input `{label}` cannot be hoisted; mark it `fixed=true`"));
        }
        if let Some(operand) = node.operands().find(|&operand| !graph.is_invariant(operand)) {
            let operand = &graph[operand].label;
            return Err(format!("`{label}` is hoisted, but reads `{operand}`, which changes at every step"));
        }
    }
    Ok(())
}

fn check_lookups(graph: &Graph) -> Result<(), String> {
    let mut seen = HashSet::new();
    for value in graph.values().filter(|&value| graph[value].op == Op::Lookup) {
        let ids = graph[value].args[0];
        if !seen.insert(ids) || graph.length_of(ids).is_some() {
            let label = &graph[value].label;
            return Err(format!(
                "the ids of `{label}` may be given short, or have another lookup; use `gather`"
            ));
        }
    }
    Ok(())
}

fn check_sources(graph: &Graph) -> Result<(), String> {
    let mut shapes = HashMap::new();
    for (name, shape) in graph.source_tensors() {
        let first = *shapes.entry(name).or_insert(shape);
        if first != shape {
            return Err(format!("tensor {name:?} is given as both {} and {}", List(first), List(shape)));
        }
    }
    Ok(())
}
