//! Winograd's 3×3 convolution, after Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
//!
//! A tile of 4×4 results takes 36 products of channels, where the direct sum takes 144, and one of 2×2
//! takes 16 for 36. Tiles go through in bands, which bounds the memory for their transforms.

use std::ops::Range;

use super::Convolution;
use super::transform::{Matrix, write_derived_loader, write_function, write_loops};
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::access::{Bound, write_joined_input};
use crate::kernels::arithmetic::{minus, quotient};
use crate::kernels::contraction::{self, Problem, Schedule};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::shader::{Access, Launch, Shader, extents, wgsl};
use crate::kernels::template::{offset, size};
use crate::kernels::view::View;

struct Transforms {
    input: Matrix,
    weights: Matrix,
    output: Matrix,
}

/// At the points 0, 1, −1 and ∞.
const TWO: Transforms = Transforms {
    input: &[&[1.0, 0.0, -1.0, 0.0], &[0.0, 1.0, 1.0, 0.0], &[0.0, -1.0, 1.0, 0.0], &[0.0, 1.0, 0.0, -1.0]],
    weights: &[&[1.0, 0.0, 0.0], &[0.5, 0.5, 0.5], &[0.5, -0.5, 0.5], &[0.0, 0.0, 1.0]],
    output: &[&[1.0, 1.0, 1.0, 0.0], &[0.0, 1.0, -1.0, -1.0]],
};

/// At the points 0, 1, −1, 2, −2 and ∞.
const FOUR: Transforms = Transforms {
    input: &[
        &[4.0, 0.0, -5.0, 0.0, 1.0, 0.0],
        &[0.0, -4.0, -4.0, 1.0, 1.0, 0.0],
        &[0.0, 4.0, -4.0, -1.0, 1.0, 0.0],
        &[0.0, -2.0, -1.0, 2.0, 1.0, 0.0],
        &[0.0, 2.0, -1.0, -2.0, 1.0, 0.0],
        &[0.0, 4.0, 0.0, -5.0, 0.0, 1.0],
    ],
    weights: &[
        &[0.25, 0.0, 0.0],
        &[-1.0 / 6.0, -1.0 / 6.0, -1.0 / 6.0],
        &[-1.0 / 6.0, 1.0 / 6.0, -1.0 / 6.0],
        &[1.0 / 24.0, 1.0 / 12.0, 1.0 / 6.0],
        &[1.0 / 24.0, -1.0 / 12.0, 1.0 / 6.0],
        &[0.0, 0.0, 1.0],
    ],
    output: &[
        &[1.0, 1.0, 1.0, 1.0, 1.0, 0.0],
        &[0.0, 1.0, -1.0, 2.0, -2.0, 0.0],
        &[0.0, 1.0, 1.0, 4.0, 4.0, 0.0],
        &[0.0, 1.0, -1.0, 8.0, -8.0, 1.0],
    ],
};

/// Some of the tiles, and their points on one side of the product: `[points, tiles, channels]`.
struct Band<'a> {
    side: usize,
    tiles: &'a Range<usize>,
    points: &'a View,
}

impl Convolution<'_> {
    /// `problem` is the product of a whole band.
    pub(super) fn by_winograd(
        &self,
        side: usize,
        problem: Problem,
        schedule: Schedule,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let transforms = if side == 2 { TWO } else { FOUR };
        let derived = self.derive(&format!("winograd{side}"), transforms.weights, 1, queue)?;
        let [down, across] = self.tiles(side);
        let count = self.output.shape[0] * down * across;
        for first in (0..count).step_by(problem.rows) {
            let tiles = &(first..count.min(first + problem.rows));
            let [before, after] = [problem.depth, problem.quads]
                .map(|quads| queue.scratch(&[problem.instances, tiles.len(), 4 * quads]));
            queue.launch(self.transform_input(transforms.input, Band { side, tiles, points: &before }))?;
            queue.launch(product(
                [&before, &derived, &after],
                Problem { rows: tiles.len(), ..problem },
                schedule,
            ))?;
            queue.launch(self.transform_output(transforms.output, Band { side, tiles, points: &after }))?;
        }
        Ok(())
    }

    /// The tiles down and across one picture.
    fn tiles(&self, side: usize) -> [usize; 2] {
        [1, 2].map(|axis| self.output.shape[axis].div_ceil(side))
    }

    /// Opens an entry point with a thread for each tile (`row`) and `quad`, whose results start at
    /// `top` and `left` of picture `item`.
    fn open(&self, shader: &mut Shader, Band { side, tiles, points }: &Band<'_>) {
        let [down, across] = self.tiles(*side);
        shader.quad_entry(&points.slice(0, 0, 1));
        wgsl!(
            shader,
            "let tile = row + {};
            let item = tile / {};
            let top = tile / {across} % {down} * {side}u;
            let left = tile % {across} * {side}u;",
            offset(tiles.start),
            size(down * across),
            across = size(across),
            down = size(down),
        );
    }

    fn transform_input(&self, matrix: Matrix, band: Band<'_>) -> Launch {
        let steps = self
            .norm
            .as_ref()
            .map(|(_, steps)| format!("_norm{}", steps.suffix(band.points)))
            .unwrap_or_default();
        let name = format!("winograd{}_input_{}{steps}", band.side, extents(&band.points.shape[1..]));
        let mut shader =
            Shader::new(name, "Winograd's convolution, 1 of 3: transforms each tile of the input.");
        write_joined_input(&mut shader, self.sources);
        let norm = self.norm.as_ref().map(|(coefficients, steps)| {
            let bound = Bound::quads(&mut shader, "coefficients", coefficients, Access::Read);
            (steps.statements(&mut shader, coefficients, 0, &bound), bound)
        });
        let points = Bound::quads(&mut shader, "points", band.points, Access::ReadWrite);
        let (height, width, upsample) =
            (self.sources[0].shape[1], self.sources[0].shape[2], self.window.upsample);
        wgsl!(
            shader,
            "
            // Coordinates before an edge wrap around.
            fn pixel(item: u32, y: u32, x: u32, quad: u32{}) -> vec4f {{
                let inside = y < {} && x < {};
                var value = load_input(select(0u, (item * {height} + {}) * {width} + {}, inside), quad);{}
                return select(vec4f(), value, inside);
            }}",
            if norm.is_some() { ", scale: vec4f, shift: vec4f" } else { "" },
            size(height * upsample),
            size(width * upsample),
            quotient("y", upsample),
            quotient("x", upsample),
            norm.as_ref()
                .map(|(steps, _)| format!("\nvalue = fma(value, scale, shift);\n{}", steps.join("\n")))
                .unwrap_or_default(),
            height = size(height),
            width = size(width),
        );
        write_function(&mut shader, matrix);
        self.open(&mut shader, &band);
        if let Some((_, coefficients)) = &norm {
            wgsl!(
                shader,
                "let scale = {};\nlet shift = {};",
                coefficients.quad("item * 2u", "quad"),
                coefficients.quad("item * 2u + 1u", "quad")
            );
        }
        wgsl!(
            shader,
            "let first_y = {};\nlet first_x = {};",
            minus("top", self.window.pad[0]),
            minus("left", self.window.pad[1])
        );
        let rest = if norm.is_some() { ", scale, shift" } else { "" };
        let store = |y: usize, value: &str| {
            points.store(
                &format!("({}u + x) * {} + row", y * matrix.len(), size(band.tiles.len())),
                "quad",
                value,
            )
        };
        write_loops(
            &mut shader,
            matrix,
            |x| format!("pixel(item, first_y + y, first_x + {x}u, quad{rest})"),
            store,
        );
        shader.finish()
    }

    fn transform_output(&self, matrix: Matrix, band: Band<'_>) -> Launch {
        let (output, side) = (self.output, band.side);
        let name = format!(
            "winograd{side}_output_{}{}",
            extents(&band.points.shape[1..]),
            self.epilogue.suffix(output)
        );
        let mut shader =
            Shader::new(name, "Winograd's convolution, 3 of 3: turns each tile's products into its results.");
        let points = Bound::quads(&mut shader, "points", band.points, Access::Read);
        self.epilogue.write(&mut shader, output);
        write_function(&mut shader, matrix);
        self.open(&mut shader, &band);
        let height = size(output.shape[1]);
        let width = size(output.shape[2]);
        let load = |x: usize| {
            points.quad(&format!("(y * {}u + {x}u) * {} + row", side + 2, size(band.tiles.len())), "quad")
        };
        let store = |y: usize, value: &str| {
            let call = format!("finish((item * {height} + top + {y}u) * {width} + left + x, quad, {value});");
            let is_ragged = !height.value.is_multiple_of(side) || !width.value.is_multiple_of(side);
            if is_ragged {
                format!("if top + {y}u < {height} && left + x < {width} {{ {call} }}")
            } else {
                call
            }
        };
        write_loops(&mut shader, matrix, load, store);
        shader.finish()
    }
}

fn product([before, weights, after]: [&View; 3], problem: Problem, schedule: Schedule) -> Launch {
    let name = format!("winograd_product_{}_to_{}", before.columns(), extents(&after.shape));
    let mut shader =
        Shader::new(name, "Winograd's convolution, 2 of 3: a matrix product for each point of a tile.");
    let terms = Bound::instanced(&mut shader, "points", before, 1, Access::Read).quad("place", "quad");
    wgsl!(
        shader,
        "
        fn locate(row: u32, tap: u32) -> u32 {{ return row; }}
        fn load_left(place: u32, quad: u32) -> vec4f {{ return {terms}; }}"
    );
    write_derived_loader(&mut shader, weights);
    Epilogue::default().write_instanced(&mut shader, after, 1);
    contraction::write(shader, problem, schedule)
}
