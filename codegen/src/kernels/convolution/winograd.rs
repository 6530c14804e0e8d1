//! This is Winograd's 3×3 convolution, after Lavin and Gray, "Fast Algorithms for Convolutional Neural
//! Networks".
//!
//! The result is cut into square tiles. One kernel transforms the input under each tile into points, a second
//! multiplies each point by a matrix of transformed weights, and a third turns the products into results.
//! A tile of 4×4 results has 36 points, where the direct sum takes 144 products of channels. A tile of 2×2
//! has 16 points, where the direct sum takes 36. The tiles go through in bands, which bounds the memory for
//! their points.

use std::ops::Range;

use super::Convolution;
use super::moments::Moments;
use super::transform::{Form, Matrix, write_derived_loader, write_function, write_square};
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::access::{Bound, write_joined_input};
use crate::kernels::arithmetic::{minus, quotient};
use crate::kernels::contraction::{self, Loaders, Problem, Schedule, Stored};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::shader::{Access, Launch, Shader, extents, wgsl};
use crate::kernels::template::{offset, size};
use crate::kernels::view::View;

struct Transforms {
    input: Matrix,
    weights: Matrix,
    output: Matrix,
}

/// The transforms for tiles of 2×2. They interpolate at 0, 1, −1 and ∞.
const TWO: Transforms = Transforms {
    input: &[&[1.0, 0.0, -1.0, 0.0], &[0.0, 1.0, 1.0, 0.0], &[0.0, -1.0, 1.0, 0.0], &[0.0, 1.0, 0.0, -1.0]],
    weights: &[&[1.0, 0.0, 0.0], &[0.5, 0.5, 0.5], &[0.5, -0.5, 0.5], &[0.0, 0.0, 1.0]],
    output: &[&[1.0, 1.0, 1.0, 0.0], &[0.0, 1.0, -1.0, -1.0]],
};

/// The transforms for tiles of 4×4. They interpolate at 0, 1, −1, 2, −2 and ∞.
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

/// The tiles that go through the three kernels together.
struct Band<'a> {
    /// The side of a tile of results.
    side: usize,
    tiles: &'a Range<usize>,
    /// The tiles' points, either before or after the product, as `[points, tiles, channels]`.
    points: &'a View,
}

impl Convolution<'_> {
    /// Queues three dispatches for each band. `problem` is the product of a full band.
    pub(super) fn by_winograd(
        &self,
        side: usize,
        problem: Problem,
        schedule: Schedule,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let transforms = if side == 2 { TWO } else { FOUR };
        let derived = self.derive(&format!("winograd{side}"), transforms.weights, 1, schedule, queue)?;
        let [down, across] = self.tiles(side);
        let count = self.output.shape[0] * down * across;
        for first in (0..count).step_by(problem.rows) {
            let tiles = &(first..count.min(first + problem.rows));
            let before = queue.scratch(&[problem.instances, tiles.len(), 4 * problem.depth]);
            let after = queue.scratch(&[problem.instances, tiles.len(), 4 * problem.quads]);
            let band_problem = Problem { rows: tiles.len(), ..problem };
            queue.launch(self.transform_input(transforms.input, Band { side, tiles, points: &before }))?;
            queue.launch(product(&before, &derived, &after, band_problem, schedule))?;
            queue.launch(self.transform_output(transforms.output, Band { side, tiles, points: &after }))?;
        }
        Ok(())
    }

    /// The tiles down and across one picture.
    fn tiles(&self, side: usize) -> [usize; 2] {
        [self.output.shape[1].div_ceil(side), self.output.shape[2].div_ceil(side)]
    }

    /// Declares where the tile in the band's `row` is: its results start at `top` and `left` of the picture
    /// `item`.
    fn locate_tile(&self, shader: &mut Shader, Band { side, tiles, .. }: &Band<'_>) {
        let [down, across] = self.tiles(*side);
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

    /// The kernel that makes a band's points from the input. It applies the norm, if there is one.
    fn transform_input(&self, matrix: Matrix, band: Band<'_>) -> Launch {
        let mut name = format!("winograd{}_input_{}", band.side, extents(&band.points.shape[1..]));
        if let Some((_, steps)) = &self.norm {
            name += &format!("_norm{}", steps.suffix(band.points));
        }
        let mut shader =
            Shader::new(name, "Winograd's convolution, 1 of 3: transforms each tile of the input.");
        write_joined_input(&mut shader, self.sources);
        let mut coefficients = None;
        let mut norm_steps = None;
        if let Some((view, steps)) = &self.norm {
            let bound = Bound::quads(&mut shader, "coefficients", view, Access::Read);
            norm_steps = Some(steps.statements(&mut shader, view, 0, &bound));
            coefficients = Some(bound);
        }
        let points = Bound::quads(&mut shader, "points", band.points, Access::ReadWrite);
        self.write_pixel(&mut shader, norm_steps.as_deref());
        write_function(&mut shader, matrix);

        shader.quad_entry(&band.points.slice(0, 0, 1));
        self.locate_tile(&mut shader, &band);
        if let Some(coefficients) = &coefficients {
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
        let norm_arguments = if self.norm.is_some() { ", scale, shift" } else { "" };
        let load = |x: usize| format!("pixel(item, first_y + y, first_x + {x}u, quad{norm_arguments})");
        let store = |y: usize, value: &str| {
            let row = format!("({}u + x) * {} + row", y * matrix.len(), size(band.tiles.len()));
            points.store(&row, "quad", value)
        };
        write_square(&mut shader, matrix, Form::of(self.tuning.kind), load, store);
        shader.finish()
    }

    /// Writes `pixel`, which reads the upsampled input and gives zeros outside it. With `norm_steps`, it also
    /// takes a norm's scale and shift, and applies them and then those statements.
    fn write_pixel(&self, shader: &mut Shader, norm_steps: Option<&[String]>) {
        let height = self.sources[0].shape[1];
        let width = self.sources[0].shape[2];
        let upsample = self.window.upsample;
        let mut norm_parameters = "";
        let mut norm = String::new();
        if let Some(steps) = norm_steps {
            norm_parameters = ", scale: vec4f, shift: vec4f";
            norm = format!("\nvalue = fma(value, scale, shift);\n{}", steps.join("\n"));
        }
        wgsl!(
            shader,
            "
            // Coordinates before an edge wrap around.
            fn pixel(item: u32, y: u32, x: u32, quad: u32{norm_parameters}) -> vec4f {{
                let inside = y < {} && x < {};
                var value = load_input(select(0u, (item * {height} + {}) * {width} + {}, inside), quad);{norm}
                return select(vec4f(), value, inside);
            }}",
            size(height * upsample),
            size(width * upsample),
            quotient("y", upsample),
            quotient("x", upsample),
            height = size(height),
            width = size(width),
        );
    }

    /// The kernel that makes a band's results from its products, and applies the epilogue.
    fn transform_output(&self, matrix: Matrix, band: Band<'_>) -> Launch {
        let output = self.output;
        let side = band.side;
        let mut name = format!(
            "winograd{side}_output_{}{}",
            extents(&band.points.shape[1..]),
            self.epilogue.suffix(output)
        );
        if self.moments.is_some() {
            name += "_moments";
        }
        let mut shader =
            Shader::new(name, "Winograd's convolution, 3 of 3: turns each tile's products into its results.");
        let points = Bound::quads(&mut shader, "points", band.points, Access::Read);
        write_function(&mut shader, matrix);
        let threads = band.points.slice(0, 0, 1);
        let mut moments = None;
        if let Some(view) = self.moments {
            self.epilogue.write_then(&mut shader, output, "count_in(value);");
            moments.insert(Moments::new(&mut shader, view, output, side)).open(&mut shader, &threads);
        } else {
            self.epilogue.write(&mut shader, output);
            shader.quad_entry(&threads);
        }
        self.locate_tile(&mut shader, &band);
        let height = size(output.shape[1]);
        let width = size(output.shape[2]);
        // The last tiles of a ragged picture reach past its edges.
        let is_ragged = !height.value.is_multiple_of(side) || !width.value.is_multiple_of(side);
        let load = |x: usize| {
            points.quad(&format!("(y * {}u + {x}u) * {} + row", side + 2, size(band.tiles.len())), "quad")
        };
        let store = |y: usize, value: &str| {
            let call = format!("finish((item * {height} + top + {y}u) * {width} + left + x, quad, {value});");
            if is_ragged {
                format!("if top + {y}u < {height} && left + x < {width} {{ {call} }}")
            } else {
                call
            }
        };
        // Unrolled, a transform that also takes moments would use every register of a GPU.
        let form = if moments.is_some() { Form::Loops } else { Form::of(self.tuning.kind) };
        write_square(&mut shader, matrix, form, load, store);
        if let Some(moments) = moments {
            moments.store(&mut shader, band.tiles.start);
        }
        shader.finish()
    }
}

/// The kernel that multiplies the points `before` by the transformed weights, into `after`.
fn product(before: &View, weights: &View, after: &View, problem: Problem, schedule: Schedule) -> Launch {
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
    let right = write_derived_loader(&mut shader, weights);
    Epilogue::default().write_instanced(&mut shader, after, 1);
    contraction::write(shader, problem, Loaders { left: Stored::Floats, right, is_padded: false }, schedule)
}
