//! This kernel computes the sinusoidal embedding of a timestep.
//!
//! WGSL promises `sin` and `cos` only to 2⁻¹¹, and only on [−π, π], while these angles reach
//! 1,000. So the kernel reduces the range itself and sums the Taylor series.

use diffc_ir::timestep_frequencies;

use super::access::Bound;
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::template::size;
use super::view::View;

pub(super) const SINE: &str = "
    // sin(angle + quarter_turns · π/2)
    fn sine(angle: f32, quarter_turns: i32) -> f32 {
        // π/2 in three parts, of which the first two give exact products.
        let turns = round(angle * 0.63661977);
        let x = fma(turns, -7.5497899e-8, fma(turns, -4.8375130e-4, fma(turns, -1.5703125, angle)));
        let square = x * x;
        let odd = x * (1.0 - square / 6.0 * (1.0 - square / 20.0 * (1.0 - square / 42.0 * (1.0 - square / 72.0))));
        let even = 1.0 - square / 2.0 * (1.0 - square / 12.0 * (1.0 - square / 30.0 * (1.0 - square / 56.0)));
        let quadrant = i32(turns) + quarter_turns;
        let value = select(odd, even, (quadrant & 1) == 1);
        return select(value, -value, (quadrant & 2) == 2);
    }";

/// Writes the constant `FREQUENCIES`, with eight numbers to a line.
pub(super) fn write_frequencies(shader: &mut Shader, frequencies: &[f32]) {
    wgsl!(shader, "\nconst FREQUENCIES = array<f32, {}>(", frequencies.len());
    let mut lines = Vec::new();
    for line in frequencies.chunks(8) {
        let numbers: Vec<String> = line.iter().map(|value| format!("{value:?}")).collect();
        lines.push(format!("{},", numbers.join(", ")));
    }
    wgsl!(shader, "{}\n);", lines.join("\n"));
}

pub(super) fn embedding(timesteps: &View, cos_first: bool, shift: f32, output: &View) -> Launch {
    let order = if cos_first { "cosines, then sines" } else { "sines, then cosines" };
    let name = format!("timestep_embedding_{}", extents(&output.shape));
    let mut shader = Shader::new(name, &format!("The timestep embedding: {order}."));
    let rows = output.rows();
    let width = output.columns();
    let timestep = Bound::elements(&mut shader, "timesteps", timesteps, Access::Read).element("0u", "row");
    let output = Bound::elements(&mut shader, "output", output, Access::ReadWrite).element("row", "column");

    let frequencies = timestep_frequencies(width, shift);
    let half = frequencies.len();
    write_frequencies(&mut shader, &frequencies);
    shader.lines(SINE);
    shader.thread_entry(rows * width);
    wgsl!(
        shader,
        "let row = index / {width};
        let column = index % {width};
        let value = sine({timestep} * FREQUENCIES[column % {half}u], i32(column {} {half}u));
        {output} = select(0.0, value, column < {}u);",
        if cos_first { "<" } else { ">=" },
        2 * half,
        width = size(width),
    );
    shader.finish()
}
