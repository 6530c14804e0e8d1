//! Separable linear maps of a small square of quads, which Winograd's three transforms are.

use super::Convolution;
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::contraction::Arithmetic;
use crate::kernels::matrix::BlockedMatrix;
use crate::kernels::shader::{Access, Launch, Shader, extents, wgsl};
use crate::kernels::template::{loop_bound, size};
use crate::kernels::view::View;

/// Row i gives result i from a line of inputs.
pub(super) type Matrix = &'static [&'static [f32]];

/// Writes `transform(line)`, which applies the matrix to one line.
pub(super) fn write_function(shader: &mut Shader, matrix: Matrix) {
    let row = |factors: &&[f32]| {
        let term =
            |(index, factor): (usize, &f32)| match (if *factor < 0.0 { "-" } else { "+" }, factor.abs()) {
                (_, 0.0) => String::new(),
                (sign, 1.0) => format!(" {sign} v[{index}]"),
                (sign, size) => format!(" {sign} {size:?} * v[{index}]"),
            };
        factors.iter().enumerate().map(term).collect::<String>().trim_start_matches([' ', '+']).to_owned()
            + ","
    };
    wgsl!(
        shader,
        "
        fn transform(v: array<vec4f, {}>) -> array<vec4f, {}> {{
            return array(
                {}
            );
        }}",
        matrix[0].len(),
        matrix.len(),
        matrix.iter().map(row).collect::<Vec<_>>().join("\n")
    );
}

/// Transforms the rows of a square, then its columns. `load` gives input (`y`, x), and `store` takes
/// result (y, `x`); the quoted coordinates are variables.
///
/// The loops shift the square through fixed places. Nothing is indexed by a variable, so it stays in
/// registers, and a software adapter compiles only one line's loads and stores.
pub(super) fn write_loops(
    shader: &mut Shader,
    matrix: Matrix,
    load: impl Fn(usize) -> String,
    store: impl Fn(usize, &str) -> String,
) {
    let (inputs, results) = (matrix[0].len(), matrix.len());
    let list =
        |count: usize, item: &dyn Fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    (0..inputs).for_each(|y| wgsl!(shader, "var line{y}: array<vec4f, {results}>;"));
    wgsl!(shader, "for (var y = 0u; y < {}; y++) {{", loop_bound(inputs));
    (1..inputs).for_each(|y| wgsl!(shader, "line{} = line{y};", y - 1));
    wgsl!(shader, "line{} = transform(array({}));\n}}", inputs - 1, list(inputs, &load));
    wgsl!(
        shader,
        "for (var x = 0u; x < {}; x++) {{\nlet column = transform(array({}));",
        loop_bound(results),
        list(inputs, &|y| format!("line{y}[0]"))
    );
    (0..results).for_each(|y| shader.lines(&store(y, &format!("column[{y}]"))));
    for y in 0..inputs {
        wgsl!(
            shader,
            "line{y} = array({});",
            list(results, &|x| format!("line{y}[{}]", (x + 1).min(results - 1)))
        );
    }
    shader.lines("}");
    shader.loop_turns += inputs + results + 2;
}

impl Convolution<'_> {
    /// The 3×3 matrix with its taps transformed, as a stack of blocked matrices of `taps` × `taps` each.
    pub(super) fn derive(
        &self,
        layout: &str,
        transform: Matrix,
        taps: usize,
        queue: &mut dyn Queue,
    ) -> Result<View> {
        let matrix = self.matrix();
        let side = transform.len() / taps;
        let blocked = BlockedMatrix::new(&matrix.shape, false);
        let shape = [side * side, blocked.shape()[0], taps * taps * 4 * blocked.depth(), 32];
        queue.derive(matrix, layout, &shape, &|derived| {
            weights_kernel(matrix, layout, transform, taps, derived)
        })
    }
}

/// The kernel that fills `derived` for [`Convolution::derive`].
fn weights_kernel(matrix: &View, layout: &str, transform: Matrix, taps: usize, derived: &View) -> Launch {
    let side = transform.len() / taps;
    let blocked = BlockedMatrix::new(&matrix.shape, false);
    let blocks = size(blocked.shape()[0]);
    let terms = size(4 * blocked.depth());
    let name = format!("{layout}_weights_{}", extents(&matrix.shape));
    let mut shader = Shader::new(name, "Transforms a 3×3 convolution's weights, when the stage is loaded.");
    blocked.write_loader(&mut shader, matrix, "k", Arithmetic::Float);
    shader.bind("derived", "array<vec4f>", derived, Access::ReadWrite);
    write_function(&mut shader, transform);
    shader.thread_entry(blocks.value * terms.value * 8);
    wgsl!(
        shader,
        "let block = index / {};
        let term = index / 8u % {terms};
        let quad = block * 8u + index % 8u;",
        size(terms.value * 8)
    );
    let load = |x: usize| format!("load_right((y * 3u + {x}u) * {terms} + term, quad)");
    let store = |y: usize, value: &str| {
        let instance = format!("{}u + x / {taps}u", y / taps * side);
        let tap = format!("{}u + x % {taps}u", y % taps * taps);
        let line = format!("((({instance}) * {blocks} + block) * {}u + {tap}) * {terms} + term", taps * taps);
        format!("derived[({line}) * 8u + index % 8u] = {value};")
    };
    write_loops(&mut shader, transform, load, store);
    shader.finish()
}

/// Writes `load_right` for the matrix of such a stack that `instance` selects.
pub(super) fn write_derived_loader(shader: &mut Shader, derived: &View) {
    let blocks = size(derived.shape[1]);
    let terms = size(derived.shape[2]);
    shader.bind("weights", "array<vec4f>", derived, Access::Read);
    shader.describe(&format!("weights: {}", diffc_ir::List(&derived.shape)));
    wgsl!(
        shader,
        "
        fn load_right(k: u32, quad: u32) -> vec4f {{
            return weights[((instance * {blocks} + quad / 8u) * {terms} + k) * 8u + quad % 8u];
        }}"
    );
}
