//! Banded attention takes a band of queries at a time. It stores their scores, applies the softmax to those
//! in place, and then mixes the values.
//!
//! Both products come from the contraction generator, so they get its schedules at any head width.
//! Only one band's scores exist at once.

use diffc_runtime::internal::AdapterKind;

use super::{Attention, BAND_QUERIES, Mask, ranges, write_count};
use crate::Result;
use crate::kernels::access::Bound;
use crate::kernels::arithmetic::clamped;
use crate::kernels::contraction::{self, Arithmetic, Extent, Loaders, Problem, Stored};
use crate::kernels::epilogue::Epilogue;
use crate::kernels::reduce::{Reduction, Team};
use crate::kernels::shader::{Access, Launch, Shader, extents, wgsl};
use crate::kernels::template::{loop_bound, offset, size};
use crate::kernels::view::View;
use crate::kernels::{Queue, Tuning, copy};

impl Attention<'_> {
    pub(super) fn banded(mut self, tuning: &Tuning, queue: &mut dyn Queue) -> Result<()> {
        let batch = self.queries.shape[0];
        let heads = self.queries.shape[1];
        let query_count = self.queries.shape[2];
        let key_count = self.keys.shape[2];
        // A GPU's neighbouring threads load neighbouring keys, and do so again for each tile of queries. With
        // many queries, it pays to copy the keys so that neighbouring keys are neighbours in memory.
        if tuning.kind == AdapterKind::Hardware && query_count > BAND_QUERIES {
            let keys = self.keys.transpose(&[0, 1, 3, 2]);
            let turned = queue.scratch(&keys.shape);
            queue.launch(copy("attention_keys", &keys, &turned))?;
            self.keys = turned.transpose(&[0, 1, 3, 2]);
        }
        // Rows are padded to whole quads, so that they are aligned whatever the number of keys.
        let row_length = key_count.next_multiple_of(4);
        let rows_that_fit = tuning.band_scores / (batch * row_length);
        let band_queries = ((rows_that_fit / heads / BAND_QUERIES).max(1) * BAND_QUERIES).min(query_count);
        let band_heads = (rows_that_fit / band_queries).clamp(1, heads);
        let scores = queue.scratch(&[batch, band_heads, band_queries, row_length]);

        for head_range in ranges(heads, band_heads) {
            for query_range in ranges(query_count, band_queries) {
                let band_scores = scores.slice(1, 0, head_range.len()).slice(2, 0, query_range.len());
                self.band(&head_range, &query_range).queue_band(&band_scores, tuning, queue)?;
            }
        }
        Ok(())
    }

    /// Queues the three dispatches of one band. `scores` is scratch memory.
    fn queue_band(&self, scores: &View, tuning: &Tuning, queue: &mut dyn Queue) -> Result<()> {
        let Self { queries, values, output, epilogue, .. } = self;
        let keys = self.keys.transpose(&[0, 1, 3, 2]);
        let no_steps = Epilogue::default();
        queue.launch(product(Extent::Quads, [queries, &keys, scores], &no_steps, self.mask, tuning))?;
        queue.launch(softmax(self, scores, tuning.team()))?;
        queue.launch(product(Extent::Depth, [scores, values, output], epilogue, self.mask, tuning))
    }
}

/// The kernel for one of the two products, for each item and head. `keys` is the extent that the keys run
/// along: the columns when it makes the scores, and the terms when it mixes the values.
fn product(
    keys: Extent,
    [left, right, output]: [&View; 3],
    epilogue: &Epilogue,
    mask: Mask<'_>,
    tuning: &Tuning,
) -> Launch {
    let (role, left_name, right_name, key_count) = match keys {
        Extent::Quads => ("scores", "queries", "keys", right.columns()),
        _ => ("mix", "scores", "values", right.shape[2]),
    };
    let name = format!("attention_{role}_{}{}", extents(&output.shape), epilogue.suffix(output));
    let mut shader =
        Shader::new(name, &format!("Attention: {left_name} × {right_name}, for each item and head."));
    let problem = Problem {
        instances: output.shape[0] * output.shape[1],
        rows: output.shape[2],
        quads: output.quads(),
        taps: 1,
        depth: left.quads(),
        arithmetic: Arithmetic::Float,
        counted: mask.count.and(Some(keys)),
        is_one_sum: false,
    };
    let mut terms = Bound::instanced(&mut shader, left_name, left, 2, Access::Read).quad("place", "quad");
    let term = clamped("k", problem.depth * 4, right.shape[2]);
    let right = Bound::instanced(&mut shader, right_name, right, 2, Access::Read);
    epilogue.write_instanced(&mut shader, output, 2);
    if let Some(count) = mask.count {
        write_count(&mut shader, count, key_count);
    }
    if problem.counted == Some(Extent::Depth) {
        // A staged schedule reads on to the end of its stage, where no score has been computed.
        terms = format!("select(vec4f(), {terms}, quad < counted_quads())");
    }
    wgsl!(
        shader,
        "
        fn locate(row: u32, tap: u32) -> u32 {{ return row; }}
        fn load_left(place: u32, quad: u32) -> vec4f {{ return {terms}; }}
        fn load_right(k: u32, quad: u32) -> vec4f {{ return {}; }}",
        right.quad(&term, "quad"),
    );
    let loaders = Loaders { left: Stored::Floats, right: Stored::Floats, is_padded: false };
    contraction::write(shader, problem, loaders, tuning.schedule(problem, false))
}

/// The kernel that applies the softmax to each row of scores, in place. The mix may read past the last
/// visible key, so the scores there become zero.
fn softmax(attention: &Attention<'_>, scores: &View, team: Team) -> Launch {
    let Attention { mask, mut scale, .. } = *attention;
    let keys = attention.key_count();
    let logarithms = attention.logarithms.as_ref();
    let name = format!("attention_softmax_{}", extents(&scores.shape));
    let mut shader =
        Shader::new(name, &format!("Attention: softmax({scale:?} · scores) along each row, in place."));
    let score = Bound::elements(&mut shader, "scores", scores, Access::ReadWrite).element("row", "key");
    let logarithms = logarithms.map(|view| Bound::quads(&mut shader, "logarithms", view, Access::ReadWrite));
    let mut visible = size(keys).to_string();
    let mut end = loop_bound(scores.columns()).to_string();
    if let Some(count) = mask.count {
        write_count(&mut shader, count, keys);
        visible = "counted_keys()".into();
        end = "counted_quads() * 4u".into();
    }
    if let Some(first_query) = mask.first_query {
        visible = format!("min(row % {} + {}, {visible})", size(scores.shape[2]), offset(first_query + 1));
    }
    // A bias is added as the scores are first read, and they are scaled then too.
    let mut add_bias = String::new();
    if let Some(bias) = &attention.bias {
        let bias = Bound::elements(&mut shader, "bias", bias, Access::Read).element("row", "key");
        add_bias = format!("{score} = {score} * {scale:?} + {bias};\n");
        scale = 1.0;
    }
    let threads = team.threads;
    team.write(&mut shader, &[Reduction::Max, Reduction::Sum]);
    shader.workgroup_entry("row", scores.rows(), threads);
    wgsl!(
        shader,
        "let visible = {visible};
        var largest = -3e38;
        for (var key = thread; key < visible; key += {threads}u) {{
            {add_bias}largest = max(largest, {score});
        }}
        largest = team_max(thread, largest);

        var total = 0.0;
        for (var key = thread; key < visible; key += {threads}u) {{
            let share = exp(({score} - largest) * {scale:?});
            {score} = share;
            total += share;
        }}
        let normaliser = 1.0 / team_sum(thread, total);

        for (var key = thread; key < {end}; key += {threads}u) {{
            {score} = select(0.0, {score} * normaliser, key < visible);
        }}"
    );
    if let Some(logarithms) = logarithms {
        let value = format!("vec4f(largest * {scale:?} - log(normaliser))");
        wgsl!(shader, "if thread == 0u {{ {} }}", logarithms.store("row", "0u", &value));
    }
    shader.loop_turns += 3 * team.pass_turns(scores.columns());
    shader.finish()
}
