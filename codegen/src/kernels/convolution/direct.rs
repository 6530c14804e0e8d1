//! Each output pixel is a row. The loader only addresses: upsampling, padding, the stride and
//! concatenation all come down to which pixel a tap reads.

use diffc_ir::{List, Window};

use super::Convolution;
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::access::{Bound, write_joined_input};
use crate::kernels::arithmetic::{minus, plus, quotient, remainder, sum, times};
use crate::kernels::contraction::{self, Extent, Problem, Schedule};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::matrix::BlockedMatrix;
use crate::kernels::shader::{Access, Launch, Shader, extents, wgsl};
use crate::kernels::template::size;
use crate::kernels::view::View;

impl Convolution<'_> {
    /// Each of the problem's instances sums a share of the input channels.
    pub(super) fn directly(
        &self,
        mut problem: Problem,
        schedule: Schedule,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let (matrix, window, shares) = (self.matrix(), self.window, problem.instances);
        let (taps_y, taps_x, zero_points) =
            (matrix.shape[1], matrix.shape[2], self.weights.split_last().and_then(|(_, rest)| rest.first()));
        let is_linear = (taps_y, taps_x, window) == (1, 1, Window::default());
        let (kind, summary) = if is_linear {
            ("linear".into(), "A linear layer.".into())
        } else {
            describe(taps_y, taps_x, window)
        };
        let name = match zero_points {
            Some(_) => self.name(&format!("int_{kind}"), &self.epilogue),
            None if shares > 1 => self.name(&format!("{kind}_shares"), &Epilogue::default()),
            None => self.name(&kind, &self.epilogue),
        };
        let mut shader = Shader::new(name, &summary);

        write_joined_input(&mut shader, self.sources);
        if is_linear {
            shader.lines("\nfn locate(row: u32, tap: u32) -> u32 { return row; }");
        } else {
            let [top, left] = [0, 1].map(|side| window.pad[side]);
            let first = |pixel: String, before| (times(&pixel, window.stride), before);
            write_locate(
                &mut shader,
                &self.sources[0].shape,
                &self.output.shape,
                taps_x,
                window.upsample,
                |y, x| [first(y, top), first(x, left)],
            );
        }
        if let (Some(length), [source], true) = (self.length, self.sources, is_linear)
            && let [batch, tokens, _] = source.shape[..]
        {
            let length = Bound::elements(&mut shader, "length", length, Access::Read).element("0u", "0u");
            wgsl!(
                shader,
                "
                fn has_terms(first_row: u32, rows: u32) -> bool {{
                    let token = first_row % {tokens};
                    return f32(token) < {length} || (token + rows > {tokens} && first_row < {});
                }}",
                size((batch - 1) * tokens),
                tokens = size(tokens),
            );
            problem.counted = Some(Extent::Rows);
        }
        // A share's terms are a range of each tap's.
        let share_quads = size(problem.depth);
        let share_terms = size(4 * problem.depth);
        let quad = if shares == 1 { "quad".into() } else { format!("instance * {share_quads} + quad") };
        let term = match (shares, problem.taps) {
            (1, _) => "k".into(),
            (_, 1) => format!("instance * {share_terms} + k"),
            _ => format!(
                "(k / {share_terms} * {} + instance) * {share_terms} + k % {share_terms}",
                size(shares)
            ),
        };
        let terms = problem.arithmetic.terms();
        write_left(&mut shader, terms, &quad, window.pad.iter().any(|&amount| amount > 0));
        BlockedMatrix::new(&matrix.shape, zero_points.is_some()).write_loader(
            &mut shader,
            matrix,
            &term,
            problem.arithmetic,
        );
        if let Some(view) = zero_points {
            let quad = Bound::quads(&mut shader, "zero_points", view, Access::Read).quad("0u", "quad");
            wgsl!(shader, "\nfn load_zero_points(quad: u32) -> vec4i {{ return vec4i({quad}); }}");
        }

        if shares == 1 {
            self.epilogue.write(&mut shader, self.output);
            return queue.launch(contraction::write(shader, problem, schedule));
        }
        let partial = queue.scratch(&[shares, problem.rows, 4 * problem.quads]);
        Epilogue::default().write_instanced(&mut shader, &partial, 1);
        queue.launch(contraction::write(shader, problem, schedule))?;
        queue.launch(self.add_shares(&partial))
    }

    fn add_shares(&self, partial: &View) -> Launch {
        let name = format!("add_shares_{}{}", extents(&self.output.shape), self.epilogue.suffix(self.output));
        let mut shader = Shader::new(name, "Adds up the shares of a sum.");
        let (shares, rows) = (partial.shape[0], partial.shape[1]);
        let partial = Bound::quads(&mut shader, "shares", partial, Access::Read);
        self.epilogue.write(&mut shader, self.output);
        shader.quad_entry(self.output);
        shader.lines("var sums = vec4f();");
        (0..shares)
            .for_each(|share| wgsl!(shader, "sums += {};", partial.quad(&plus("row", share * rows), "quad")));
        shader.lines("finish(row, quad, sums);");
        shader.finish()
    }
}

/// The start of the kernel's name, and its summary.
fn describe(taps_y: usize, taps_x: usize, window: Window) -> (String, String) {
    let Window { upsample, pad, stride } = window;
    let mut name = format!("conv{taps_y}x{taps_x}");
    let mut summary =
        format!("A {taps_y}×{taps_x} convolution, padded by {} (top, left, bottom, right)", List(&pad));
    if upsample > 1 {
        name += &format!("_up{upsample}");
        summary += &format!(" after upsampling by {upsample}");
    }
    if stride > 1 {
        name += &format!("_stride{stride}");
        summary += &format!(", with stride {stride}");
    }
    (name, summary + ".")
}

/// Writes `load_left` over `load_input`. `quad` is the input's quad for the problem's.
pub(super) fn write_left(shader: &mut Shader, terms: &str, quad: &str, is_padded: bool) {
    if !is_padded {
        return wgsl!(
            shader,
            "\nfn load_left(place: u32, quad: u32) -> {terms} {{ return load_input(place, {quad}); }}"
        );
    }
    wgsl!(
        shader,
        "
        fn load_left(place: u32, quad: u32) -> {terms} {{
            let inside = place != PADDING;
            return select({terms}(), load_input(select(0u, place, inside), {quad}), inside);
        }}"
    );
}

/// `corner` gives the upsampled input's coordinates under the first tap of an output pixel's, each
/// as an expression and what to subtract from it.
pub(super) fn write_locate(
    shader: &mut Shader,
    input: &[usize],
    output: &[usize],
    taps_x: usize,
    upsample: usize,
    corner: impl Fn(String, String) -> [(String, isize); 2],
) {
    let (height, width, out_height, out_width) = (input[1], input[2], output[1], output[2]);
    let [top, left] = corner(remainder(&quotient("row", out_width), out_height), remainder("row", out_width));
    wgsl!(
        shader,
        "
        const PADDING = 0xffffffffu;

        // The input pixel under one tap of an output pixel. Coordinates before an edge wrap around.
        fn locate(row: u32, tap: u32) -> u32 {{
            let item = {};
            let y = {};
            let x = {};
            return select(PADDING, (item * {height} + {}) * {width} + {}, y < {} && x < {});
        }}",
        quotient("row", out_height * out_width),
        minus(&sum([top.0.as_str(), &quotient("tap", taps_x)]), top.1),
        minus(&sum([left.0.as_str(), &remainder("tap", taps_x)]), left.1),
        quotient("y", upsample),
        quotient("x", upsample),
        size(height * upsample),
        size(width * upsample),
        height = size(height),
        width = size(width),
    );
}
