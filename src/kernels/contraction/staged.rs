//! Schedules that stage both operands in workgroup memory, for hardware GPUs. Neighbouring threads
//! load neighbouring quads, and each loaded value is used by a whole row or column of the team.

use super::Tile;
use crate::kernels::arithmetic::{clamped, plus, quotient, remainder};
use crate::kernels::shader::{Shader, wgsl};

/// `stage` is how many quads of terms are staged at a time.
pub(super) fn write(shader: &mut Shader, tile: Tile, stage: usize) {
    let Tile { problem, schedule } = tile;
    let ([down, across], threads) = (schedule.team, schedule.threads());
    let (tile_rows, tile_quads) = (schedule.tile_rows(), schedule.tile_quads());
    let [row_reach, quad_reach] = tile.reach();
    let (depth, total) = (problem.depth, problem.taps * problem.depth);
    let staged = total.next_multiple_of(stage);
    // An odd distance between rows spreads them over the memory's banks.
    let pitch = stage | 1;
    let terms = problem.arithmetic.terms();

    wgsl!(
        shader,
        "
        var<workgroup> left_tile: array<{terms}, {}>;
        var<workgroup> right_tile: array<{terms}, {}>;

        fn stage_left(first_row: u32, first_term: u32, slot: u32) {{
            let row = first_row + slot / {stage}u;
            let term = first_term + slot % {stage}u;
            let inside = {};
            let value = load_left(locate({}, {}), {});
            left_tile[slot / {stage}u * {pitch}u + slot % {stage}u] = {};
        }}

        fn stage_right(first_quad: u32, first_term: u32, slot: u32) {{
            let k = first_term * 4u + {};
            let quad = first_quad + {};
            right_tile[slot] = load_right({}, {});
        }}",
        tile_rows * pitch,
        stage * 4 * tile_quads,
        clamped("term", staged, total),
        clamped("row", row_reach, problem.rows),
        quotient("inside", depth),
        remainder("inside", depth),
        if staged == total { "value".into() } else { format!("select({terms}(), value, term == inside)") },
        quotient("slot", tile_quads),
        remainder("slot", tile_quads),
        clamped("k", staged * 4, total * 4),
        clamped("quad", quad_reach, problem.quads),
    );

    tile.open(shader);
    // A literal zero tells the driver that all threads read one address.
    let team_row = if down == 1 { "0u".into() } else { quotient("thread", across) };
    wgsl!(
        shader,
        "let down = {team_row};
        let across = {};

        for (var first_term = 0u; first_term < {}; first_term += {stage}u) {{",
        remainder("thread", across),
        tile.end_of_terms(total),
    );
    for (side, first, slots) in
        [("left", "first_row", tile_rows * stage), ("right", "first_quad", stage * 4 * tile_quads)]
    {
        for start in (0..slots).step_by(threads) {
            let call = format!("stage_{side}({first}, first_term, {});", plus("thread", start));
            shader.lines(&if start + threads > slots {
                format!("if thread < {}u {{ {call} }}", slots - start)
            } else {
                call
            });
        }
    }
    wgsl!(shader, "workgroupBarrier();\nfor (var term = 0u; term < {stage}u; term++) {{");
    for row in 0..schedule.rows {
        wgsl!(
            shader,
            "let a{row} = left_tile[{}];",
            plus(&format!("down * {pitch}u + term"), row * down * pitch)
        );
    }
    wgsl!(shader, "let first = term * {}u + across;", 4 * tile_quads);
    tile.accumulate(shader, |term, quad| {
        format!("right_tile[{}]", plus("first", term * tile_quads + quad * across))
    });
    shader.lines(
        "}
        workgroupBarrier();
        }

        let own_row = first_row + down;
        let own_quad = first_quad + across;",
    );
    shader.loop_turns += staged / stage * (stage + 2) + 1;
    tile.store_unrolled(shader);
}
