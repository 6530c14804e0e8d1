//! Kernels that compute each element on its own: pointwise functions, and copies between views.

use super::access::Bound;
use super::epilogue::Epilogue;
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::view::View;

pub(super) fn pointwise(input: &View, steps: &Epilogue, output: &View) -> Launch {
    let name = format!("pointwise_{}{}", extents(&output.shape), steps.suffix(output));
    map(Shader::new(name, "Pointwise functions."), Some(&input.broadcast(&output.shape)), steps, output)
}

/// Copies between views of one shape. Their strides make it the named operation.
pub(crate) fn copy(operation: &str, input: &View, output: &View) -> Launch {
    let summary = format!("A copy between strided views, for {operation}.");
    map(
        Shader::new(format!("{operation}_{}", extents(&output.shape)), &summary),
        Some(input),
        &Epilogue::default(),
        output,
    )
}

pub(super) fn zeros(output: &View) -> Launch {
    map(
        Shader::new(format!("zeros_{}", extents(&output.shape)), "Zeros."),
        None,
        &Epilogue::default(),
        output,
    )
}

fn map(mut shader: Shader, input: Option<&View>, steps: &Epilogue, output: &View) -> Launch {
    let value = input.map_or("vec4f()".into(), |view| {
        Bound::quads(&mut shader, "input", view, Access::Read).quad("row", "quad")
    });
    steps.write(&mut shader, output);
    shader.quad_entry(output);
    wgsl!(shader, "finish(row, quad, {value});");
    shader.finish()
}
