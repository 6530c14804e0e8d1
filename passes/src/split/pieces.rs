//! For each operation: which regions of its operands a band of its result depends on.

use std::ops::Range;

use diffc_ir::{DType, Graph, Node, Op, Role, Value, Window};

use super::bands::overlap;

/// A range of one axis.
pub(super) type Region = (usize, Range<usize>);

/// A node that computes a band of an old value, or all of it, from regions of old values.
pub(super) struct Piece {
    pub(super) node: Node,
    /// For each operand. `None` is all of it.
    regions: Vec<Option<Region>>,
    /// The band in the node's result, where the operation cannot give less than more.
    pub(super) trim: Option<Region>,
    /// In the node's result.
    pub(super) elements: usize,
    height: usize,
}

pub(super) fn elements(shape: &[usize], region: Option<&Region>) -> usize {
    let all: usize = shape.iter().product();
    region.map_or(all, |(axis, range)| all / shape[*axis] * range.len())
}

impl Piece {
    pub(super) fn whole(graph: &Graph, value: Value) -> Self {
        let (node, elements) = (graph[value].clone(), elements(graph.shape(value), None));
        Self {
            regions: node.operands().map(|_| None).collect(),
            node,
            trim: None,
            elements,
            height: usize::MAX,
        }
    }

    /// The piece for a range of an axis, if the operation can be cut along that axis.
    pub(super) fn band(graph: &Graph, value: Value, axis: usize, range: Range<usize>) -> Option<Self> {
        let (mut node, shape) = (graph[value].clone(), graph.shape(value));
        let (last, source) = (shape.len() - 1, graph.shape(*node.args.first()?));
        // An operand that is not named below has the result's extent on the axis, or broadcasts.
        let alike =
            |operand| (graph.shape(operand).get(axis) == Some(&shape[axis])).then(|| (axis, range.clone()));
        let mut regions: Vec<Option<Region>> = node.operands().map(alike).collect();
        let (args, sources, mut computed) = (node.args.len(), node.sources().len(), range.clone());

        let bias = node.position(Role::Bias);

        match &mut node.op {
            _ if axis == last && graph.ty(value).dtype == DType::I8 => return None,
            Op::Pointwise(_) => {}
            Op::Contract(window) | Op::IntContract(window) if axis < last => {
                let matrix = graph.shape(node.args[args - 1]);
                regions[sources..args].fill(None);
                if axis > 0 && shape.len() == 4 {
                    let rows = narrow_window(window, axis - 1, matrix[axis], source[axis], &range);
                    regions[..sources].fill(Some((axis, rows)));
                }
            }
            Op::Normalize { .. } if (1..last).contains(&axis) => regions[args - 2..args].fill(None),
            Op::ApplyNorm if (1..last).contains(&axis) => regions[args - 1] = None,
            Op::RowNorm { .. } if axis < last => regions[1..args].fill(None),
            Op::Rope { .. } if axis < last => regions[2..args].fill(None),
            Op::Rotations { .. } if axis < last => {}
            Op::Gather { .. } if axis < last => regions[1] = None,
            Op::Attention { causal: false, .. } if axis == 1 => {
                regions[1..args].fill(None);
                if let Some(bias) = bias.filter(|&bias| graph.shape(node.args[bias])[2] > 1) {
                    regions[bias] = Some((2, range.clone()));
                }
            }
            Op::TimestepEmbedding { .. } if axis == 0 => {}
            Op::Transpose { perm } => regions[0] = Some((perm[axis], range.clone())),
            Op::Slice { axis: own, start, len } if *own == axis => {
                regions[0] = Some((axis, *start + range.start..*start + range.end));
                (*start, *len) = (0, range.len());
            }
            Op::Concat { axis: own } if *own == axis => {
                let mut start = 0;
                let shares = node.args.iter().filter_map(|&part| {
                    let own = start..start + graph.shape(part)[axis];
                    start = own.end;
                    Some((part, Some((axis, overlap(&own, &range)?))))
                });
                (node.args, regions) = shares.unzip();
            }
            Op::Slice { .. } | Op::Concat { .. } => {}
            Op::Upsample { factors } => {
                let rows = range.start / factors[axis]..range.end.div_ceil(factors[axis]);
                computed = rows.start * factors[axis]..rows.end * factors[axis];
                regions[0] = Some((axis, rows));
            }
            Op::Pad { before, after } => {
                let unpadded = |index: usize| index as isize - before[axis] as isize;
                let rows = nonempty(unpadded(range.start), unpadded(range.end), source[axis]);
                let held = rows.start + before[axis]..rows.end + before[axis];
                computed = range.start.min(held.start)..range.end.max(held.end);
                (before[axis], after[axis]) = (held.start - computed.start, computed.end - held.end);
                regions[0] = Some((axis, rows));
            }
            Op::Reshape { shape: own } => {
                // The axes before the cut must hold the same elements on both sides.
                let outer = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
                let from = (0..source.len()).rfind(|&from| outer(source, from) == outer(shape, axis))?;
                let units = gcd(source[from], shape[axis]);
                let (source_rows, rows) = (source[from] / units, shape[axis] / units);
                let (first, end) = (range.start / rows, range.end.div_ceil(rows));
                computed = first * rows..end * rows;
                own[axis] = computed.len();
                regions[0] = Some((from, first * source_rows..end * source_rows));
            }
            Op::Input { .. }
            | Op::Weight(_)
            | Op::Iota { .. }
            | Op::Lookup
            | Op::Conv2d { .. }
            | Op::Linear
            | Op::GroupNorm { .. }
            | Op::RowNorm { .. }
            | Op::Gather { .. }
            | Op::ArgMax
            | Op::Magnitudes
            | Op::Contract(_)
            | Op::IntContract(_)
            | Op::Normalize { .. }
            | Op::Moments { .. }
            | Op::MergeMoments { .. }
            | Op::ApplyNorm
            | Op::Attention { .. }
            | Op::PartialAttention { .. }
            | Op::TimestepEmbedding { .. }
            | Op::Rotations { .. }
            | Op::Rope { .. } => return None,
        }

        let trim =
            (computed != range).then(|| (axis, range.start - computed.start..range.end - computed.start));
        Some(Self {
            node,
            regions,
            trim,
            elements: elements(shape, Some(&(axis, computed))),
            height: range.len(),
        })
    }

    pub(super) fn operands(&self) -> impl Iterator<Item = (Value, Option<&Region>)> {
        self.node.operands().zip(self.regions.iter().map(Option::as_ref))
    }

    pub(super) fn is_one_row(&self) -> bool {
        self.height == 1
    }
}

/// The source rows (`side` 0) or columns (`side` 1) under a range of the result, halo included.
/// The window's padding on that side becomes whatever gives exactly that range from them.
fn narrow_window(
    window: &mut Window,
    side: usize,
    taps: usize,
    extent: usize,
    range: &Range<usize>,
) -> Range<usize> {
    let (upsample, before) = (window.upsample as isize, window.pad[side]);
    let first = (range.start * window.stride) as isize - before;
    let end = ((range.end - 1) * window.stride + taps) as isize - before;
    let rows = nonempty(first.div_euclid(upsample), (end + upsample - 1).div_euclid(upsample), extent);
    window.pad[side] = rows.start as isize * upsample - first;
    window.pad[side + 2] = end - rows.end as isize * upsample;
    rows
}

/// `start..end` within `0..extent`, or the nearest row where it is wholly outside.
fn nonempty(start: isize, end: isize, extent: usize) -> Range<usize> {
    let start = start.clamp(0, extent as isize - 1);
    start as usize..end.clamp(start + 1, extent as isize) as usize
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
