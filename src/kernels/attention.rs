//! Attention, a band of queries at a time: scores, softmax in place, then the mix of values.
//!
//! Both products come from the contraction generator, so they get its schedules at any head width.
//! Only one band's scores exist at once. Where the number of keys is an input, no work is done for
//! the rest.

use super::access::Bound;
use super::arithmetic::clamped;
use super::contraction::{self, Arithmetic, Extent, Problem};
use super::epilogue::Epilogue;
use super::reduce::{Reduction, pass_turns, write_reductions};
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::view::View;
use super::{Queue, Tuning};
use crate::Result;

/// Bands are multiples of this many queries, which puts each at an aligned offset and lets all
/// share their shaders.
const BAND_QUERIES: usize = 64;

/// Which of the keys a band of queries sees.
#[derive(Clone, Copy)]
enum Mask<'a> {
    All,
    /// As many as this view's one element says.
    Counted(&'a View),
    /// Those up to its own position, where the band starts at `first_query`.
    Causal {
        first_query: usize,
    },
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
    let logarithms =
        (output.columns() > channels).then(|| output.slice(2, channels, 4 * heads).split_heads(heads));
    let [queries, keys, values, output] =
        [&args[0], &args[1], &args[2], &output.slice(2, 0, channels)].map(|view| view.split_heads(heads));
    let keys = keys.transpose(&[0, 1, 3, 2]);
    let (batch, query_count, key_count) = (queries.shape[0], queries.shape[2], keys.columns());

    let rows_that_fit = tuning.band_scores / (batch * key_count);
    let band_queries = ((rows_that_fit / heads / BAND_QUERIES).max(1) * BAND_QUERIES).min(query_count);
    let band_heads = (rows_that_fit / band_queries).clamp(1, heads);
    // Rows are padded to whole quads, so that they are aligned whatever the number of keys.
    let scores = queue.scratch(&[batch, band_heads, band_queries, key_count.next_multiple_of(4)]);

    for first_head in (0..heads).step_by(band_heads) {
        let head_count = band_heads.min(heads - first_head);
        let of_heads = |view: &View| view.slice(1, first_head, head_count);
        for first_query in (0..query_count).step_by(band_queries) {
            let count = band_queries.min(query_count - first_query);
            let band = |view: &View| of_heads(view).slice(2, first_query, count);
            let scores = scores.slice(1, 0, head_count).slice(2, 0, count);
            let mask = match args.get(3) {
                Some(count) => Mask::Counted(count),
                None if causal => Mask::Causal { first_query },
                None => Mask::All,
            };
            let (queries, keys, values) = (band(&queries), of_heads(&keys), of_heads(&values));
            queue.launch(product(
                Extent::Quads,
                [&queries, &keys, &scores],
                &Epilogue::default(),
                mask,
                tuning,
            ))?;
            let logarithms = logarithms.as_ref().map(band);
            queue.launch(softmax(&scores, key_count, scale, mask, logarithms.as_ref(), tuning.team))?;
            let epilogue = epilogue.for_part(&args[0].shape, |view| band(&view.split_heads(heads)));
            queue.launch(product(
                Extent::Depth,
                [&scores, &values, &band(&output)],
                &epilogue,
                mask,
                tuning,
            ))?;
        }
    }
    Ok(())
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

/// A matrix product for each item and head. The keys run along one of its extents.
fn product(
    keys: Extent,
    [left, right, output]: [&View; 3],
    epilogue: &Epilogue,
    mask: Mask<'_>,
    tuning: &Tuning,
) -> Launch {
    let (role, left_name, right_name, key_count) = match keys {
        Extent::Quads => ("scores", "queries", "keys", right.columns()),
        Extent::Depth => ("mix", "scores", "values", right.shape[2]),
    };
    let name = format!("attention_{role}_{}{}", extents(&output.shape), epilogue.suffix(output));
    let mut shader =
        Shader::new(name, &format!("Attention: {left_name} × {right_name}, for each item and head."));
    let problem = Problem {
        instances: output.shape[0] * output.shape[1],
        rows: output.shape[2],
        quads: output.quads(),
        taps: 1,
        depth: left.quads(),
        arithmetic: Arithmetic::Float,
        counted: matches!(mask, Mask::Counted(_)).then_some(keys),
    };
    let mut terms = Bound::instanced(&mut shader, left_name, left, 2, Access::Read).quad("place", "quad");
    let term = clamped("k", problem.depth * 4, right.shape[2]);
    let right = Bound::instanced(&mut shader, right_name, right, 2, Access::Read);
    epilogue.write_instanced(&mut shader, output, 2);
    if let Mask::Counted(count) = mask {
        write_count(&mut shader, count, key_count);
    }
    if problem.counted == Some(Extent::Depth) {
        // A staged schedule reads on to the end of its stage, where no score has been computed.
        terms = format!("select(vec4f(), {terms}, quad < counted_quads())");
    }
    wgsl!(
        shader,
        "
        fn locate(row: u32, tap: u32) -> u32 {{ return row; }}
        fn load_left(place: u32, quad: u32) -> vec4f {{ return {terms}; }}
        fn load_right(k: u32, quad: u32) -> vec4f {{ return {}; }}",
        right.quad(&term, "quad"),
    );
    contraction::write(shader, problem, tuning.schedule(problem))
}

/// Scores that the mix reads, and that belong to no visible key, become zero.
fn softmax(
    scores: &View,
    keys: usize,
    scale: f32,
    mask: Mask<'_>,
    logarithms: Option<&View>,
    team: usize,
) -> Launch {
    let name = format!("attention_softmax_{}", extents(&scores.shape));
    let mut shader =
        Shader::new(name, &format!("Attention: softmax({scale:?} · scores) along each row, in place."));
    let bound = Bound::elements(&mut shader, "scores", scores, Access::ReadWrite);
    let (first, score) = (bound.element("row", "0u"), bound.element("row", "key"));
    let logarithms = logarithms.map(|view| Bound::quads(&mut shader, "logarithms", view, Access::ReadWrite));
    let width = format!("{}u", scores.columns());
    let (visible, end) = match mask {
        Mask::All => (format!("{keys}u"), width),
        Mask::Causal { first_query } => {
            (format!("min(row % {}u + {}u, {keys}u)", scores.shape[2], first_query + 1), width)
        }
        Mask::Counted(count) => {
            write_count(&mut shader, count, keys);
            ("counted_keys()".into(), "counted_quads() * 4u".into())
        }
    };
    write_reductions(&mut shader, team, &[Reduction::Max, Reduction::Sum]);
    shader.workgroup_entry("row", scores.rows(), team);
    wgsl!(
        shader,
        "let visible = {visible};
        var largest = {first};
        for (var key = thread; key < visible; key += {team}u) {{
            largest = max(largest, {score});
        }}
        largest = team_max(thread, largest);
        // Every thread has read the first score before one overwrites it.
        storageBarrier();

        var total = 0.0;
        for (var key = thread; key < visible; key += {team}u) {{
            let share = exp(({score} - largest) * {scale:?});
            {score} = share;
            total += share;
        }}
        let normaliser = 1.0 / team_sum(thread, total);

        for (var key = thread; key < {end}; key += {team}u) {{
            {score} = select(0.0, {score} * normaliser, key < visible);
        }}"
    );
    if let Some(logarithms) = logarithms {
        let value = format!("vec4f(largest * {scale:?} - log(normaliser))");
        wgsl!(shader, "if thread == 0u {{ {} }}", logarithms.store("row", "0u", &value));
    }
    shader.loop_turns += 3 * pass_turns(scores.columns(), team);
    shader.finish()
}
