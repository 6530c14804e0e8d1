//! Convolutions and linear layers, as loaders for the contraction generator.
//!
//! Each output pixel is a row. The loader only addresses: upsampling, padding, the stride and
//! concatenation all come down to which pixel a tap reads.

use diffc_ir::{List, Tensor, Window};

use super::Tuning;
use super::access::{stored_quads, write_joined_input};
use super::arithmetic::{minus, quotient, remainder, sum, times};
use super::contraction::{self, Problem};
use super::epilogue::Epilogue;
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::view::View;

/// The pack's layout of a matrix `[O, kh, kw, C]`, which every schedule reads:
/// `[O / 32, kh · kw · C, 32]`, with O padded to a multiple of 32 and C to one of 4, by zeros.
pub(crate) struct BlockedMatrix {
    outputs: usize,
    taps: usize,
    inputs: usize,
}

impl BlockedMatrix {
    const BLOCK: usize = 32;

    pub(crate) fn new(shape: &[usize]) -> Self {
        Self { outputs: shape[0], taps: shape[1] * shape[2], inputs: shape[3] }
    }

    pub(crate) fn shape(&self) -> [usize; 3] {
        [self.outputs.div_ceil(Self::BLOCK), self.taps * self.inputs.next_multiple_of(4), Self::BLOCK]
    }

    /// The matrix's elements, a block at a time.
    pub(crate) fn blocks<'a>(&'a self, matrix: &'a Tensor) -> impl Iterator<Item = Vec<f32>> + 'a {
        let padded_inputs = self.inputs.next_multiple_of(4);
        matrix.data.chunks(Self::BLOCK * self.taps * self.inputs).map(move |filters| {
            let mut block = vec![0.0; self.taps * padded_inputs * Self::BLOCK];
            for (index, row) in filters.chunks(self.inputs).enumerate() {
                let (output, tap) = (index / self.taps, index % self.taps);
                let column =
                    block[tap * padded_inputs * Self::BLOCK + output..].iter_mut().step_by(Self::BLOCK);
                column.zip(row).for_each(|(slot, &value)| *slot = value);
            }
            block
        })
    }
}

/// `args` are the sources, then the matrix under its unblocked shape.
pub(super) fn convolution(
    args: &[View],
    window: Window,
    epilogue: &Epilogue<'_>,
    output: &View,
    tuning: &Tuning,
) -> Launch {
    let (sources, matrix) = (&args[..args.len() - 1], &args[args.len() - 1]);
    let (taps_y, taps_x) = (matrix.shape[1], matrix.shape[2]);
    let is_linear = (taps_y, taps_x, window) == (1, 1, Window::default());
    let (name, summary) = if is_linear {
        ("linear".into(), "A linear layer.".into())
    } else {
        describe(taps_y, taps_x, window)
    };
    let name =
        format!("{name}_{}_to_{}{}", matrix.columns(), extents(&output.shape), epilogue.suffix(output));
    let mut shader = Shader::new(name, &summary);

    write_joined_input(&mut shader, sources);
    if is_linear {
        shader.lines("\nfn locate(row: u32, tap: u32) -> u32 { return row; }");
    } else {
        write_locate(&mut shader, &sources[0].shape, &output.shape, taps_x, window);
    }
    shader.lines(if window.pad.iter().all(|&amount| amount <= 0) {
        "\nfn load_left(place: u32, quad: u32) -> vec4f { return load_input(place, quad); }"
    } else {
        "
        fn load_left(place: u32, quad: u32) -> vec4f {
            let inside = place != PADDING;
            return select(vec4f(), load_input(select(0u, place, inside), quad), inside);
        }"
    });
    write_matrix(&mut shader, matrix);
    epilogue.write(&mut shader, output);

    let problem = Problem {
        instances: 1,
        rows: output.rows(),
        quads: output.quads(),
        taps: taps_y * taps_x,
        depth: matrix.quads(),
        counted: None,
    };
    contraction::write(shader, problem, tuning.schedule(problem))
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

fn write_locate(shader: &mut Shader, input: &[usize], output: &[usize], taps_x: usize, window: Window) {
    let Window { upsample, pad: [top, left, ..], stride } = window;
    let (height, width, out_height, out_width) = (input[1], input[2], output[1], output[2]);
    let coordinate = |pixel: String, tap: String, before: isize| {
        minus(&sum([&times(&pixel, stride), &tap].map(String::as_str)), before)
    };
    wgsl!(
        shader,
        "
        const PADDING = 0xffffffffu;

        // The input pixel under one tap of an output pixel. Coordinates before an edge wrap around.
        fn locate(row: u32, tap: u32) -> u32 {{
            let item = {};
            let y = {};
            let x = {};
            return select(PADDING, (item * {height}u + {}) * {width}u + {}, y < {}u && x < {}u);
        }}",
        quotient("row", out_height * out_width),
        coordinate(remainder(&quotient("row", out_width), out_height), quotient("tap", taps_x), top),
        coordinate(remainder("row", out_width), remainder("tap", taps_x), left),
        quotient("y", upsample),
        quotient("x", upsample),
        height * upsample,
        width * upsample,
    );
}

fn write_matrix(shader: &mut Shader, matrix: &View) {
    let blocked = BlockedMatrix::new(&matrix.shape).shape();
    let (depth, block_quads) = (blocked[1], blocked[2] / 4);
    let (ty, value) = stored_quads(matrix.dtype);
    shader.bind("weights", ty, &View::dense(matrix.memory, &blocked).stored_as(matrix.dtype), Access::Read);
    shader.describe(&format!(
        "weights: {}{}, stored in blocks as {}",
        matrix.dtype,
        List(&matrix.shape),
        List(&blocked)
    ));
    wgsl!(
        shader,
        "
        fn load_right(k: u32, quad: u32) -> vec4f {{
            let stored = weights[(quad / {block_quads}u * {depth}u + k) * {block_quads}u + quad % {block_quads}u];
            return {value};
        }}"
    );
}
