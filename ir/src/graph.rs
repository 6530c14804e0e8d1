//! The graph: typed nodes in an order that they can run in.

use std::ops::Index;

use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed};

use crate::infer::{TypeError, infer};
use crate::{Op, Pointwise, Type, Weight};

/// Ends the name of an input that holds another's length. See [`Graph::length_of`].
pub const LENGTH_SUFFIX: &str = "_length";

/// A node's result. Values order as their nodes were added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(NodeIndex);

impl Value {
    /// The node's position in its graph, for side tables.
    pub fn index(self) -> usize {
        self.0.index()
    }
}

/// One function of an epilogue. Its first operand is the result so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    /// What to apply.
    pub function: Pointwise,
    /// A binary function's second operand, which broadcasts to the node's shape.
    pub operand: Option<Value>,
}

/// An operation with its operands.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// Names the value in the text form and its dispatches in a plan. It need not be unique.
    pub label: String,
    /// The labels of the other nodes whose work it has taken over. They are only for reports.
    pub fused: Vec<String>,
    /// What the node computes.
    pub op: Op,
    /// The operation's own operands.
    pub args: Vec<Value>,
    /// Functions applied in order to the operation's result.
    pub epilogue: Vec<Step>,
    /// Whether the node runs once before the sampling loop instead of at every step.
    pub hoisted: bool,
}

impl Node {
    /// A node without an epilogue that runs at every step.
    pub fn new(label: impl Into<String>, op: Op, args: impl Into<Vec<Value>>) -> Self {
        Self {
            label: label.into(),
            fused: Vec::new(),
            op,
            args: args.into(),
            epilogue: Vec::new(),
            hoisted: false,
        }
    }

    /// Takes note that the node does another's work too.
    pub fn note_fusion(&mut self, other: &Self) {
        for label in [&other.label].into_iter().chain(&other.fused) {
            if *label != self.label && !self.fused.contains(label) {
                self.fused.push(label.clone());
            }
        }
    }

    /// Every value that the node reads: its arguments, then its epilogue's operands.
    pub fn operands(&self) -> impl Iterator<Item = Value> + '_ {
        self.args.iter().copied().chain(self.epilogue.iter().filter_map(|step| step.operand))
    }

    /// The leading arguments that the operation reads as if joined along their channels.
    pub fn sources(&self) -> &[Value] {
        let others = match self.op {
            Op::Moments { .. } => 0,
            Op::Contract(_) | Op::ApplyNorm => 1,
            Op::IntContract(_) | Op::Normalize { .. } => 2,
            _ => self.args.len(),
        };
        &self.args[..self.args.len().saturating_sub(others)]
    }

    /// The same node reading other values, given in the order of [`Self::operands`].
    pub fn with_operands(&self, operands: &[Value]) -> Self {
        let mut node = self.clone();
        let steps = node.epilogue.iter_mut().filter_map(|step| step.operand.as_mut());
        for (own, &operand) in node.args.iter_mut().chain(steps).zip(operands) {
            *own = operand;
        }
        node
    }
}

/// One stage of a model.
///
/// Nodes are only ever appended, and are typed as they are. So every graph is well typed and
/// acyclic, and the order of its values is an order to run them in.
#[derive(Clone, Debug)]
pub struct Graph {
    stage: String,
    /// An edge runs from a value to each of its uses.
    nodes: DiGraph<(Node, Type), ()>,
    outputs: Vec<(String, Value)>,
}

impl Graph {
    /// An empty graph for the named stage.
    pub fn new(stage: impl Into<String>) -> Self {
        Self { stage: stage.into(), nodes: DiGraph::new(), outputs: Vec::new() }
    }

    /// The stage's name.
    pub fn stage(&self) -> &str {
        &self.stage
    }

    /// Appends a node, if its operands suit it.
    pub fn add(&mut self, node: Node) -> Result<Value, TypeError> {
        let ty = infer(self, &node)?;
        let operands: Vec<Value> = node.operands().collect();
        let index = self.nodes.add_node((node, ty));
        for operand in operands {
            self.nodes.add_edge(operand.0, index, ());
        }
        Ok(Value(index))
    }

    /// Appends a constant.
    pub fn add_weight(&mut self, weight: Weight) -> Result<Value, TypeError> {
        self.add(Node::new("", Op::Weight(weight), []))
    }

    /// Makes a value one of the stage's results.
    pub fn add_output(&mut self, name: impl Into<String>, value: Value) {
        self.outputs.push((name.into(), value));
    }

    /// Every value, each after those that it reads.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + ExactSizeIterator + use<> {
        self.nodes.node_indices().map(Value)
    }

    /// The stage's inputs, by name.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, Value)> {
        self.values().filter_map(|value| match &self[value].op {
            Op::Input { name, .. } => Some((name.as_str(), value)),
            _ => None,
        })
    }

    /// The stage's results, by name.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, Value)> {
        self.outputs.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// The input that holds how much of another input's axis 1 is given, with its name.
    ///
    /// An input `x` of two or more axes may be given short if the stage also has an input `x_length` of one element.
    pub fn length_of(&self, input: Value) -> Option<(&str, Value)> {
        let Op::Input { name, .. } = &self[input].op else { return None };
        if self.shape(input).len() < 2 {
            return None;
        }
        let wanted = format!("{name}{LENGTH_SUFFIX}");
        self.inputs().find(|&(other, length)| other == wanted && self.shape(length) == [1])
    }

    /// A value's type.
    pub fn ty(&self, value: Value) -> &Type {
        &self.nodes[value.0].1
    }

    /// A value's shape.
    pub fn shape(&self, value: Value) -> &[usize] {
        &self.ty(value).shape
    }

    /// The expression behind a value, if it is a constant.
    pub fn weight(&self, value: Value) -> Option<&Weight> {
        match &self[value].op {
            Op::Weight(weight) => Some(weight),
            _ => None,
        }
    }

    /// The checkpoint's tensors that the graph reads, with repeats.
    pub fn source_tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.values().filter_map(|value| self.weight(value)).flat_map(Weight::sources)
    }

    /// Whether a value is there before the sampling loop starts.
    pub fn is_invariant(&self, value: Value) -> bool {
        self[value].hoisted || matches!(self[value].op, Op::Weight(_) | Op::Input { fixed: true, .. })
    }

    /// Whether exactly one operand or output reads the value.
    pub fn is_used_once(&self, value: Value) -> bool {
        let reads = self.nodes.neighbors_directed(value.0, Direction::Outgoing).take(2).count();
        reads + self.outputs().filter(|&(_, output)| output == value).count() == 1
    }

    /// For each value, whether an output depends on it.
    pub fn live(&self) -> Vec<bool> {
        let backwards = Reversed(&self.nodes);
        let mut search = Dfs::empty(backwards);
        search.stack.extend(self.outputs().map(|(_, value)| value.0));
        let mut live = vec![false; self.nodes.node_count()];
        while let Some(index) = search.next(backwards) {
            live[index.index()] = true;
        }
        live
    }

    /// Builds a new graph by visiting each value in order. `visit` receives the new graph, the old
    /// value, and its node with the new graph's operands. It returns what replaces the value.
    pub fn rewrite(
        &self,
        mut visit: impl FnMut(&mut Graph, Value, Node) -> Result<Value, TypeError>,
    ) -> Result<Graph, TypeError> {
        let mut new = Graph::new(&self.stage);
        let mut replacements: Vec<Value> = Vec::new();
        for value in self.values() {
            let operands: Vec<Value> = self[value].operands().map(|old| replacements[old.index()]).collect();
            replacements.push(visit(&mut new, value, self[value].with_operands(&operands))?);
        }
        for (name, value) in self.outputs() {
            new.add_output(name, replacements[value.index()]);
        }
        Ok(new)
    }
}

impl Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0].0
    }
}
