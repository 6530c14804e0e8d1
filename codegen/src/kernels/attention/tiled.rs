//! One kernel with an online softmax, which never stores a score.
//!
//! A thread keeps a query and its result in registers, and a workgroup stages keys and values a tile
//! at a time. After every four keys, the result so far is rescaled to the largest score so far. A head
//! that is too wide for one thread's registers is shared by several, which add up their parts of each score.

use diffc_runtime::internal::FLOP_BUDGET;

use super::{Attention, BAND_QUERIES, Mask, write_count};
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::access::Bound;
use crate::kernels::arithmetic::{clamped, plus, quotient, remainder};
use crate::kernels::shader::{Access, LOOP_BUDGET, Launch, Shader, extents, wgsl};
use crate::kernels::template::{loop_bound, offset, size};

const THREADS: usize = 64;
/// The most quads of a head that one thread holds.
const OWN_QUADS: usize = 16;
/// Of WebGPU's default 16 KiB, what the scores' parts leave.
const TILE_QUADS: usize = 960;
const MOST_KEYS: usize = 16;

/// How the work on one head is laid out.
#[derive(Clone, Copy)]
struct Tiling {
    /// The threads that share a query, and the quads that each holds.
    parts: usize,
    own: usize,
    /// The keys in a tile.
    keys: usize,
    /// Whether there is room for their values too. Otherwise those are read from storage.
    stages_values: bool,
}

impl Attention<'_> {
    fn tiling(&self) -> Tiling {
        let parts = self.queries.quads().div_ceil(OWN_QUADS).next_power_of_two();
        let own = self.queries.quads().div_ceil(parts);
        let both = (TILE_QUADS / (2 * parts * own) / 4 * 4).min(MOST_KEYS);
        Tiling { parts, own, keys: both.max(4), stages_values: both > 0 }
    }

    fn loop_turns(&self) -> usize {
        let tile = self.tiling().keys;
        self.keys.shape[2].div_ceil(tile) * (tile / 4 + 2) + 1
    }

    /// Partial attention cannot be tiled, because one dispatch may not write two views of the same buffer.
    pub(super) fn can_be_tiled(&self) -> bool {
        let Tiling { parts, own, .. } = self.tiling();
        self.logarithms.is_none() && 4 * parts * own <= TILE_QUADS && self.loop_turns() <= LOOP_BUDGET
    }

    fn flops_per_query(&self) -> usize {
        4 * self.keys.rows() * self.keys.columns()
    }

    pub(super) fn tiled(&self, queue: &mut dyn Queue) -> Result<()> {
        let count = self.queries.shape[2];
        let bands = count.div_ceil((FLOP_BUDGET as usize / self.flops_per_query()).max(1));
        let queries = count.div_ceil(bands).next_multiple_of(BAND_QUERIES);
        self.bands(self.queries.shape[1], queries).try_for_each(|band| queue.launch(band.kernel()))
    }

    fn kernel(&self) -> Launch {
        let tiling @ Tiling { parts, own, keys: tile, .. } = self.tiling();
        let (shape, keys, quads, pitch) =
            (&self.output.shape, self.keys.shape[2], self.output.quads(), parts * own);
        let name = format!("attention_{}_by_{keys}{}", extents(shape), self.epilogue.suffix(&self.output));
        let mut shader =
            Shader::new(name, &format!("Attention with an online softmax, {tile} keys at a time."));
        shader.lines("\nvar<private> instance: u32;");
        for (name, view) in [("queries", &self.queries), ("keys", &self.keys), ("values", &self.values)] {
            let last = format!("min(token, {})", size(view.shape[2] - 1));
            let value = Bound::instanced(&mut shader, name, view, 2, Access::Read)
                .quad(&last, &clamped("quad", pitch, quads));
            let value = if pitch > quads {
                format!("select(vec4f(), {value}, quad < {})", size(quads))
            } else {
                value
            };
            wgsl!(shader, "fn load_{name}(token: u32, quad: u32) -> vec4f {{ return {value}; }}");
        }
        self.epilogue.write_instanced(&mut shader, &self.output, 2);
        let all = size(keys);
        let (end, visible) = match self.mask {
            Mask::All => (all.to_string(), all.to_string()),
            Mask::Causal { first_query } => {
                (all.to_string(), format!("min(query + {}, {all})", offset(first_query + 1)))
            }
            Mask::Counted(count) => {
                write_count(&mut shader, count, keys);
                ("counted_keys()".into(), "end".into())
            }
        };
        tiling
            .staged()
            .iter()
            .for_each(|name| wgsl!(shader, "var<workgroup> staged_{name}: array<vec4f, {}>;", tile * pitch));
        if parts > 1 {
            wgsl!(shader, "var<workgroup> shares: array<vec4f, {THREADS}>;");
        }

        let (each, tiles) = (THREADS / parts, shape[2].div_ceil(THREADS / parts));
        shader.workgroup_entry("tile", shape[0] * shape[1] * tiles, THREADS);
        wgsl!(
            shader,
            "instance = tile / {tiles};
            let query = tile % {tiles} * {each}u + {};
            let part = {};
            let end = {end};
            let visible = vec4u({visible});
            var largest = -1e30;
            var total = 0.0;",
            quotient("thread", parts),
            remainder("thread", parts),
            tiles = size(tiles),
        );
        (0..own).for_each(|i| {
            wgsl!(
                shader,
                "let q{i} = load_queries(query, {}) * {:?}; var mixed{i} = vec4f();",
                tiling.quad(i),
                self.scale
            )
        });

        wgsl!(shader, "\nfor (var first = 0u; first < end; first += {tile}u) {{");
        tiling.write_staging(&mut shader);
        tiling.write_scores(&mut shader);
        tiling.write_mixing(&mut shader);
        wgsl!(
            shader,
            "}}\nworkgroupBarrier();\n}}\n\nif query >= {} {{ return; }}\nlet normaliser = 1.0 / total;",
            size(shape[2])
        );
        for i in 0..own {
            let call = format!("finish(query, {}, mixed{i} * normaliser);", tiling.quad(i));
            shader.lines(&if (i + 1) * parts > quads {
                format!("if {} < {} {{ {call} }}", tiling.quad(i), size(quads))
            } else {
                call
            });
        }
        shader.loop_turns += self.loop_turns();
        Launch { flops: (self.flops_per_query() * shape[2]) as u64, ..shader.finish() }
    }
}

impl Tiling {
    fn staged(self) -> &'static [&'static str] {
        &["keys", "values"][..1 + usize::from(self.stages_values)]
    }

    /// The head's quad that is the thread's `own`-th.
    fn quad(self, own: usize) -> String {
        plus("part", own * self.parts)
    }

    fn in_tile(self, name: &str, key: usize, own: usize) -> String {
        format!("staged_{name}[{}]", plus("at", (key * self.own + own) * self.parts))
    }

    /// The workgroup loads the tile that starts at `first`.
    fn write_staging(self, shader: &mut Shader) {
        let (staged, tile, pitch) = (self.staged(), self.keys, self.parts * self.own);
        for (name, start) in
            staged.iter().flat_map(|name| (0..tile * pitch).step_by(THREADS).map(move |start| (name, start)))
        {
            let slot = plus("thread", start);
            let store = format!(
                "staged_{name}[{slot}] = load_{name}(first + {}, {});",
                quotient(&slot, pitch),
                remainder(&slot, pitch)
            );
            shader.lines(&if start + THREADS > tile * pitch {
                format!("if {slot} < {}u {{ {store} }}", tile * pitch)
            } else {
                store
            });
        }
    }

    /// Opens the loop over the tile, and gives `scores` for four keys.
    fn write_scores(self, shader: &mut Shader) {
        let (Self { parts, own, keys: tile, .. }, pitch) = (self, self.parts * self.own);
        wgsl!(
            shader,
            "workgroupBarrier();
            for (var key = 0u; key < {}; key += 4u) {{
                let at = key * {pitch}u + part;
                var dot0 = vec4f(); var dot1 = vec4f(); var dot2 = vec4f(); var dot3 = vec4f();",
            loop_bound(tile)
        );
        for i in 0..own {
            shader.lines(
                &(0..4)
                    .map(|key| format!("dot{key} = fma(q{i}, {}, dot{key}); ", self.in_tile("keys", key, i)))
                    .collect::<String>(),
            );
        }
        shader.lines("var scores = vec4f(1.0) * mat4x4f(dot0, dot1, dot2, dot3);");
        if parts > 1 {
            let all: Vec<String> =
                (0..parts).map(|other| format!("shares[{}]", plus("thread - part", other))).collect();
            wgsl!(
                shader,
                "shares[thread] = scores;\nworkgroupBarrier();\nscores = {};\nworkgroupBarrier();",
                all.join(" + ")
            );
        }
    }

    /// Adds those keys' values to the result so far.
    fn write_mixing(self, shader: &mut Shader) {
        let Self { own, stages_values, .. } = self;
        shader.lines(
            "let seen = first + key + vec4u(0u, 1u, 2u, 3u) < visible;
            scores = select(vec4f(largest), scores, seen);
            let top = max(largest, max(max(scores.x, scores.y), max(scores.z, scores.w)));
            let kept = exp(max(largest - top, -80.0));
            let weights = select(vec4f(), exp(scores - top), seen);
            largest = top;
            total = total * kept + dot(weights, vec4f(1.0));",
        );
        for i in 0..own {
            let value = |key| {
                if stages_values {
                    self.in_tile("values", key, i)
                } else {
                    format!("load_values(first + key + {key}u, {})", self.quad(i))
                }
            };
            let sum = (0..4).fold(format!("mixed{i} * kept"), |sum, key| {
                format!("fma(vec4f(weights[{key}]), {}, {sum})", value(key))
            });
            wgsl!(shader, "mixed{i} = {sum};");
        }
    }
}
