//! Attention, by one of two algorithms. Where the number of keys is an input, no work is done for the rest.

mod banded;
mod tiled;

use super::access::Bound;
use super::epilogue::Epilogue;
use super::shader::{Access, Shader, wgsl};
use super::view::View;
use super::{Queue, Tuning};
use crate::Result;

/// Bands are multiples of this many queries, which puts each at an aligned offset and lets all
/// share their shaders.
const BAND_QUERIES: usize = 64;

/// Which of the keys the queries see.
#[derive(Clone, Copy)]
enum Mask<'a> {
    All,
    /// As many as this view's one element says.
    Counted(&'a View),
    /// Those up to their own position, where the first query's is `first_query`.
    Causal {
        first_query: usize,
    },
}

/// Some heads and queries of an attention. Views are `[batch, heads, tokens, channels of a head]`.
struct Attention<'a> {
    queries: View,
    keys: View,
    values: View,
    output: View,
    /// For partial attention: of each softmax's denominator.
    logarithms: Option<View>,
    epilogue: Epilogue,
    mask: Mask<'a>,
    scale: f32,
}

/// An `output` wider than the queries is that of partial attention.
pub(super) fn attention(
    args: &[View],
    (heads, scale, causal): (usize, f32, bool),
    epilogue: &Epilogue,
    output: &View,
    tuning: &Tuning,
    queue: &mut dyn Queue,
) -> Result<()> {
    let channels = args[0].columns();
    let whole = Attention {
        queries: args[0].split_heads(heads),
        keys: args[1].split_heads(heads),
        values: args[2].split_heads(heads),
        output: output.slice(2, 0, channels).split_heads(heads),
        logarithms: (output.columns() > channels)
            .then(|| output.slice(2, channels, 4 * heads).split_heads(heads)),
        epilogue: epilogue.for_part(&args[0].shape, |view| view.split_heads(heads)),
        mask: match args.get(3) {
            Some(count) => Mask::Counted(count),
            None if causal => Mask::Causal { first_query: 0 },
            None => Mask::All,
        },
        scale,
    };
    if channels / heads <= tuning.widest_tiled_head && whole.can_be_tiled() {
        whole.tiled(queue)
    } else {
        whole.banded(tuning, queue)
    }
}

impl Attention<'_> {
    /// In parts of at most so many heads and queries.
    fn bands(&self, heads: usize, queries: usize) -> impl Iterator<Item = Self> {
        let ranges = |axis: usize, most: usize| {
            let extent = self.queries.shape[axis];
            (0..extent).step_by(most).map(move |first| (first, most.min(extent - first)))
        };
        let band = |(first_head, heads), (first_query, count)| {
            let of_heads = |view: &View| view.slice(1, first_head, heads);
            let part = |view: &View| of_heads(view).slice(2, first_query, count);
            Self {
                queries: part(&self.queries),
                keys: of_heads(&self.keys),
                values: of_heads(&self.values),
                output: part(&self.output),
                logarithms: self.logarithms.as_ref().map(part),
                epilogue: self.epilogue.for_part(&self.output.shape, part),
                mask: if let Mask::Causal { .. } = self.mask {
                    Mask::Causal { first_query }
                } else {
                    self.mask
                },
                scale: self.scale,
            }
        };
        ranges(1, heads).flat_map(move |heads| ranges(2, queries).map(move |queries| band(heads, queries)))
    }
}

/// Writes `counted_keys()`, which is in range whatever the input holds, and `counted_quads()`.
fn write_count(shader: &mut Shader, count: &View, keys: usize) {
    let count = Bound::elements(shader, "key_count", count, Access::Read).element("0u", "0u");
    wgsl!(
        shader,
        "
        fn counted_keys() -> u32 {{ return u32(clamp({count}, 1.0, {keys}.0)); }}
        fn counted_quads() -> u32 {{ return (counted_keys() + 3u) / 4u; }}"
    );
}
