//! Reductions over a workgroup.

use super::shader::{Shader, wgsl};
use super::template::loop_bound;

/// The threads that share one reduction.
#[derive(Clone, Copy, Debug)]
pub(super) struct Team {
    /// A power of two.
    pub(super) threads: usize,
    pub(super) method: Method,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Method {
    /// Halves in workgroup memory, which needs no feature.
    Tree,
    /// Within each subgroup and then across them, whatever their size and their threads.
    Subgroups,
    /// The team is exactly one subgroup, so it needs no barrier.
    OneSubgroup,
}

#[derive(Clone, Copy)]
pub(super) enum Reduction {
    Sum,
    Max,
}

impl Team {
    /// Writes `team_sum(thread, value)` or `team_max(thread, value)`, which give every thread the result.
    pub(super) fn write(self, shader: &mut Shader, reductions: &[Reduction]) {
        let threads = self.threads;
        if !matches!(self.method, Method::OneSubgroup) {
            wgsl!(shader, "\nvar<workgroup> shares: array<f32, {threads}>;");
        }
        for reduction in reductions {
            let (name, builtin, neutral) = match reduction {
                Reduction::Sum => ("sum", "subgroupAdd", "0.0"),
                Reduction::Max => ("max", "subgroupMax", "own"),
            };
            let combined = |a: &str, b: &str| match reduction {
                Reduction::Sum => format!("{a} + {b}"),
                Reduction::Max => format!("max({a}, {b})"),
            };
            let body = match self.method {
                Method::OneSubgroup => format!("return {builtin}(value);"),
                Method::Subgroups => format!(
                    "let own = {builtin}(value);
                    let lane = subgroupExclusiveAdd(1u);
                    let lanes = subgroupAdd(1u);
                    shares[thread] = select({neutral}, own, lane == 0u);
                    workgroupBarrier();
                    var part = {neutral};
                    for (var other = lane; other < {}; other += lanes) {{ part = {}; }}
                    workgroupBarrier();
                    return {builtin}(part);",
                    loop_bound(threads),
                    combined("part", "shares[other]")
                ),
                Method::Tree => format!(
                    "shares[thread] = value;
                    workgroupBarrier();
                    for (var width = {}u; width > 0u; width /= 2u) {{
                        if thread < width {{ shares[thread] = {}; }}
                        workgroupBarrier();
                    }}
                    let result = shares[0];
                    workgroupBarrier();
                    return result;",
                    threads / 2,
                    combined("shares[thread]", "shares[thread + width]")
                ),
            };
            wgsl!(shader, "\nfn team_{name}(thread: u32, value: f32) -> f32 {{\n{body}\n}}");
        }
    }

    /// The loop tests of one strided pass over `count` items and the reduction after it. A subgroup
    /// has at least four threads.
    pub(super) fn pass_turns(self, count: usize) -> usize {
        count.div_ceil(self.threads) + (self.threads / 4).max(self.threads.ilog2() as usize) + 2
    }
}
