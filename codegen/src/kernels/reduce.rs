//! A team is a workgroup whose threads each have a value, and all need the sum or the largest of those
//! values.

use super::shader::{Shader, wgsl};
use super::template::loop_bound;

/// The threads that share one reduction.
#[derive(Clone, Copy, Debug)]
pub(super) struct Team {
    /// How many threads there are. It is a power of two.
    pub(super) threads: usize,
    pub(super) method: Method,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Method {
    /// The values go to workgroup memory, and each round halves their number. This needs no feature.
    Tree,
    /// Each subgroup reduces its values, and then all the subgroups' results. This works whatever size the
    /// subgroups have, and whichever threads are in each.
    Subgroups,
    /// The team is exactly one subgroup, so it needs no barrier.
    OneSubgroup,
}

#[derive(Clone, Copy)]
pub(super) enum Reduction {
    Sum,
    Max,
}

impl Reduction {
    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Max => "max",
        }
    }

    /// The function of WGSL that reduces over a subgroup.
    fn builtin(self) -> &'static str {
        match self {
            Self::Sum => "subgroupAdd",
            Self::Max => "subgroupMax",
        }
    }

    /// An expression that leaves the result as it is. For a maximum, the subgroup's result will do.
    fn neutral(self) -> &'static str {
        match self {
            Self::Sum => "0.0",
            Self::Max => "own",
        }
    }

    fn combined(self, a: &str, b: &str) -> String {
        match self {
            Self::Sum => format!("{a} + {b}"),
            Self::Max => format!("max({a}, {b})"),
        }
    }
}

impl Team {
    /// Writes `team_sum(thread, value)` or `team_max(thread, value)`, which give every thread the result.
    pub(super) fn write(self, shader: &mut Shader, reductions: &[Reduction]) {
        if !matches!(self.method, Method::OneSubgroup) {
            wgsl!(shader, "\nvar<workgroup> shares: array<f32, {}>;", self.threads);
        }
        for &reduction in reductions {
            let name = reduction.name();
            let body = self.body(reduction);
            wgsl!(shader, "\nfn team_{name}(thread: u32, value: f32) -> f32 {{\n{body}\n}}");
        }
    }

    /// The body of the function for one reduction.
    fn body(self, reduction: Reduction) -> String {
        let builtin = reduction.builtin();
        let neutral = reduction.neutral();
        match self.method {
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
                loop_bound(self.threads),
                reduction.combined("part", "shares[other]")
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
                self.threads / 2,
                reduction.combined("shares[thread]", "shares[thread + width]")
            ),
        }
    }

    /// An upper bound on a thread's loop tests, when the team goes over `count` items and then reduces. It
    /// relies on a subgroup having at least four threads.
    pub(super) fn pass_turns(self, count: usize) -> usize {
        count.div_ceil(self.threads) + (self.threads / 4).max(self.threads.ilog2() as usize) + 2
    }
}
