//! This generator writes the entry point of every matrix product: of convolutions, linear layers and
//! attention's two products.
//!
//! A [`Problem`] gives the sizes of a product, and a [`Schedule`] divides it among threads. The generator
//! does not know where the operands lie. The caller says that in four WGSL functions, which the entry point
//! calls only with arguments in range. A quad is four consecutive elements of a row.
//!
//! - `locate(row, tap) -> u32` gives the place of a row of the left operand. A tap is one position of a
//!   convolution's window, and a plain product has one tap.
//! - `load_left(place, quad) -> vec4f` gives four consecutive terms of the sum, with zeros past its end.
//! - `load_right(k, quad) -> vec4f` gives four consecutive columns for term `k`, counted over all taps.
//! - `finish(row, quad, sums)` stores four consecutive columns.
//!
//! A plain product is written like this:
//!
//! ```text
//! let terms = left.quad("place", "quad");
//! let columns = right.quad("k", "quad");
//! wgsl!(shader, "fn locate(row: u32, tap: u32) -> u32 {{ return row; }}");
//! wgsl!(shader, "fn load_left(place: u32, quad: u32) -> vec4f {{ return {terms}; }}");
//! wgsl!(shader, "fn load_right(k: u32, quad: u32) -> vec4f {{ return {columns}; }}");
//! epilogue.write(&mut shader, output);
//! queue.launch(contraction::write(shader, problem, tuning.schedule(problem)))
//! ```
//!
//! If the problem has several instances, the variable `instance` tells the functions which product they are
//! called for. A problem with a counted [`Extent`] needs one more function, which that type names. With
//! integer [`Arithmetic`], the loaders give `vec4u`s, and the caller adds `load_zero_points(quad) -> vec4i`.

mod direct;
mod matrices;
mod schedule;
mod staged;
mod sums;

pub(super) use self::schedule::{Extent, Problem};
pub(crate) use self::schedule::{Schedule, Sharing};
pub(super) use self::sums::Arithmetic;
use super::arithmetic::{plus, quotient, remainder, times};
use super::shader::{Launch, Shader, wgsl};
use super::template::{loop_bound, size};

/// Adds the entry point to a shader that has the four functions.
pub(super) fn write(mut shader: Shader, problem: Problem, schedule: Schedule) -> Launch {
    shader.describe(&schedule.to_string());
    if problem.instances > 1 {
        shader.lines("\nvar<private> instance: u32;");
    }
    problem.arithmetic.write(&mut shader);
    let tile = Tile { problem, schedule };
    match schedule.sharing {
        Sharing::None | Sharing::Subgroup => direct::write(&mut shader, tile),
        Sharing::Workgroup { depth } => staged::write(&mut shader, tile, depth),
        Sharing::Matrices { side } => matrices::write(&mut shader, tile, side),
    }
    Launch { flops: problem.flops(), ..shader.finish() }
}

/// A tile is the part of the result that one workgroup computes. Its methods write the parts of an entry
/// point that all schedules share.
///
/// A thread's rows and quads are interleaved with its neighbours', so that neighbours touch
/// neighbouring memory. Its sums are separate variables, which drivers keep in registers.
#[derive(Clone, Copy)]
struct Tile {
    problem: Problem,
    schedule: Schedule,
}

impl Tile {
    /// Opens the entry point, with `first_row` and `first_quad` at the workgroup's tile.
    fn open(self, shader: &mut Shader) {
        let Self { problem, schedule } = self;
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
        wgsl!(
            shader,
            "let first_row = {};\nlet first_quad = {};",
            times(&remainder(&quotient("tile", quad_tiles), row_tiles), schedule.tile_rows()),
            times(&remainder("tile", quad_tiles), schedule.tile_quads())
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

    /// Declares `sum{row}_{quad}` for each of the thread's quads, and for integers `row_sum{row}` too.
    fn declare_sums(self, shader: &mut Shader) {
        let Self { problem, schedule } = self;
        for row in 0..schedule.rows {
            let mut sums = Vec::new();
            for quad in 0..schedule.quads {
                sums.push(format!("var sum{row}_{quad} = {}();", problem.arithmetic.sums()));
            }
            shader.lines(&sums.join(" "));
            if self.has_row_sums() {
                wgsl!(shader, "var row_sum{row} = 0;");
            }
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

    /// Adds four terms to every sum. Row `r`'s terms are in `a{r}`, and `right` gives a term's
    /// values for one of the thread's quads.
    fn accumulate(self, shader: &mut Shader, right: impl Fn(usize, usize) -> String) {
        if self.has_row_sums() {
            for row in 0..self.schedule.rows {
                wgsl!(shader, "row_sum{row} += total(a{row});");
            }
        }
        for quad in 0..self.schedule.quads {
            shader.lines("{");
            for term in 0..4 {
                match self.problem.arithmetic {
                    Arithmetic::HalfWeights => wgsl!(shader, "let b{term} = vec4f({});", right(term, quad)),
                    _ => wgsl!(shader, "let b{term} = {};", right(term, quad)),
                }
            }
            for row in 0..self.schedule.rows {
                wgsl!(shader, "sum{row}_{quad} = accumulate(sum{row}_{quad}, a{row}, b0, b1, b2, b3);");
            }
            shader.lines("}");
        }
    }

    /// A statement that hands one quad of sums to `finish`, if the quad lies inside the problem.
    fn finish(self, row: &str, quad: &str, sums: &str, row_sum: &str) -> String {
        let sums = if self.has_row_sums() { &format!("corrected({sums}, {row_sum}, {quad})") } else { sums };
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

    /// Stores every sum. The WGSL variables `own_row` and `own_quad` must be the thread's first row and quad.
    fn store_unrolled(self, shader: &mut Shader) {
        let Schedule { rows, quads, team: [down, across], .. } = self.schedule;
        for row in 0..rows {
            for quad in 0..quads {
                shader.lines(&self.finish(
                    &plus("own_row", row * down),
                    &plus("own_quad", quad * across),
                    &format!("sum{row}_{quad}"),
                    &format!("row_sum{row}"),
                ));
            }
        }
    }

    /// Stores every sum as [`Self::store_unrolled`] does, but in a loop with one copy of the epilogue.
    ///
    /// A software adapter expands every load and store lane by lane, so many copies would be most of what it
    /// compiles. It also expands an array that has a variable index, so the loop picks its sums with
    /// `select`.
    fn store_in_loop(self, shader: &mut Shader) {
        let Schedule { rows, quads, team: [down, across], .. } = self.schedule;
        wgsl!(
            shader,
            "for (var y = 0u; y < {}; y++) {{\nlet row = own_row + {};",
            loop_bound(rows),
            times("y", down)
        );
        if self.has_row_sums() {
            wgsl!(shader, "let row_sum = {};", selected("y", rows, |row| format!("row_sum{row}")));
        }
        for quad in 0..quads {
            wgsl!(shader, "let sums{quad} = {};", selected("y", rows, |row| format!("sum{row}_{quad}")));
        }
        wgsl!(
            shader,
            "for (var x = 0u; x < {}; x++) {{
                let quad = own_quad + {};
                let sums = {};
                {}
            }}
            }}",
            loop_bound(quads),
            times("x", across),
            selected("x", quads, |quad| format!("sums{quad}")),
            self.finish("row", "quad", "sums", "row_sum")
        );
        shader.loop_turns += rows * (quads + 2) + 1;
    }
}

/// An expression that picks one of `count` variables by the value of `index`, such as
/// `select(sums0, sums1, x == 1u)`.
fn selected(index: &str, count: usize, variable: impl Fn(usize) -> String) -> String {
    let mut expression = variable(0);
    for number in 1..count {
        expression = format!("select({expression}, {}, {index} == {number}u)", variable(number));
    }
    expression
}
