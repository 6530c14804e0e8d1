//! This schedule uses wgpu's cooperative matrices, which run on a GPU's matrix units.
//!
//! Both operands are staged as f16, and sums are f32. The tile is cut into 2×2 parts, and a subgroup holds
//! the sums of one part. WGSL hides which thread holds which element of a matrix, so the sums reach the
//! epilogue through workgroup memory, one matrix of each part at a time.

use super::Tile;
use super::staging::Staging;
use crate::kernels::arithmetic::plus;
use crate::kernels::cooperative::{Matrices, PARTS};
use crate::kernels::shader::{Shader, wgsl};

/// The quads of terms that are staged at a time.
pub(super) const DEPTH: usize = 8;

/// The matrices of one part.
#[derive(Clone, Copy)]
struct Part {
    matrices: Matrices,
    /// How many lie down the part, across it, and along a stage's terms.
    down: usize,
    across: usize,
    steps: usize,
}

/// `side` is the side of one cooperative matrix.
pub(super) fn write(shader: &mut Shader, tile: Tile, side: usize) {
    let schedule = tile.schedule;
    let matrices = Matrices { side, lanes: schedule.threads() / PARTS };
    let part = Part {
        matrices,
        down: schedule.tile_rows() / 2 / side,
        across: 4 * schedule.tile_quads() / 2 / side,
        steps: 4 * DEPTH / side,
    };
    let staging = Staging::new(tile, DEPTH);
    matrices.prepare(shader);
    declare_workgroup_memory(shader, part);
    staging.write_functions(shader);

    tile.open(shader);
    matrices.take_part(shader);
    shader.lines("let down = part / 2u;\nlet across = part % 2u;");
    for y in 0..part.down {
        for x in 0..part.across {
            wgsl!(shader, "var sum{y}_{x} = {};", matrices.zeros());
        }
    }
    staging.write_loop(shader, |shader| multiply(shader, part));
    write_stores(shader, tile, part);
}

/// Each matrix has an array of its own in workgroup memory, in which its rows lie end to end.
fn declare_workgroup_memory(shader: &mut Shader, part: Part) {
    let Part { matrices, down, across, steps } = part;
    let side = matrices.side;
    let area = side * side;
    let side_quads = side / 4;
    wgsl!(
        shader,
        "
        var<workgroup> left_tile: array<array<array<array<f16, {area}>, {steps}>, {down}>, 2>;
        var<workgroup> right_tile: array<array<array<array<f16, {area}>, {across}>, {steps}>, 2>;
        var<workgroup> sums: array<array<f32, {area}>, {PARTS}>;

        fn stage_left(row: u32, quad: u32, terms: vec4h) {{
            let matrix = &left_tile[row / {}u][row / {side}u % {down}u][quad / {side_quads}u];
            {}
        }}

        fn stage_right(term: u32, quad: u32, columns: vec4h) {{
            let matrix = &right_tile[quad / {}u][term / {side}u][quad / {side_quads}u % {across}u];
            {}
        }}",
        down * side,
        matrices.store_quad("(*matrix)", "row", "quad", "terms"),
        across * side_quads,
        matrices.store_quad("(*matrix)", "term", "quad", "columns"),
    );
}

fn multiply(shader: &mut Shader, part: Part) {
    let matrices = part.matrices;
    for step in 0..part.steps {
        shader.lines("if has_part {");
        for x in 0..part.across {
            wgsl!(shader, "let b{x} = {};", matrices.right(&format!("right_tile[across][{step}][{x}]")));
        }
        for y in 0..part.down {
            wgsl!(shader, "let a{y} = {};", matrices.left(&format!("left_tile[down][{y}][{step}]")));
            for x in 0..part.across {
                wgsl!(shader, "sum{y}_{x} = coopMultiplyAdd(a{y}, b{x}, sum{y}_{x});");
            }
        }
        shader.lines("}");
    }
}

/// Hands the sums to `finish`. In each round the workgroup has one matrix of each part, and the threads take
/// those matrices' quads in order.
fn write_stores(shader: &mut Shader, tile: Tile, part: Part) {
    let side = part.matrices.side;
    let side_quads = side / 4;
    let matrix_quads = side * side_quads;
    let all_quads = PARTS * matrix_quads;
    let threads = tile.schedule.threads();
    for y in 0..part.down {
        for x in 0..part.across {
            wgsl!(shader, "if has_part {{ coopStoreT(sum{y}_{x}, &sums[part][0], {side}u); }}");
            shader.lines("workgroupBarrier();");
            for first in (0..all_quads).step_by(threads) {
                let guard = if first + threads > all_quads {
                    format!("if thread < {}u ", all_quads - first)
                } else {
                    String::new()
                };
                let row = format!("first_row + owner / 2u * {}u + at / {side}u", part.down * side);
                let quad = format!("first_quad + owner % 2u * {}u + at % {side}u / 4u", part.across * side_quads);
                let sums = "whole(vec4f(sums[owner][at], sums[owner][at + 1u], sums[owner][at + 2u], sums[owner][at + 3u]))";
                wgsl!(
                    shader,
                    "{guard}{{
                        let slot = {};
                        let owner = slot / {matrix_quads}u;
                        let at = slot % {matrix_quads}u * 4u;
                        {}
                    }}",
                    plus("thread", first),
                    tile.finish(&plus(&row, y * side), &plus(&quad, x * side_quads), sums, ""),
                );
            }
            shader.lines("workgroupBarrier();");
        }
    }
}
