//! Tiled attention is one kernel with an online softmax, which never stores a score. A workgroup takes some
//! queries of one head through all the keys, a tile of keys at a time. After each tile, the result so far is
//! rescaled to the largest score so far.
//!
//! `registers` and `matrices` are its two kernels. This module chooses one, and writes what they share. Scores
//! are in powers of two, so that the exponential is `exp2`.

use diffc_runtime::internal::FLOP_BUDGET;

use super::{Attention, matrices, ranges, registers, write_count};
use crate::Result;
use crate::kernels::access::Bound;
use crate::kernels::contraction::Stored;
use crate::kernels::shader::{Access, LOOP_BUDGET, Launch, Shader, extents, wgsl};
use crate::kernels::template::{offset, size};
use crate::kernels::{Queue, Tuning};

/// A band has a multiple of this many queries, which is a whole number of either kernel's tiles.
const BAND_QUERIES: usize = 128;

/// A score that no query sees. It is finite, since a shader may assume that every float is.
pub(super) const UNSEEN: &str = "-1e30";

/// With f16 factors a score's error grows with the score, and past this size the error would change weights
/// by a quarter or more. Such a score counts as an overflow.
const TRUSTED: &str = "
    // Gives NaN, which fails the run, if the largest score is 512 or more. f16 is too coarse for such scores.
    fn trusted(normaliser: f32, largest: f32) -> f32 {
        let is_coarse = (bitcast<u32>(largest) & 0x7fffffffu) >= 0x44000000u;
        return bitcast<f32>(select(bitcast<u32>(normaliser), 0x7fc00000u, is_coarse));
    }";

/// A kernel, and how it lays out its work.
#[derive(Clone, Copy)]
pub(super) enum Tiled {
    Registers(registers::Tiling),
    Matrices(matrices::Tiling),
}

/// The forms in which `load_queries`, `load_keys` and `load_values` give their quads.
#[derive(Clone, Copy)]
pub(super) struct Forms {
    pub(super) queries: Stored,
    pub(super) keys: Stored,
    pub(super) values: Stored,
}

impl Attention<'_> {
    /// The kernel for this attention, if it can be tiled. Partial attention cannot be, because one dispatch
    /// may not write two views of the same buffer. A bias is as large as the scores, so tiling would save little.
    pub(super) fn tiled_kernel(&self, tuning: &Tuning) -> Option<Tiled> {
        if self.logarithms.is_some()
            || self.bias.is_some()
            || self.queries.columns() > tuning.widest_tiled_head
        {
            return None;
        }
        let (kernel, turns) = match tuning.matrices().and_then(|units| matrices::Tiling::of(self, units)) {
            Some(tiling) => (Tiled::Matrices(tiling), tiling.loop_turns(self.key_count())),
            None => {
                let tiling = registers::Tiling::of(self, tuning.takes_halves())?;
                (Tiled::Registers(tiling), tiling.loop_turns(self.key_count()))
            }
        };
        (turns <= LOOP_BUDGET).then_some(kernel)
    }

    /// Queues one dispatch for each band. A band has all heads, and about as many queries as one dispatch's
    /// budget of arithmetic allows.
    pub(super) fn tiled(&self, kernel: Tiled, queue: &mut dyn Queue) -> Result<()> {
        let heads = 0..self.queries.shape[1];
        let query_count = self.query_count();
        let flops_per_query = 4 * self.keys.rows() * self.keys.columns();
        let most_queries = (FLOP_BUDGET as usize / flops_per_query).max(1);
        let bands = query_count.div_ceil(most_queries);
        let band_queries = query_count.div_ceil(bands).next_multiple_of(BAND_QUERIES);
        for queries in ranges(query_count, band_queries) {
            let band = self.band(&heads, &queries);
            let launch = match kernel {
                Tiled::Registers(tiling) => registers::kernel(&band, tiling),
                Tiled::Matrices(tiling) => matrices::kernel(&band, tiling),
            };
            queue.launch(Launch { flops: (flops_per_query * queries.len()) as u64, ..launch })?;
        }
        Ok(())
    }

    pub(super) fn query_count(&self) -> usize {
        self.queries.shape[2]
    }

    pub(super) fn key_count(&self) -> usize {
        self.keys.shape[2]
    }

    /// The workgroups, if each takes this many queries of one head.
    pub(super) fn workgroups(&self, tile_queries: usize) -> usize {
        self.queries.shape[0] * self.queries.shape[1] * self.query_count().div_ceil(tile_queries)
    }

    /// The factor from a query's product with a key to its score.
    pub(super) fn score_factor(&self) -> f32 {
        self.scale * std::f32::consts::LOG2_E
    }

    /// A shader with `finish` and three loaders, each of which takes a token and a quad of the head. Past the
    /// last token or quad, a loader repeats the last.
    pub(super) fn tiled_shader(&self, summary: &str, takes_halves: bool) -> (Shader, Forms) {
        let suffix = self.epilogue.suffix(&self.output);
        let name = format!("attention_{}_by_{}{suffix}", extents(&self.output.shape), self.key_count());
        let mut shader = Shader::new(name, summary);
        if takes_halves {
            shader.enable_f16();
            shader.lines(TRUSTED);
        }
        shader.lines("\nvar<private> instance: u32;\nvar<private> key_end: u32;");

        let last_query = size(self.query_count() - 1).to_string();
        let last_quad = size(self.output.quads() - 1);
        let mut write_loader = |name: &str, view, last_token: &str| {
            let bound = Bound::instanced(&mut shader, name, view, 2, Access::Read);
            let value =
                bound.stored_quad(&format!("min(token, {last_token})"), &format!("min(quad, {last_quad})"));
            let stored = bound.stored();
            stored.define(&mut shader, takes_halves);
            wgsl!(shader, "fn load_{name}(token: u32, quad: u32) -> {} {{ return {value}; }}", stored.ty());
            stored
        };
        let forms = Forms {
            queries: write_loader("queries", &self.queries, &last_query),
            keys: write_loader("keys", &self.keys, "key_end - 1u"),
            values: write_loader("values", &self.values, "key_end - 1u"),
        };
        self.epilogue.write_instanced(&mut shader, &self.output, 2);
        if let Some(count) = self.mask.count {
            write_count(&mut shader, count, self.key_count());
        }
        (shader, forms)
    }

    /// Starts the entry point's body: sets `instance` and `key_end`, and declares `first_query` and `end`.
    /// `end` is `key_end` as a value that a browser can see to be the same in every thread.
    pub(super) fn locate_tile(&self, shader: &mut Shader, tile_queries: usize) {
        let end = match self.mask.count {
            Some(_) => "counted_keys()".into(),
            None => size(self.key_count()).to_string(),
        };
        wgsl!(
            shader,
            "instance = tile / {tiles};
            let first_query = tile % {tiles} * {tile_queries}u;
            let end = {end};
            key_end = end;",
            tiles = size(self.query_count().div_ceil(tile_queries)),
        );
    }

    /// A `vec4u` of how many keys each of the four `queries` sees, unless every query sees all of every tile
    /// of `tile_keys`.
    pub(super) fn visible_keys(&self, queries: &str, tile_keys: usize) -> Option<String> {
        if let Some(first_query) = self.mask.first_query {
            return Some(format!("min({queries} + {}, vec4u(end))", offset(first_query + 1)));
        }
        (self.mask.count.is_some() || !self.key_count().is_multiple_of(tile_keys))
            .then(|| "vec4u(end)".into())
    }

    /// A statement that stores a quad of the result, if it is inside the result. The caller knows that it is
    /// one of a tile's `tile_queries` queries, and that `quad` is below `quad_reach`.
    pub(super) fn finish(
        &self,
        [query, quad, value]: [&str; 3],
        tile_queries: usize,
        quad_reach: usize,
    ) -> String {
        let mut checks = Vec::new();
        if !self.query_count().is_multiple_of(tile_queries) {
            checks.push(format!("{query} < {}", size(self.query_count())));
        }
        if quad_reach > self.output.quads() {
            checks.push(format!("{quad} < {}", size(self.output.quads())));
        }
        let call = format!("finish({query}, {quad}, {value});");
        if checks.is_empty() { call } else { format!("if {} {{ {call} }}", checks.join(" && ")) }
    }
}

/// Some quads of some tokens, which a workgroup loads together. The threads are a power of two.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub(super) tokens: usize,
    pub(super) quads: usize,
    pub(super) threads: usize,
}

impl Slots {
    /// The threads for each token. A power of two lets a thread find its place without a division.
    fn width(self) -> usize {
        self.quads.next_power_of_two()
    }

    /// How many quads a thread loads.
    pub(super) fn rounds(self) -> usize {
        (self.tokens * self.width()).div_ceil(self.threads)
    }

    /// Expressions for the token and the quad that a thread loads in one round.
    pub(super) fn position(self, round: usize) -> [String; 2] {
        let width = self.width();
        [format!("thread / {width}u + {}u", round * self.threads / width), format!("thread % {width}u")]
    }

    /// Code that runs `statements` if the thread has a quad in this round. Loads need this guard too, or a
    /// driver would move them into the guard of their store.
    pub(super) fn guarded(self, round: usize, statements: &str) -> String {
        let mut checks = Vec::new();
        let busy = self.tokens * self.width() - round * self.threads;
        if busy < self.threads {
            checks.push(format!("thread < {busy}u"));
        }
        if self.quads < self.width() {
            checks.push(format!("thread % {}u < {}u", self.width(), self.quads));
        }
        if checks.is_empty() {
            statements.into()
        } else {
            format!("if {} {{\n{statements}\n}}", checks.join(" && "))
        }
    }
}
