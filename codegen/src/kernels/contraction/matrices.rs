//! This schedule uses wgpu's cooperative matrices, which run on a GPU's matrix units.
//!
//! Both operands are staged as f16, and sums are f32. Each of four subgroups holds 2×2 matrices of the tile.
//! WGSL hides which thread holds which element of a matrix, so the sums reach the epilogue through workgroup
//! memory.

use super::Tile;
use super::staged::{stage_all, write_fetches};
use crate::kernels::access::{NARROW, WIDEN};
use crate::kernels::arithmetic::plus;
use crate::kernels::shader::{Shader, wgsl};
use crate::kernels::template::loop_bound;

/// The quads of terms that are staged at a time.
const STAGE: usize = 8;
const TERMS: usize = 4 * STAGE;

/// The row and the column of each of a subgroup's four matrices.
const CORNERS: [(usize, usize); 4] = [(0, 0), (0, 1), (1, 0), (1, 1)];

/// `side` is the side of one cooperative matrix.
pub(super) fn write(shader: &mut Shader, tile: Tile, side: usize) {
    shader.enable("wgpu_cooperative_matrix");
    write_staging_functions(shader, tile, side);

    tile.open(shader);
    wgsl!(shader, "let top = subgroup / 2u * {0}u;\nlet left = subgroup % 2u * {0}u;", 2 * side);
    for (y, x) in CORNERS {
        wgsl!(shader, "var sum{y}_{x} = {}();", matrix_type(side, "f32", "C"));
    }
    let stages = stage_all(shader, tile, STAGE);
    for term in (0..TERMS).step_by(side) {
        write_products(shader, side, term);
    }
    shader.lines("workgroupBarrier();\n}\n");
    write_stores(shader, tile, side);

    let result_quads = 4 * side * side;
    shader.loop_turns += stages + result_quads / tile.schedule.threads() + 2;
}

fn matrix_type(side: usize, element: &str, role: &str) -> String {
    format!("coop_mat{side}x{side}<{element}, {role}>")
}

/// Declares the workgroup's memory, and writes `stage_left` and `stage_right`, which fill it.
fn write_staging_functions(shader: &mut Shader, tile: Tile, side: usize) {
    let width = 4 * side;
    shader.define(WIDEN);
    shader.define(NARROW);
    write_fetches(shader, tile, STAGE);
    wgsl!(
        shader,
        "
        var<workgroup> left_tile: array<f16, {0}>;
        var<workgroup> right_tile: array<f16, {0}>;
        var<workgroup> sums: array<f32, {1}>;

        fn stage_left(first_row: u32, first_term: u32, slot: u32) {{
            let value = vec4h(widen(narrow(fetch_left(first_row, first_term, slot))));
            {2}
        }}

        fn stage_right(first_quad: u32, first_term: u32, slot: u32) {{
            let value = fetch_right(first_quad, first_term, slot);
            {3}
        }}",
        width * TERMS,
        width * width,
        scatter("left_tile"),
        scatter("right_tile"),
    );
}

/// Statements that store the quad `value` in four elements of an array.
fn scatter(array: &str) -> String {
    let mut statements = String::new();
    for lane in 0..4 {
        statements += &format!("{array}[{}] = value[{lane}]; ", plus("slot * 4u", lane));
    }
    statements
}

/// Adds `side` of the staged terms, from `term` on, to the subgroup's four matrices.
fn write_products(shader: &mut Shader, side: usize, term: usize) {
    let width = 4 * side;
    let left_type = matrix_type(side, "f16", "A");
    let right_type = matrix_type(side, "f16", "B");
    shader.lines("{");
    for i in 0..2 {
        let left_start = plus(&format!("top * {TERMS}u"), i * side * TERMS + term);
        let right_start = plus("left", term * width + i * side);
        wgsl!(shader, "let a{i} = coopLoadT<{left_type}>(&left_tile[{left_start}], {TERMS}u);");
        wgsl!(shader, "let b{i} = coopLoadT<{right_type}>(&right_tile[{right_start}], {width}u);");
    }
    for (y, x) in CORNERS {
        wgsl!(shader, "sum{y}_{x} = coopMultiplyAdd(a{y}, b{x}, sum{y}_{x});");
    }
    shader.lines("}");
}

/// Moves the matrices to workgroup memory, from where the threads hand each quad to `finish`.
fn write_stores(shader: &mut Shader, tile: Tile, side: usize) {
    let width = 4 * side;
    let threads = tile.schedule.threads();
    for (y, x) in CORNERS {
        let place = plus(&format!("top * {width}u + left"), (y * width + x) * side);
        wgsl!(shader, "coopStoreT(sum{y}_{x}, &sums[{place}], {width}u);");
    }
    wgsl!(
        shader,
        "workgroupBarrier();
        for (var slot = thread; slot < {}; slot += {threads}u) {{
            let row = first_row + slot / {side}u;
            let quad = first_quad + slot % {side}u;
            let at = slot * 4u;
            {}
        }}",
        loop_bound(width * side),
        tile.finish("row", "quad", "vec4f(sums[at], sums[at + 1u], sums[at + 2u], sums[at + 3u])", "")
    );
}
