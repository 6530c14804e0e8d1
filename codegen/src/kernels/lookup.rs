//! These kernels read or write indices, which are whole numbers held as f32.

use diffc_ir::DType;

use super::access::Bound;
use super::arithmetic::{quotient, remainder};
use super::epilogue::Epilogue;
use super::planes;
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::template::{loop_bound, offset};
use super::view::View;

/// The size of a table's row in the pack and on the device, where it starts at a word.
pub(crate) fn table_row_bytes(dtype: DType, width: usize) -> usize {
    dtype.bytes(width).next_multiple_of(4)
}

/// Binds a table, and gives an expression for one `quad` of a row.
fn bind_table(shader: &mut Shader, table: &View, row: &str) -> String {
    let DType::Blocks(format) = table.dtype else {
        return Bound::quads(shader, "table", table, Access::Read).quad(row, "quad");
    };
    let row_bytes = table_row_bytes(table.dtype, table.columns());
    shader.bind(
        "table",
        "array<u32>",
        &View::dense(table.memory, &[table.rows(), row_bytes / 4]),
        Access::Read,
    );
    planes::write_table_loader(shader, format, row_bytes);
    format!("table_quad({row}, quad)")
}

/// The kernel that turns rows of a table, which the runtime has fetched in order, into floats.
pub(super) fn fetched_rows(rows: &View, epilogue: &Epilogue, output: &View) -> Launch {
    let name = format!("lookup_{}{}", extents(&output.shape), epilogue.suffix(output));
    let mut shader = Shader::new(name, "The rows that the runtime has fetched from a table.");
    let value = bind_table(&mut shader, rows, "row");
    epilogue.write(&mut shader, output);
    shader.quad_entry(output);
    wgsl!(shader, "finish(row, quad, {value});");
    shader.finish()
}

pub(super) fn iota(axis: usize, start: usize, output: &View) -> Launch {
    let name = format!("iota_{}", extents(&output.shape));
    let mut shader = Shader::new(name, &format!("Each element's index along axis {axis}, from {start}."));
    shader.bind("output", "array<f32>", output, Access::ReadWrite);
    let place = remainder(&quotient("index", output.strides[axis]), output.shape[axis]);
    shader.thread_entry(output.rows() * output.columns());
    wgsl!(shader, "output[index] = f32({place} + {});", offset(start));
    shader.finish()
}

/// The kernel that looks up each id in a table, whose first row is for the id `first`.
pub(super) fn gather(ids: &View, table: &View, first: usize, epilogue: &Epilogue, output: &View) -> Launch {
    let name = format!("gather_{}{}", extents(&output.shape), epilogue.suffix(output));
    let last = table.rows() - 1;
    let summary =
        format!("A table's row for each id from {first} to {}, and zeros for any other.", first + last);
    let mut shader = Shader::new(name, &summary);
    let id = Bound::elements(&mut shader, "ids", ids, Access::Read)
        .element(&quotient("row", ids.columns()), &remainder("row", ids.columns()));
    let value = bind_table(&mut shader, table, "entry");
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
