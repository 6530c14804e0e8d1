//! Convolutions and linear layers, as loaders for the contraction generator.
//!
//! Each output pixel is a row. The loader only addresses: upsampling, padding, the stride and
//! concatenation all come down to which pixel a tap reads.

use diffc_ir::{List, Window};

use super::Tuning;
use super::access::{Bound, write_joined_input};
use super::arithmetic::{minus, quotient, remainder, sum, times};
use super::contraction::{self, Arithmetic, Problem};
use super::epilogue::Epilogue;
use super::matrix::BlockedMatrix;
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::view::View;

/// `weights` end with the matrix, under its unblocked shape. For integer sums its zero points come first.
pub(super) fn convolution(
    sources: &[View],
    weights: &[View],
    window: Window,
    epilogue: &Epilogue,
    output: &View,
    tuning: &Tuning,
) -> Launch {
    let (matrix, zero_points) = (&weights[weights.len() - 1], weights.first().filter(|_| weights.len() > 1));
    let arithmetic =
        zero_points.map_or(Arithmetic::Float, |_| Arithmetic::Integer { packed_dot: tuning.packed_dot });
    let (blocked, terms) = (BlockedMatrix::new(&matrix.shape, zero_points.is_some()), arithmetic.terms());
    let (taps_y, taps_x) = (matrix.shape[1], matrix.shape[2]);
    let is_linear = (taps_y, taps_x, window) == (1, 1, Window::default());
    let (name, summary) = if is_linear {
        ("linear".into(), "A linear layer.".into())
    } else {
        describe(taps_y, taps_x, window)
    };
    let prefix = if zero_points.is_some() { "int_" } else { "" };
    let name = format!(
        "{prefix}{name}_{}_to_{}{}",
        matrix.columns(),
        extents(&output.shape),
        epilogue.suffix(output)
    );
    let mut shader = Shader::new(name, &summary);

    write_joined_input(&mut shader, sources);
    if is_linear {
        shader.lines("\nfn locate(row: u32, tap: u32) -> u32 { return row; }");
    } else {
        write_locate(&mut shader, &sources[0].shape, &output.shape, taps_x, window);
    }
    if window.pad.iter().all(|&amount| amount <= 0) {
        wgsl!(
            shader,
            "\nfn load_left(place: u32, quad: u32) -> {terms} {{ return load_input(place, quad); }}"
        );
    } else {
        wgsl!(
            shader,
            "
            fn load_left(place: u32, quad: u32) -> {terms} {{
                let inside = place != PADDING;
                return select({terms}(), load_input(select(0u, place, inside), quad), inside);
            }}"
        );
    }
    blocked.write_loader(&mut shader, matrix);
    if let Some(view) = zero_points {
        let quad = Bound::quads(&mut shader, "zero_points", view, Access::Read).quad("0u", "quad");
        wgsl!(shader, "\nfn load_zero_points(quad: u32) -> vec4i {{ return vec4i({quad}); }}");
    }
    epilogue.write(&mut shader, output);

    let problem = Problem {
        instances: 1,
        rows: output.rows(),
        quads: output.quads(),
        taps: taps_y * taps_x,
        depth: blocked.depth(),
        arithmetic,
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
