//! Group normalisation in three dispatches.
//!
//! Many threads take each channel's mean and squared deviations over a chunk of pixels, reading
//! neighbouring channels together. A workgroup per group merges those into a scale and a shift per
//! channel. The last dispatch applies them, with the epilogue. No step subtracts two large sums,
//! so a mean far from zero costs no accuracy.

use super::access::{Bound, write_joined_input};
use super::epilogue::Epilogue;
use super::reduce::{Reduction, pass_turns, write_reductions};
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::view::View;
use super::{Queue, Tuning};
use crate::Result;

const MIN_CHUNK_PIXELS: usize = 16;
const MAX_CHUNKS: usize = 1024;

struct Layout {
    /// The output's extents, for names.
    label: String,
    batch: usize,
    pixels: usize,
    channels: usize,
    chunk: usize,
    chunks: usize,
}

pub(super) fn group_norm(
    args: &[View],
    groups: usize,
    eps: f32,
    epilogue: &Epilogue<'_>,
    output: &View,
    tuning: &Tuning,
    queue: &mut dyn Queue,
) -> Result<()> {
    let (sources, affine) = args.split_at(args.len() - 2);
    let (batch, channels) = (output.shape[0], output.columns());
    let pixels = output.rows() / batch;
    let chunk = pixels.div_ceil(MAX_CHUNKS).max(MIN_CHUNK_PIXELS);
    let layout = Layout {
        label: extents(&output.shape),
        batch,
        pixels,
        channels,
        chunk,
        chunks: pixels.div_ceil(chunk),
    };

    let moments = queue.scratch(&[batch, layout.chunks, 2, channels]);
    let coefficients = queue.scratch(&[batch, 2, channels]);
    queue.launch(measure(&layout, sources, &moments))?;
    queue.launch(merge(&layout, groups, eps, &moments, affine, &coefficients, tuning.team))?;
    queue.launch(apply(&layout, sources, &coefficients, epilogue, output))
}

fn measure(layout: &Layout, sources: &[View], moments: &View) -> Launch {
    let &Layout { ref label, batch, pixels, chunk, chunks, .. } = layout;
    let summary = format!(
        "Group norm, 1 of 3: each channel's mean and squared deviations over {chunk} pixels, by Welford's method."
    );
    let mut shader = Shader::new(format!("norm_moments_{label}"), &summary);
    write_joined_input(&mut shader, sources);
    let quads = moments.quads();
    let moments = Bound::quads(&mut shader, "moments", moments, Access::ReadWrite);
    shader.thread_entry(batch * chunks * quads);
    wgsl!(
        shader,
        "let quad = index % {quads}u;
        let chunk = index / {quads}u;
        let first = chunk % {chunks}u * {chunk}u;
        let first_row = chunk / {chunks}u * {pixels}u + first;
        let count = min({chunk}u, {pixels}u - first);
        var mean = vec4f();
        var squares = vec4f();
        for (var seen = 0u; seen < count; seen++) {{
            let value = load_input(first_row + seen, quad);
            let deviation = value - mean;
            mean += deviation / f32(seen + 1u);
            squares += deviation * (value - mean);
        }}
        {}
        {}",
        moments.store("chunk * 2u", "quad", "mean"),
        moments.store("chunk * 2u + 1u", "quad", "squares"),
    );
    shader.loop_turns += chunk + 1;
    shader.finish()
}

fn merge(
    layout: &Layout,
    groups: usize,
    eps: f32,
    moments: &View,
    affine: &[View],
    coefficients: &View,
    team: usize,
) -> Launch {
    let &Layout { ref label, batch, pixels, channels, chunk, chunks } = layout;
    let (width, summary) =
        (channels / groups, "merges moments by Chan's formula into a scale and a shift per channel");
    let mut shader = Shader::new(
        format!("norm_merge_{label}"),
        &format!("Group norm, 2 of 3: for each of {groups} groups, {summary}."),
    );
    let moments = Bound::elements(&mut shader, "moments", moments, Access::Read);
    let gamma = Bound::elements(&mut shader, "gamma", &affine[0], Access::Read).element("0u", "channel");
    let beta = Bound::elements(&mut shader, "beta", &affine[1], Access::Read).element("0u", "channel");
    let coefficients = Bound::elements(&mut shader, "coefficients", coefficients, Access::ReadWrite);
    let (parts, elements) = (chunks * width, pixels * width);
    wgsl!(
        shader,
        "
        struct Moments {{ count: f32, mean: f32, squares: f32 }}

        fn load_moments(item: u32, first_channel: u32, part: u32) -> Moments {{
            let chunk = part / {width}u;
            let row = (item * {chunks}u + chunk) * 2u;
            let channel = first_channel + part % {width}u;
            return Moments(f32(min({chunk}u, {pixels}u - chunk * {chunk}u)), {}, {});
        }}",
        moments.element("row", "channel"),
        moments.element("row + 1u", "channel"),
    );
    write_reductions(&mut shader, team, &[Reduction::Sum]);
    shader.workgroup_entry("index", batch * groups, team);
    wgsl!(
        shader,
        "let item = index / {groups}u;
        let first_channel = index % {groups}u * {width}u;

        // Sums are taken around one chunk's mean, which keeps them small.
        let pivot = load_moments(item, first_channel, 0u).mean;
        var sum = 0.0;
        for (var part = thread; part < {parts}u; part += {team}u) {{
            let own = load_moments(item, first_channel, part);
            sum += own.count * (own.mean - pivot);
        }}
        let mean = pivot + team_sum(thread, sum) / {elements}.0;

        var squares = 0.0;
        for (var part = thread; part < {parts}u; part += {team}u) {{
            let own = load_moments(item, first_channel, part);
            squares += own.squares + own.count * (own.mean - mean) * (own.mean - mean);
        }}
        let inverse_deviation = inverseSqrt(team_sum(thread, squares) / {elements}.0 + {eps:?});

        for (var channel = first_channel + thread; channel < first_channel + {width}u; channel += {team}u) {{
            let scale = {gamma} * inverse_deviation;
            {} = scale;
            {} = {beta} - mean * scale;
        }}",
        coefficients.element("item * 2u", "channel"),
        coefficients.element("item * 2u + 1u", "channel"),
    );
    shader.loop_turns += 2 * pass_turns(parts, team) + pass_turns(width, team);
    shader.finish()
}

fn apply(
    layout: &Layout,
    sources: &[View],
    coefficients: &View,
    epilogue: &Epilogue<'_>,
    output: &View,
) -> Launch {
    let name = format!("norm_apply_{}{}", layout.label, epilogue.suffix(output));
    let mut shader = Shader::new(name, "Group norm, 3 of 3: applies each channel's scale and shift.");
    write_joined_input(&mut shader, sources);
    let coefficients = Bound::quads(&mut shader, "coefficients", coefficients, Access::Read);
    epilogue.write(&mut shader, output);
    shader.quad_entry(output);
    wgsl!(
        shader,
        "let item = row / {}u;
        finish(row, quad, fma(load_input(row, quad), {}, {}));",
        layout.pixels,
        coefficients.quad("item * 2u", "quad"),
        coefficients.quad("item * 2u + 1u", "quad"),
    );
    shader.finish()
}
