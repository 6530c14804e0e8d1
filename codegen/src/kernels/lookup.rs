//! These kernels read or write indices, which are whole numbers held as f32.

use super::access::Bound;
use super::arithmetic::{quotient, remainder};
use super::epilogue::Epilogue;
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::template::loop_bound;
use super::view::View;

/// The kernel that looks up each id in a table, whose first row is for the id `first`.
pub(super) fn gather(ids: &View, table: &View, first: usize, epilogue: &Epilogue, output: &View) -> Launch {
    let name = format!("gather_{}{}", extents(&output.shape), epilogue.suffix(output));
    let last = table.rows() - 1;
    let summary =
        format!("A table's row for each id from {first} to {}, and zeros for any other.", first + last);
    let mut shader = Shader::new(name, &summary);
    let id = Bound::elements(&mut shader, "ids", ids, Access::Read)
        .element(&quotient("row", ids.columns()), &remainder("row", ids.columns()));
    let value = Bound::quads(&mut shader, "table", table, Access::Read).quad("entry", "quad");
    epilogue.write(&mut shader, output);
    shader.quad_entry(output);
    wgsl!(
        shader,
        "let wanted = floor({id}) - {first}.0;
        let entry = u32(clamp(wanted, 0.0, {last}.0));
        finish(row, quad, select(vec4f(), {value}, f32(entry) == wanted));"
    );
    shader.finish()
}

pub(super) fn argmax(input: &View, output: &View) -> Launch {
    let name = format!("argmax_{}", extents(&input.shape));
    let mut shader = Shader::new(name, "Where each row's largest element first occurs.");
    let rows = input.rows();
    let columns = input.columns();
    let input = Bound::elements(&mut shader, "input", input, Access::Read);
    let output = Bound::elements(&mut shader, "output", output, Access::ReadWrite).element("index", "0u");
    shader.thread_entry(rows);
    wgsl!(
        shader,
        "var best = 0u;
        for (var column = 1u; column < {columns}; column++) {{
            if {} > {} {{ best = column; }}
        }}
        {output} = f32(best);",
        input.element("index", "column"),
        input.element("index", "best"),
        columns = loop_bound(columns),
    );
    shader.loop_turns += columns;
    shader.finish()
}
