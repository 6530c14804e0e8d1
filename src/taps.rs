//! Finds a wrong number. A *tap* is an extra output that shows one of a graph's intermediate values, in the source's own
//! layout. The device's taps are compared, in the graph's order, with what the interpreter computes.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use diffc_ir::{DType, Graph, Node, Op, Pointwise, Value, Weights, interpret_each, value_names};
use diffc_runtime::Tensor;

use crate::error::first_few;
use crate::{Failure, Result};

/// The device and the host both hold every tap at once.
const MOST_TAPPED_BYTES: u64 = 4 << 30;

/// The values that can be tapped, by their names in the text form.
pub(crate) fn named_values(graph: &Graph) -> Vec<(String, Value)> {
    let is_computed = |value| !matches!(graph[value].op, Op::Weight(_) | Op::Input { .. });
    let named = value_names(graph).into_iter().zip(graph.values());
    named.filter(|&(_, value)| is_computed(value) && graph.ty(value).dtype == DType::F32).collect()
}

/// Whether a name is that of a pattern, or starts as a pattern that ends with `*` does.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let pattern = pattern.trim().trim_start_matches('%');
    pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start))
}

/// The values that some patterns name. With none, that is all of them.
pub(crate) fn choose(graph: &Graph, patterns: &[String]) -> Result<Vec<(String, Value)>> {
    let mut values = named_values(graph);
    for pattern in patterns {
        if !values.iter().any(|(name, _)| matches(pattern, name)) {
            return Err(unknown_value(graph, pattern, &values));
        }
    }
    values.retain(|(name, _)| patterns.is_empty() || patterns.iter().any(|pattern| matches(pattern, name)));
    let elements = |&(_, value): &(String, Value)| graph.shape(value).iter().product::<usize>() as u64;
    let bytes = 4 * values.iter().map(elements).sum::<u64>();
    if bytes > MOST_TAPPED_BYTES {
        return Err(Failure::options(format!(
            "those values take {} MiB, and the limit is {} MiB; give a smaller --size, or name fewer with --value",
            bytes >> 20,
            MOST_TAPPED_BYTES >> 20
        )));
    }
    Ok(values)
}

fn unknown_value(graph: &Graph, pattern: &str, values: &[(String, Value)]) -> Failure {
    let shared = |name: &str| {
        name.bytes().zip(pattern.trim_start_matches('%').bytes()).take_while(|(a, b)| a == b).count()
    };
    let longest = values.iter().map(|(name, _)| shared(name)).max();
    let nearest = values.iter().map(|(name, _)| name.clone()).filter(|name| Some(shared(name)) == longest);
    Failure::options(format!(
        "stage `{}` computes no value {pattern:?}. The nearest are: {}. --dump-ir writes the graph with every name",
        graph.stage(),
        first_few(Vec::from_iter(nearest).into_iter())
    ))
}

fn port(value: Value) -> String {
    format!("diffc_tap_{}", value.index())
}

/// The graph with a tap on each of some values.
///
/// An output is always stored as f32, which would hide an overflow of f16. So a tap is the value added to itself, which
/// is exact and leaves the value stored as it was.
pub(crate) fn tapped(graph: &Graph, values: &[(String, Value)]) -> Result<Graph> {
    let mut tapped = graph.clone();
    for &(_, value) in values {
        let twice = tapped.add(Node::new(port(value), Op::Pointwise(Pointwise::Add), [value, value]))?;
        tapped.add_output(port(value), twice);
    }
    Ok(tapped)
}

/// Takes the taps' values out of the outputs of a tapped graph.
pub(crate) fn take(
    outputs: &mut BTreeMap<String, Tensor>,
    values: &[(String, Value)],
) -> BTreeMap<Value, Vec<f32>> {
    let halved = |twice: Tensor| twice.data().iter().map(|value| value / 2.0).collect();
    values.iter().filter_map(|&(_, value)| Some((value, halved(outputs.remove(&port(value))?)))).collect()
}

/// How one of the device's values stands to the interpreter's.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    /// The norm of their difference, as a share of the norm of the interpreter's.
    Error(f64),
    NotFiniteOnDevice,
    NotFiniteInGraph,
}

impl Verdict {
    pub(crate) fn of(device: &[f32], expected: &[f32]) -> Self {
        let (mut difference, mut size) = (0.0, 0.0);
        let mut is_finite = true;
        for (&own, &expected) in device.iter().zip(expected) {
            // A mask may add an infinity on purpose.
            if own == expected && own.is_infinite() {
                continue;
            }
            if !expected.is_finite() {
                return Self::NotFiniteInGraph;
            }
            is_finite &= own.is_finite();
            difference += (f64::from(own) - f64::from(expected)).powi(2);
            size += f64::from(expected).powi(2);
        }
        match is_finite {
            true => Self::Error((difference / if size > 0.0 { size } else { 1.0 }).sqrt()),
            false => Self::NotFiniteOnDevice,
        }
    }

    pub(crate) fn is_within(self, tolerance: f64) -> bool {
        matches!(self, Self::Error(error) if error <= tolerance)
    }
}

/// What the interpreter found.
pub(crate) struct Comparison {
    /// On each tap, in order, up to the first that is past the tolerance.
    pub(crate) verdicts: Vec<(Value, Verdict)>,
    /// The interpreter's outputs, as far as it came.
    pub(crate) outputs: BTreeMap<String, Vec<f32>>,
}

/// `on_value` is told of each value that the interpreter has computed.
pub(crate) fn compare(
    graph: &Graph,
    weights: &dyn Weights,
    inputs: &BTreeMap<String, Tensor>,
    taps: &BTreeMap<Value, Vec<f32>>,
    tolerance: f64,
    on_value: impl Fn(),
) -> Result<Comparison> {
    let mut comparison = Comparison { verdicts: Vec::new(), outputs: BTreeMap::new() };
    let outcome = interpret_each(graph, weights, &whole_inputs(graph, inputs), |value, expected| {
        on_value();
        for (name, _) in graph.outputs().filter(|&(_, output)| output == value) {
            comparison.outputs.insert(name.into(), expected.data.clone());
        }
        let Some(own) = taps.get(&value) else { return ControlFlow::Continue(()) };
        let verdict = Verdict::of(own, &expected.data);
        comparison.verdicts.push((value, verdict));
        if verdict.is_within(tolerance) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    outcome.map_err(|error| Failure::weights(error.to_string()))?;
    Ok(comparison)
}

/// The inputs as the runtime writes them: a short one is padded with zeros, and has its length beside it.
fn whole_inputs(graph: &Graph, given: &BTreeMap<String, Tensor>) -> BTreeMap<String, diffc_ir::Tensor> {
    let mut inputs = BTreeMap::new();
    for (name, value) in graph.inputs() {
        let Some(tensor) = given.get(name) else { continue };
        let shape = graph.shape(value);
        let mut whole = diffc_ir::Tensor::from_fn(shape, |_| 0.0);
        let (room, used) = (whole.data.len() / shape[0], tensor.data().len() / shape[0]);
        for (item, values) in whole.data.chunks_mut(room).zip(tensor.data().chunks(used)) {
            item[..used].copy_from_slice(values);
        }
        inputs.insert(name.to_owned(), whole);
        if let Some((length, _)) = graph.length_of(value) {
            inputs.insert(length.to_owned(), diffc_ir::Tensor::from_fn(&[1], |_| tensor.shape()[1] as f32));
        }
    }
    inputs
}
