//! Reductions over a workgroup, which need no optional feature.

use super::shader::{Shader, wgsl};

#[derive(Clone, Copy)]
pub(super) enum Reduction {
    Sum,
    Max,
}

/// Writes `team_sum(thread, value)` or `team_max(thread, value)`, which give every thread the
/// result. `team` is a power of two.
pub(super) fn write_reductions(shader: &mut Shader, team: usize, reductions: &[Reduction]) {
    wgsl!(shader, "\nvar<workgroup> shares: array<f32, {team}>;");
    for reduction in reductions {
        let (name, combined) = match reduction {
            Reduction::Sum => ("sum", "shares[thread] + shares[thread + width]"),
            Reduction::Max => ("max", "max(shares[thread], shares[thread + width])"),
        };
        wgsl!(
            shader,
            "
            fn team_{name}(thread: u32, value: f32) -> f32 {{
                shares[thread] = value;
                workgroupBarrier();
                for (var width = {}u; width > 0u; width /= 2u) {{
                    if thread < width {{ shares[thread] = {combined}; }}
                    workgroupBarrier();
                }}
                let result = shares[0];
                workgroupBarrier();
                return result;
            }}",
            team / 2
        );
    }
}

/// The loop tests of one strided pass over `count` items and the reduction after it.
pub(super) fn pass_turns(count: usize, team: usize) -> usize {
    count.div_ceil(team) + team.ilog2() as usize + 2
}
