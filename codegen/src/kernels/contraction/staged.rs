//! These schedules stage both operands in workgroup memory, which suits a GPU. Neighbouring threads load
//! neighbouring quads, and each loaded value is used by a whole row or column of the team.

use super::Tile;
use crate::kernels::arithmetic::{clamped, plus, quotient, remainder};
use crate::kernels::shader::{Shader, wgsl};
use crate::kernels::template::loop_bound;

/// `stage` is how many quads of terms are staged at a time.
pub(super) fn write(shader: &mut Shader, tile: Tile, stage: usize) {
    let Tile { problem, schedule } = tile;
    let [down, across] = schedule.team;
    let tile_quads = schedule.tile_quads();
    // An odd distance between rows spreads them over the memory's banks.
    let pitch = stage | 1;

    write_fetches(shader, tile, stage);
    wgsl!(
        shader,
        "
        var<workgroup> left_tile: array<{}, {}>;
        var<workgroup> right_tile: array<{}, {}>;

        fn stage_left(first_row: u32, first_term: u32, slot: u32) {{
            left_tile[slot / {stage}u * {pitch}u + slot % {stage}u] = fetch_left(first_row, first_term, slot);
        }}

        fn stage_right(first_quad: u32, first_term: u32, slot: u32) {{
            right_tile[slot] = fetch_right(first_quad, first_term, slot);
        }}",
        problem.arithmetic.terms(),
        schedule.tile_rows() * pitch,
        problem.arithmetic.weights(),
        stage * 4 * tile_quads,
    );

    tile.open(shader);
    tile.declare_sums(shader);
    // A literal zero tells the driver that all threads read one address.
    let team_row = if down == 1 { "0u".into() } else { quotient("thread", across) };
    wgsl!(shader, "let down = {team_row};\nlet across = {};", remainder("thread", across));
    let stages = stage_all(shader, tile, stage);
    wgsl!(shader, "for (var term = 0u; term < {}; term++) {{", loop_bound(stage));
    for row in 0..schedule.rows {
        let slot = plus(&format!("down * {pitch}u + term"), row * down * pitch);
        wgsl!(shader, "let a{row} = left_tile[{slot}];");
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
    shader.loop_turns += stages * (stage + 2) + 1;
    tile.store_unrolled(shader);
}

/// Writes `fetch_left` and `fetch_right`, which give a stage's quads in row-major order, by their `slot`.
pub(super) fn write_fetches(shader: &mut Shader, tile: Tile, stage: usize) {
    let Tile { problem, schedule } = tile;
    let [row_reach, quad_reach] = tile.reach();
    let depth = problem.depth;
    let terms = problem.arithmetic.terms();
    let total = problem.taps * depth;
    // The last stage may reach past the last term, and the left operand is zero there.
    let staged = total.next_multiple_of(stage);
    let left_value =
        if staged == total { "value".into() } else { format!("select({terms}(), value, term == inside)") };
    wgsl!(
        shader,
        "
        fn fetch_left(first_row: u32, first_term: u32, slot: u32) -> {terms} {{
            let row = first_row + slot / {stage}u;
            let term = first_term + slot % {stage}u;
            let inside = {};
            let value = load_left(locate({}, {}), {});
            return {};
        }}

        fn fetch_right(first_quad: u32, first_term: u32, slot: u32) -> {} {{
            let k = first_term * 4u + {};
            let quad = first_quad + {};
            return load_right({}, {});
        }}",
        clamped("term", staged, total),
        clamped("row", row_reach, problem.rows),
        quotient("inside", depth),
        remainder("inside", depth),
        left_value,
        problem.arithmetic.weights(),
        quotient("slot", schedule.tile_quads()),
        remainder("slot", schedule.tile_quads()),
        clamped("k", staged * 4, total * 4),
        clamped("quad", quad_reach, problem.quads),
    );
}

/// Opens the loop over the stages, and calls `stage_left` and `stage_right` for every slot. Returns
/// how many stages there are.
pub(super) fn stage_all(shader: &mut Shader, tile: Tile, stage: usize) -> usize {
    let Tile { problem, schedule } = tile;
    let threads = schedule.threads();
    let total = problem.taps * problem.depth;
    wgsl!(
        shader,
        "\nfor (var first_term = 0u; first_term < {}; first_term += {stage}u) {{",
        tile.end_of_terms(total)
    );
    let operands = [
        ("left", "first_row", schedule.tile_rows() * stage),
        ("right", "first_quad", 4 * schedule.tile_quads() * stage),
    ];
    for (side, first, slots) in operands {
        for start in (0..slots).step_by(threads) {
            let call = format!("stage_{side}({first}, first_term, {});", plus("thread", start));
            if start + threads > slots {
                wgsl!(shader, "if thread < {}u {{ {call} }}", slots - start);
            } else {
                shader.lines(&call);
            }
        }
    }
    shader.lines("workgroupBarrier();");
    total.div_ceil(stage)
}
