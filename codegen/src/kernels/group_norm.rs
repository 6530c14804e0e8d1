//! Group normalisation takes three kernels.
//!
//! Many threads take each channel's mean and squared deviations over a chunk of pixels, reading
//! neighbouring channels together. A workgroup per group merges those into a scale and a shift per
//! channel. The last kernel applies them, with the epilogue. No step subtracts two large sums, so a
//! mean far from zero costs no accuracy.

use super::access::{Bound, write_joined_input};
use super::epilogue::Epilogue;
use super::reduce::{Reduction, Team};
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::template::{loop_bound, size};
use super::view::View;

/// The kernel that takes each channel's moments over each `chunk` pixels of the joined sources.
pub(super) fn moments(sources: &[View], chunk: usize, output: &View) -> Launch {
    let batch = output.shape[0];
    let chunks = output.shape[1];
    let quads = output.quads();
    let pixels = sources[0].rows() / batch;
    let chunk = chunk.min(pixels);
    let summary = format!(
        "Group norm, 1 of 3: each channel's count, mean and squared deviations over {chunk} pixels, by Welford's method."
    );
    let mut shader =
        Shader::new(format!("norm_moments_{}", extents(&[batch, pixels, output.columns()])), &summary);
    write_joined_input(&mut shader, sources);
    let moments = Bound::quads(&mut shader, "moments", output, Access::ReadWrite);
    shader.thread_entry(batch * chunks * quads);
    wgsl!(
        shader,
        "let quad = index % {quads};
        let chunk = index / {quads};
        let first = chunk % {chunks} * {chunk};
        let first_row = chunk / {chunks} * {pixels} + first;
        let count = min(first + {chunk}, {pixels}) - first;
        var mean = vec4f();
        var squares = vec4f();
        for (var seen = 0u; seen < count; seen++) {{
            let value = load_input(first_row + seen, quad);
            let deviation = value - mean;
            mean += deviation / f32(seen + 1u);
            squares += deviation * (value - mean);
        }}
        {}
        {}
        {}",
        moments.store("chunk * 3u", "quad", "vec4f(f32(count))"),
        moments.store("chunk * 3u + 1u", "quad", "mean"),
        moments.store("chunk * 3u + 2u", "quad", "squares"),
        quads = size(quads),
        chunks = size(chunks),
        chunk = size(chunk),
        pixels = size(pixels),
    );
    shader.loop_turns += chunk + 1;
    shader.finish()
}

/// Writes `load_moments`. A part of a group is one chunk of one of its `width` channels.
fn write_load_moments(shader: &mut Shader, moments: &Bound, chunks: usize, width: usize) {
    let fields = ["row", "row + 1u", "row + 2u"].map(|row| moments.element(row, "channel"));
    wgsl!(
        shader,
        "
        struct Moments {{ count: f32, mean: f32, squares: f32 }}

        fn load_moments(item: u32, first_channel: u32, part: u32) -> Moments {{
            let row = (item * {chunks} + part / {width}) * 3u;
            let channel = first_channel + part % {width};
            return Moments({});
        }}",
        fields.join(", "),
        chunks = size(chunks),
        width = size(width),
    );
}

/// The kernel that merges each group's moments. `args` are the moments, then the layer's scale and shift.
pub(super) fn merge(args: &[View], groups: usize, eps: f32, output: &View, team: Team) -> Launch {
    let batch = output.shape[0];
    let chunks = args[0].shape[1];
    let width = output.columns() / groups;
    let summary = format!(
        "Group norm, 2 of 3: merges the moments of each of {groups} groups by Chan's formula, into a scale and a shift per channel."
    );
    let mut shader =
        Shader::new(format!("norm_merge_{}", extents(&[batch, chunks, output.columns()])), &summary);
    let moments = Bound::elements(&mut shader, "moments", &args[0], Access::Read);
    let gamma = Bound::elements(&mut shader, "gamma", &args[1], Access::Read).element("0u", "channel");
    let beta = Bound::elements(&mut shader, "beta", &args[2], Access::Read).element("0u", "channel");
    let coefficients = Bound::elements(&mut shader, "coefficients", output, Access::ReadWrite);
    write_load_moments(&mut shader, &moments, chunks, width);
    let parts = chunks * width;
    let threads = team.threads;
    team.write(&mut shader, &[Reduction::Sum]);
    shader.workgroup_entry("index", batch * groups, threads);
    wgsl!(
        shader,
        "let item = index / {groups};
        let first_channel = index % {groups} * {width};

        // Sums are taken around one chunk's mean, which keeps them small.
        let pivot = load_moments(item, first_channel, 0u).mean;
        var count = 0.0;
        var sum = 0.0;
        for (var part = thread; part < {parts}; part += {threads}u) {{
            let own = load_moments(item, first_channel, part);
            count += own.count;
            sum += own.count * (own.mean - pivot);
        }}
        let total = team_sum(thread, count);
        let mean = pivot + team_sum(thread, sum) / total;

        var squares = 0.0;
        for (var part = thread; part < {parts}; part += {threads}u) {{
            let own = load_moments(item, first_channel, part);
            squares += own.squares + own.count * (own.mean - mean) * (own.mean - mean);
        }}
        let inverse_deviation = inverseSqrt(team_sum(thread, squares) / total + {eps:?});

        for (var channel = first_channel + thread; channel < first_channel + {width}; channel += {threads}u) {{
            let scale = {gamma} * inverse_deviation;
            {} = scale;
            {} = {beta} - mean * scale;
        }}",
        coefficients.element("item * 2u", "channel"),
        coefficients.element("item * 2u + 1u", "channel"),
        groups = size(groups),
        width = size(width),
        parts = loop_bound(parts),
    );
    shader.loop_turns += 2 * team.pass_turns(parts) + team.pass_turns(width);
    shader.finish()
}

/// The kernel that applies the coefficients. `args` are the sources, then the coefficients.
pub(super) fn apply(args: &[View], epilogue: &Epilogue, output: &View) -> Launch {
    let name = format!("norm_apply_{}{}", extents(&output.shape), epilogue.suffix(output));
    let mut shader = Shader::new(name, "Group norm, 3 of 3: applies each channel's scale and shift.");
    write_joined_input(&mut shader, &args[..args.len() - 1]);
    let coefficients = Bound::quads(&mut shader, "coefficients", &args[args.len() - 1], Access::Read);
    epilogue.write(&mut shader, output);
    shader.quad_entry(output);
    wgsl!(
        shader,
        "let item = row / {};
        finish(row, quad, fma(load_input(row, quad), {}, {}));",
        size(output.rows() / output.shape[0]),
        coefficients.quad("item * 2u", "quad"),
        coefficients.quad("item * 2u + 1u", "quad"),
    );
    shader.finish()
}
