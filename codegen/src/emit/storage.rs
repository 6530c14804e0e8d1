//! This module decides how each value of a graph is stored. Most values get new memory of their type, but
//! three kinds take less:
//!
//! - A norm is not stored at all, if the convolution after it applies the norm as it reads.
//! - A large activation is stored as f16, if none of its readers needs more precision.
//! - A contraction's result overwrites an operand of its epilogue, such as a residual, that nothing reads
//!   later.

use std::collections::{HashMap, HashSet};

use diffc_ir::{DType, Graph, Node, Op, Pointwise, Value};

use crate::kernels::{self, Tuning};

#[derive(Default)]
pub(super) struct Storing {
    /// The norms that their one reader applies as it loads.
    pub(super) absorbed: HashSet<Value>,
    /// For each convolution that also takes the moments of its result, the node of those moments.
    pub(super) moments: HashMap<Value, Value>,
    /// The values that are stored as f16.
    halves: HashSet<Value>,
    /// For each contraction that may overwrite an operand of its epilogue, that operand.
    pub(super) overwrites: HashMap<Value, Value>,
}

impl Storing {
    /// No activation is stored as f16 unless `narrows` is true.
    pub(super) fn of(graph: &Graph, tuning: &Tuning, narrows: bool) -> Self {
        let mut storing = Self::default();
        for value in graph.values() {
            if let Some(norm) = kernels::absorbed_source(graph, value, tuning) {
                storing.absorbed.insert(norm);
            }
            if let Some(producer) = kernels::moments_producer(graph, value, tuning) {
                storing.moments.insert(producer, value);
            }
        }
        let holders = holders(graph);
        if let Some(least_bytes) = tuning.least_narrowed_bytes
            && narrows
            && !kernels::hides_nan(graph)
        {
            storing.halves = halves(graph, &holders, least_bytes, tuning.takes_halves());
        }

        let order = storing.run_order(graph);
        let last_readers = storing.last_readers(graph, &holders, &order);
        for value in order {
            if let Some(operand) = storing.operand_to_overwrite(graph, value, &holders, &last_readers) {
                storing.overwrites.insert(value, operand);
            }
        }
        storing
    }

    /// The type that a value is stored as.
    pub(super) fn dtype(&self, graph: &Graph, value: Value) -> DType {
        if self.halves.contains(&value) { DType::F16 } else { graph.ty(value).dtype }
    }

    /// The values that a node's kernel reads. One that is read twice is listed twice.
    fn reads(&self, graph: &Graph, value: Value) -> Vec<Value> {
        let mut reads = Vec::new();
        for operand in graph[value].operands() {
            if self.absorbed.contains(&operand) {
                reads.extend(graph[operand].operands());
            } else {
                reads.push(operand);
            }
        }
        reads
    }

    /// The values in the order that they are computed. The hoisted ones come first.
    fn run_order(&self, graph: &Graph) -> Vec<Value> {
        let mut order: Vec<Value> = graph.values().filter(|value| !self.absorbed.contains(value)).collect();
        order.sort_by_key(|&value| !graph[value].hoisted);
        order
    }

    /// The last node that reads each holder. The host reads the outputs after every node, so they have none.
    fn last_readers(&self, graph: &Graph, holders: &[Value], order: &[Value]) -> HashMap<Value, Value> {
        let mut last_readers = HashMap::new();
        for &value in order {
            for read in self.reads(graph, value) {
                last_readers.insert(holders[read.index()], value);
            }
        }
        for (_, output) in graph.outputs() {
            last_readers.remove(&holders[output.index()]);
        }
        last_readers
    }

    /// The first operand of a contraction's epilogue whose memory can take the contraction's result.
    ///
    /// That is safe because a thread reads each element of the operand just before it stores the same element
    /// of the result.
    fn operand_to_overwrite(
        &self,
        graph: &Graph,
        value: Value,
        holders: &[Value],
        last_readers: &HashMap<Value, Value>,
    ) -> Option<Value> {
        let node = &graph[value];
        let is_contraction = node.op.window().is_some();
        if !is_contraction || !has_whole_quads(graph, value) {
            return None;
        }
        let reads = self.reads(graph, value);
        for step in &node.epilogue {
            let Some(operand) = step.operand else { continue };
            let holder = holders[operand.index()];
            let fits = graph.shape(operand) == graph.shape(value)
                && elements(graph, holder) == elements(graph, value)
                && self.dtype(graph, holder) == self.dtype(graph, value);
            // Each run of the plan's step reads the inputs, the weights and the hoisted values again.
            let is_read_again = matches!(graph[holder].op, Op::Input { .. } | Op::Weight(_))
                || graph[holder].hoisted != node.hoisted
                || last_readers.get(&holder) != Some(&value);
            let times_read = reads.iter().filter(|read| holders[read.index()] == holder).count();
            if fits && !is_read_again && times_read == 1 {
                return Some(operand);
            }
        }
        None
    }
}

fn elements(graph: &Graph, value: Value) -> usize {
    graph.shape(value).iter().product()
}

fn has_whole_quads(graph: &Graph, value: Value) -> bool {
    graph.shape(value).last().is_some_and(|columns| columns.is_multiple_of(4))
}

/// Each value's holder, which is the value whose memory it may be a view of. Most values hold themselves.
fn holders(graph: &Graph) -> Vec<Value> {
    let mut holders: Vec<Value> = graph.values().collect();
    for value in graph.values() {
        let node = &graph[value];
        if is_view(&node.op) {
            holders[value.index()] = holders[node.args[0].index()];
        }
    }
    holders
}

fn is_view(op: &Op) -> bool {
    matches!(op, Op::Slice { .. } | Op::Reshape { .. })
}

/// The values to store as f16. They take at least `least_bytes` as f32, and are only ever used as factors of
/// products: the inputs of float layers, gates, and a prompt's keys and values. If products are f16 anyway,
/// so are all of attention's operands and its result. Residuals, the inputs of norms and the graph's outputs
/// stay f32.
fn halves(graph: &Graph, holders: &[Value], least_bytes: usize, takes_halves: bool) -> HashSet<Value> {
    let mut halves = HashSet::new();
    for value in graph.values() {
        let is_writable = match graph[value].op {
            Op::Contract(_) | Op::RowNorm { .. } | Op::Rope { .. } | Op::ApplyNorm => {
                has_whole_quads(graph, value)
            }
            Op::Attention { heads, .. } => takes_halves && graph.shape(value)[2].is_multiple_of(4 * heads),
            _ => false,
        };
        let can_store_f16 = is_writable && graph.ty(value).dtype == DType::F32;
        if can_store_f16 && 4 * elements(graph, value) >= least_bytes {
            halves.insert(value);
        }
    }
    for value in graph.values() {
        let node = &graph[value];
        if !is_view(&node.op) {
            for operand in f32_operands(graph, node, takes_halves) {
                halves.remove(&holders[operand.index()]);
            }
        }
    }
    for (_, output) in graph.outputs() {
        halves.remove(&holders[output.index()]);
    }
    halves
}

/// The operands that a node needs at full precision.
fn f32_operands(graph: &Graph, node: &Node, takes_halves: bool) -> Vec<Value> {
    let mut operands = Vec::new();
    for (position, &arg) in node.args.iter().enumerate() {
        let accepts_f16 = match node.op {
            Op::Contract(_) => true,
            Op::Attention { .. } if takes_halves => position < 3,
            // A prompt's keys and values are those that were hoisted out of the step which reads them.
            Op::Attention { .. } => (1..3).contains(&position) && !node.hoisted && graph[arg].hoisted,
            _ => false,
        };
        if !accepts_f16 {
            operands.push(arg);
        }
    }
    for step in &node.epilogue {
        if let Some(operand) = step.operand
            && step.function != Pointwise::Mul
        {
            operands.push(operand);
        }
    }
    operands
}
