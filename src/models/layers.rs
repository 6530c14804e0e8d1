//! The convolutions and linear layers of a graph as an architecture builds it.

use diffc_ir::{Graph, Node, Op, TypeError, Value, Weight};

/// One node of a layer. GEGLU's layer has two, each for half of its rows.
pub(crate) struct Layer<'a> {
    /// Its path in diffusers.
    pub(crate) name: &'a str,
    /// Of its whole `weight`.
    pub(crate) shape: &'a [usize],
    /// The first of the node's rows, and how many it has.
    rows: (usize, usize),
}

impl<'a> Layer<'a> {
    pub(crate) fn of(graph: &'a Graph, value: Value) -> Option<Self> {
        let node = Some(&graph[value]).filter(|node| matches!(node.op, Op::Conv2d { .. } | Op::Linear))?;
        let (whole, start) = match graph.weight(node.args[1])? {
            Weight::Slice { inner, axis: 0, start, .. } => (&**inner, *start),
            whole => (whole, 0),
        };
        let Weight::Source { name, shape } = whole else { return None };
        Some(Self { name: name.strip_suffix(".weight")?, shape, rows: (start, graph.shape(node.args[1])[0]) })
    }

    /// Every layer's node, in order.
    pub(crate) fn all(graph: &'a Graph) -> impl Iterator<Item = (Value, Self)> {
        graph.values().filter_map(|value| Some((value, Self::of(graph, value)?)))
    }

    /// The node's share of a weight that has a row for each of the layer's outputs.
    pub(super) fn share(&self, whole: Weight) -> Weight {
        let (start, len) = self.rows;
        if len == self.shape[0] { whole } else { Weight::Slice { inner: whole.into(), axis: 0, start, len } }
    }

    /// A value that the layer reads or gives, with its channels last.
    pub(crate) fn channels_last(&self, graph: &mut Graph, value: Value) -> Result<Value, TypeError> {
        self.transposed(graph, value, [0, 2, 3, 1])
    }

    /// The reverse of [`Self::channels_last`].
    pub(super) fn as_published(&self, graph: &mut Graph, value: Value) -> Result<Value, TypeError> {
        self.transposed(graph, value, [0, 3, 1, 2])
    }

    fn transposed(&self, graph: &mut Graph, value: Value, perm: [usize; 4]) -> Result<Value, TypeError> {
        if self.shape.len() == 2 {
            return Ok(value);
        }
        graph.add(Node::new(format!("{}.turned", self.name), Op::Transpose { perm: perm.into() }, [value]))
    }
}
