//! In these schedules each thread keeps a tile of sums in registers, and reads both operands from workgroup
//! memory. Each value that it reads is used by a whole row or column of its sums.
//!
//! A stage is unrolled, and the operands are nested arrays. In every read one index is the thread's own and
//! the others are constants. WebGPU clamps each index by itself, so a driver clamps the thread's index once,
//! outside the loop, and folds the constants into its instructions.

use super::staging::Staging;
use super::{Sharing, Tile};
use crate::kernels::shader::{Shader, wgsl};

/// `depth` is how many quads of terms are staged at a time.
pub(super) fn write(shader: &mut Shader, tile: Tile, depth: usize) {
    let schedule = tile.schedule;
    let staging = Staging::new(tile, depth);
    declare_workgroup_memory(shader, tile, depth);
    staging.write_functions(shader);

    tile.open(shader);
    tile.declare_sums(shader);
    wgsl!(shader, "let down = thread / {0}u;\nlet across = thread % {0}u;", schedule.team[1]);
    staging.write_loop(shader, |shader| match schedule.sharing {
        Sharing::Halves { .. } => multiply_halves(shader, tile, depth),
        _ => multiply(shader, tile, depth, "sum"),
    });
    shader.lines("let own_row = first_row + down;\nlet own_quad = first_quad + across;");
    tile.store_unrolled(shader);
}

fn declare_workgroup_memory(shader: &mut Shader, tile: Tile, depth: usize) {
    let schedule = tile.schedule;
    let [down, across] = schedule.team;
    let quad = tile.factors();
    wgsl!(
        shader,
        "
        var<workgroup> left_tile: array<array<array<{quad}, {}>, {down}>, {}>;
        var<workgroup> right_tile: array<array<array<{quad}, {across}>, {}>, {}>;

        fn stage_left(row: u32, quad: u32, terms: {quad}) {{
            left_tile[row / {down}u][row % {down}u][quad] = terms;
        }}

        fn stage_right(term: u32, quad: u32, columns: {quad}) {{
            right_tile[term][quad / {across}u][quad % {across}u] = columns;
        }}",
        pitch(depth, schedule.takes_halves()),
        schedule.rows,
        schedule.quads,
        4 * depth,
    );
}

/// The length for a row of `quads` in workgroup memory. It is an odd multiple of 16 bytes, which keeps wide
/// reads aligned and spreads neighbouring rows over the memory's banks.
pub(crate) fn pitch(quads: usize, is_half: bool) -> usize {
    if is_half { 2 * (quads.div_ceil(2) | 1) } else { quads | 1 }
}

/// Adds the stage's products to the variables that are named after `sums`.
fn multiply(shader: &mut Shader, tile: Tile, depth: usize, sums: &str) {
    for step in 0..depth {
        shader.lines("{");
        for row in 0..tile.schedule.rows {
            wgsl!(shader, "let a{row} = left_tile[{row}][down][{step}];");
        }
        tile.accumulate(shader, sums, |term, quad| format!("right_tile[{}][{quad}][across]", 4 * step + term));
        shader.lines("}");
    }
}

/// Sums the stage's products in f16, and then adds that run to the f32 sums.
fn multiply_halves(shader: &mut Shader, tile: Tile, depth: usize) {
    tile.each_sum(shader, |sum| format!("var run{sum} = vec4h();"));
    multiply(shader, tile, depth, "run");
    tile.each_sum(shader, |sum| format!("sum{sum} += vec4f(run{sum});"));
}
