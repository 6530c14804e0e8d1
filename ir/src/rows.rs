//! Some rows of a weight, without the rest. A row is one index of the first axis. A large matrix is read, rounded
//! and written a range of rows at a time, so that memory does not grow with it.

use std::ops::Range;

use crate::{BlockFormat, DType, Weight, WeightError, Weights};

impl Weight {
    /// An expression for a range of rows that reads only those rows of its sources. There is none if the expression
    /// mixes rows. A graph must have accepted the weight.
    pub fn rows(&self, rows: &Range<usize>) -> Option<Self> {
        let of = |inner: &Self| inner.rows(rows).map(Box::new);
        let resized = |shape: &[usize]| [&[rows.len()], &shape[1..]].concat();
        let of_pair = |pair: &[Self; 2]| {
            let [a, b] =
                pair.each_ref().map(|own| if own.height() == 1 { Some(own.clone()) } else { own.rows(rows) });
            Some(Box::new([a?, b?]))
        };
        Some(match self {
            Self::Source { .. } => {
                Self::Slice { inner: self.clone().into(), axis: 0, start: rows.start, len: rows.len() }
            }
            Self::Fill { value, shape } => Self::Fill { value: *value, shape: resized(shape) },
            Self::Permute(inner, perm) if perm[0] == 0 => Self::Permute(of(inner)?, perm.clone()),
            Self::Reshape(inner, shape) if inner.height() == shape[0] => {
                Self::Reshape(of(inner)?, resized(shape))
            }
            Self::Permute(..) | Self::Reshape(..) => return None,
            Self::Scale(inner, factor) => Self::Scale(of(inner)?, *factor),
            Self::Slice { inner, axis: 0, start, .. } => {
                inner.rows(&(start + rows.start..start + rows.end))?
            }
            &Self::Slice { ref inner, axis, start, len } => {
                Self::Slice { inner: of(inner)?, axis, start, len }
            }
            Self::Concat(parts, 0) => {
                let mut kept = Vec::new();
                let mut first = 0;
                for part in parts {
                    let end = first + part.height();
                    if rows.start < end && first < rows.end {
                        kept.push(part.rows(&(rows.start.max(first) - first..rows.end.min(end) - first))?);
                    }
                    first = end;
                }
                Self::Concat(kept, 0)
            }
            Self::Concat(parts, axis) => {
                Self::Concat(parts.iter().map(|part| part.rows(rows)).collect::<Option<_>>()?, *axis)
            }
            Self::Cast(inner, dtype) => Self::Cast(of(inner)?, *dtype),
            Self::Sum(pair) => Self::Sum(of_pair(pair)?),
            Self::Product(pair) => Self::Product(of_pair(pair)?),
            Self::RowScales(inner) => Self::RowScales(of(inner)?),
            Self::RowBytes(inner) => Self::RowBytes(of(inner)?),
        })
    }

    pub(crate) fn height(&self) -> usize {
        self.checked_shape().map_or(0, |shape| shape[0])
    }

    /// The format that the checkpoint has the weight in, if it is whole rows of tensors that are all in that one.
    pub fn stored_format(&self, weights: &dyn Weights) -> Option<BlockFormat> {
        match self {
            Self::Source { name, shape } => weights.block_format(name, shape),
            Self::Slice { inner, axis: 0, .. } => inner.stored_format(weights),
            Self::Reshape(inner, shape) if inner.height() == shape[0] => inner.stored_format(weights),
            Self::Concat(parts, 0) => {
                let first = parts[0].stored_format(weights);
                first.filter(|_| parts.iter().all(|part| part.stored_format(weights) == first))
            }
            _ => None,
        }
    }

    /// The rows of a weight as blocks: the checkpoint's own if it has them in this format, and else the nearest.
    pub fn blocks(&self, format: BlockFormat, weights: &dyn Weights) -> Result<Vec<u8>, WeightError> {
        let is_stored = self.stored_format(weights) == Some(format);
        let keeps_blocks = is_stored || self.dtype() == DType::Blocks(format);
        match self {
            Self::Source { name, shape } if is_stored => weights.read_blocks(name, shape, 0..shape[0]),
            &Self::Slice { ref inner, start, len, .. } if keeps_blocks => {
                if let Self::Source { name, shape } = &**inner {
                    return weights.read_blocks(name, shape, start..start + len);
                }
                let all = inner.blocks(format, weights)?;
                let row_bytes = all.len() / inner.height();
                Ok(all[start * row_bytes..][..len * row_bytes].to_vec())
            }
            Self::Reshape(inner, _) | Self::Cast(inner, _) if keeps_blocks => inner.blocks(format, weights),
            Self::Concat(parts, _) if keeps_blocks => {
                let mut bytes = Vec::new();
                for part in parts {
                    bytes.extend(part.blocks(format, weights)?);
                }
                Ok(bytes)
            }
            _ => {
                let tensor = self.evaluate(weights)?;
                let blocks = format.encode(&tensor.data, tensor.data.len() / tensor.shape[0]);
                blocks.ok_or_else(|| WeightError {
                    message: format!(
                        "{self} cannot be rounded to {format}: only int4 and q8_0 can be rounded to, and only from \
                         weights of a usual size. Choose another option `precision`"
                    ),
                    tensor: self.sources().first().map(|(name, _)| name.to_string()),
                })
            }
        }
    }
}
