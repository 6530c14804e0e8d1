//! Tiled attention is one kernel with an online softmax, which never stores a score.
//!
//! A thread keeps a query and its result in registers, and a workgroup stages keys and values a tile
//! at a time. After every four keys, the result so far is rescaled to the largest score so far. A head
//! that is too wide for one thread's registers is shared by several, which add up their parts of each score.

use diffc_runtime::internal::FLOP_BUDGET;

use super::{Attention, BAND_QUERIES, Mask, ranges, write_count};
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::access::Bound;
use crate::kernels::arithmetic::{clamped, plus, quotient, remainder};
use crate::kernels::shader::{Access, LOOP_BUDGET, Launch, Shader, extents, wgsl};
use crate::kernels::template::{loop_bound, offset, size};

const THREADS: usize = 64;
/// The most quads of a head that one thread holds.
const MOST_THREAD_QUADS: usize = 16;
/// The quads of workgroup memory for a tile. WebGPU's default is 1,024, and each thread takes one for
/// `shares`.
const TILE_QUADS: usize = 960;
/// The most keys in a tile.
const MOST_KEYS: usize = 16;

/// How the work on one head is laid out.
#[derive(Clone, Copy)]
struct Tiling {
    /// How many threads share a query.
    parts: usize,
    /// How many quads of the head each of those threads holds.
    thread_quads: usize,
    /// How many keys are in a tile.
    keys: usize,
    /// Whether a tile has room for the keys' values too. If not, the values are read from storage.
    stages_values: bool,
}

impl Attention<'_> {
    fn tiling(&self) -> Tiling {
        let parts = self.queries.quads().div_ceil(MOST_THREAD_QUADS).next_power_of_two();
        let thread_quads = self.queries.quads().div_ceil(parts);
        let pairs_that_fit = TILE_QUADS / (2 * parts * thread_quads);
        // Keys are taken four at a time.
        let keys = (pairs_that_fit / 4 * 4).clamp(4, MOST_KEYS);
        Tiling { parts, thread_quads, keys, stages_values: pairs_that_fit >= 4 }
    }

    fn loop_turns(&self) -> usize {
        let tile_keys = self.tiling().keys;
        self.keys.shape[2].div_ceil(tile_keys) * (tile_keys / 4 + 2) + 1
    }

    /// Whether four keys fit a tile, and the loops keep to their budget. Partial attention cannot be tiled,
    /// because one dispatch may not write two views of the same buffer.
    pub(super) fn can_be_tiled(&self) -> bool {
        let four_keys_fit = 4 * self.tiling().pitch() <= TILE_QUADS;
        self.logarithms.is_none() && four_keys_fit && self.loop_turns() <= LOOP_BUDGET
    }

    fn flops_per_query(&self) -> usize {
        4 * self.keys.rows() * self.keys.columns()
    }

    /// Queues one dispatch for each band. A band has all heads, and about as many queries as one dispatch's
    /// budget of arithmetic allows.
    pub(super) fn tiled(&self, queue: &mut dyn Queue) -> Result<()> {
        let heads = 0..self.queries.shape[1];
        let query_count = self.queries.shape[2];
        let most_queries = (FLOP_BUDGET as usize / self.flops_per_query()).max(1);
        let bands = query_count.div_ceil(most_queries);
        let band_queries = query_count.div_ceil(bands).next_multiple_of(BAND_QUERIES);
        for queries in ranges(query_count, band_queries) {
            queue.launch(self.band(&heads, &queries).kernel())?;
        }
        Ok(())
    }

    fn kernel(&self) -> Launch {
        let tiling = self.tiling();
        let shape = &self.output.shape;
        let key_count = self.keys.shape[2];
        let suffix = self.epilogue.suffix(&self.output);
        let name = format!("attention_{}_by_{key_count}{suffix}", extents(shape));
        let summary = format!("Attention with an online softmax, {} keys at a time.", tiling.keys);
        let mut shader = Shader::new(name, &summary);

        shader.lines("\nvar<private> instance: u32;");
        self.write_loaders(&mut shader, tiling);
        self.epilogue.write_instanced(&mut shader, &self.output, 2);
        if let Mask::Counted(count) = self.mask {
            write_count(&mut shader, count, key_count);
        }
        tiling.declare_workgroup_memory(&mut shader);

        self.open(&mut shader, tiling);
        wgsl!(shader, "\nfor (var first = 0u; first < end; first += {}u) {{", tiling.keys);
        tiling.write_staging(&mut shader);
        tiling.write_scores(&mut shader);
        tiling.write_mixing(&mut shader);
        shader.lines("}\nworkgroupBarrier();\n}\n");
        self.write_stores(&mut shader, tiling);

        shader.loop_turns += self.loop_turns();
        Launch { flops: (self.flops_per_query() * shape[2]) as u64, ..shader.finish() }
    }

    /// Writes `load_queries`, `load_keys` and `load_values`. Past the last token they repeat that token, and
    /// past the head's last quad they give zeros.
    fn write_loaders(&self, shader: &mut Shader, tiling: Tiling) {
        let quads = self.output.quads();
        let quad = clamped("quad", tiling.pitch(), quads);
        for (name, view) in [("queries", &self.queries), ("keys", &self.keys), ("values", &self.values)] {
            let token = format!("min(token, {})", size(view.shape[2] - 1));
            let mut value = Bound::instanced(shader, name, view, 2, Access::Read).quad(&token, &quad);
            if tiling.pitch() > quads {
                value = format!("select(vec4f(), {value}, quad < {})", size(quads));
            }
            wgsl!(shader, "fn load_{name}(token: u32, quad: u32) -> vec4f {{ return {value}; }}");
        }
    }

    /// Opens the entry point, and loads the thread's part of its query. The workgroup's loop over the keys
    /// stops at `end`, and the query sees the first `visible` of them.
    fn open(&self, shader: &mut Shader, tiling: Tiling) {
        let all = size(self.keys.shape[2]);
        let end = match self.mask {
            Mask::All | Mask::Causal { .. } => all.to_string(),
            Mask::Counted(_) => "counted_keys()".into(),
        };
        let visible = match self.mask {
            Mask::All => all.to_string(),
            Mask::Causal { first_query } => format!("min(query + {}, {all})", offset(first_query + 1)),
            Mask::Counted(_) => "end".into(),
        };

        let shape = &self.output.shape;
        let workgroup_queries = THREADS / tiling.parts;
        let tiles = shape[2].div_ceil(workgroup_queries);
        shader.workgroup_entry("tile", shape[0] * shape[1] * tiles, THREADS);
        wgsl!(
            shader,
            "instance = tile / {tiles};
            let query = tile % {tiles} * {workgroup_queries}u + {};
            let part = {};
            let end = {end};
            let visible = vec4u({visible});
            var largest = -1e30;
            var total = 0.0;",
            quotient("thread", tiling.parts),
            remainder("thread", tiling.parts),
            tiles = size(tiles),
        );
        let scale = self.scale;
        for i in 0..tiling.thread_quads {
            let quad = tiling.quad(i);
            wgsl!(shader, "let q{i} = load_queries(query, {quad}) * {scale:?}; var mixed{i} = vec4f();");
        }
    }

    /// Divides the thread's part of the result by the softmax's denominator, and stores it.
    fn write_stores(&self, shader: &mut Shader, tiling: Tiling) {
        let query_count = size(self.output.shape[2]);
        let quads = self.output.quads();
        wgsl!(shader, "if query >= {query_count} {{ return; }}\nlet normaliser = 1.0 / total;");
        for i in 0..tiling.thread_quads {
            let quad = tiling.quad(i);
            let call = format!("finish(query, {quad}, mixed{i} * normaliser);");
            if (i + 1) * tiling.parts > quads {
                wgsl!(shader, "if {quad} < {} {{ {call} }}", size(quads));
            } else {
                shader.lines(&call);
            }
        }
    }
}

impl Tiling {
    /// The quads that one key takes in a tile. This may be more than the head has.
    fn pitch(self) -> usize {
        self.parts * self.thread_quads
    }

    /// The names of the operands that go through workgroup memory.
    fn staged(self) -> &'static [&'static str] {
        if self.stages_values { &["keys", "values"] } else { &["keys"] }
    }

    /// An expression for the position in the head of the thread's quad number `index`.
    fn quad(self, index: usize) -> String {
        plus("part", index * self.parts)
    }

    /// An expression for the thread's quad number `index` of one of the four current keys, or of its value.
    fn in_tile(self, name: &str, key: usize, index: usize) -> String {
        format!("staged_{name}[{}]", plus("at", (key * self.thread_quads + index) * self.parts))
    }

    fn declare_workgroup_memory(self, shader: &mut Shader) {
        for name in self.staged() {
            wgsl!(shader, "var<workgroup> staged_{name}: array<vec4f, {}>;", self.keys * self.pitch());
        }
        if self.parts > 1 {
            wgsl!(shader, "var<workgroup> shares: array<vec4f, {THREADS}>;");
        }
    }

    /// Makes the workgroup load the tile that starts at the key `first`.
    fn write_staging(self, shader: &mut Shader) {
        let pitch = self.pitch();
        let slots = self.keys * pitch;
        for name in self.staged() {
            for start in (0..slots).step_by(THREADS) {
                let slot = plus("thread", start);
                let store = format!(
                    "staged_{name}[{slot}] = load_{name}(first + {}, {});",
                    quotient(&slot, pitch),
                    remainder(&slot, pitch)
                );
                if start + THREADS > slots {
                    wgsl!(shader, "if {slot} < {slots}u {{ {store} }}");
                } else {
                    shader.lines(&store);
                }
            }
        }
    }

    /// Opens the loop over the tile, and gives `scores` for four keys.
    fn write_scores(self, shader: &mut Shader) {
        let pitch = self.pitch();
        wgsl!(
            shader,
            "workgroupBarrier();
            for (var key = 0u; key < {}; key += 4u) {{
                let at = key * {pitch}u + part;
                var dot0 = vec4f(); var dot1 = vec4f(); var dot2 = vec4f(); var dot3 = vec4f();",
            loop_bound(self.keys)
        );
        for i in 0..self.thread_quads {
            let mut line = String::new();
            for key in 0..4 {
                line += &format!("dot{key} = fma(q{i}, {}, dot{key}); ", self.in_tile("keys", key, i));
            }
            shader.lines(&line);
        }
        shader.lines("var scores = vec4f(1.0) * mat4x4f(dot0, dot1, dot2, dot3);");

        // The threads that share a query add up their parts of the scores.
        if self.parts > 1 {
            let mut shares = Vec::new();
            for part in 0..self.parts {
                shares.push(format!("shares[{}]", plus("thread - part", part)));
            }
            wgsl!(
                shader,
                "shares[thread] = scores;\nworkgroupBarrier();\nscores = {};\nworkgroupBarrier();",
                shares.join(" + ")
            );
        }
    }

    /// Rescales the result so far, and adds the four keys' values to it.
    fn write_mixing(self, shader: &mut Shader) {
        shader.lines(
            "let seen = first + key + vec4u(0u, 1u, 2u, 3u) < visible;
            scores = select(vec4f(largest), scores, seen);
            let top = max(largest, max(max(scores.x, scores.y), max(scores.z, scores.w)));
            let kept = exp(max(largest - top, -80.0));
            let weights = select(vec4f(), exp(scores - top), seen);
            largest = top;
            total = total * kept + dot(weights, vec4f(1.0));",
        );
        for i in 0..self.thread_quads {
            let mut sum = format!("mixed{i} * kept");
            for key in 0..4 {
                let value = if self.stages_values {
                    self.in_tile("values", key, i)
                } else {
                    format!("load_values(first + key + {key}u, {})", self.quad(i))
                };
                sum = format!("fma(vec4f(weights[{key}]), {value}, {sum})");
            }
            wgsl!(shader, "mixed{i} = {sum};");
        }
    }
}
