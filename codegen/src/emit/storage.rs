//! How each value of a graph is kept: not at all, as f16, or over another that is no longer needed.

use std::collections::{HashMap, HashSet};

use diffc_ir::{DType, Graph, Op, Pointwise, Value};

use crate::kernels::{self, Tuning};

pub(super) struct Storing {
    /// Norms that their one reader applies as it loads.
    pub(super) absorbed: HashSet<Value>,
    halves: HashSet<Value>,
    /// For a contraction, an operand of its epilogue that nothing reads after it.
    pub(super) overwrites: HashMap<Value, Value>,
}

impl Storing {
    /// Only where the graph `narrows` is any activation f16.
    pub(super) fn of(graph: &Graph, tuning: &Tuning, narrows: bool) -> Self {
        let absorbed =
            graph.values().filter_map(|value| kernels::absorbed_source(graph, value, tuning)).collect();
        let mut storing = Self { absorbed, halves: HashSet::new(), overwrites: HashMap::new() };
        let holders = holders(graph);
        if narrows {
            storing.halves = halves(graph, &holders, tuning.least_narrowed_bytes);
        }
        storing.overwrites = storing.overwrites(graph, &holders);
        storing
    }

    pub(super) fn dtype(&self, graph: &Graph, value: Value) -> DType {
        if self.halves.contains(&value) { DType::F16 } else { graph.ty(value).dtype }
    }

    /// What a node's kernel reads, with repeats.
    fn reads(&self, graph: &Graph, value: Value) -> Vec<Value> {
        let through = |operand: Value| match self.absorbed.contains(&operand) {
            true => graph[operand].operands().collect(),
            false => vec![operand],
        };
        graph[value].operands().flat_map(through).collect()
    }

    /// An epilogue's thread reads each element of an operand just before it stores that of the result.
    fn overwrites(&self, graph: &Graph, holders: &[Value]) -> HashMap<Value, Value> {
        // What is hoisted runs first, and what the step reads of it is read again by the next step.
        let mut order: Vec<Value> = graph.values().filter(|value| !self.absorbed.contains(value)).collect();
        order.sort_by_key(|&value| !graph[value].hoisted);
        let mut last_reader = HashMap::new();
        for &value in &order {
            last_reader.extend(self.reads(graph, value).iter().map(|read| (holders[read.index()], value)));
        }
        graph.outputs().for_each(|(_, value)| _ = last_reader.remove(&holders[value.index()]));

        let spent = |value: Value| {
            let (node, reads, shape) = (&graph[value], self.reads(graph, value), graph.shape(value));
            let is_spent = |&operand: &Value| {
                let holder = holders[operand.index()];
                let is_alike = graph.shape(operand) == shape
                    && elements(graph, holder) == elements(graph, value)
                    && self.dtype(graph, holder) == self.dtype(graph, value);
                is_alike
                    && !matches!(graph[holder].op, Op::Input { .. } | Op::Weight(_))
                    && graph[holder].hoisted == node.hoisted
                    && last_reader.get(&holder) == Some(&value)
                    && reads.iter().filter(|read| holders[read.index()] == holder).count() == 1
            };
            let operand = node.epilogue.iter().filter_map(|step| step.operand).find(is_spent)?;
            (node.op.window().is_some() && shape[shape.len() - 1].is_multiple_of(4))
                .then_some((value, operand))
        };
        order.into_iter().filter_map(spent).collect()
    }
}

fn elements(graph: &Graph, value: Value) -> usize {
    graph.shape(value).iter().product()
}

/// For each value, the one whose memory it may be a view of.
fn holders(graph: &Graph) -> Vec<Value> {
    let mut holders: Vec<Value> = graph.values().collect();
    for value in graph.values().filter(|&value| is_view(&graph[value].op)) {
        holders[value.index()] = holders[graph[value].args[0].index()];
    }
    holders
}

fn is_view(op: &Op) -> bool {
    matches!(op, Op::Slice { .. } | Op::Reshape { .. })
}

/// The large values that are only ever multiplied by f16's own precision: what float layers read, gates,
/// and a prompt's keys and values. Residuals, queries and what norms measure stay f32.
fn halves(graph: &Graph, holders: &[Value], least_bytes: usize) -> HashSet<Value> {
    let is_candidate = |&value: &Value| {
        matches!(graph[value].op, Op::Contract(_) | Op::LayerNorm { .. } | Op::ApplyNorm)
            && graph.ty(value).dtype == DType::F32
            && graph.shape(value).last().is_some_and(|columns| columns.is_multiple_of(4))
            && 4 * elements(graph, value) >= least_bytes
    };
    let mut halves: HashSet<Value> = graph.values().filter(is_candidate).collect();
    for node in graph.values().map(|value| &graph[value]).filter(|node| !is_view(&node.op)) {
        let needs_f32 = |&(position, &arg): &(usize, &Value)| match node.op {
            Op::Contract(_) => false,
            Op::Attention { .. } => position == 0 || node.hoisted || !graph[arg].hoisted,
            _ => true,
        };
        let args = node.args.iter().enumerate().filter(needs_f32).map(|(_, &arg)| arg);
        let steps = node.epilogue.iter().filter(|step| step.function != Pointwise::Mul);
        for operand in args.chain(steps.filter_map(|step| step.operand)) {
            halves.remove(&holders[operand.index()]);
        }
    }
    graph.outputs().for_each(|(_, value)| _ = halves.remove(&holders[value.index()]));
    halves
}
