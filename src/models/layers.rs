//! The convolutions and linear layers of a graph as an architecture builds it.

use diffc_ir::{Graph, Node, Op, TypeError, Value, Weight};

/// One node of a layer. GEGLU's layer has two, each for half of its rows.
pub(crate) struct Layer<'a> {
    /// The layer's path in diffusers.
    pub(crate) name: &'a str,
    /// The shape of the layer's whole `weight`.
    pub(crate) shape: &'a [usize],
    /// The first of the weight's rows that this node computes.
    first_row: usize,
    /// How many rows this node computes.
    rows: usize,
}

impl<'a> Layer<'a> {
    /// The layer that computes a value, if it is a convolution or a linear layer with a stored weight.
    pub(crate) fn of(graph: &'a Graph, value: Value) -> Option<Self> {
        let node = &graph[value];
        if !matches!(node.op, Op::Conv2d { .. } | Op::Linear) {
            return None;
        }
        let matrix = node.args[1];
        let (whole, first_row) = match graph.weight(matrix)? {
            Weight::Slice { inner, axis: 0, start, .. } => (&**inner, *start),
            whole => (whole, 0),
        };
        let Weight::Source { name, shape } = whole else { return None };
        Some(Self { name: name.strip_suffix(".weight")?, shape, first_row, rows: graph.shape(matrix)[0] })
    }

    /// Every layer's node, in order.
    pub(crate) fn all(graph: &'a Graph) -> impl Iterator<Item = (Value, Self)> {
        graph.values().filter_map(|value| Some((value, Self::of(graph, value)?)))
    }

    /// Takes this node's rows from a weight that has a row for each of the layer's outputs.
    pub(super) fn share(&self, whole: Weight) -> Weight {
        if self.rows == self.shape[0] {
            return whole;
        }
        Weight::Slice { inner: whole.into(), axis: 0, start: self.first_row, len: self.rows }
    }

    /// Moves the channels of the layer's input or output to the last axis.
    pub(crate) fn channels_last(&self, graph: &mut Graph, value: Value) -> Result<Value, TypeError> {
        self.transposed(graph, value, [0, 2, 3, 1])
    }

    /// The reverse of [`Self::channels_last`].
    pub(super) fn as_published(&self, graph: &mut Graph, value: Value) -> Result<Value, TypeError> {
        self.transposed(graph, value, [0, 3, 1, 2])
    }

    fn transposed(&self, graph: &mut Graph, value: Value, perm: [usize; 4]) -> Result<Value, TypeError> {
        // A linear layer has its channels last already.
        if self.shape.len() == 2 {
            return Ok(value);
        }
        graph.add(Node::new(format!("{}.turned", self.name), Op::Transpose { perm: perm.into() }, [value]))
    }
}
