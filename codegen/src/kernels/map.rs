//! These kernels compute each element by itself. They are pointwise functions, and copies between views.

use super::access::Bound;
use super::epilogue::Epilogue;
use super::shader::{Access, Launch, Shader, extents, wgsl};
use super::view::View;

pub(super) fn pointwise(input: &View, steps: &Epilogue, output: &View) -> Launch {
    let name = format!("pointwise_{}{}", extents(&output.shape), steps.suffix(output));
    let shader = Shader::new(name, "Pointwise functions.");
    map(shader, Some(&input.broadcast(&output.shape)), steps, output)
}

/// Copies between views of one shape. Their strides decide what the copy does, and `operation` only names it.
pub(crate) fn copy(operation: &str, input: &View, output: &View) -> Launch {
    let name = format!("{operation}_{}", extents(&output.shape));
    let shader = Shader::new(name, &format!("A copy between strided views, for {operation}."));
    map(shader, Some(input), &Epilogue::default(), output)
}

pub(super) fn zeros(output: &View) -> Launch {
    let shader = Shader::new(format!("zeros_{}", extents(&output.shape)), "Zeros.");
    map(shader, None, &Epilogue::default(), output)
}

/// Applies the steps to each quad of the input, or to zeros if there is no input.
fn map(mut shader: Shader, input: Option<&View>, steps: &Epilogue, output: &View) -> Launch {
    let value = match input {
        Some(view) => Bound::quads(&mut shader, "input", view, Access::Read).quad("row", "quad"),
        None => "vec4f()".into(),
    };
    steps.write(&mut shader, output);
    shader.quad_entry(output);
    wgsl!(shader, "finish(row, quad, {value});");
    shader.finish()
}
