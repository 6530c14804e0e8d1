//! `split`: cuts nodes until every dispatch fits the device's limits, without changing a result.
//!
//! A value that is too large exists only as bands along one axis, usually its rows. Each band of a
//! result is computed from the regions of its operands that it depends on, which for a convolution
//! include a halo. What spans bands is merged exactly: a norm's statistics, and attention's softmax
//! over ranges of keys. Large matrices are cut too. Kernels see ordinary, smaller nodes.
//!
//! What cannot be cut small enough is left as it is, for the emitter to refuse.

mod attention;
mod bands;
mod matrices;
mod norm;
mod pieces;

use std::ops::Range;

use diffc_ir::{Graph, Node, Op, TypeError, Value};

use self::attention::Cut;
use self::bands::Bands;
use self::pieces::Piece;

/// What one dispatch may do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The size of any operand or result.
    pub binding_bytes: u64,
    /// A contraction's arithmetic, which keeps a slow GPU's watchdog quiet.
    pub flops: u64,
    /// The terms in one sum, and the keys in one softmax, which bound a thread's loops.
    pub terms: usize,
}

impl Default for Limits {
    /// WebGPU's default binding; half a second at 140 GFLOP/s, where Windows allows two; and what
    /// every schedule does within Mesa 22.3's 65,535 turns.
    fn default() -> Self {
        Self { binding_bytes: 128 << 20, flops: 1 << 36, terms: 1 << 17 }
    }
}

impl Limits {
    /// How many f32 values fit one binding.
    fn elements(self) -> usize {
        usize::try_from(self.binding_bytes / 4).unwrap_or(usize::MAX)
    }
}

pub(crate) fn split(old: &Graph, limits: Limits) -> Result<Graph, TypeError> {
    let mut splitter =
        Splitter { old, new: Graph::new(old.stage()), limits, values: Vec::new(), hoisted: false };
    for value in old.values() {
        splitter.hoisted = old[value].hoisted;
        let bands = splitter.compute(value)?;
        splitter.values.push(bands);
    }
    splitter.hoisted = false;
    for (name, value) in old.outputs() {
        let whole = splitter.gather(value, None)?;
        splitter.new.add_output(name, whole);
    }
    Ok(splitter.new)
}

struct Splitter<'a> {
    old: &'a Graph,
    new: Graph,
    limits: Limits,
    /// What each old value has become.
    values: Vec<Bands>,
    /// Whether the old node in hand is hoisted, as all that is added for it must then be.
    hoisted: bool,
}

impl Splitter<'_> {
    fn compute(&mut self, value: Value) -> Result<Bands, TypeError> {
        let (axis, pieces) = self.cut(value);
        if let Op::Normalize { groups, eps } = self.old[value].op {
            return Ok(Bands { axis, parts: self.normalize(value, groups, eps, &pieces)? });
        }
        let parts = pieces.iter().map(|piece| self.emit(piece)).collect::<Result<_, _>>()?;
        Ok(Bands { axis, parts })
    }

    /// The axis to cut a value along, and the pieces: as few as fit the limits.
    fn cut(&self, value: Value) -> (usize, Vec<Piece>) {
        let (node, shape) = (&self.old[value], self.old.shape(value));
        let whole = Piece::whole(self.old, value);
        if node.args.is_empty() || self.fits(&whole) {
            return (0, vec![whole]);
        }

        // Following a banded operand lets each piece read one of its bands in place.
        let banded = node.operands().find(|operand| self.values[operand.index()].parts.len() > 1);
        let followed = banded.and_then(|operand| {
            let Bands { axis, parts } = &self.values[operand.index()];
            let own = if let Op::Transpose { perm } = &node.op {
                perm.iter().position(|from| from == axis)?
            } else {
                *axis
            };
            (shape.get(own) == Some(&self.old.shape(operand)[*axis]))
                .then(|| (own, self.new.shape(parts[0])[*axis]))
        });
        // Heights are otherwise powers of two, so that one node's bands nest in another's.
        let others = (1..shape.len()).chain([0]).map(|axis| (axis, shape[axis].next_power_of_two()));
        for (axis, tallest) in followed.into_iter().chain(others) {
            for height in std::iter::successors(Some(tallest), |&height| (height > 1).then_some(height / 2)) {
                let piece =
                    |range| Piece::band(self.old, value, axis, range).filter(|piece| self.fits(piece));
                if let Some(pieces) = ranges(shape[axis], height).map(piece).collect() {
                    return (axis, pieces);
                }
            }
        }
        (0, vec![whole])
    }

    fn fits(&self, piece: &Piece) -> bool {
        let (node, mut result) = (&piece.node, piece.elements);
        // Matrices, tables, keys and values are cut separately.
        let apart = match node.op {
            Op::Contract(_) | Op::IntContract(_) | Op::Gather { .. } => node.args.len() - 1..node.args.len(),
            Op::Attention { heads, .. } => {
                if let Cut::Keys(_) = self.attention_cut(node, heads) {
                    result += result / self.old.shape(node.args[0])[2] * 4 * heads;
                }
                1..3
            }
            _ => 0..0,
        };
        let operands = piece.operands().enumerate().filter(|(position, _)| !apart.contains(position));
        let mut sizes = operands
            .map(|(_, (operand, region))| pieces::elements(self.old.shape(operand), region))
            .chain([result]);
        sizes.all(|size| size <= self.limits.elements()) && self.is_quick(piece)
    }

    /// One row of a contraction is always let through: cutting cannot make it quicker.
    fn is_quick(&self, piece: &Piece) -> bool {
        let (Some(_), Some(&matrix)) = (piece.node.op.window(), piece.node.args.last()) else { return true };
        let terms: usize = self.old.shape(matrix)[1..].iter().product();
        piece.is_one_row() || (piece.elements as u64).saturating_mul(2 * terms as u64) <= self.limits.flops
    }

    fn emit(&mut self, piece: &Piece) -> Result<Value, TypeError> {
        let value = match piece.node.op {
            Op::Attention { heads, scale, .. } => self.attention(piece, heads, scale)?,
            _ => {
                let node = piece.node.with_operands(&self.gather_operands(piece)?);
                match node.op {
                    Op::Contract(_) | Op::IntContract(_) => self.contract(node)?,
                    Op::Gather { first } => self.look_up(node, first)?,
                    _ => self.add(node)?,
                }
            }
        };
        piece.trim.clone().map_or(Ok(value), |(axis, range)| self.slice(value, axis, range))
    }

    fn add(&mut self, node: Node) -> Result<Value, TypeError> {
        self.new.add(Node { hoisted: self.hoisted, ..node })
    }
}

/// `0..extent` in ranges of `length`, of which the last may be short.
fn ranges(extent: usize, length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..extent).step_by(length.max(1)).map(move |start| start..extent.min(start + length.max(1)))
}
