//! This kernel is tiled attention with both products on cooperative matrices.
//!
//! A tile is 64 queries by 32 keys. Each of four subgroups keeps the matrices of 16 queries for the whole run.
//! WGSL hides which thread holds which element of a matrix, so the softmax and the rescaling cannot work on
//! matrices. The scores go through workgroup memory, and so does each tile's share of the result, which the
//! threads add to sums of their own. A few threads share each query for that.
//!
//! ```text
//! staged      64 channels of the tile's keys, or of their values
//! products    64 queries × 32 columns of f32: the scores, or 32 channels of the mixed values
//! weights     64 queries × 32 columns of f16: the softmax's weights, or at first 32 channels of the queries
//! ```

use super::Attention;
use super::registers::fold;
use super::tiled::{Forms, Slots, UNSEEN};
use crate::kernels::cooperative::{Matrices, PARTS};
use crate::kernels::shader::{Launch, Shader, wgsl};
use crate::kernels::template::size;

const TILE_QUERIES: usize = 64;
const PART_QUERIES: usize = TILE_QUERIES / PARTS;
/// The keys in a tile, which is also the width of `products` and of `weights`.
const COLUMNS: usize = 32;
const STAGED_CHANNELS: usize = 64;
/// The queries of a wider head would take too many registers.
const WIDEST_HEAD: usize = 128;
/// What a score costs beyond its two products, as a multiple of a multiply-add of f32. Most of it is the time
/// of workgroup memory.
const SCORE_EFFORT: usize = 26;

/// How the work on one head is laid out.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    matrices: Matrices,
    /// The channels of the head, rounded up to whole matrices.
    channels: usize,
}

/// Some channels of the tile's keys or values, which are in `staged` together.
#[derive(Clone, Copy)]
struct Stage {
    is_values: bool,
    first_channel: usize,
    channels: usize,
}

impl Tiling {
    pub(super) fn of(attention: &Attention<'_>, matrices: Matrices) -> Option<Self> {
        let channels = attention.output.columns().next_multiple_of(matrices.side);
        (channels <= WIDEST_HEAD).then_some(Self { matrices, channels })
    }

    pub(super) fn loop_turns(self, keys: usize) -> usize {
        keys.div_ceil(COLUMNS) + 1
    }

    fn threads(self) -> usize {
        PARTS * self.matrices.lanes
    }

    /// How many threads share a query. Of the 32 columns, each takes every so-manyth quad.
    fn sharers(self) -> usize {
        self.threads() / TILE_QUERIES
    }

    /// How many of `columns` columns' quads a thread takes.
    fn own_quads(self, columns: usize) -> usize {
        (columns / 4).div_ceil(self.sharers())
    }

    /// The matrices down one part's queries.
    fn down(self) -> usize {
        PART_QUERIES / self.matrices.side
    }

    /// The stages of one tile: those of the keys, and then those of the values.
    fn stages(self) -> Vec<Stage> {
        let mut stages = Vec::new();
        for is_values in [false, true] {
            for first_channel in (0..self.channels).step_by(STAGED_CHANNELS) {
                let channels = STAGED_CHANNELS.min(self.channels - first_channel);
                stages.push(Stage { is_values, first_channel, channels });
            }
        }
        stages
    }
}

pub(super) fn kernel(attention: &Attention<'_>, tiling: Tiling) -> Launch {
    let side = tiling.matrices.side;
    let summary = format!("Attention with an online softmax, on cooperative matrices of {side}×{side}.");
    let (mut shader, forms) = attention.tiled_shader(&summary, true);
    let writer = Writer { attention, tiling, forms };
    tiling.matrices.prepare(&mut shader);
    writer.write_functions(&mut shader);

    let workgroups = attention.workgroups(TILE_QUERIES);
    shader.subgroups_entry("tile", workgroups, tiling.threads());
    attention.locate_tile(&mut shader, TILE_QUERIES);
    tiling.matrices.take_part(&mut shader);
    wgsl!(
        shader,
        "let row = thread % {TILE_QUERIES}u;
        let share = thread / {TILE_QUERIES}u;
        let query = first_query + row;
        var largest = {UNSEEN};
        var total = 0.0;"
    );
    for index in 0..tiling.own_quads(tiling.channels) {
        wgsl!(shader, "var mixed{index} = vec4f();");
    }
    writer.write_queries(&mut shader);
    writer.write_loop(&mut shader);
    writer.write_stores(&mut shader);

    shader.loop_turns += tiling.loop_turns(attention.key_count());
    let scores = (workgroups * TILE_QUERIES) as u64 * attention.key_count().next_multiple_of(COLUMNS) as u64;
    Launch { effort: 2 * scores * (tiling.channels / 2 + SCORE_EFFORT) as u64, ..shader.finish() }
}

struct Writer<'a> {
    attention: &'a Attention<'a>,
    tiling: Tiling,
    forms: Forms,
}

impl Writer<'_> {
    /// Each matrix has an array of its own. A factor is stored with its terms side by side, which is how
    /// matrix units read it. A product is stored by columns, so that neighbouring queries are neighbours.
    fn write_functions(&self, shader: &mut Shader) {
        let matrices = self.tiling.matrices;
        let side = matrices.side;
        let area = side * side;
        let down = self.tiling.down();
        let across = COLUMNS / side;
        let side_quads = side / 4;
        let of_query = format!("[row / {PART_QUERIES}u][row / {side}u % {down}u]");
        wgsl!(
            shader,
            "
            var<workgroup> staged: array<array<array<f16, {area}>, {}>, {across}>;
            var<workgroup> products: array<array<array<array<f32, {area}>, {across}>, {down}>, {PARTS}>;
            var<workgroup> weights: array<array<array<array<f16, {area}>, {across}>, {down}>, {PARTS}>;

            fn stage_key(key: u32, quad: u32, channels: vec4h) {{
                let matrix = &staged[key / {side}u][quad / {side_quads}u];
                {}
            }}

            fn stage_value(key: u32, quad: u32, channels: vec4h) {{
                let matrix = &staged[key / {side}u][quad / {side_quads}u];
                let at = quad % {side_quads}u * {}u + key % {side}u;
                (*matrix)[at] = channels.x; (*matrix)[at + {side}u] = channels.y;
                (*matrix)[at + {}u] = channels.z; (*matrix)[at + {}u] = channels.w;
            }}

            fn set_weights(row: u32, quad: u32, columns: vec4h) {{
                let matrix = &weights{of_query}[quad / {side_quads}u];
                {}
            }}

            fn product(row: u32, quad: u32) -> vec4f {{
                let matrix = &products{of_query}[quad / {side_quads}u];
                let at = quad % {side_quads}u * {}u + row % {side}u;
                return vec4f((*matrix)[at], (*matrix)[at + {side}u], (*matrix)[at + {}u], (*matrix)[at + {}u]);
            }}",
            STAGED_CHANNELS / side,
            matrices.store_quad("(*matrix)", "key", "quad", "channels"),
            4 * side,
            2 * side,
            3 * side,
            matrices.store_quad("(*matrix)", "row", "quad", "columns"),
            4 * side,
            2 * side,
            3 * side,
        );
    }

    /// An expression for the thread's quad number `index` of a row.
    fn own_quad(&self, index: usize) -> String {
        format!("share + {}u", index * self.tiling.sharers())
    }

    /// Loads the matrices `q{y}_{step}`. They are zero past the head's last channel.
    fn write_queries(&self, shader: &mut Shader) {
        let tiling = self.tiling;
        let side = tiling.matrices.side;
        let quads = size(self.attention.output.quads());
        for first in (0..tiling.channels).step_by(COLUMNS) {
            shader.lines("");
            for index in 0..tiling.own_quads(COLUMNS) {
                let own = self.own_quad(index);
                let quad = format!("{own} + {}u", first / 4);
                let channels = self.forms.queries.converted(&format!("load_queries(query, {quad})"), true);
                wgsl!(shader, "set_weights(row, {own}, select(vec4h(), {channels}, {quad} < {quads}));");
            }
            shader.lines("workgroupBarrier();");
            for y in 0..tiling.down() {
                for x in 0..COLUMNS.min(tiling.channels - first) / side {
                    let matrix = tiling.matrices.left(&format!("weights[part][{y}][{x}]"));
                    wgsl!(shader, "let q{y}_{} = {matrix};", first / side + x);
                }
            }
            shader.lines("workgroupBarrier();");
        }
    }

    fn slots(&self, stage: Stage) -> Slots {
        Slots { tokens: COLUMNS, quads: stage.channels / 4, threads: self.tiling.threads() }
    }

    /// Loads a stage of the tile that starts at `first_key`, into values that are named after `name`.
    fn write_loads(&self, shader: &mut Shader, stage: Stage, first_key: &str, name: &str) {
        let loader = if stage.is_values { "load_values" } else { "load_keys" };
        for round in 0..self.slots(stage).rounds() {
            let [key, quad] = self.slots(stage).position(round);
            wgsl!(shader, "let {name}_{round} = {loader}({first_key} + {key}, {quad} + {}u);", stage.first_channel / 4);
        }
    }

    /// Stores what [`Self::write_loads`] loaded.
    fn write_staging(&self, shader: &mut Shader, stage: Stage, name: &str) {
        let (function, form) =
            if stage.is_values { ("stage_value", self.forms.values) } else { ("stage_key", self.forms.keys) };
        let slots = self.slots(stage);
        for round in 0..slots.rounds() {
            let [key, quad] = slots.position(round);
            let channels = form.converted(&format!("{name}_{round}"), true);
            shader.lines(&slots.guarded(round, &format!("{function}({key}, {quad}, {channels});")));
        }
    }

    /// Writes the loop over the tiles. Each stage's loads are issued before the stage before it is multiplied.
    fn write_loop(&self, shader: &mut Shader) {
        let stages = self.tiling.stages();
        self.write_loads(shader, stages[0], "0u", "start");
        self.write_staging(shader, stages[0], "start");
        wgsl!(shader, "\nfor (var first = 0u; first < end; first += {COLUMNS}u) {{");
        self.declare_products(shader, "score", COLUMNS);
        for (index, &stage) in stages.iter().enumerate() {
            let is_last = index + 1 == stages.len();
            let next = stages[(index + 1) % stages.len()];
            let name = format!("next{index}");
            let first_key = if is_last { &format!("first + {COLUMNS}u") } else { "first" };
            self.write_loads(shader, next, first_key, &name);
            shader.lines("workgroupBarrier();");
            if stage.is_values {
                self.write_mixing(shader, stage);
            } else {
                self.write_scores(shader, stage, next.is_values);
            }
            self.write_staging(shader, next, &name);
            shader.lines("");
        }
        shader.lines("}");
    }

    /// Declares the matrices `{name}{y}_{x}` of a part's queries by some columns.
    fn declare_products(&self, shader: &mut Shader, name: &str, columns: usize) {
        let matrices = self.tiling.matrices;
        for y in 0..self.tiling.down() {
            for x in 0..columns / matrices.side {
                wgsl!(shader, "var {name}{y}_{x} = {};", matrices.zeros());
            }
        }
    }

    /// Stores those matrices in `products`.
    fn store_products(&self, shader: &mut Shader, name: &str, columns: usize) {
        let side = self.tiling.matrices.side;
        for y in 0..self.tiling.down() {
            for x in 0..columns / side {
                wgsl!(shader, "coopStore({name}{y}_{x}, &products[part][{y}][{x}][0], {side}u);");
            }
        }
    }

    /// Adds a stage's channels to the scores. After the last stage, it applies the softmax.
    fn write_scores(&self, shader: &mut Shader, stage: Stage, is_last: bool) {
        let matrices = self.tiling.matrices;
        let side = matrices.side;
        shader.lines("if has_part {");
        for step in 0..stage.channels / side {
            let channel = stage.first_channel / side + step;
            for x in 0..COLUMNS / side {
                wgsl!(shader, "let k{x}_{step} = {};", matrices.right_by_columns(&format!("staged[{x}][{step}]")));
                for y in 0..self.tiling.down() {
                    wgsl!(shader, "score{y}_{x} = coopMultiplyAdd(q{y}_{channel}, k{x}_{step}, score{y}_{x});");
                }
            }
        }
        if is_last {
            self.store_products(shader, "score", COLUMNS);
        }
        shader.lines("}\nworkgroupBarrier();");
        if is_last {
            self.write_softmax(shader);
        }
    }

    /// Turns the scores into weights, and rescales the sums so far. Every thread of a query reads all its
    /// scores, which costs less than a barrier to share their largest.
    fn write_softmax(&self, shader: &mut Shader) {
        let tiling = self.tiling;
        let visible = self.attention.visible_keys("vec4u(query)", COLUMNS);
        let score = |quad: &str| {
            let score = format!("product(row, {quad}) * {:?}", self.attention.score_factor());
            let Some(visible) = &visible else { return score };
            let keys = format!("first + ({quad}) * 4u + vec4u(0u, 1u, 2u, 3u)");
            format!("select(vec4f({UNSEEN}), {score}, {keys} < {visible})")
        };
        wgsl!(
            shader,
            "let tops = {};
            let top = max(max(largest, tops.x), max(tops.y, max(tops.z, tops.w)));
            let kept = exp2(largest - top);
            largest = top;
            total *= kept;",
            fold("max", COLUMNS / 4, |quad| score(&format!("{quad}u")))
        );
        for index in 0..tiling.own_quads(tiling.channels) {
            wgsl!(shader, "mixed{index} *= kept;");
        }
        for index in 0..tiling.own_quads(COLUMNS) {
            let quad = self.own_quad(index);
            wgsl!(
                shader,
                "let weight{index} = vec4h(exp2({} - top));
                total += dot(vec4f(weight{index}), vec4f(1.0));
                set_weights(row, {quad}, weight{index});",
                score(&quad)
            );
        }
    }

    /// Multiplies the weights by a stage of the values, and adds that to the threads' sums.
    fn write_mixing(&self, shader: &mut Shader, stage: Stage) {
        let tiling = self.tiling;
        let matrices = tiling.matrices;
        let side = matrices.side;
        let name = format!("p{}_", stage.first_channel);
        for y in 0..tiling.down() {
            for step in 0..COLUMNS / side {
                wgsl!(shader, "let {name}{y}_{step} = {};", matrices.left(&format!("weights[part][{y}][{step}]")));
            }
        }
        for first in (0..stage.channels).step_by(COLUMNS) {
            let columns = COLUMNS.min(stage.channels - first);
            // The threads must have read the last columns before these replace them.
            if first > 0 {
                shader.lines("workgroupBarrier();");
            }
            shader.lines("if has_part {");
            self.declare_products(shader, "sum", columns);
            for step in 0..COLUMNS / side {
                for x in 0..columns / side {
                    let values = matrices.right_by_columns(&format!("staged[{step}][{}]", first / side + x));
                    wgsl!(shader, "let v{x}_{step} = {values};");
                    for y in 0..tiling.down() {
                        wgsl!(shader, "sum{y}_{x} = coopMultiplyAdd({name}{y}_{step}, v{x}_{step}, sum{y}_{x});");
                    }
                }
            }
            self.store_products(shader, "sum", columns);
            shader.lines("}\nworkgroupBarrier();");
            let earlier = tiling.own_quads(stage.first_channel + first);
            for index in 0..tiling.own_quads(columns) {
                wgsl!(shader, "mixed{} += product(row, {});", earlier + index, self.own_quad(index));
            }
        }
    }

    /// Divides the sums by the softmax's denominator, and stores them.
    fn write_stores(&self, shader: &mut Shader) {
        let tiling = self.tiling;
        let side = tiling.matrices.side;
        let slot = |share: &str| {
            format!("products[row / {PART_QUERIES}u][row / {side}u % {}u][0][{share} * {side}u + row % {side}u]", tiling.down())
        };
        let totals: Vec<String> = (0..tiling.sharers()).map(|share| slot(&format!("{share}u"))).collect();
        wgsl!(
            shader,
            "workgroupBarrier();
            {} = total;
            workgroupBarrier();
            let normaliser = trusted(1.0 / ({}), largest);",
            slot("share"),
            totals.join(" + ")
        );
        for index in 0..tiling.own_quads(tiling.channels) {
            let value = format!("whole(mixed{index} * normaliser)");
            let reach = (index + 1) * tiling.sharers();
            shader.lines(&self.attention.finish(["query", &self.own_quad(index), &value], TILE_QUERIES, reach));
        }
    }
}
