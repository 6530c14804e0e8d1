//! In these schedules each thread keeps a tile of sums in registers, and reads both operands from workgroup
//! memory. Both lie there term by term. So one read gives a term of four rows or of four columns, and two reads
//! make sixteen products. A thread's sums are blocks of those 4×4.
//!
//! A stage is unrolled, and the operands are nested arrays. In every read one index is the thread's own and
//! the others are constants. WebGPU clamps each index by itself, so a driver clamps the thread's index once,
//! outside the loop, and folds the constants into its instructions.

use super::staging::Staging;
use super::{Stored, Tile};
use crate::kernels::arithmetic::plus;
use crate::kernels::shader::{Shader, wgsl};

/// `depth` is how many quads of terms are staged at a time. The schedule's rows are a multiple of 4.
pub(super) fn write(shader: &mut Shader, tile: Tile, depth: usize) {
    let terms_together = if tile.loaders.right == Stored::Blocks { 4 } else { 1 };
    let staging = Staging::new(tile, depth, terms_together);
    write_add_term(shader, tile);
    declare_workgroup_memory(shader, tile, depth, terms_together);
    staging.write_functions(shader);

    tile.open(shader);
    wgsl!(shader, "let down = thread / {0}u;\nlet across = thread % {0}u;", tile.schedule.team[1]);
    for block in blocks(tile) {
        wgsl!(shader, "var sums{block}: array<{}, 4>;", tile.problem.arithmetic.sums());
    }
    if tile.has_row_sums() {
        for y in 0..tile.schedule.rows / 4 {
            wgsl!(shader, "var row_sums{y} = vec4i();");
        }
    }
    if tile.schedule.takes_halves() {
        staging.write_loop(shader, |shader| multiply_halves(shader, tile, depth));
    } else {
        staging.write_loop(shader, |shader| multiply(shader, tile, depth, "sums"));
    }
    store_sums(shader, tile);
}

/// The ends of the names of a thread's blocks: `{y}_{x}`.
fn blocks(tile: Tile) -> Vec<String> {
    let mut blocks = Vec::new();
    for y in 0..tile.schedule.rows / 4 {
        for x in 0..tile.schedule.quads {
            blocks.push(format!("{y}_{x}"));
        }
    }
    blocks
}

fn write_add_term(shader: &mut Shader, tile: Tile) {
    let factors = tile.factors();
    let is_integer = tile.problem.arithmetic.is_integer();
    let sums = if is_integer { "vec4i" } else { factors };
    let mut rows = Vec::new();
    for row in 0..4 {
        if is_integer {
            rows.push(format!("sums[{row}] + products(a[{row}], b)"));
        } else {
            rows.push(format!("fma({factors}(a[{row}]), b, sums[{row}])"));
        }
    }
    wgsl!(
        shader,
        "
        // Adds one term of four rows and four columns to their sums.
        fn add_term(sums: array<{sums}, 4>, a: {factors}, b: {factors}) -> array<{sums}, 4> {{
            return array({});
        }}",
        rows.join(", ")
    );
}

fn declare_workgroup_memory(shader: &mut Shader, tile: Tile, depth: usize, terms_together: usize) {
    let schedule = tile.schedule;
    let [down, across] = schedule.team;
    let own_lines = schedule.rows / 4;
    let ty = tile.factors();
    let mut stores = Vec::new();
    for index in 0..terms_together {
        let term = if terms_together == 1 { "term" } else { &format!("term * {terms_together}u + {index}u") };
        stores.push(format!("right_tile[{term}][quad / {across}u][quad % {across}u] = terms[{index}];"));
    }
    wgsl!(
        shader,
        "
        // Neighbouring threads store neighbouring quads of terms. The gap puts those in different banks.
        struct FourTerms {{ terms: array<array<array<{ty}, {own_lines}>, {down}>, 4>, gap: array<{ty}, 2> }}

        var<workgroup> left_tile: array<FourTerms, {depth}>;
        var<workgroup> right_tile: array<array<array<{ty}, {across}>, {}>, {}>;

        fn stage_right(term: u32, quad: u32, terms: array<{ty}, {terms_together}>) {{
            {}
        }}

        fn stage_left(line: u32, quad: u32, rows: array<{ty}, 4>) {{",
        schedule.quads,
        4 * depth,
        stores.join("\n"),
    );
    for term in 0..4 {
        let rows = format!("{ty}(rows[0][{term}], rows[1][{term}], rows[2][{term}], rows[3][{term}])");
        wgsl!(shader, "left_tile[quad].terms[{term}][line / {own_lines}u][line % {own_lines}u] = {rows};");
    }
    shader.lines("}");
}

/// Adds the stage's products to the blocks that are named after `sums`.
fn multiply(shader: &mut Shader, tile: Tile, depth: usize, sums: &str) {
    let own_lines = tile.schedule.rows / 4;
    for term in 0..4 * depth {
        shader.lines("{");
        for y in 0..own_lines {
            wgsl!(shader, "let a{y} = left_tile[{}].terms[{}][down][{y}];", term / 4, term % 4);
            if tile.has_row_sums() {
                wgsl!(shader, "row_sums{y} += totals(a{y});");
            }
        }
        for x in 0..tile.schedule.quads {
            wgsl!(shader, "let b{x} = right_tile[{term}][{x}][across];");
            for y in 0..own_lines {
                wgsl!(shader, "{sums}{y}_{x} = add_term({sums}{y}_{x}, a{y}, b{x});");
            }
        }
        shader.lines("}");
    }
}

/// Sums the stage's products in f16, and then adds that run to the f32 sums.
fn multiply_halves(shader: &mut Shader, tile: Tile, depth: usize) {
    for block in blocks(tile) {
        wgsl!(shader, "var run{block} = array<vec4h, 4>();");
    }
    multiply(shader, tile, depth, "run");
    for block in blocks(tile) {
        for row in 0..4 {
            wgsl!(shader, "sums{block}[{row}] += vec4f(run{block}[{row}]);");
        }
    }
}

/// A thread's rows are consecutive. Its quads are interleaved with its neighbours', so that neighbours store
/// to neighbouring memory.
fn store_sums(shader: &mut Shader, tile: Tile) {
    let schedule = tile.schedule;
    wgsl!(
        shader,
        "let own_row = first_row + down * {}u;\nlet own_quad = first_quad + across;",
        schedule.rows
    );
    for row in 0..schedule.rows {
        for x in 0..schedule.quads {
            shader.lines(&tile.finish(
                &plus("own_row", row),
                &plus("own_quad", x * schedule.team[1]),
                &format!("sums{}_{x}[{}]", row / 4, row % 4),
                &format!("row_sums{}[{}]", row / 4, row % 4),
            ));
        }
    }
}
