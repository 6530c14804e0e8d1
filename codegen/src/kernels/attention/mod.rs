//! These kernels compute attention, `softmax(scale · queries × keysᵀ) × values`, for each item and head.
//!
//! There are two algorithms. `tiled` is one kernel that never stores a score, and it suits all but the widest
//! heads on a GPU. `banded` stores the scores of some queries at a time, and it takes every other case. Both work in
//! bands, which are ranges of the heads and of the queries. For each band they queue these kernels:
//!
//! ```text
//! tiled     attention            queries, keys, values -> output
//!
//! banded    attention_scores     queries, keys         -> scores
//!           attention_softmax    scores                -> scores
//!           attention_mix        scores, values        -> output
//! ```
//!
//! If an input gives the number of keys, neither algorithm does any work for the keys after those.

mod banded;
mod matrices;
mod registers;
mod tiled;

use std::ops::Range;

use super::access::Bound;
use super::epilogue::Epilogue;
use super::shader::{Access, Shader, wgsl};
use super::view::View;
use super::{Queue, Tuning};
use crate::Result;

/// A band has a multiple of this many queries. Every band then starts at an aligned offset, so all bands can
/// share their shaders.
const BAND_QUERIES: usize = 64;

/// Which of the keys the queries see.
#[derive(Clone, Copy)]
enum Mask<'a> {
    All,
    /// They see as many keys as this view's one element says.
    Counted(&'a View),
    /// Each query sees the keys up to its position. The band's first query is at `first_query`.
    Causal {
        first_query: usize,
    },
}

/// The attributes of an attention's node.
pub(super) struct Attributes {
    pub(super) heads: usize,
    pub(super) scale: f32,
    pub(super) causal: bool,
}

/// Some heads and queries of an attention. Views are `[batch, heads, tokens, channels of a head]`.
struct Attention<'a> {
    queries: View,
    keys: View,
    values: View,
    output: View,
    /// Partial attention also stores the logarithm of each softmax's denominator, here.
    logarithms: Option<View>,
    epilogue: Epilogue,
    mask: Mask<'a>,
    scale: f32,
}

/// Queues the dispatches of one attention. `args` are the queries, the keys, the values, and perhaps the
/// number of keys. For partial attention, `output` is wider than the queries by one quad for each head.
pub(super) fn attention(
    args: &[View],
    Attributes { heads, scale, causal }: Attributes,
    epilogue: &Epilogue,
    output: &View,
    tuning: &Tuning,
    queue: &mut dyn Queue,
) -> Result<()> {
    let channels = args[0].columns();
    let mut logarithms = None;
    if output.columns() > channels {
        logarithms = Some(output.slice(2, channels, 4 * heads).split_heads(heads));
    }
    let mask = match args.get(3) {
        Some(count) => Mask::Counted(count),
        None if causal => Mask::Causal { first_query: 0 },
        None => Mask::All,
    };
    let whole = Attention {
        queries: args[0].split_heads(heads),
        keys: args[1].split_heads(heads),
        values: args[2].split_heads(heads),
        output: output.slice(2, 0, channels).split_heads(heads),
        logarithms,
        epilogue: epilogue.for_part(&args[0].shape, |view| view.split_heads(heads)),
        mask,
        scale,
    };
    match whole.tiled_kernel(tuning) {
        Some(kernel) => whole.tiled(kernel, queue),
        None => whole.banded(tuning, queue),
    }
}

impl Attention<'_> {
    /// The band that has these heads and these queries.
    fn band(&self, heads: &Range<usize>, queries: &Range<usize>) -> Self {
        let of_heads = |view: &View| view.slice(1, heads.start, heads.len());
        let of_queries = |view: &View| of_heads(view).slice(2, queries.start, queries.len());
        let mask = match self.mask {
            Mask::Causal { .. } => Mask::Causal { first_query: queries.start },
            other => other,
        };
        Self {
            queries: of_queries(&self.queries),
            keys: of_heads(&self.keys),
            values: of_heads(&self.values),
            output: of_queries(&self.output),
            logarithms: self.logarithms.as_ref().map(of_queries),
            epilogue: self.epilogue.for_part(&self.output.shape, of_queries),
            mask,
            scale: self.scale,
        }
    }
}

/// Cuts `0..count` into ranges of length `most`, of which the last may be shorter.
fn ranges(count: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(most).map(move |first| first..count.min(first + most))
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
