//! This generator writes the entry point of every matrix product: of convolutions, linear layers and
//! attention's two products.
//!
//! A [`Problem`] gives the sizes of a product, and a [`Schedule`] divides it among threads. The generator
//! does not know where the operands lie. The caller says that in four WGSL functions, which the entry point
//! calls only with arguments in range. A quad is four consecutive elements of a row.
//!
//! - `locate(row, tap) -> u32` gives the place of a row of the left operand. A tap is one position of a
//!   convolution's window, and a plain product has one tap.
//! - `load_left(place, quad)` gives four consecutive terms of the sum, with zeros past its end.
//! - `load_right(k, quad)` gives four consecutive columns for term `k`, counted over all taps. A matrix in
//!   blocks gives four terms at once.
//! - `finish(row, quad, sums)` stores four consecutive columns.
//!
//! The two loaders give their quads as they are stored, and [`Loaders`] says how that is. `trial` has the
//! shortest example of a product.
//!
//! If the problem has several instances, the variable `instance` tells the functions which product they are
//! called for. A problem with a counted [`Extent`] needs one more function, which that type names. With
//! integer [`Arithmetic`], the caller adds `load_zero_points(quad) -> vec4i`.

mod direct;
mod matrices;
mod operand;
mod schedule;
mod staged;
mod staging;
mod sums;

use self::operand::BYTE_SCALE;
pub(super) use self::operand::{Loaders, Stored};
pub(super) use self::schedule::{Extent, Problem};
pub(crate) use self::schedule::{Schedule, Sharing};
pub(super) use self::sums::{Arithmetic, write_accumulate};
use super::arithmetic::{quotient, remainder, times};
use super::cost::{Busy, UNIT_FLOPS};
use super::shader::{Launch, Shader, wgsl};
use super::template::{loop_bound, size};

/// Consecutive workgroups may go down this many tiles before they move across. The tiles that run
/// together then form a block, and share more of their operands in the cache than a row of tiles does.
const BLOCK_TILES: usize = 8;

/// A sum that went through f16 is an overflow from this size on. A device that saturates at 65,504, and
/// gives no infinity, is then caught too.
const CHECKED: &str = "
    // A sum of 32,768 or more may have overflowed on its way, so it becomes NaN and fails the run.
    fn checked(sums: vec4f) -> vec4f {
        let bits = bitcast<vec4u>(sums);
        return bitcast<vec4f>(select(bits, vec4u(0x7fc00000u), (bits & vec4u(0x7fffffffu)) >= vec4u(0x47000000u)));
    }";

/// An empty shader for a product under this schedule.
pub(super) fn shader(name: String, summary: &str, schedule: Schedule) -> Shader {
    let mut shader = Shader::new(name, summary);
    if schedule.takes_halves() {
        shader.enable_f16();
    }
    shader
}

/// Adds the entry point to a shader that has the four functions.
pub(super) fn write(mut shader: Shader, problem: Problem, loaders: Loaders, schedule: Schedule) -> Launch {
    shader.describe(&schedule.to_string());
    if problem.instances > 1 {
        shader.lines("\nvar<private> instance: u32;");
    }
    loaders.left.define(&mut shader, schedule.takes_halves());
    loaders.right.define(&mut shader, schedule.takes_halves());
    let tile = Tile { problem, loaders, schedule };
    problem.arithmetic.write_helpers(&mut shader);
    if matches!(schedule.sharing, Sharing::Halves { .. }) {
        shader.lines(CHECKED);
    }
    match (schedule.sharing, schedule.stage_depth(problem)) {
        (Sharing::Matrices { side }, _) => matrices::write(&mut shader, tile, side),
        (_, Some(depth)) => staged::write(&mut shader, tile, depth),
        (_, None) => direct::write(&mut shader, tile),
    }
    Launch { flops: problem.flops(), effort: tile.effort(), ..shader.finish() }
}

/// A tile is the part of the result that one workgroup computes. Its methods write the parts of an entry
/// point that all schedules share.
#[derive(Clone, Copy)]
struct Tile {
    problem: Problem,
    loaders: Loaders,
    schedule: Schedule,
}

impl Tile {
    /// The dispatch's [`Launch::effort`].
    fn effort(self) -> u64 {
        let Self { problem, schedule, .. } = self;
        let Some(depth) = schedule.stage_depth(problem) else { return 0 };
        let busy = Busy::of(problem, schedule, depth);
        let threads = schedule.workgroups(problem) * schedule.threads();
        let products = problem.arithmetic.instructions() as f64;
        (threads as f64 * (products * busy.arithmetic).max(busy.workgroup_memory) * UNIT_FLOPS) as u64
    }

    /// The type of the quads that are multiplied.
    fn factors(self) -> &'static str {
        if self.schedule.takes_halves() { "vec4h" } else { self.problem.arithmetic.terms() }
    }

    /// An expression for the left operand's quad, given a quad of the instance's own terms.
    fn left_quad(self, quad: &str) -> String {
        if self.problem.is_one_sum {
            format!("instance * {} + {quad}", size(self.problem.depth))
        } else {
            quad.into()
        }
    }

    /// An expression for the `k` of the instance's first term under a tap.
    fn first_k(self, tap: &str) -> String {
        let Problem { instances, depth, is_one_sum, .. } = self.problem;
        let range = if is_one_sum { &format!("{} + instance", times(tap, instances)) } else { tap };
        times(range, 4 * depth)
    }

    /// Opens the entry point, with `first_row` and `first_quad` at the workgroup's tile.
    fn open(self, shader: &mut Shader) {
        let Self { problem, schedule, .. } = self;
        let [row_tiles, quad_tiles] = schedule.tiles(problem);
        let count = schedule.workgroups(problem);
        match schedule.sharing {
            Sharing::Subgroup => shader.subgroup_entry("tile", count, schedule.threads()),
            Sharing::Matrices { .. } => shader.subgroups_entry("tile", count, schedule.threads()),
            _ => shader.workgroup_entry("tile", count, schedule.threads()),
        }
        if problem.instances > 1 {
            wgsl!(shader, "instance = {};", quotient("tile", row_tiles * quad_tiles));
        }
        let block = self.block_tiles();
        let across = quotient("tile", block);
        let mut down = remainder(&quotient(&across, quad_tiles), row_tiles / block);
        if block > 1 {
            down = format!("{} + {}", times(&down, block), remainder("tile", block));
        }
        wgsl!(
            shader,
            "let first_row = {};\nlet first_quad = {};",
            times(&down, schedule.tile_rows()),
            times(&remainder(&across, quad_tiles), schedule.tile_quads())
        );
        match problem.counted {
            Some(Extent::Quads) => shader.lines("if first_quad >= counted_quads() { return; }"),
            Some(Extent::Depth) => shader.lines("let depth = counted_quads();"),
            Some(Extent::Rows) => wgsl!(
                shader,
                "let depth = select(0u, {}, has_terms(first_row, {}u));",
                size(problem.depth),
                schedule.tile_rows()
            ),
            None => {}
        }
    }

    /// How many tiles consecutive workgroups go down before they move across.
    fn block_tiles(self) -> usize {
        let Self { problem, schedule, .. } = self;
        let [row_tiles, quad_tiles] = schedule.tiles(problem);
        // A software adapter gives each core one range of the workgroups. The rows that have terms come first,
        // so in any other order one core would get them all.
        if problem.counted == Some(Extent::Rows) {
            return row_tiles;
        }
        let is_staged = schedule.stage_depth(problem).is_some();
        // A matrix that is larger than the other operand is then read from main memory once, and not for each tile
        // of rows.
        if !is_staged && problem.instances == 1 && problem.taps == 1 && 4 * problem.quads > problem.rows {
            return (1..=BLOCK_TILES).rfind(|&tiles| row_tiles.is_multiple_of(tiles)).unwrap_or(1);
        }
        if is_staged && quad_tiles > BLOCK_TILES && row_tiles.is_multiple_of(BLOCK_TILES) {
            BLOCK_TILES
        } else {
            1
        }
    }

    /// Whether each row's terms are summed too, which integer sums need to correct for the zero points.
    fn has_row_sums(self) -> bool {
        self.problem.arithmetic.is_integer()
    }

    /// The bound of the loop over the terms: `quads`, unless their number is known only at run time.
    fn end_of_terms(self, quads: usize) -> String {
        if matches!(self.problem.counted, Some(Extent::Depth | Extent::Rows)) {
            "depth".into()
        } else {
            loop_bound(quads).to_string()
        }
    }

    /// How far the tiles reach, in rows and in quads, which may be past the problem's edges.
    fn reach(self) -> [usize; 2] {
        let [row_tiles, quad_tiles] = self.schedule.tiles(self.problem);
        [row_tiles * self.schedule.tile_rows(), quad_tiles * self.schedule.tile_quads()]
    }

    /// A statement that hands one quad of sums to `finish`, if the quad lies inside the problem.
    fn finish(self, row: &str, quad: &str, sums: &str, row_sum: &str) -> String {
        let mut sums = sums.to_owned();
        if self.has_row_sums() {
            sums = format!("corrected({sums}, {row_sum}, {quad})");
        }
        if matches!(self.schedule.sharing, Sharing::Halves { .. }) {
            sums = format!("checked({sums})");
        }
        if self.schedule.takes_halves() && self.loaders.right == Stored::Bytes {
            sums = format!("{sums} * {BYTE_SCALE:?}");
        }
        let call = format!("finish({row}, {quad}, {sums});");

        let [row_reach, quad_reach] = self.reach();
        let mut checks = Vec::new();
        if row_reach > self.problem.rows {
            checks.push(format!("{row} < {}", size(self.problem.rows)));
        }
        if quad_reach > self.problem.quads {
            checks.push(format!("{quad} < {}", size(self.problem.quads)));
        }
        if checks.is_empty() { call } else { format!("if {} {{ {call} }}", checks.join(" && ")) }
    }
}
