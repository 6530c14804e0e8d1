//! These kernels compute attention, `softmax(scale · queries × keysᵀ) × values`, for each item and head.
//!
//! There are two algorithms. `tiled` is one kernel that never stores a score, and it suits all but the widest
//! heads on a GPU, unless there is a bias. `banded` stores the scores of some queries at a time, and it takes every other case. Both work in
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
struct Mask<'a> {
    /// They see at most as many keys as this view's one element says.
    count: Option<&'a View>,
    /// In causal attention, the position of the band's first query. No query sees a key after its own position.
    first_query: Option<usize>,
}

/// The attributes of an attention's node, and its optional operands.
pub(super) struct Attributes<'a> {
    pub(super) heads: usize,
    pub(super) scale: f32,
    pub(super) causal: bool,
    pub(super) bias: Option<&'a View>,
    pub(super) count: Option<&'a View>,
}

/// Some heads and queries of an attention. Views are `[batch, heads, tokens, channels of a head]`.
struct Attention<'a> {
    queries: View,
    keys: View,
    values: View,
    output: View,
    /// Partial attention also stores the logarithm of each softmax's denominator, here.
    logarithms: Option<View>,
    /// What is added to the scores: `[batch, heads, queries, keys]`.
    bias: Option<View>,
    epilogue: Epilogue,
    mask: Mask<'a>,
    scale: f32,
}

/// Queues the dispatches of one attention. `args` start with the queries, the keys and the values.
/// For partial attention, `output` is wider than the queries by one quad for each head.
pub(super) fn attention(
    args: &[View],
    Attributes { heads, scale, causal, bias, count }: Attributes<'_>,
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
    let key_heads = heads * args[1].columns() / channels;
    let scores = [args[0].shape[0], heads, args[0].shape[1], args[1].shape[1]];
    let whole = Attention {
        queries: args[0].split_heads(heads),
        keys: args[1].split_heads(key_heads),
        values: args[2].split_heads(key_heads),
        output: output.slice(2, 0, channels).split_heads(heads),
        logarithms,
        bias: bias.map(|bias| bias.broadcast(&scores)),
        epilogue: epilogue.for_part(&args[0].shape, |view| view.split_heads(heads)),
        mask: Mask { count, first_query: causal.then_some(0) },
        scale,
    };
    if key_heads == heads {
        return whole.queue(tuning, queue);
    }
    (0..scores[0]).try_for_each(|item| whole.grouped(item).queue(tuning, queue))
}

impl Attention<'_> {
    fn queue(self, tuning: &Tuning, queue: &mut dyn Queue) -> Result<()> {
        match self.tiled_kernel(tuning) {
            Some(kernel) => self.tiled(kernel, queue),
            None => self.banded(tuning, queue),
        }
    }

    /// One item of an attention whose heads share keys. Each head of the keys takes the place of an item, and is
    /// repeated for the heads that share it, so the kernels need know nothing of it.
    fn grouped(&self, item: usize) -> Self {
        let groups = self.keys.shape[1];
        let sharers = self.queries.shape[1] / groups;
        let own = |view: &View| view.heads_in_groups(item, groups);
        let shared = |view: &View| own(view).broadcast(&[groups, sharers, view.shape[2], view.shape[3]]);
        self.part(own, shared)
    }

    /// The band that has these heads and these queries.
    fn band(&self, heads: &Range<usize>, queries: &Range<usize>) -> Self {
        let of_heads = |view: &View| view.slice(1, heads.start, heads.len());
        let mut band = self.part(|view| of_heads(view).slice(2, queries.start, queries.len()), of_heads);
        band.mask.first_query = self.mask.first_query.map(|_| queries.start);
        band
    }

    /// The attention of a part of each view that has a row for each query, and of each that has one for each key.
    fn part(&self, of_queries: impl Fn(&View) -> View, of_keys: impl Fn(&View) -> View) -> Self {
        Self {
            queries: of_queries(&self.queries),
            keys: of_keys(&self.keys),
            values: of_keys(&self.values),
            output: of_queries(&self.output),
            logarithms: self.logarithms.as_ref().map(&of_queries),
            bias: self.bias.as_ref().map(&of_queries),
            epilogue: self.epilogue.for_part(&self.output.shape, &of_queries),
            mask: self.mask,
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
