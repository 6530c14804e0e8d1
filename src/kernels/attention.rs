//! Attention, a band of queries at a time: scores, softmax in place, then the mix of values.
//!
//! Both products come from the contraction generator, so they get its schedules at any head width.
//! Only one band's scores exist at once.

use super::access::Bound;
use super::arithmetic::clamped;
use super::contraction::{self, Problem};
use super::reduce::{Reduction, pass_turns, write_reductions};
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::view::View;
use super::{Queue, Tuning};
use crate::Result;

/// Bands are multiples of this many queries, which puts each at an aligned offset and lets all
/// share their shaders.
const BAND_QUERIES: usize = 64;

/// An `output` wider than the queries is that of partial attention.
pub(super) fn attention(
    args: &[View],
    heads: usize,
    scale: f32,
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
    let scores = queue
        .scratch(&[batch, band_heads, band_queries, key_count.next_multiple_of(4)])
        .slice(3, 0, key_count);

    for first_head in (0..heads).step_by(band_heads) {
        let head_count = band_heads.min(heads - first_head);
        let of_heads = |view: &View| view.slice(1, first_head, head_count);
        for first_query in (0..query_count).step_by(band_queries) {
            let count = band_queries.min(query_count - first_query);
            let band = |view: &View| of_heads(view).slice(2, first_query, count);
            let scores = scores.slice(1, 0, head_count).slice(2, 0, count);
            queue.launch(product(
                "scores",
                ["queries", "keys"],
                [&band(&queries), &of_heads(&keys), &scores],
                tuning,
            ))?;
            queue.launch(softmax(&scores, scale, logarithms.as_ref().map(band).as_ref(), tuning.team))?;
            queue.launch(product(
                "mix",
                ["scores", "values"],
                [&scores, &of_heads(&values), &band(&output)],
                tuning,
            ))?;
        }
    }
    Ok(())
}

/// A matrix product for each item and head.
fn product(
    role: &str,
    [left_name, right_name]: [&str; 2],
    [left, right, output]: [&View; 3],
    tuning: &Tuning,
) -> Launch {
    let name = format!("attention_{role}_{}", extents(&output.shape));
    let mut shader =
        Shader::new(name, &format!("Attention: {left_name} × {right_name}, for each item and head."));
    let (depth, instances) = (left.columns(), output.shape[0] * output.shape[1]);
    let problem =
        Problem { instances, rows: output.shape[2], quads: output.quads(), taps: 1, depth: left.quads() };
    let left = Bound::instanced(&mut shader, left_name, left, 2, Access::Read);
    let right = Bound::instanced(&mut shader, right_name, right, 2, Access::Read);
    let output = Bound::instanced(&mut shader, "output", output, 2, Access::ReadWrite);
    wgsl!(
        shader,
        "
        fn locate(row: u32, tap: u32) -> u32 {{ return row; }}
        fn load_left(place: u32, quad: u32) -> vec4f {{ return {}; }}
        fn load_right(k: u32, quad: u32) -> vec4f {{ return {}; }}
        fn finish(row: u32, quad: u32, result: vec4f) {{ {} }}",
        left.quad("place", "quad"),
        right.quad(&clamped("k", problem.depth * 4, depth), "quad"),
        output.store("row", "quad", "result"),
    );
    contraction::write(shader, problem, tuning.schedule(problem))
}

fn softmax(scores: &View, scale: f32, logarithms: Option<&View>, team: usize) -> Launch {
    let name = format!("attention_softmax_{}", extents(&scores.shape));
    let mut shader =
        Shader::new(name, &format!("Attention: softmax({scale:?} · scores) along each row, in place."));
    let keys = scores.columns();
    let bound = Bound::elements(&mut shader, "scores", scores, Access::ReadWrite);
    let (first, score) = (bound.element("row", "0u"), bound.element("row", "key"));
    let logarithms = logarithms.map(|view| Bound::quads(&mut shader, "logarithms", view, Access::ReadWrite));
    write_reductions(&mut shader, team, &[Reduction::Max, Reduction::Sum]);
    shader.workgroup_entry("row", scores.rows(), team);
    let each_key = format!("for (var key = thread; key < {keys}u; key += {team}u)");
    wgsl!(
        shader,
        "var largest = {first};
        {each_key} {{
            largest = max(largest, {score});
        }}
        largest = team_max(thread, largest);
        // Every thread has read the first score before one overwrites it.
        storageBarrier();

        var total = 0.0;
        {each_key} {{
            let share = exp(({score} - largest) * {scale:?});
            {score} = share;
            total += share;
        }}
        let normaliser = 1.0 / team_sum(thread, total);

        {each_key} {{
            {score} *= normaliser;
        }}"
    );
    if let Some(logarithms) = logarithms {
        let value = format!("vec4f(largest * {scale:?} - log(normaliser))");
        wgsl!(shader, "if thread == 0u {{ {} }}", logarithms.store("row", "0u", &value));
    }
    shader.loop_turns += 3 * pass_turns(keys, team);
    shader.finish()
}
