//! These kernels make the rotations of a rotary position embedding, and apply them.

use diffc_ir::{Pairing, rotation_frequencies};

use super::access::Bound;
use super::epilogue::Epilogue;
use super::reduce::{Reduction, Team};
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::template::{loop_bound, size};
use super::timestep::{SINE, write_frequencies};
use super::view::View;

pub(super) fn rotations(positions: &View, widths: &[usize], theta: f32, output: &View) -> Launch {
    let name = format!("rotations_{}", extents(&output.shape));
    let mut shader = Shader::new(name, "The cosine and the sine by which each pair of channels turns.");
    let rows = output.rows();
    let width = output.columns();
    let position = Bound::elements(&mut shader, "positions", positions, Access::Read).element("row", "axis");
    let output = Bound::elements(&mut shader, "output", output, Access::ReadWrite).element("row", "column");
    let frequencies: Vec<f32> = rotation_frequencies(widths, theta).iter().map(|&(_, own)| own).collect();
    write_frequencies(&mut shader, &frequencies);
    shader.lines(SINE);

    let mut axis = "0u".to_owned();
    let mut end = 0;
    for own in &widths[..widths.len() - 1] {
        end += own;
        axis += &format!(" + u32(column >= {end}u)");
    }
    shader.thread_entry(rows * width);
    wgsl!(
        shader,
        "let row = index / {width};
        let column = index % {width};
        let axis = {axis};
        {output} = sine({position} * FREQUENCIES[column / 2u], i32(column % 2u == 0u));",
        width = size(width),
    );
    shader.finish()
}

/// The operands and attributes of a `rope` node.
pub(super) struct Rope<'a> {
    pub(super) input: &'a View,
    pub(super) rotations: &'a View,
    pub(super) pairing: Pairing,
    /// Those of the RMS norm that comes first, if one does.
    pub(super) eps: Option<f32>,
    pub(super) scale: Option<&'a View>,
}

impl Rope<'_> {
    /// With a norm, a team takes each row. Without one, a thread takes each quad.
    pub(super) fn kernel(&self, epilogue: &Epilogue, output: &View, team: Team) -> Launch {
        let (kind, summary) = match self.eps {
            Some(_) => (
                "rms_norm_rope",
                "RMS norm along each row, and then a rotation of each pair of its channels.",
            ),
            None => ("rope", "A rotation of each pair of a row's channels."),
        };
        let name = format!("{kind}_{}{}", extents(&output.shape), epilogue.suffix(output));
        let mut shader = Shader::new(name, summary);
        let rotations = self.rotations.broadcast(&output.shape);
        match self.pairing {
            Pairing::Adjacent => self.write_adjacent(&mut shader, &rotations),
            Pairing::Halves => self.write_halves(&mut shader, &rotations),
        }
        epilogue.write(&mut shader, output);
        let Some(eps) = self.eps else {
            shader.quad_entry(output);
            shader.lines("finish(row, quad, rotated(row, quad));");
            return shader.finish();
        };

        let quads = output.quads();
        let threads = team.threads;
        let each_quad = format!("for (var quad = thread; quad < {}; quad += {threads}u)", loop_bound(quads));
        team.write(&mut shader, &[Reduction::Sum]);
        shader.workgroup_entry("row", output.rows(), threads);
        wgsl!(
            shader,
            "var squares = 0.0;
            {each_quad} {{
                let values = unscaled(row, quad);
                squares += dot(values, values);
            }}
            let inverse_deviation = inverseSqrt(team_sum(thread, squares) / {}.0 + {eps:?});
            {each_quad} {{
                finish(row, quad, rotated(row, quad) * inverse_deviation);
            }}",
            output.columns()
        );
        shader.loop_turns += 2 * team.pass_turns(quads);
        shader.finish()
    }

    /// Writes `unscaled` and `rotated`. A quad is two whole pairs.
    fn write_adjacent(&self, shader: &mut Shader, rotations: &View) {
        let input = Bound::quads(shader, "input", self.input, Access::Read).quad("row", "quad");
        let rotations = Bound::quads(shader, "rotations", rotations, Access::Read).quad("row", "quad");
        let scale =
            self.scale.map(|view| Bound::quads(shader, "gamma", view, Access::Read).quad("0u", "quad"));
        wgsl!(
            shader,
            "
            fn unscaled(row: u32, quad: u32) -> vec4f {{ return {input}; }}

            fn rotated(row: u32, quad: u32) -> vec4f {{
                let x = unscaled(row, quad){};
                let turn = {rotations};
                return x * turn.xxzz + vec4f(-x.y, x.x, -x.w, x.z) * turn.yyww;
            }}",
            scale.map(|scale| format!(" * {scale}")).unwrap_or_default()
        );
    }

    /// The same where a channel's partner is half a row away, which need not be a whole number of quads.
    fn write_halves(&self, shader: &mut Shader, rotations: &View) {
        let input = Bound::elements(shader, "input", self.input, Access::Read).element("row", "column");
        let rotations = Bound::elements(shader, "rotations", rotations, Access::Read);
        let scale = self
            .scale
            .map(|view| Bound::elements(shader, "gamma", view, Access::Read).element("0u", "column"));
        let width = self.input.columns();
        let quad = |function: &str| {
            let lanes = ["x", "y", "z", "w"].map(|lane| format!("{function}(row, inside.{lane})"));
            format!(
                "let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
                let last = vec4u({});
                let inside = min(columns, last);
                return select(vec4f(), vec4f({}), columns <= last);",
                size(width - 1),
                lanes.join(", ")
            )
        };
        wgsl!(
            shader,
            "
            fn unscaled_at(row: u32, column: u32) -> f32 {{ return {input}; }}
            fn scaled_at(row: u32, column: u32) -> f32 {{ return unscaled_at(row, column){}; }}

            fn rotated_at(row: u32, column: u32) -> f32 {{
                let pair = column % {half};
                let partner = select(scaled_at(row, pair), -scaled_at(row, pair + {half}), column < {half});
                return scaled_at(row, column) * {} + partner * {};
            }}

            fn unscaled(row: u32, quad: u32) -> vec4f {{
                {}
            }}

            fn rotated(row: u32, quad: u32) -> vec4f {{
                {}
            }}",
            scale.map(|scale| format!(" * {scale}")).unwrap_or_default(),
            rotations.element("row", "2u * pair"),
            rotations.element("row", "2u * pair + 1u"),
            quad("unscaled_at"),
            quad("rotated_at"),
            half = size(width / 2),
        );
    }
}
