//! This kernel measures each channel's largest magnitude and mean square, for calibration. It has a workgroup
//! for each channel.

use super::access::Bound;
use super::reduce::{Reduction, Team};
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::template::loop_bound;
use super::view::View;

pub(super) fn magnitudes(input: &View, output: &View, team: Team) -> Launch {
    let rows = input.rows();
    let columns = input.columns();
    let name = format!("magnitudes_{}", extents(&[rows, columns]));
    let mut shader = Shader::new(name, "Each channel's largest magnitude, and its mean square.");
    let value = Bound::elements(&mut shader, "input", input, Access::Read).element("row", "column");
    let output = Bound::elements(&mut shader, "output", output, Access::ReadWrite);
    let threads = team.threads;
    team.write(&mut shader, &[Reduction::Max, Reduction::Sum]);
    shader.workgroup_entry("column", columns, threads);
    wgsl!(
        shader,
        "var largest = 0.0;
        var squares = 0.0;
        for (var row = thread; row < {end}; row += {threads}u) {{
            let value = {value};
            largest = max(largest, abs(value));
            squares += value * value;
        }}
        largest = team_max(thread, largest);
        squares = team_sum(thread, squares);
        if thread == 0u {{
            {} = largest;
            {} = squares / {rows}.0;
        }}",
        output.element("0u", "column"),
        output.element("1u", "column"),
        end = loop_bound(rows),
    );
    shader.loop_turns += team.pass_turns(rows) + team.pass_turns(0);
    shader.finish()
}
