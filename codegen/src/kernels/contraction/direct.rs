//! Schedules that load straight from storage, for software adapters. There a load costs many times
//! a multiply-add, and workgroup memory is no faster than any other.

use super::{Sharing, Tile};
use crate::kernels::arithmetic::{clamped, plus, times};
use crate::kernels::shader::{Shader, wgsl};
use crate::kernels::template::loop_bound;

pub(super) fn write(shader: &mut Shader, tile: Tile) {
    let Tile { problem, schedule } = tile;
    let (taps, depth, lanes) = (problem.taps, problem.depth, schedule.threads());
    let [row_reach, quad_reach] = tile.reach();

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
        "for (var quad = 0u; quad < {}; quad++) {{\nlet k = ({} + quad) * 4u;",
        tile.end_of_terms(depth),
        times("tap", depth)
    );
    for row in 0..schedule.rows {
        wgsl!(shader, "let a{row} = load_left(place{row}, quad);");
    }

    let load = |term: usize, quad: &str, reach: usize| {
        format!("load_right({}, {})", plus("k", term), clamped(quad, reach, problem.quads))
    };
    if schedule.sharing == Sharing::Subgroup {
        // With fewer quads than lanes, the spare lanes reach past the tile.
        let reach = quad_reach + lanes.saturating_sub(schedule.quads);
        for (round, term) in
            (0..schedule.quads.div_ceil(lanes)).flat_map(|round| (0..4).map(move |term| (round, term)))
        {
            wgsl!(
                shader,
                "let held{round}_{term} = {};",
                load(term, &plus("own_quad + thread", round * lanes), reach)
            );
        }
        tile.accumulate(shader, |term, quad| {
            format!("subgroupBroadcast(held{}_{term}, {}u)", quad / lanes, quad % lanes)
        });
    } else {
        tile.accumulate(shader, |term, quad| load(term, &plus("own_quad", quad), quad_reach));
    }
    shader.lines("}\n}\n");
    shader.loop_turns += taps * (depth + 2) + 1;
    tile.store_in_loop(shader);
}
