//! Values that exist as bands, and the assembly of any region of one.

use std::ops::Range;

use diffc_ir::{Node, Op, TypeError, Value, Weight};

use super::Splitter;
use super::pieces::{Piece, Region};

/// Values of the new graph that, joined along `axis`, are a value of the old.
#[derive(Clone)]
pub(super) struct Bands {
    pub(super) axis: usize,
    pub(super) parts: Vec<Value>,
}

impl Splitter<'_> {
    /// A region of an old value, or all of it. Within one band it is a view, and else a copy.
    pub(super) fn gather(&mut self, old: Value, region: Option<&Region>) -> Result<Value, TypeError> {
        let Bands { axis, parts } = self.values[old.index()].clone();
        let (mut kept, mut start) = (Vec::new(), 0);
        for part in parts {
            let own = start..start + self.new.shape(part)[axis];
            start = own.end;
            match region {
                None => kept.push(part),
                Some((other, range)) if *other != axis => {
                    kept.push(self.slice(part, *other, range.clone())?)
                }
                Some((_, range)) => {
                    if let Some(shared) = overlap(&own, range) {
                        kept.push(self.slice(part, axis, shared)?);
                    }
                }
            }
        }
        self.join(&self.old[old].label.clone(), kept, axis)
    }

    pub(super) fn gather_operands(&mut self, piece: &Piece) -> Result<Vec<Value>, TypeError> {
        piece.operands().map(|(operand, region)| self.gather(operand, region)).collect()
    }

    pub(super) fn join(&mut self, label: &str, parts: Vec<Value>, axis: usize) -> Result<Value, TypeError> {
        match parts[..] {
            [only] => Ok(only),
            _ => self.add(Node::new(format!("{label}.joined"), Op::Concat { axis }, parts)),
        }
    }

    /// A range of a new value.
    pub(super) fn slice(
        &mut self,
        value: Value,
        axis: usize,
        range: Range<usize>,
    ) -> Result<Value, TypeError> {
        let (start, len) = (range.start, range.len());
        if len == self.new.shape(value)[axis] {
            return Ok(value);
        }
        match self.new.weight(value) {
            Some(weight) => {
                self.new.add_weight(Weight::Slice { inner: Box::new(weight.clone()), axis, start, len })
            }
            None => self.add(Node::new(
                format!("{}.part", self.new[value].label),
                Op::Slice { axis, start, len },
                [value],
            )),
        }
    }
}

/// The part of `wanted` that lies in `own`, counted from the start of `own`.
pub(super) fn overlap(own: &Range<usize>, wanted: &Range<usize>) -> Option<Range<usize>> {
    let (start, end) = (own.start.max(wanted.start), own.end.min(wanted.end));
    (start < end).then(|| start - own.start..end - own.start)
}
