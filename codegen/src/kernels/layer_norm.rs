//! Layer normalisation has a workgroup for each row. It takes the deviations from the mean in a second pass,
//! so a mean far from zero costs no accuracy.

use super::access::Bound;
use super::epilogue::Epilogue;
use super::reduce::{Reduction, Team};
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::template::{loop_bound, size};
use super::view::View;

/// `args` are the input, then the layer's scale and shift.
pub(super) fn layer_norm(args: &[View], eps: f32, epilogue: &Epilogue, output: &View, team: Team) -> Launch {
    let name = format!("layer_norm_{}{}", extents(&output.shape), epilogue.suffix(output));
    let mut shader = Shader::new(name, "Layer norm, along each row.");
    let input = Bound::quads(&mut shader, "input", &args[0], Access::Read).quad("row", "quad");
    let gamma = Bound::quads(&mut shader, "gamma", &args[1], Access::Read).quad("0u", "quad");
    let beta = Bound::quads(&mut shader, "beta", &args[2], Access::Read).quad("0u", "quad");
    epilogue.write(&mut shader, output);
    let threads = team.threads;
    team.write(&mut shader, &[Reduction::Sum]);

    let columns = output.columns();
    let quads = output.quads();
    let deviations = if columns.is_multiple_of(4) {
        format!("{input} - mean")
    } else {
        format!(
            "select(vec4f(), {input} - mean, quad * 4u + vec4u(0u, 1u, 2u, 3u) < vec4u({}))",
            size(columns)
        )
    };
    let each_quad = format!("for (var quad = thread; quad < {}; quad += {threads}u)", loop_bound(quads));
    shader.workgroup_entry("row", output.rows(), threads);
    wgsl!(
        shader,
        "var sums = vec4f();
        {each_quad} {{
            sums += {input};
        }}
        let mean = team_sum(thread, dot(sums, vec4f(1.0))) / {columns}.0;

        var squares = 0.0;
        {each_quad} {{
            let deviations = {deviations};
            squares += dot(deviations, deviations);
        }}
        let inverse_deviation = inverseSqrt(team_sum(thread, squares) / {columns}.0 + {eps:?});

        {each_quad} {{
            finish(row, quad, fma(({input} - mean) * inverse_deviation, {gamma}, {beta}));
        }}"
    );
    shader.loop_turns += 3 * team.pass_turns(quads);
    shader.finish()
}
