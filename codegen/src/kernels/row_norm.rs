//! Layer norm and RMS norm have a workgroup for each row. Layer norm takes the deviations from the mean in a second
//! pass, so a mean far from zero costs no accuracy.

use super::access::Bound;
use super::epilogue::Epilogue;
use super::reduce::{Reduction, Team};
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::template::{loop_bound, size};
use super::view::View;

/// The operands and attributes of a norm's node.
pub(super) struct RowNorm<'a> {
    pub(super) input: &'a View,
    pub(super) scale: Option<&'a View>,
    pub(super) shift: Option<&'a View>,
    pub(super) centred: bool,
    pub(super) eps: f32,
}

impl RowNorm<'_> {
    pub(super) fn kernel(&self, epilogue: &Epilogue, output: &View, team: Team) -> Launch {
        let (kind, summary) = match self.centred {
            true => ("layer_norm", "Layer norm, along each row."),
            false => ("rms_norm", "RMS norm, along each row."),
        };
        let name = format!("{kind}_{}{}", extents(&output.shape), epilogue.suffix(output));
        let mut shader = Shader::new(name, summary);
        let input = Bound::quads(&mut shader, "input", self.input, Access::Read).quad("row", "quad");
        let mut vector = |name, view| Bound::quads(&mut shader, name, view, Access::Read).quad("0u", "quad");
        let gamma = self.scale.map(|view| vector("gamma", view));
        let beta = self.shift.map(|view| vector("beta", view));
        epilogue.write(&mut shader, output);
        let threads = team.threads;
        team.write(&mut shader, &[Reduction::Sum]);

        let columns = output.columns();
        let quads = output.quads();
        let each_quad = format!("for (var quad = thread; quad < {}; quad += {threads}u)", loop_bound(quads));
        shader.workgroup_entry("row", output.rows(), threads);
        let mut deviations = input.clone();
        let mut normal = format!("{input} * inverse_deviation");
        if self.centred {
            wgsl!(
                shader,
                "var sums = vec4f();
                {each_quad} {{
                    sums += {input};
                }}
                let mean = team_sum(thread, dot(sums, vec4f(1.0))) / {columns}.0;
                "
            );
            deviations = format!("{input} - mean");
            normal = format!("({deviations}) * inverse_deviation");
            if !columns.is_multiple_of(4) {
                let is_inside = format!("quad * 4u + vec4u(0u, 1u, 2u, 3u) < vec4u({})", size(columns));
                deviations = format!("select(vec4f(), {deviations}, {is_inside})");
            }
        }
        let result = match (gamma, beta) {
            (Some(gamma), Some(beta)) => format!("fma({normal}, {gamma}, {beta})"),
            (Some(gamma), None) => format!("{normal} * {gamma}"),
            (None, _) => normal,
        };
        wgsl!(
            shader,
            "var squares = 0.0;
            {each_quad} {{
                let deviations = {deviations};
                squares += dot(deviations, deviations);
            }}
            let inverse_deviation = inverseSqrt(team_sum(thread, squares) / {columns}.0 + {:?});

            {each_quad} {{
                finish(row, quad, {result});
            }}",
            self.eps
        );
        shader.loop_turns += 3 * team.pass_turns(quads);
        shader.finish()
    }
}
