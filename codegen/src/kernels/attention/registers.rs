//! This kernel is tiled attention as two products, each with a tile of sums in every thread's registers.
//!
//! A workgroup is eight threads across. A thread has four queries, which are the components of all its
//! vectors, and an eighth of the tile's keys and of the head's channels. Both products go in stages through
//! the same two arrays of workgroup memory, and each stage's loads are issued during the stage before it:
//!
//! ```text
//!               left_tile[down]            right_tile[across]          sums
//! scores        some channels of queries   those channels of keys      4 queries × 4 or 8 keys
//! mixing        the weights of some keys   those keys' values          4 queries × an eighth of the head
//! ```
//!
//! A head of 40 channels has ten quads. Each thread then mixes one whole quad, and one single channel of the
//! two quads that are left.

use super::Attention;
use super::tiled::{Forms, Slots, UNSEEN};
use crate::kernels::contraction::write_accumulate;
use crate::kernels::shader::{Launch, Shader, wgsl};
use crate::kernels::template::{loop_bound, size};

const ACROSS: usize = 8;
/// WebGPU's default limit on workgroup memory.
const WORKGROUP_BYTES: usize = 16 << 10;
/// With fewer workgroups than this, smaller ones spread better over a GPU.
const FEW_WORKGROUPS: usize = 128;
/// With fewer keys than this, a short tile wastes less at their end.
const FEW_KEYS: usize = 256;
/// A thread that mixes more channels than this has no registers for the scores of eight keys.
const MOST_CHANNELS_BESIDE_EIGHT_KEYS: usize = 8;
/// The instructions that the softmax spends on one score, as multiples of a multiply-add.
const SOFTMAX_EFFORT: usize = 12;

/// How the work on one head is laid out.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    takes_halves: bool,
    /// The threads down the workgroup.
    down: usize,
    /// The quads of the head.
    quads: usize,
    /// How many of a tile's keys one thread scores.
    thread_keys: usize,
    /// The quads of channels in a stage of the scores.
    depth: usize,
    /// How many of each thread's keys are in a stage of the mixing.
    mixed_keys: usize,
    /// The whole quads, and the single channels, that one thread mixes.
    whole_quads: usize,
    singles: usize,
}

impl Tiling {
    /// The layout with the fewest stages that fits workgroup memory, if any does.
    pub(super) fn of(attention: &Attention<'_>, takes_halves: bool) -> Option<Self> {
        let quads = attention.output.quads();
        let (whole_quads, singles) = match quads % ACROSS {
            rest @ 0..=4 => (quads / ACROSS, rest.div_ceil(2)),
            _ => (quads / ACROSS + 1, 0),
        };
        let down = match attention.query_count() {
            0..=32 => 8,
            count if count <= 64 || attention.workgroups(128) < FEW_WORKGROUPS => 16,
            _ => 32,
        };
        let has_few_keys = attention.key_count() < FEW_KEYS || attention.mask.count.is_some();
        let is_wide = 4 * whole_quads + singles > MOST_CHANNELS_BESIDE_EIGHT_KEYS;
        let thread_keys = if has_few_keys || is_wide { 4 } else { 8 };

        // A run of f16 sums has at most 32 products, which is eight quads of channels or four keys a thread.
        let (deepest, most_mixed_keys) = if takes_halves { (8, 4) } else { (5, 2) };
        let mut fitting = Vec::new();
        for depth in 1..=deepest {
            for mixed_keys in [1, 2, 4] {
                let tiling =
                    Self { takes_halves, down, quads, thread_keys, depth, mixed_keys, whole_quads, singles };
                if mixed_keys <= most_mixed_keys && tiling.workgroup_bytes() <= WORKGROUP_BYTES {
                    fitting.push(tiling);
                }
            }
        }
        // A stage costs about as much as one more quad of channels.
        fitting
            .into_iter()
            .min_by_key(|tiling| tiling.score_stages() * (tiling.depth + 1) + tiling.mixing_stages())
    }

    fn threads(self) -> usize {
        self.down * ACROSS
    }

    fn tile_queries(self) -> usize {
        4 * self.down
    }

    fn tile_keys(self) -> usize {
        ACROSS * self.thread_keys
    }

    /// The keys in a stage of the mixing.
    fn stage_keys(self) -> usize {
        ACROSS * self.mixed_keys
    }

    /// The channels that one thread mixes.
    fn channels(self) -> usize {
        4 * self.whole_quads + self.singles
    }

    /// The quads that one key's value takes in each row of `right_tile`.
    fn value_pitch(self) -> usize {
        self.quads.div_ceil(ACROSS)
    }

    fn score_stages(self) -> usize {
        self.quads.div_ceil(self.depth)
    }

    fn mixing_stages(self) -> usize {
        self.thread_keys / self.mixed_keys
    }

    /// The lengths of the rows of `left_tile` and of `right_tile`.
    fn pitches(self) -> [usize; 2] {
        let left = (4 * self.depth).max(self.stage_keys());
        let right = (self.thread_keys * self.depth).max(self.stage_keys() * self.value_pitch());
        [pitch(left, self.takes_halves), pitch(right, self.takes_halves)]
    }

    fn workgroup_bytes(self) -> usize {
        let [left, right] = self.pitches();
        let quad_bytes = if self.takes_halves { 8 } else { 16 };
        quad_bytes * (self.down * left + ACROSS * right)
    }

    pub(super) fn loop_turns(self, keys: usize) -> usize {
        keys.div_ceil(self.tile_keys()) * (self.score_stages() + 1) + 1
    }

    /// The type of the quads in workgroup memory.
    fn ty(self) -> &'static str {
        if self.takes_halves { "vec4h" } else { "vec4f" }
    }

    fn key_slots(self) -> Slots {
        Slots { tokens: self.tile_keys(), quads: self.depth, threads: self.threads() }
    }

    fn value_slots(self) -> Slots {
        Slots { tokens: self.stage_keys(), quads: self.quads, threads: self.threads() }
    }

    /// The dispatch's [`Launch::effort`].
    fn effort(self, attention: &Attention<'_>) -> u64 {
        let mut products = 4 * self.depth * self.score_stages() + ACROSS * self.channels();
        if self.takes_halves {
            products /= 2;
        }
        let queries = attention.workgroups(self.tile_queries()) * self.tile_queries();
        let keys = attention.key_count().next_multiple_of(self.tile_keys());
        2 * queries as u64 * keys as u64 * (products + SOFTMAX_EFFORT) as u64
    }
}

/// The length for a row of `quads` in workgroup memory. It is an odd multiple of 16 bytes, which keeps wide
/// reads aligned and spreads neighbouring rows over the memory's banks.
fn pitch(quads: usize, is_half: bool) -> usize {
    if is_half { 2 * (quads.div_ceil(2) | 1) } else { quads | 1 }
}

pub(super) fn kernel(attention: &Attention<'_>, tiling: Tiling) -> Launch {
    let summary = format!(
        "Attention with an online softmax, in tiles of {} queries by {} keys.",
        tiling.tile_queries(),
        tiling.tile_keys()
    );
    let (mut shader, forms) = attention.tiled_shader(&summary, tiling.takes_halves);
    let writer = Writer { attention, tiling, forms };
    writer.write_functions(&mut shader);

    shader.workgroup_entry("tile", attention.workgroups(tiling.tile_queries()), tiling.threads());
    attention.locate_tile(&mut shader, tiling.tile_queries());
    wgsl!(
        shader,
        "let down = thread / {ACROSS}u;
        let across = thread % {ACROSS}u;
        let query = first_query + down * 4u;
        var largest = vec4f({UNSEEN});
        var total = vec4f();"
    );
    shader.lines(&each(tiling.channels(), |channel| format!("var mixed{channel} = vec4f();")));
    wgsl!(
        shader,
        "
        store_factors(thread, 0u, load_factors(thread, query, 0u, 0u));
        for (var first = 0u; first < end; first += {}u) {{",
        tiling.tile_keys()
    );
    writer.write_scores(&mut shader);
    writer.write_softmax(&mut shader);
    writer.write_mixing(&mut shader);
    shader.lines("}\n");
    writer.write_stores(&mut shader);

    shader.loop_turns += tiling.loop_turns(attention.key_count());
    Launch { effort: tiling.effort(attention), ..shader.finish() }
}

/// A line with a statement for each number below `count`.
fn each(count: usize, statement: impl Fn(usize) -> String) -> String {
    let statements: Vec<String> = (0..count).map(statement).collect();
    statements.join(" ")
}

struct Writer<'a> {
    attention: &'a Attention<'a>,
    tiling: Tiling,
    forms: Forms,
}

impl Writer<'_> {
    fn write_functions(&self, shader: &mut Shader) {
        let tiling = self.tiling;
        let ty = tiling.ty();
        let [left, right] = tiling.pitches();
        write_accumulate(shader, ty);
        wgsl!(
            shader,
            "
            var<workgroup> left_tile: array<array<{ty}, {left}>, {}>;
            var<workgroup> right_tile: array<array<{ty}, {right}>, {ACROSS}>;",
            tiling.down,
        );
        self.write_factor_functions(shader);
        self.write_value_functions(shader);
    }

    /// Writes the functions that move a stage of the queries and the keys. `start` is its first quad of the
    /// head. A thread loads one quad of each of its own queries, and transposes those into four channels.
    fn write_factor_functions(&self, shader: &mut Shader) {
        let Self { tiling, forms, .. } = *self;
        let depth = tiling.depth;
        let slots = tiling.key_slots();
        wgsl!(
            shader,
            "
            struct Factors {{ queries: array<{}, 4>, keys: array<{}, {}> }}

            fn load_factors(thread: u32, query: u32, first_key: u32, start: u32) -> Factors {{
                var loaded: Factors;",
            forms.queries.ty(),
            forms.keys.ty(),
            slots.rounds(),
        );
        wgsl!(shader, "let quad = thread % {ACROSS}u;\nif quad < {depth}u {{");
        for row in 0..4 {
            wgsl!(shader, "loaded.queries[{row}] = load_queries(query + {row}u, start + quad);");
        }
        shader.lines("}");
        for round in 0..slots.rounds() {
            let [key, quad] = slots.position(round);
            let load = format!("loaded.keys[{round}] = load_keys(first_key + {key}, start + {quad});");
            shader.lines(&slots.guarded(round, &load));
        }
        wgsl!(
            shader,
            "return loaded;
            }}

            fn stage_key(key: u32, quad: u32, channels: {}) {{
                right_tile[key % {ACROSS}u][key / {ACROSS}u * {depth}u + quad] = channels;
            }}

            fn store_factors(thread: u32, start: u32, loaded: Factors) {{",
            tiling.ty()
        );

        let mut rows = Vec::new();
        for row in 0..4 {
            rows.push(forms.queries.converted(&format!("loaded.queries[{row}]"), tiling.takes_halves));
        }
        wgsl!(
            shader,
            "let quad = thread % {ACROSS}u;\nlet channels = transpose(mat4x4({}));",
            rows.join(", ")
        );
        wgsl!(shader, "if quad < {depth}u {{");
        for channel in 0..4 {
            wgsl!(shader, "left_tile[thread / {ACROSS}u][quad * 4u + {channel}u] = channels[{channel}];");
        }
        shader.lines("}");

        for round in 0..slots.rounds() {
            let [key, quad] = slots.position(round);
            let mut channels = forms.keys.converted(&format!("loaded.keys[{round}]"), tiling.takes_halves);
            // In f16 the factor comes later, where it costs nothing and rounds nothing.
            if !tiling.takes_halves {
                channels = format!("{channels} * {:?}", self.attention.score_factor());
            }
            if !tiling.quads.is_multiple_of(depth) {
                channels =
                    format!("select({}(), {channels}, start + {quad} < {})", tiling.ty(), size(tiling.quads));
            }
            shader.lines(&slots.guarded(round, &format!("stage_key({key}, {quad}, {channels});")));
        }
        shader.lines("}");
    }

    /// Writes the functions that move a stage of the values.
    fn write_value_functions(&self, shader: &mut Shader) {
        let Self { tiling, forms, .. } = *self;
        let slots = tiling.value_slots();
        wgsl!(
            shader,
            "
            alias Values = array<{}, {}>;

            fn load_mixed(thread: u32, first_key: u32) -> Values {{
                var loaded: Values;",
            forms.values.ty(),
            slots.rounds(),
        );
        for round in 0..slots.rounds() {
            let [key, quad] = slots.position(round);
            let load = format!("loaded[{round}] = load_values(first_key + {key}, {quad});");
            shader.lines(&slots.guarded(round, &load));
        }
        wgsl!(
            shader,
            "return loaded;
            }}

            fn stage_value(key: u32, quad: u32, channels: {}) {{
                right_tile[quad % {ACROSS}u][key * {}u + quad / {ACROSS}u] = channels;
            }}

            fn store_mixed(thread: u32, loaded: Values) {{",
            tiling.ty(),
            tiling.value_pitch(),
        );
        for round in 0..slots.rounds() {
            let [key, quad] = slots.position(round);
            let channels = forms.values.converted(&format!("loaded[{round}]"), tiling.takes_halves);
            shader.lines(&slots.guarded(round, &format!("stage_value({key}, {quad}, {channels});")));
        }
        shader.lines("}");
    }

    /// Gives `score{n}` for the tile's key `8n + across`, and loads the first stage of the values.
    fn write_scores(&self, shader: &mut Shader) {
        let tiling = self.tiling;
        let depth = tiling.depth;
        shader.lines(&each(tiling.thread_keys, |key| format!("var score{key} = vec4f();")));
        if tiling.score_stages() > 1 {
            let end = loop_bound(tiling.score_stages() * depth);
            wgsl!(
                shader,
                "for (var start = {depth}u; start < {end}; start += {depth}u) {{
                    let next = load_factors(thread, query, first, start);"
            );
            self.write_score_stage(shader);
            shader.lines("store_factors(thread, start, next);\n}");
        }
        shader.lines("let next0 = load_mixed(thread, first);");
        self.write_score_stage(shader);
    }

    fn write_score_stage(&self, shader: &mut Shader) {
        let Tiling { takes_halves, thread_keys, depth, .. } = self.tiling;
        let sums = if takes_halves { "run" } else { "score" };
        shader.lines("workgroupBarrier();");
        if takes_halves {
            shader.lines(&each(thread_keys, |key| format!("var run{key} = vec4h();")));
        }
        for step in 0..depth {
            shader.lines("{");
            shader.lines(&each(4, |channel| {
                format!("let q{channel} = left_tile[down][{}];", 4 * step + channel)
            }));
            for key in 0..thread_keys {
                let slot = key * depth + step;
                wgsl!(
                    shader,
                    "{sums}{key} = accumulate({sums}{key}, right_tile[across][{slot}], q0, q1, q2, q3);"
                );
            }
            shader.lines("}");
        }
        if takes_halves {
            let factor = self.attention.score_factor();
            for key in 0..thread_keys {
                wgsl!(shader, "score{key} = fma(vec4f(run{key}), vec4f({factor:?}), score{key});");
            }
        }
        shader.lines("workgroupBarrier();");
    }

    /// Turns the scores into `weight{n}`, and rescales the sums so far.
    fn write_softmax(&self, shader: &mut Shader) {
        let tiling = self.tiling;
        let ty = tiling.ty();
        let queries = "query + vec4u(0u, 1u, 2u, 3u)";
        shader.lines("");
        if let Some(visible) = self.attention.visible_keys(queries, tiling.tile_keys()) {
            wgsl!(shader, "let visible = {visible};");
            for key in 0..tiling.thread_keys {
                let is_seen = format!("vec4u(first + across + {}u) < visible", ACROSS * key);
                wgsl!(shader, "score{key} = select(vec4f({UNSEEN}), score{key}, {is_seen});");
            }
        }

        let mut own = fold("max", tiling.thread_keys, |key| format!("score{key}"));
        // The threads need only agree on a number near the largest score, so it may be rounded.
        if tiling.takes_halves {
            own = format!("vec4h(clamp({own}, vec4f(-6e4), vec4f(6e4)))");
        }
        wgsl!(
            shader,
            "left_tile[down][across] = {own};
            store_mixed(thread, next0);
            workgroupBarrier();
            let top = max(largest, vec4f({}));
            let kept = exp2(largest - top);
            largest = top;
            total *= kept;",
            fold("max", ACROSS, |other| format!("left_tile[down][{other}]"))
        );
        shader.lines(&each(tiling.channels(), |channel| format!("mixed{channel} *= kept;")));
        for key in 0..tiling.thread_keys {
            wgsl!(shader, "let weight{key} = {ty}(exp2(score{key} - top)); total += vec4f(weight{key});");
        }
        shader.lines("workgroupBarrier();");
    }

    /// Adds the tile's values to the sums, and stages the start of the next tile.
    fn write_mixing(&self, shader: &mut Shader) {
        let tiling = self.tiling;
        for stage in 0..tiling.mixing_stages() {
            shader.lines("");
            for key in 0..tiling.mixed_keys {
                let weight = stage * tiling.mixed_keys + key;
                wgsl!(shader, "left_tile[down][across + {}u] = weight{weight};", ACROSS * key);
            }
            let next = stage + 1;
            let first_key = format!("first + {}u", next * tiling.stage_keys());
            if next < tiling.mixing_stages() {
                wgsl!(shader, "let next{next} = load_mixed(thread, {first_key});");
                self.write_mixing_stage(shader);
                wgsl!(shader, "store_mixed(thread, next{next});");
            } else {
                wgsl!(shader, "let next = load_factors(thread, query, {first_key}, 0u);");
                self.write_mixing_stage(shader);
                shader.lines("store_factors(thread, 0u, next);");
            }
        }
    }

    fn write_mixing_stage(&self, shader: &mut Shader) {
        let tiling = self.tiling;
        let ty = tiling.ty();
        let sums = if tiling.takes_halves { "run" } else { "mixed" };
        shader.lines("workgroupBarrier();\n{");
        if tiling.takes_halves {
            shader.lines(&each(tiling.channels(), |channel| format!("var run{channel} = vec4h();")));
        }
        let add = |channel: usize, value: &str| {
            format!("{sums}{channel} = fma(p, {ty}({value}), {sums}{channel});")
        };
        for key in 0..tiling.stage_keys() {
            let first_slot = key * tiling.value_pitch();
            wgsl!(shader, "{{\nlet p = left_tile[down][{key}];");
            for quad in 0..tiling.whole_quads {
                wgsl!(shader, "let v{quad} = right_tile[across][{}];", first_slot + quad);
                shader.lines(&each(4, |lane| add(4 * quad + lane, &format!("v{quad}[{lane}]"))));
            }
            for single in 0..tiling.singles {
                let slot = first_slot + tiling.whole_quads;
                let value = format!("right_tile[across / 4u + {}u][{slot}][across % 4u]", 2 * single);
                shader.lines(&add(4 * tiling.whole_quads + single, &value));
            }
            shader.lines("}");
        }
        if tiling.takes_halves {
            shader
                .lines(&each(tiling.channels(), |channel| format!("mixed{channel} += vec4f(run{channel});")));
        }
        shader.lines("}\nworkgroupBarrier();");
    }

    /// Divides the sums by the softmax's denominator, and stores them.
    fn write_stores(&self, shader: &mut Shader) {
        let Self { attention, tiling, .. } = *self;
        let ty = tiling.ty();
        let totals: Vec<String> =
            (0..ACROSS).map(|other| format!("vec4f(left_tile[down][{other}])")).collect();
        wgsl!(
            shader,
            "workgroupBarrier();
            left_tile[down][across] = {ty}(total);
            workgroupBarrier();
            var normaliser = 1.0 / ({});",
            totals.join(" + ")
        );
        if tiling.takes_halves {
            shader.lines(&each(4, |row| {
                format!("normaliser[{row}] = trusted(normaliser[{row}], largest[{row}]);")
            }));
        }
        shader.lines(&each(tiling.channels(), |channel| format!("mixed{channel} *= normaliser;")));

        for quad in 0..tiling.whole_quads {
            let channels: Vec<String> = (0..4).map(|lane| format!("mixed{}", 4 * quad + lane)).collect();
            wgsl!(shader, "let rows{quad} = transpose(mat4x4({}));", channels.join(", "));
            for row in 0..4 {
                let query = format!("query + {row}u");
                let column = format!("across + {}u", ACROSS * quad);
                let value = format!("rows{quad}[{row}]");
                shader.lines(&attention.finish(
                    [&query, &column, &value],
                    tiling.tile_queries(),
                    ACROSS * (quad + 1),
                ));
            }
        }

        // Four neighbours hold one quad of four queries. They swap, so that each has the quad of one query.
        for single in 0..tiling.singles {
            let first_quad = ACROSS * tiling.whole_quads + 2 * single;
            let lanes: Vec<String> = (0..4)
                .map(|lane| format!("left_tile[down][across / 4u * 4u + {lane}u][across % 4u]"))
                .collect();
            let value = format!("vec4f({ty}({}))", lanes.join(", "));
            let column = format!("across / 4u + {first_quad}u");
            wgsl!(
                shader,
                "workgroupBarrier();
                left_tile[down][across] = {ty}(mixed{});
                workgroupBarrier();
                {}",
                4 * tiling.whole_quads + single,
                attention.finish(
                    ["query + across % 4u", &column, &value],
                    tiling.tile_queries(),
                    first_quad + 2
                )
            );
        }
    }
}

/// A function of two arguments, applied in turn to `count` expressions.
pub(super) fn fold(function: &str, count: usize, item: impl Fn(usize) -> String) -> String {
    let mut expression = item(0);
    for index in 1..count {
        expression = format!("{function}({expression}, {})", item(index));
    }
    expression
}
