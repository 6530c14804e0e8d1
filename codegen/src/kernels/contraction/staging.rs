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
//! addresses move by the same amount from one stage to the next.

use super::Tile;
use crate::kernels::arithmetic::{clamped, plus};
use crate::kernels::shader::{Shader, wgsl};
use crate::kernels::template::size;

/// One operand's stage, which is a matrix of quads, and how a workgroup's threads share it.
#[derive(Clone, Copy)]
struct Share {
    lines: usize,
    /// The quads in a line.
    width: usize,
    threads: usize,
}

impl Share {
    /// The lines that the workgroup loads at once.
    fn lines_at_once(self) -> usize {
        self.threads / self.width
    }

    /// How many quads each thread loads.
    fn rounds(self) -> usize {
        self.lines.div_ceil(self.lines_at_once())
    }

    /// One past the last line that a thread loads, which may be outside the stage.
    fn reach(self) -> usize {
        (self.rounds() - 1) * self.lines_at_once() + self.threads.div_ceil(self.width)
    }

    /// An expression for a thread's line in one round.
    fn line(self, round: usize) -> String {
        let first = format!("thread / {}u", self.width);
        if round == 0 { first } else { format!("{first} + {}u", round * self.lines_at_once()) }
    }

    fn column(self) -> String {
        format!("thread % {}u", self.width)
    }

    /// A statement that runs `store` if the thread has a quad in this round.
    fn guarded(self, round: usize, store: &str) -> String {
        let lines = self.lines_at_once().min(self.lines - round * self.lines_at_once());
        let busy = lines * self.width;
        if busy == self.threads { store.into() } else { format!("if thread < {busy}u {{ {store} }}") }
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
    pub(super) fn new(tile: Tile, depth: usize) -> Self {
        let threads = tile.schedule.threads();
        let left = Share { lines: tile.schedule.tile_rows(), width: depth, threads };
        let right = Share { lines: 4 * depth, width: tile.schedule.tile_quads(), threads };
        Self { tile, depth, left, right }
    }

    /// The quads of terms that a tap's stages cover. The last stage may reach past the tap's last term.
    fn covered(self) -> usize {
        self.tile.problem.depth.next_multiple_of(self.depth)
    }

    /// Writes the functions that move a stage. They call the schedule's `stage_left(row, quad, terms)` and
    /// `stage_right(term, quad, columns)`, whose coordinates are within the stage.
    pub(super) fn write_functions(self, shader: &mut Shader) {
        let loaders = self.tile.loaders;
        wgsl!(
            shader,
            "
            // Where a thread's rows of the left operand are, under the current tap.
            var<private> places: array<u32, {rounds}>;

            struct Loaded {{ left: array<{}, {rounds}>, right: array<{}, {}> }}",
            loaders.left.ty(),
            loaders.right.ty(),
            self.right.rounds(),
            rounds = self.left.rounds(),
        );
        self.write_locate_rows(shader);
        self.write_load_stage(shader);
        self.write_store_stage(shader);
    }

    fn write_locate_rows(self, shader: &mut Shader) {
        let reach = self.tile.reach()[0] - self.left.lines + self.left.reach();
        shader.lines("\nfn locate_rows(thread: u32, first_row: u32, tap: u32) {");
        for round in 0..self.left.rounds() {
            let row = clamped(&format!("first_row + {}", self.left.line(round)), reach, self.tile.problem.rows);
            wgsl!(shader, "places[{round}] = locate({row}, tap);");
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
            let mut place = format!("places[{round}]");
            if tile.loaders.is_padded {
                place = format!("select({place}, 0u, {place} == PADDING)");
            }
            wgsl!(shader, "loaded.left[{round}] = load_left({place}, term);");
        }
        let reach = 4 * self.covered() - right.lines + right.reach();
        for round in 0..right.rounds() {
            let k = clamped(&format!("start * 4u + {}", right.line(round)), reach, 4 * problem.depth);
            wgsl!(shader, "loaded.right[{round}] = load_right(first_k + {k}, quad);");
        }
        shader.lines("return loaded;\n}");
    }

    fn write_store_stage(self, shader: &mut Shader) {
        let Self { tile, left, right, .. } = self;
        let loaders = tile.loaders;
        let to_halves = tile.schedule.takes_halves();
        shader.lines("\nfn store_stage(thread: u32, start: u32, loaded: Loaded) {");
        for round in 0..left.rounds() {
            let mut zero_if = Vec::new();
            if loaders.is_padded {
                zero_if.push(format!("places[{round}] == PADDING"));
            }
            if self.covered() > tile.problem.depth {
                zero_if.push(format!("start + {} >= {}", left.column(), size(tile.problem.depth)));
            }
            let mut stored = format!("loaded.left[{round}]");
            if !zero_if.is_empty() {
                stored = format!("select({stored}, {}(), {})", loaders.left.ty(), zero_if.join(" || "));
            }
            let terms = loaders.left.converted(&stored, to_halves);
            let store = format!("stage_left({}, {}, {terms});", left.line(round), left.column());
            shader.lines(&left.guarded(round, &store));
        }
        for round in 0..right.rounds() {
            let columns = loaders.right.converted(&format!("loaded.right[{round}]"), to_halves);
            let store = format!("stage_right({}, {}, {columns});", right.line(round), right.column());
            shader.lines(&right.guarded(round, &store));
        }
        shader.lines("}");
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
