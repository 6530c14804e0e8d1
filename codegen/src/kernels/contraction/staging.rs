//! On a GPU both operands go through workgroup memory, a stage at a time. A stage is a few quads of terms
//! under one tap. This module writes the loop over the stages, which all schedules for GPUs share:
//!
//! ```text
//! load and store the first stage
//! for each stage {
//!     load the next stage into registers
//!     barrier;  multiply this stage;  barrier
//!     store the next stage
//! }
//! ```
//!
//! The loads are then in flight during the products. They are stored in the same turn of the loop, because a
//! driver moves a load down to the block that uses it.
//!
//! Neighbouring threads load neighbouring quads. A thread keeps its column of each operand's stage, so all its
//! addresses move by the same amount from one stage to the next. It loads the left operand four rows at a
//! time, so that a schedule can transpose those in registers.

use super::{Stored, Tile};
use crate::kernels::arithmetic::{clamped, plus, times};
use crate::kernels::shader::{Shader, wgsl};
use crate::kernels::template::size;

/// One operand's stage, and how a workgroup's threads share it. A line is some rows of the left operand, or
/// some terms of the right.
#[derive(Clone, Copy)]
struct Share {
    lines: usize,
    /// The rows or terms in a line. A thread loads the same quad of each.
    together: usize,
    /// The quads in a line.
    width: usize,
    threads: usize,
}

impl Share {
    /// The lines that the workgroup loads at once.
    fn lines_at_once(self) -> usize {
        self.threads / self.width
    }

    /// How many lines each thread loads from.
    fn rounds(self) -> usize {
        self.lines.div_ceil(self.lines_at_once())
    }

    /// An expression for a thread's line in one round.
    fn line(self, round: usize) -> String {
        let first = format!("thread / {}u", self.width);
        if round == 0 { first } else { format!("{first} + {}u", round * self.lines_at_once()) }
    }

    /// An expression for one row or term of that line.
    fn member(self, round: usize, index: usize) -> String {
        let first = round * self.lines_at_once() * self.together;
        plus(&times(&format!("thread / {}u", self.width), self.together), first + index)
    }

    fn column(self) -> String {
        format!("thread % {}u", self.width)
    }

    /// Code that runs `statements` if the thread has a line in this round. Loads need this guard too, or a
    /// driver would move them into the guard of their store.
    fn guarded(self, round: usize, statements: &str) -> String {
        let lines = self.lines_at_once().min(self.lines - round * self.lines_at_once());
        let busy = lines * self.width;
        if busy == self.threads {
            statements.into()
        } else {
            format!("if thread < {busy}u {{\n{statements}\n}}")
        }
    }
}

/// The stages of one tile.
#[derive(Clone, Copy)]
pub(super) struct Staging {
    tile: Tile,
    /// The quads of terms in a stage.
    depth: usize,
    left: Share,
    right: Share,
}

impl Staging {
    /// A thread loads `terms_together` terms of the right operand at a time, which is 1 or 4. It is 4 for a matrix
    /// in blocks.
    pub(super) fn new(tile: Tile, depth: usize, terms_together: usize) -> Self {
        let threads = tile.schedule.threads();
        let left = Share { lines: tile.schedule.tile_rows() / 4, together: 4, width: depth, threads };
        let right = Share {
            lines: 4 * depth / terms_together,
            together: terms_together,
            width: tile.schedule.tile_quads(),
            threads,
        };
        Self { tile, depth, left, right }
    }

    /// How many calls of `load_right` a line takes.
    fn right_loads(self) -> usize {
        if self.tile.loaders.right == Stored::Blocks { 1 } else { self.right.together }
    }

    /// The quads of terms that a tap's stages cover. The last stage may reach past the tap's last term.
    fn covered(self) -> usize {
        self.tile.problem.depth.next_multiple_of(self.depth)
    }

    /// Writes the functions that move a stage. They call the schedule's `stage_left` and `stage_right`, each
    /// with a line, a quad, and an array of that quad's values in the line. Coordinates are within the stage.
    pub(super) fn write_functions(self, shader: &mut Shader) {
        let loaders = self.tile.loaders;
        wgsl!(
            shader,
            "
            // Where a thread's rows of the left operand are, under the current tap.
            var<private> places: array<u32, {rows}>;

            struct Loaded {{ left: array<{}, {rows}>, right: array<{}, {}> }}",
            loaders.left.ty(),
            loaders.right.ty(),
            self.right_loads() * self.right.rounds(),
            rows = 4 * self.left.rounds(),
        );
        self.write_locate_rows(shader);
        self.write_load_stage(shader);
        self.write_store_stage(shader);
    }

    fn write_locate_rows(self, shader: &mut Shader) {
        shader.lines("\nfn locate_rows(thread: u32, first_row: u32, tap: u32) {");
        for index in 0..4 * self.left.rounds() {
            let row = format!("first_row + {}", self.left.member(index / 4, index % 4));
            let row = clamped(&row, self.tile.reach()[0], self.tile.problem.rows);
            wgsl!(shader, "places[{index}] = locate({row}, tap);");
        }
        shader.lines("}");
    }

    /// Writes `load_stage`. `start` counts the quads of terms before the stage, under its tap.
    fn write_load_stage(self, shader: &mut Shader) {
        let Self { tile, left, right, .. } = self;
        let problem = tile.problem;
        let term = clamped(&format!("start + {}", left.column()), self.covered(), problem.depth);
        let quad = clamped(&format!("first_quad + {}", right.column()), tile.reach()[1], problem.quads);
        wgsl!(
            shader,
            "
            fn load_stage(thread: u32, first_quad: u32, tap: u32, start: u32) -> Loaded {{
                let term = {};
                let quad = {quad};
                let first_k = {};
                var loaded: Loaded;",
            tile.left_quad(&term),
            tile.first_k("tap"),
        );
        for round in 0..left.rounds() {
            let mut loads = Vec::new();
            for index in 4 * round..4 * (round + 1) {
                loads.push(format!("loaded.left[{index}] = load_left(places[{index}], term);"));
            }
            shader.lines(&left.guarded(round, &loads.join("\n")));
        }
        // A load of blocks also brings so many terms after its own.
        let further = right.together - self.right_loads();
        for round in 0..right.rounds() {
            let mut loads = Vec::new();
            for term in 0..self.right_loads() {
                let k = format!("start * 4u + {}", right.member(round, term));
                let k = clamped(&k, 4 * self.covered() - further, 4 * problem.depth - further);
                let index = self.right_loads() * round + term;
                loads.push(format!("loaded.right[{index}] = load_right(first_k + {k}, quad);"));
            }
            shader.lines(&right.guarded(round, &loads.join("\n")));
        }
        shader.lines("return loaded;\n}");
    }

    fn write_store_stage(self, shader: &mut Shader) {
        let Self { tile, left, right, .. } = self;
        let loaders = tile.loaders;
        let to_halves = tile.schedule.takes_halves();
        shader.lines("\nfn store_stage(thread: u32, start: u32, loaded: Loaded) {");
        for round in 0..left.rounds() {
            let mut store = format!("stage_left({}, {}, array(\n", left.line(round), left.column());
            for index in 4 * round..4 * (round + 1) {
                store += &format!("{},\n", self.left_terms(index));
            }
            store += "));";
            shader.lines(&left.guarded(round, &store));
        }
        for round in 0..right.rounds() {
            let mut store = String::new();
            let mut terms = Vec::new();
            if loaders.right == Stored::Blocks {
                store = format!("let terms{round} = unpack_terms(loaded.right[{round}]);\n");
                terms.extend((0..4).map(|term| format!("{}(terms{round}[{term}])", tile.factors())));
            } else {
                for index in right.together * round..right.together * (round + 1) {
                    terms.push(loaders.right.converted(&format!("loaded.right[{index}]"), to_halves));
                }
            }
            store += &format!(
                "stage_right({}, {}, array({}));",
                right.line(round),
                right.column(),
                terms.join(", ")
            );
            shader.lines(&right.guarded(round, &store));
        }
        shader.lines("}");
    }

    /// An expression for one of the left operand's loaded quads, as the schedule multiplies it.
    fn left_terms(self, index: usize) -> String {
        let Tile { problem, loaders, schedule } = self.tile;
        let mut zero_if = Vec::new();
        if loaders.is_padded {
            zero_if.push(format!("places[{index}] == PADDING"));
        }
        if self.covered() > problem.depth {
            zero_if.push(format!("start + {} >= {}", self.left.column(), size(problem.depth)));
        }
        let mut stored = format!("loaded.left[{index}]");
        if !zero_if.is_empty() {
            stored = format!("select({stored}, {}(), {})", loaders.left.ty(), zero_if.join(" || "));
        }
        loaders.left.converted(&stored, schedule.takes_halves())
    }

    /// Writes the loop over the stages. `multiply` writes the products of the stage in workgroup memory.
    pub(super) fn write_loop(self, shader: &mut Shader, multiply: impl FnOnce(&mut Shader)) {
        let taps = self.tile.problem.taps;
        let depth = self.depth;
        shader.lines(
            "
            locate_rows(thread, first_row, 0u);
            store_stage(thread, 0u, load_stage(thread, first_quad, 0u, 0u));",
        );
        if taps > 1 {
            shader.lines("var tap = 0u;\nvar start = 0u;");
        }
        let end = self.tile.end_of_terms(taps * self.covered());
        wgsl!(shader, "for (var done = 0u; done < {end}; done += {depth}u) {{");
        // The last turn has no next stage, and loads an earlier one again.
        let tap = if taps > 1 {
            wgsl!(
                shader,
                "start += {depth}u;
                if start == {} {{
                    start = 0u;
                    tap = min(tap + 1u, {});
                    locate_rows(thread, first_row, tap);
                }}",
                size(self.covered()),
                size(taps - 1),
            );
            "tap"
        } else {
            wgsl!(shader, "let start = min({}, {});", plus("done", depth), size(self.covered() - depth));
            "0u"
        };
        wgsl!(shader, "let next = load_stage(thread, first_quad, {tap}, start);\nworkgroupBarrier();");
        multiply(shader);
        shader.lines("workgroupBarrier();\nstore_stage(thread, start, next);\n}\n");
        shader.loop_turns += taps * self.covered() / depth + 1;
    }
}
