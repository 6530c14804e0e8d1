//! These schedules load straight from storage, which suits software adapters. On those, a load costs many
//! times as much as a multiply-add, and workgroup memory is no faster than any other memory.

use super::{Problem, Sharing, Tile};
use crate::kernels::arithmetic::{clamped, plus};
use crate::kernels::shader::{Shader, wgsl};
use crate::kernels::template::loop_bound;

pub(super) fn write(shader: &mut Shader, tile: Tile) {
    let Tile { problem, schedule, .. } = tile;
    let Problem { taps, depth, .. } = problem;
    let lanes = schedule.threads();
    let [row_reach, quad_reach] = tile.reach();

    write_readers(shader, tile);
    tile.open(shader);
    tile.declare_sums(shader);
    wgsl!(
        shader,
        "let own_row = first_row + thread;
        let own_quad = first_quad;

        for (var tap = 0u; tap < {}; tap++) {{",
        loop_bound(taps)
    );
    for row in 0..schedule.rows {
        wgsl!(
            shader,
            "let place{row} = locate({}, tap);",
            clamped(&plus("own_row", row * lanes), row_reach, problem.rows)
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
        tile.accumulate(shader, "sum", |term, quad| load_right(problem, term, &plus("own_quad", quad), quad_reach));
    }
    shader.lines("}\n}\n");
    shader.loop_turns += taps * (depth + 2) + 1;
    tile.store_in_loop(shader);
}

/// Writes `read_left` and `read_right`, which load a quad and convert it at once.
fn write_readers(shader: &mut Shader, tile: Tile) {
    let loaders = tile.loaders;
    let ty = tile.factors();
    let place = if loaders.is_padded { "select(place, 0u, place == PADDING)" } else { "place" };
    let mut terms = loaders.left.as_floats(&format!("load_left({place}, {})", tile.left_quad("quad")));
    if loaders.is_padded {
        terms = format!("select({terms}, {ty}(), place == PADDING)");
    }
    wgsl!(
        shader,
        "
        fn read_left(place: u32, quad: u32) -> {ty} {{ return {terms}; }}
        fn read_right(k: u32, quad: u32) -> {ty} {{ return {}; }}",
        loaders.right.as_floats("load_right(k, quad)")
    );
}

/// Adds four terms to every sum. Each lane loads different quads of weights, and broadcasts them to the
/// others.
fn accumulate_by_broadcasts(shader: &mut Shader, tile: Tile) {
    let Tile { problem, schedule, .. } = tile;
    let lanes = schedule.threads();
    let [_, quad_reach] = tile.reach();
    // With fewer quads than lanes, the spare lanes reach past the tile.
    let reach = quad_reach + lanes.saturating_sub(schedule.quads);
    for round in 0..schedule.quads.div_ceil(lanes) {
        let quad = plus("own_quad + thread", round * lanes);
        for term in 0..4 {
            wgsl!(shader, "let held{round}_{term} = {};", load_right(problem, term, &quad, reach));
        }
    }
    tile.accumulate(shader, "sum", |term, quad| {
        format!("subgroupBroadcast(held{}_{term}, {}u)", quad / lanes, quad % lanes)
    });
}

/// A call that loads the weights of term `k + term`. `quad` is below `reach`, which may be past the last
/// quad.
fn load_right(problem: Problem, term: usize, quad: &str, reach: usize) -> String {
    format!("read_right({}, {})", plus("k", term), clamped(quad, reach, problem.quads))
}
