//! The direct algorithm makes each output pixel a row of one product. Upsampling, padding, the stride and
//! concatenation need no copy of the input, because they only change which pixel a tap reads.

use diffc_ir::{List, Window};

use super::Convolution;
use super::choice::is_linear;
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::access::{Bound, write_left_loader};
use crate::kernels::arithmetic::{minus, plus, quotient, remainder, sum, times};
use crate::kernels::contraction::{self, Extent, Loaders, Problem, Schedule, Stored};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::matrix::BlockedMatrix;
use crate::kernels::shader::{Access, Launch, Shader, extents, wgsl};
use crate::kernels::template::size;
use crate::kernels::view::View;

impl Convolution<'_> {
    /// Queues the product. If the problem has several instances, each sums a share of the input channels,
    /// and a second dispatch adds up the shares.
    pub(super) fn directly(
        &self,
        mut problem: Problem,
        schedule: Schedule,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let shares = problem.instances;
        let mut shader = self.direct_shader(shares, schedule);
        let left = write_left_loader(&mut shader, self.sources);
        self.write_direct_locate(&mut shader);
        if is_linear(&self.matrix().shape, self.window)
            && let Some(length) = self.length
            && let [source] = self.sources
            && let [batch, tokens, _] = source.shape[..]
        {
            write_has_terms(&mut shader, length, batch, tokens);
            problem.counted = Some(Extent::Rows);
        }
        let right = self.write_weights_loaders(&mut shader);
        let loaders = Loaders { left, right, is_padded: self.window.pad.iter().any(|&amount| amount > 0) };

        if shares == 1 {
            self.epilogue.write(&mut shader, self.output);
            return queue.launch(contraction::write(shader, problem, loaders, schedule));
        }
        let partial = queue.scratch(&[shares, problem.rows, 4 * problem.quads]);
        Epilogue::default().write_instanced(&mut shader, &partial, 1);
        queue.launch(contraction::write(shader, problem, loaders, schedule))?;
        queue.launch(self.add_shares(&partial))
    }

    /// An empty shader with the product's name and summary.
    fn direct_shader(&self, shares: usize, schedule: Schedule) -> Shader {
        let (kind, summary) = describe(&self.matrix().shape, self.window);
        let name = if self.zero_points().is_some() {
            self.name(&format!("int_{kind}"), &self.epilogue)
        } else if shares > 1 {
            self.name(&format!("{kind}_shares"), &Epilogue::default())
        } else {
            self.name(&kind, &self.epilogue)
        };
        contraction::shader(name, &summary, schedule)
    }

    fn write_direct_locate(&self, shader: &mut Shader) {
        let matrix = &self.matrix().shape;
        if is_linear(matrix, self.window) {
            shader.lines("\nfn locate(row: u32, tap: u32) -> u32 { return row; }");
            return;
        }
        let Window { upsample, pad: [top, left, ..], stride } = self.window;
        let [y, x] = pixel_of_row(&self.output.shape);
        let first_tap = FirstTap { y: times(&y, stride), x: times(&x, stride), top, left };
        write_locate(shader, &self.sources[0].shape, &self.output.shape, matrix[2], upsample, &first_tap);
    }

    /// Writes `load_right`, and for integer sums `load_zero_points`. Gives the form of the weights.
    fn write_weights_loaders(&self, shader: &mut Shader) -> Stored {
        let matrix = self.matrix();
        let blocked = BlockedMatrix::new(&matrix.shape, self.zero_points().is_some());
        let stored = blocked.write_loader(shader, matrix);
        if let Some(view) = self.zero_points() {
            let quad = Bound::quads(shader, "zero_points", view, Access::Read).quad("0u", "quad");
            wgsl!(shader, "\nfn load_zero_points(quad: u32) -> vec4i {{ return vec4i({quad}); }}");
        }
        stored
    }

    /// The kernel that adds up `partial`, which is `[shares, rows, columns]`, and applies the epilogue.
    fn add_shares(&self, partial: &View) -> Launch {
        let name = format!("add_shares_{}{}", extents(&self.output.shape), self.epilogue.suffix(self.output));
        let mut shader = Shader::new(name, "Adds up the shares of a sum.");
        let shares = partial.shape[0];
        let rows = partial.shape[1];
        let partial = Bound::quads(&mut shader, "shares", partial, Access::Read);
        self.epilogue.write(&mut shader, self.output);
        shader.quad_entry(self.output);
        shader.lines("var sums = vec4f();");
        for share in 0..shares {
            wgsl!(shader, "sums += {};", partial.quad(&plus("row", share * rows), "quad"));
        }
        shader.lines("finish(row, quad, sums);");
        shader.finish()
    }
}

/// Writes `has_terms`, which tells whether any row of a tile is a token that was given. That is so if the
/// tile starts before the length, or if it reaches into the next item of the batch.
fn write_has_terms(shader: &mut Shader, length: &View, batch: usize, tokens: usize) {
    let length = Bound::elements(shader, "length", length, Access::Read).element("0u", "0u");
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
}

/// The start of the kernel's name, and its summary.
fn describe(matrix: &[usize], window: Window) -> (String, String) {
    if is_linear(matrix, window) {
        return ("linear".into(), "A linear layer.".into());
    }
    let taps_y = matrix[1];
    let taps_x = matrix[2];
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

/// Expressions for the coordinates of the output pixel that `row` stands for, as `[y, x]`.
pub(super) fn pixel_of_row(output: &[usize]) -> [String; 2] {
    let height = output[1];
    let width = output[2];
    [remainder(&quotient("row", width), height), remainder("row", width)]
}

/// Where the first tap of `row` lies in the upsampled input, after that input has been padded.
pub(super) struct FirstTap {
    pub(super) y: String,
    pub(super) x: String,
    /// The padding above the input.
    pub(super) top: isize,
    /// The padding to the left of the input.
    pub(super) left: isize,
}

/// Writes `locate`, which gives the input pixel under a tap, or `PADDING`. `input` and `output` are shapes.
pub(super) fn write_locate(
    shader: &mut Shader,
    input: &[usize],
    output: &[usize],
    taps_x: usize,
    upsample: usize,
    first_tap: &FirstTap,
) {
    let height = input[1];
    let width = input[2];
    let output_pixels = output[1] * output[2];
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
        quotient("row", output_pixels),
        minus(&sum([first_tap.y.as_str(), &quotient("tap", taps_x)]), first_tap.top),
        minus(&sum([first_tap.x.as_str(), &remainder("tap", taps_x)]), first_tap.left),
        quotient("y", upsample),
        quotient("x", upsample),
        size(height * upsample),
        size(width * upsample),
        height = size(height),
        width = size(width),
    );
}
