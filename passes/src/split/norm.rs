//! A norm becomes its three parts. Every band gives moments, and one merge serves all bands, so a
//! banded picture has no seams.

use diffc_ir::{Node, Op, TypeError, Value};

use super::Splitter;
use super::pieces::Piece;

/// Enough chunks to fill a GPU on a large picture, and few enough to merge quickly.
const MAX_CHUNKS: usize = 1024;
const MIN_CHUNK_PIXELS: usize = 16;

impl Splitter<'_> {
    /// The bands of a `normalize` node's result, one for each piece.
    pub(super) fn normalize(
        &mut self,
        value: Value,
        groups: usize,
        eps: f32,
        pieces: &[Piece],
    ) -> Result<Vec<Value>, TypeError> {
        let (node, shape) = (&self.old[value], self.old.shape(value));
        let (label, sources) = (&node.label, node.args.len() - 2);
        let (batch, channels) = (shape[0], shape[shape.len() - 1]);
        let pixels: usize = shape[1..shape.len() - 1].iter().product();
        // Each band may end in a short chunk of its own.
        let room =
            (self.limits.elements() / (3 * batch * channels)).min(self.limits.terms / (channels / groups));
        let chunk =
            pixels.div_ceil(room.saturating_sub(pieces.len()).clamp(1, MAX_CHUNKS)).max(MIN_CHUNK_PIXELS);

        let (mut nodes, mut moments) = (Vec::new(), Vec::new());
        for piece in pieces {
            let node = piece.node.with_operands(&self.gather_operands(piece)?);
            moments.push(self.add(Node::new(
                format!("{label}.moments"),
                Op::Moments { chunk },
                &node.args[..sources],
            ))?);
            nodes.push(node);
        }
        let operands = [
            self.join(&format!("{label}.moments"), moments, 1)?,
            nodes[0].args[sources],
            nodes[0].args[sources + 1],
        ];
        let coefficients =
            self.add(Node::new(format!("{label}.merged"), Op::MergeMoments { groups, eps }, operands))?;
        let apply = |node: Node| {
            self.add(Node {
                op: Op::ApplyNorm,
                args: [&node.args[..sources], &[coefficients]].concat(),
                ..node
            })
        };
        nodes.into_iter().map(apply).collect()
    }
}
