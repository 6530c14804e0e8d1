//! The schedule for wgpu's cooperative matrices, which run on a GPU's matrix units.
//!
//! Both operands are staged as f16, and sums are f32. Each of four subgroups holds 2×2 matrices of
//! the tile. Their layout among its threads is hidden, so sums reach the epilogue through workgroup memory.

use super::Tile;
use super::staged::{stage_all, write_fetches};
use crate::kernels::access::{NARROW, WIDEN};
use crate::kernels::arithmetic::plus;
use crate::kernels::shader::{Shader, wgsl};
use crate::kernels::template::loop_bound;

/// The quads of terms that are staged at a time.
const STAGE: usize = 8;
const TERMS: usize = 4 * STAGE;

pub(super) fn write(shader: &mut Shader, tile: Tile, side: usize) {
    let (width, threads) = (4 * side, tile.schedule.threads());
    let matrix = |element: &str, role: &str| format!("coop_mat{side}x{side}<{element}, {role}>");
    let scatter = |tile: &str| {
        (0..4)
            .map(|lane| format!("{tile}[{}] = value[{lane}]; ", plus("slot * 4u", lane)))
            .collect::<String>()
    };
    shader.enable("wgpu_cooperative_matrix");
    [WIDEN, NARROW].iter().for_each(|function| shader.define(function));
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

    tile.open(shader);
    let corners = [(0, 0), (0, 1), (1, 0), (1, 1)];
    wgsl!(shader, "let top = subgroup / 2u * {0}u;\nlet left = subgroup % 2u * {0}u;", 2 * side);
    corners.iter().for_each(|(y, x)| wgsl!(shader, "var sum{y}_{x} = {}();", matrix("f32", "C")));
    let stages = stage_all(shader, tile, STAGE);
    for term in (0..TERMS).step_by(side) {
        shader.lines("{");
        for i in 0..2 {
            let (a, b) = (
                plus(&format!("top * {TERMS}u"), i * side * TERMS + term),
                plus("left", term * width + i * side),
            );
            wgsl!(shader, "let a{i} = coopLoadT<{}>(&left_tile[{a}], {TERMS}u);", matrix("f16", "A"));
            wgsl!(shader, "let b{i} = coopLoadT<{}>(&right_tile[{b}], {width}u);", matrix("f16", "B"));
        }
        corners
            .iter()
            .for_each(|(y, x)| wgsl!(shader, "sum{y}_{x} = coopMultiplyAdd(a{y}, b{x}, sum{y}_{x});"));
        shader.lines("}");
    }
    shader.lines("workgroupBarrier();\n}\n");
    for (y, x) in corners {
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
    shader.loop_turns += stages + width * side / threads + 2;
}
