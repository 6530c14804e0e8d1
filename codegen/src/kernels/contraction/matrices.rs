//! This schedule uses wgpu's cooperative matrices, which run on a GPU's matrix units.
//!
//! Both operands are staged as f16, and sums are f32. The tile is cut into 2×2 parts, and a subgroup holds
//! the sums of one part. WGSL hides which thread holds which element of a matrix, so the sums reach the
//! epilogue through workgroup memory, a few matrices of each part at a time.

use super::Tile;
use super::staging::Staging;
use crate::kernels::arithmetic::plus;
use crate::kernels::cooperative::{Matrices, PARTS};
use crate::kernels::shader::{Shader, wgsl};
use crate::kernels::template::loop_bound;

/// The quads of terms that are staged at a time.
pub(super) const DEPTH: usize = 8;

/// Workgroup memory has room for this many of each part's sums beside the operands.
const STORED_SUMS: usize = 256;

/// The matrices of one part.
#[derive(Clone, Copy)]
struct Part {
    matrices: Matrices,
    /// How many lie down the part, across it, and along a stage's terms.
    down: usize,
    across: usize,
    steps: usize,
    /// How many of a row of them go through workgroup memory together.
    stored_together: usize,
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
        stored_together: STORED_SUMS / side.pow(2),
    };
    let staging = Staging::new(tile, DEPTH, 4);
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
    shader.loop_turns += tile.problem.taps * tile.problem.depth.div_ceil(DEPTH) * (part.steps + 1);
    write_stores(shader, tile, part);
}

/// Each matrix has an array of its own in workgroup memory, in which the terms of a row or a column lie side by
/// side. That is how matrix units read them.
fn declare_workgroup_memory(shader: &mut Shader, part: Part) {
    let Part { matrices, down, across, steps, stored_together } = part;
    let side = matrices.side;
    let factor = matrices.array("f16");
    let sums = matrices.array("f32");
    let side_quads = side / 4;
    wgsl!(
        shader,
        "
        var<workgroup> left_tile: array<array<array<{factor}, {steps}>, {down}>, 2>;
        var<workgroup> right_tile: array<array<array<{factor}, {across}>, {steps}>, 2>;
        var<workgroup> sums: array<array<{sums}, {stored_together}>, {PARTS}>;

        fn stage_left(line: u32, quad: u32, rows: array<vec4h, 4>) {{
            let matrix = &left_tile[line / {}u][line / {side_quads}u % {down}u][quad / {side_quads}u];
            {}
        }}

        fn stage_right(line: u32, quad: u32, terms: array<vec4h, 4>) {{
            let matrix = &right_tile[quad / {}u][line / {side_quads}u][quad / {side_quads}u % {across}u];
            let columns = transpose(mat4x4h(terms[0], terms[1], terms[2], terms[3]));
            {}
        }}",
        down * side_quads,
        matrices.set_four_lines("(*matrix)", "line", "quad", "rows"),
        across * side_quads,
        matrices.set_four_lines("(*matrix)", "quad", "line", "columns"),
    );
}

/// Small matrices take many instructions for each step, so their steps are a loop. Large ones take two steps.
fn multiply(shader: &mut Shader, part: Part) {
    shader.lines("if has_part {");
    if part.steps > 2 {
        wgsl!(shader, "for (var step = 0u; step < {}; step++) {{", loop_bound(part.steps));
        multiply_step(shader, part, "step");
    } else {
        for step in 0..part.steps {
            shader.lines("{");
            multiply_step(shader, part, &step.to_string());
        }
    }
    shader.lines("}");
}

/// Adds one matrix of the stage's terms to the sums, and closes the block that it is in.
fn multiply_step(shader: &mut Shader, part: Part, step: &str) {
    let matrices = part.matrices;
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

/// Hands the sums to `finish`. In each round the workgroup has a strip of matrices from each part, and the
/// threads take those strips' quads in order.
fn write_stores(shader: &mut Shader, tile: Tile, part: Part) {
    let matrices = part.matrices;
    let side = matrices.side;
    let side_quads = side / 4;
    let line_quads = part.stored_together * side_quads;
    let strip_quads = STORED_SUMS / 4;
    for y in 0..part.down {
        for first_x in (0..part.across).step_by(part.stored_together) {
            shader.lines("if has_part {");
            for x in 0..part.stored_together {
                shader
                    .lines(&matrices.store(&format!("sum{y}_{}", first_x + x), &format!("sums[part][{x}]")));
            }
            shader.lines("}\nworkgroupBarrier();");
            for first_slot in (0..PARTS * strip_quads).step_by(tile.schedule.threads()) {
                let sums = matrices.quad(&format!("sums[owner][column / {side_quads}u]"), "line", "column");
                wgsl!(
                    shader,
                    "{{
                        let slot = {};
                        let owner = slot / {strip_quads}u;
                        let line = slot % {strip_quads}u / {line_quads}u;
                        let column = slot % {line_quads}u;
                        let row = first_row + owner / 2u * {}u + line + {}u;
                        let quad = first_quad + owner % 2u * {}u + column + {}u;
                        {}
                    }}",
                    plus("thread", first_slot),
                    part.down * side,
                    y * side,
                    part.across * side_quads,
                    first_x * side_quads,
                    tile.finish("row", "quad", &format!("whole({sums})"), ""),
                );
            }
            shader.lines("workgroupBarrier();");
        }
    }
}
