//! The one generator behind every matrix product: loaders × a schedule × an epilogue.
//!
//! The caller writes four WGSL functions, and the schedule calls them only with arguments in range:
//!
//! - `locate(row, tap) -> u32`: whatever `load_left` needs to know of a row under a tap;
//! - `load_left(place, quad) -> vec4f`: four consecutive terms of the sum, zero past its end;
//! - `load_right(k, quad) -> vec4f`: four consecutive columns for term `k`, counted over all taps;
//! - `finish(row, quad, sums)`: stores four consecutive columns.
//!
//! With several instances, the variable `instance` says which product they are called for. A
//! problem with a counted extent also needs `counted_quads() -> u32`, the same in every thread. One with
//! integer [`Arithmetic`] loads `vec4u`s, and needs `load_zero_points(quad) -> vec4i`.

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
    let Problem { instances, rows, quads, taps, depth, arithmetic, .. } = problem;
    let flops = [2 * arithmetic.products(), instances, rows, 4 * quads, taps, 4 * depth]
        .map(|factor| factor as u64)
        .iter()
        .product();
    Launch { flops, ..shader.finish() }
}

/// The parts of an entry point that all schedules share.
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

    fn declare_sums(self, shader: &mut Shader) {
        let Self { problem, schedule } = self;
        for row in 0..schedule.rows {
            let sums: Vec<String> = (0..schedule.quads)
                .map(|quad| format!("var sum{row}_{quad} = {}();", problem.arithmetic.sums()))
                .collect();
            shader.lines(&sums.join(" "));
            if self.has_row_sums() {
                wgsl!(shader, "var row_sum{row} = 0;");
            }
        }
    }

    fn has_row_sums(self) -> bool {
        self.problem.arithmetic.is_integer()
    }

    /// Where the loop over `quads` of terms ends.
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
        for row in (0..self.schedule.rows).filter(|_| self.has_row_sums()) {
            wgsl!(shader, "row_sum{row} += total(a{row});");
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

    /// Hands one quad of sums to `finish`, if it lies inside the problem.
    fn finish(self, row: &str, quad: &str, sums: &str, row_sum: &str) -> String {
        let sums = if self.has_row_sums() { &format!("corrected({sums}, {row_sum}, {quad})") } else { sums };
        let [rows, quads] = self.reach();
        let limits = [(row, rows, self.problem.rows), (quad, quads, self.problem.quads)];
        let checks = limits.iter().filter(|(_, reach, limit)| reach > limit);
        let checks: Vec<String> =
            checks.map(|&(index, _, limit)| format!("{index} < {}", size(limit))).collect();
        let call = format!("finish({row}, {quad}, {sums});");
        if checks.is_empty() { call } else { format!("if {} {{ {call} }}", checks.join(" && ")) }
    }

    /// Stores every sum, given `own_row` and `own_quad` at the thread's first.
    fn store_unrolled(self, shader: &mut Shader) {
        let Schedule { rows, quads, team: [down, across], .. } = self.schedule;
        for (row, quad) in (0..rows).flat_map(|row| (0..quads).map(move |quad| (row, quad))) {
            shader.lines(&self.finish(
                &plus("own_row", row * down),
                &plus("own_quad", quad * across),
                &format!("sum{row}_{quad}"),
                &format!("row_sum{row}"),
            ));
        }
    }

    /// As [`Self::store_unrolled`], with one copy of the epilogue. A software adapter expands every
    /// load and store lane by lane, so the copies would be most of what it compiles. It does the same
    /// to an array with a variable index, so each turn selects its sums.
    fn store_in_loop(self, shader: &mut Shader) {
        let Schedule { rows, quads, team: [down, across], .. } = self.schedule;
        let chosen = |index: &str, count: usize, name: &dyn Fn(usize) -> String| {
            (1..count)
                .fold(name(0), |others, own| format!("select({others}, {}, {index} == {own}u)", name(own)))
        };
        wgsl!(
            shader,
            "for (var y = 0u; y < {}; y++) {{\nlet row = own_row + {};",
            loop_bound(rows),
            times("y", down)
        );
        if self.has_row_sums() {
            wgsl!(shader, "let row_sum = {};", chosen("y", rows, &|row| format!("row_sum{row}")));
        }
        (0..quads).for_each(|quad| {
            wgsl!(shader, "let sums{quad} = {};", chosen("y", rows, &|row| format!("sum{row}_{quad}")))
        });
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
            chosen("x", quads, &|quad| format!("sums{quad}")),
            self.finish("row", "quad", "sums", "row_sum")
        );
        shader.loop_turns += rows * (quads + 2) + 1;
    }
}
