//! Winograd's output transform can take the moments that a group norm needs of its result. That saves a
//! dispatch, and a read of the whole result.
//!
//! A thread has one quad of a tile's pixels in its registers. A norm's merge adds up chunks whatever pixels
//! are in each, so a chunk here is some consecutive tiles. Their threads are in one workgroup.

use diffc_runtime::internal::AdapterKind;

use super::{Algorithm, Shape};
use crate::kernels::Tuning;
use crate::kernels::access::Bound;
use crate::kernels::shader::{Access, Shader, wgsl};
use crate::kernels::template::{loop_bound, offset, size};
use crate::kernels::view::View;

/// A workgroup takes this many neighbouring quads of each tile of a chunk.
const QUADS: usize = 16;
/// A workgroup then has WebGPU's default limit of 256 threads. It also divides the tiles of every band.
const MOST_TILES: usize = 16;

/// Whether a convolution's kernel can take the moments of its result, in chunks of this many pixels.
/// `result` is the result's shape.
pub(crate) fn can_take_moments(shape: &Shape, result: &[usize], chunk: usize, tuning: &Tuning) -> bool {
    let Algorithm::Winograd { side } = tuning.choose(shape).algorithm else { return false };
    let &[_, height, width, channels] = result else { return false };
    let tiles = chunk / side.pow(2);
    let is_even = height.is_multiple_of(side)
        && width.is_multiple_of(side)
        && channels.is_multiple_of(4 * QUADS)
        && chunk.is_multiple_of(side.pow(2))
        && (height * width).is_multiple_of(chunk);
    // A barrier costs a software adapter more than the read that it would save.
    let most_tiles = if tuning.kind == AdapterKind::Hardware { MOST_TILES } else { 1 };
    is_even && tiles.is_power_of_two() && tiles <= most_tiles
}

/// The moments that one dispatch of the output transform takes.
pub(super) struct Moments {
    bound: Bound,
    tile_pixels: usize,
    /// The tiles in a chunk.
    tiles: usize,
}

impl Moments {
    /// Binds the moments of `result`, and writes `count_in`, which every value of the result must go through.
    pub(super) fn new(shader: &mut Shader, moments: &View, result: &View, side: usize) -> Self {
        let bound = Bound::quads(shader, "moments", moments, Access::ReadWrite);
        let tile_pixels = side * side;
        let tiles = result.shape[1] * result.shape[2] / moments.shape[1] / tile_pixels;
        shader.lines(
            "
            var<private> seen: f32;
            var<private> mean: vec4f;
            var<private> squares: vec4f;

            // Welford's method.
            fn count_in(value: vec4f) {
                let deviation = value - mean;
                seen += 1.0;
                mean += deviation * (1.0 / seen);
                squares += deviation * (value - mean);
            }",
        );
        if tiles > 1 {
            wgsl!(shader, "\nvar<workgroup> parts: array<array<array<vec4f, {QUADS}>, 2>, {tiles}>;");
        }
        Self { bound, tile_pixels, tiles }
    }

    /// Opens an entry point with a thread for each `row` and `quad` of a view whose rows are tiles.
    pub(super) fn open(&self, shader: &mut Shader, view: &View) {
        if self.tiles == 1 {
            return shader.quad_entry(view);
        }
        let across = view.quads() / QUADS;
        shader.workgroup_entry("index", view.rows() / self.tiles * across, self.tiles * QUADS);
        wgsl!(
            shader,
            "let row = index / {across} * {}u + thread / {QUADS}u;
            let quad = index % {across} * {QUADS}u + thread % {QUADS}u;",
            self.tiles,
            across = size(across),
        );
    }

    /// Stores the moments. This ends the entry point, whose rows start at the tile `first_tile`.
    pub(super) fn store(&self, shader: &mut Shader, first_tile: usize) {
        let Self { bound, tile_pixels, tiles } = self;
        if *tiles > 1 {
            self.merge_tiles(shader);
        }
        wgsl!(
            shader,
            "let chunk = (row + {}) / {tiles}u;\n{}\n{}\n{}",
            offset(first_tile),
            bound.store("chunk * 3u", "quad", &format!("vec4f({}.0)", tiles * tile_pixels)),
            bound.store("chunk * 3u + 1u", "quad", "mean"),
            bound.store("chunk * 3u + 2u", "quad", "squares"),
        );
    }

    /// Gives the threads of a chunk's first tile the moments of all its tiles, by Chan's formula. The other
    /// threads return.
    fn merge_tiles(&self, shader: &mut Shader) {
        let Self { tile_pixels, tiles, .. } = self;
        wgsl!(
            shader,
            "parts[thread / {QUADS}u][0][thread % {QUADS}u] = mean;
            parts[thread / {QUADS}u][1][thread % {QUADS}u] = squares;
            workgroupBarrier();
            if thread >= {QUADS}u {{ return; }}
            for (var tile = 1u; tile < {}; tile++) {{
                let gap = parts[tile][0][thread] - mean;
                let share = 1.0 / f32(tile + 1u);
                mean += gap * share;
                squares += parts[tile][1][thread] + gap * gap * (f32(tile * {tile_pixels}u) * share);
            }}",
            loop_bound(*tiles)
        );
        shader.loop_turns += tiles;
    }
}
