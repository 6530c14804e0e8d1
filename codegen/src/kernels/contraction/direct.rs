//! These schedules load straight from storage, which suits software adapters. On those, a load costs many
//! times as much as a multiply-add, and workgroup memory is no faster than any other memory.
//!
//! A thread's rows are interleaved with its neighbours', so that neighbours touch neighbouring memory. Its
//! sums are separate variables, which drivers keep in registers.

use super::{Problem, Schedule, Sharing, Stored, Tile};
use crate::kernels::arithmetic::{clamped, plus, times};
use crate::kernels::shader::{Shader, wgsl};
use crate::kernels::template::loop_bound;

pub(super) fn write(shader: &mut Shader, tile: Tile) {
    let Tile { problem, schedule, .. } = tile;
    let Problem { taps, depth, .. } = problem;
    let [down, across] = schedule.team;
    let [row_reach, quad_reach] = tile.reach();

    problem.arithmetic.write_accumulate(shader);
    write_readers(shader, tile);
    tile.open(shader);
    declare_sums(shader, tile);
    // The team is one line, so that the driver can see that all its threads read the other operand alike.
    let (own_row, own_quad) = if across == 1 { (" + thread", "") } else { ("", " + thread") };
    wgsl!(
        shader,
        "let own_row = first_row{own_row};
        let own_quad = first_quad{own_quad};

        for (var tap = 0u; tap < {}; tap++) {{",
        loop_bound(taps)
    );
    for row in 0..schedule.rows {
        wgsl!(
            shader,
            "let place{row} = locate({}, tap);",
            clamped(&plus("own_row", row * down), row_reach, problem.rows)
        );
    }
    wgsl!(
        shader,
        "for (var quad = 0u; quad < {}; quad++) {{\nlet k = {} + quad * 4u;",
        tile.end_of_terms(depth),
        tile.first_k("tap")
    );
    for row in 0..schedule.rows {
        wgsl!(shader, "let a{row} = read_left(place{row}, quad);");
    }

    if schedule.sharing == Sharing::Subgroup {
        accumulate_by_broadcasts(shader, tile);
    } else {
        accumulate(shader, tile, |shader, quad| {
            load_terms(shader, tile, "b", &plus("own_quad", quad * across), quad_reach);
        });
    }
    shader.lines("}\n}\n");
    shader.loop_turns += taps * (depth + 2) + 1;
    store_sums(shader, tile);
}

/// Writes `read_left` and `read_right`, which load a quad and convert it at once.
fn write_readers(shader: &mut Shader, tile: Tile) {
    let loaders = tile.loaders;
    let ty = tile.factors();
    let mut terms = loaders.left.as_floats(&format!("load_left(place, {})", tile.left_quad("quad")));
    if loaders.is_padded {
        terms = format!("select({terms}, {ty}(), place == PADDING)");
    }
    wgsl!(shader, "\nfn read_left(place: u32, quad: u32) -> {ty} {{ return {terms}; }}");
    if loaders.right != Stored::Blocks {
        let quad = loaders.right.as_floats("load_right(k, quad)");
        wgsl!(shader, "fn read_right(k: u32, quad: u32) -> {ty} {{ return {quad}; }}");
    }
}

/// Declares `sum{row}_{quad}` for each of the thread's quads, and for integers `row_sum{row}` too.
fn declare_sums(shader: &mut Shader, tile: Tile) {
    for row in 0..tile.schedule.rows {
        let mut sums = Vec::new();
        for quad in 0..tile.schedule.quads {
            sums.push(format!("var sum{row}_{quad} = {}();", tile.problem.arithmetic.sums()));
        }
        shader.lines(&sums.join(" "));
        if tile.has_row_sums() {
            wgsl!(shader, "var row_sum{row} = 0;");
        }
    }
}

/// Adds four terms to every sum. Row `r`'s terms are in `a{r}`, and `right` declares `b0` to `b3`, which are
/// the terms of one of the thread's quads.
fn accumulate(shader: &mut Shader, tile: Tile, right: impl Fn(&mut Shader, usize)) {
    if tile.has_row_sums() {
        for row in 0..tile.schedule.rows {
            wgsl!(shader, "row_sum{row} += dot(totals(a{row}), vec4i(1));");
        }
    }
    for quad in 0..tile.schedule.quads {
        shader.lines("{");
        right(shader, quad);
        for row in 0..tile.schedule.rows {
            wgsl!(shader, "sum{row}_{quad} = accumulate(sum{row}_{quad}, a{row}, b0, b1, b2, b3);");
        }
        shader.lines("}");
    }
}

/// Adds four terms to every sum. Each lane loads different quads of weights, and broadcasts them to the
/// others.
fn accumulate_by_broadcasts(shader: &mut Shader, tile: Tile) {
    let schedule = tile.schedule;
    let lanes = schedule.threads();
    let [_, quad_reach] = tile.reach();
    // With fewer quads than lanes, the spare lanes reach past the tile.
    let reach = quad_reach + lanes.saturating_sub(schedule.quads);
    for round in 0..schedule.quads.div_ceil(lanes) {
        let quad = plus("own_quad + thread", round * lanes);
        load_terms(shader, tile, &format!("held{round}_"), &quad, reach);
    }
    accumulate(shader, tile, |shader, quad| {
        for term in 0..4 {
            wgsl!(shader, "let b{term} = subgroupBroadcast(held{}_{term}, {}u);", quad / lanes, quad % lanes);
        }
    });
}

/// Declares `{name}0` to `{name}3`, the weights of terms `k` to `k + 3`. `quad` is below `reach`, which may be past the
/// last quad.
fn load_terms(shader: &mut Shader, tile: Tile, name: &str, quad: &str, reach: usize) {
    let quad = clamped(quad, reach, tile.problem.quads);
    let is_in_blocks = tile.loaders.right == Stored::Blocks;
    if is_in_blocks {
        wgsl!(shader, "let {name}terms = unpack_terms(load_right(k, {quad}));");
    }
    for term in 0..4 {
        if is_in_blocks {
            wgsl!(shader, "let {name}{term} = {name}terms[{term}];");
        } else {
            wgsl!(shader, "let {name}{term} = read_right({}, {quad});", plus("k", term));
        }
    }
}

/// Stores every sum, in a loop with one copy of the epilogue.
///
/// A software adapter expands every load and store lane by lane, so many copies would be most of what it
/// compiles. It also expands an array that has a variable index, so the loop picks its sums with
/// `select`.
fn store_sums(shader: &mut Shader, tile: Tile) {
    let Schedule { rows, quads, team: [down, across], .. } = tile.schedule;
    wgsl!(
        shader,
        "for (var y = 0u; y < {}; y++) {{\nlet row = own_row + {};",
        loop_bound(rows),
        times("y", down)
    );
    if tile.has_row_sums() {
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
        tile.finish("row", "quad", "sums", "row_sum")
    );
    shader.loop_turns += rows * (quads + 2) + 1;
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
