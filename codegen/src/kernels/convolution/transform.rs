//! A transform multiplies each row of a small square of quads by a matrix, and then each column. Winograd's
//! algorithm transforms its input, weights and products so, and the algorithm of phases its weights.

use diffc_ir::DType;
use diffc_runtime::internal::AdapterKind;

use super::Convolution;
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::access::Bound;
use crate::kernels::contraction::{Schedule, Stored};
use crate::kernels::matrix::BlockedMatrix;
use crate::kernels::shader::{Access, Launch, Shader, extents, wgsl};
use crate::kernels::template::{loop_bound, size};
use crate::kernels::tuning::Transforming;
use crate::kernels::view::View;

/// Row i gives result i from a line of inputs.
pub(super) type Matrix = &'static [&'static [f32]];

/// Writes `transform(line)`, which applies the matrix to one line.
pub(super) fn write_function(shader: &mut Shader, matrix: Matrix) {
    let mut results = Vec::new();
    for factors in matrix {
        results.push(weighted_sum(factors, |index| format!("v[{index}]")) + ",");
    }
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
        results.join("\n")
    );
}

/// The sum of some terms with these factors, such as `4.0 * v[0] - 5.0 * v[2] + v[4]`.
fn weighted_sum(factors: &[f32], term: impl Fn(usize) -> String) -> String {
    let mut sum = String::new();
    for (index, &factor) in factors.iter().enumerate() {
        let sign = if factor < 0.0 { "-" } else { "+" };
        let magnitude = factor.abs();
        if magnitude == 1.0 {
            sum += &format!(" {sign} {}", term(index));
        } else if magnitude != 0.0 {
            sum += &format!(" {sign} {magnitude:?} * {}", term(index));
        }
    }
    sum.trim_start_matches([' ', '+']).to_owned()
}

/// The form of a transform's code.
#[derive(Clone, Copy)]
pub(super) enum Form {
    /// Many loads are in flight at once, which a GPU needs.
    Unrolled,
    /// There is one copy of each line's loads and stores.
    Loops,
}

impl Form {
    pub(super) fn of(adapter: AdapterKind) -> Self {
        match adapter {
            AdapterKind::Hardware => Self::Unrolled,
            AdapterKind::Software => Self::Loops,
        }
    }
}

/// Writes the code that transforms the rows of a square and then its columns.
///
/// `load(x)` is an expression for the input in column `x` of the row that the WGSL variable `y` counts.
/// `store(y, value)` is a statement that stores the result in row `y` of the column that the variable `x`
/// counts.
pub(super) fn write_square(
    shader: &mut Shader,
    matrix: Matrix,
    form: Form,
    load: impl Fn(usize) -> String,
    store: impl Fn(usize, &str) -> String,
) {
    match form {
        Form::Unrolled => write_unrolled(shader, matrix, load, store),
        Form::Loops => write_loops(shader, matrix, load, store),
    }
}

/// Transforms a square in straight code that keeps few registers alive.
///
/// A row of the input is loaded only when a row of the result needs it. The inner rows of Winograd's results
/// do not need the outer rows of the input, so they come first.
fn write_unrolled(
    shader: &mut Shader,
    matrix: Matrix,
    load: impl Fn(usize) -> String,
    store: impl Fn(usize, &str) -> String,
) {
    let inputs = matrix[0].len();
    let results = matrix.len();
    let mut is_loaded = vec![false; inputs];
    for result in (1..results - 1).chain([0, results - 1]) {
        let factors = matrix[result];
        for y in 0..inputs {
            if factors[y] != 0.0 && !is_loaded[y] {
                is_loaded[y] = true;
                wgsl!(shader, "var line{y}: array<vec4f, {results}>;");
                wgsl!(shader, "{{ let y = {y}u; line{y} = transform(array({})); }}", list(inputs, &load));
            }
        }
        for x in 0..results {
            let value = weighted_sum(factors, |y| format!("line{y}[{x}]"));
            wgsl!(shader, "{{ let x = {x}u; {} }}", store(result, &value));
        }
    }
}

/// Transforms a square in two loops.
///
/// Each turn shifts the square along by one line, so that nothing is indexed by a variable. The square
/// therefore stays in registers, and a software adapter compiles the loads and stores of only one line.
fn write_loops(
    shader: &mut Shader,
    matrix: Matrix,
    load: impl Fn(usize) -> String,
    store: impl Fn(usize, &str) -> String,
) {
    let inputs = matrix[0].len();
    let results = matrix.len();
    for y in 0..inputs {
        wgsl!(shader, "var line{y}: array<vec4f, {results}>;");
    }

    wgsl!(shader, "for (var y = 0u; y < {}; y++) {{", loop_bound(inputs));
    for y in 1..inputs {
        wgsl!(shader, "line{} = line{y};", y - 1);
    }
    wgsl!(shader, "line{} = transform(array({}));\n}}", inputs - 1, list(inputs, load));

    wgsl!(
        shader,
        "for (var x = 0u; x < {}; x++) {{\nlet column = transform(array({}));",
        loop_bound(results),
        list(inputs, |y| format!("line{y}[0]"))
    );
    for y in 0..results {
        shader.lines(&store(y, &format!("column[{y}]")));
    }
    for y in 0..inputs {
        let shifted = list(results, |x| format!("line{y}[{}]", (x + 1).min(results - 1)));
        wgsl!(shader, "line{y} = array({shifted});");
    }
    shader.lines("}");
    shader.loop_turns += inputs + results + 2;
}

/// `count` expressions with commas between them.
fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    let items: Vec<String> = (0..count).map(item).collect();
    items.join(", ")
}

impl Convolution<'_> {
    /// A view of the 3×3 weights after `transform`. It is a stack of blocked matrices, one for each instance
    /// of the product, and each has `taps` × `taps` taps. `layout` names it in the plan.
    pub(super) fn derive(
        &self,
        layout: &str,
        transform: Matrix,
        taps: usize,
        schedule: Schedule,
        queue: &mut dyn Queue,
    ) -> Result<View> {
        let matrix = self.matrix();
        let side = transform.len() / taps;
        let blocked = BlockedMatrix::new(&matrix.shape, false);
        let shape =
            [side * side, blocked.stored_shape(matrix.dtype)[0], taps * taps * 4 * blocked.depth(), 32];
        let make = |derived: &View| {
            weights_kernel(matrix, layout, transform, taps, derived, Form::of(self.tuning.kind))
        };
        if self.tuning.transforming == Transforming::AtLoad {
            return queue.derive(matrix, layout, &shape, &make);
        }
        let dtype = if schedule.takes_halves() { DType::F16 } else { DType::F32 };
        let words = dtype.bytes(shape.iter().product()) / 4;
        let derived = View::dense(queue.scratch(&[words]).memory, &shape).stored_as(dtype);
        queue.launch(make(&derived))?;
        Ok(derived)
    }
}

/// The kernel that fills `derived` for [`Convolution::derive`].
fn weights_kernel(
    matrix: &View,
    layout: &str,
    transform: Matrix,
    taps: usize,
    derived: &View,
    form: Form,
) -> Launch {
    let side = transform.len() / taps;
    let blocked = BlockedMatrix::new(&matrix.shape, false);
    let blocks = size(blocked.stored_shape(matrix.dtype)[0]);
    let terms = size(4 * blocked.depth());
    let name = format!("{layout}_weights_{}", extents(&matrix.shape));
    let mut shader = Shader::new(name, "Transforms a 3×3 convolution's weights.");
    let stored = blocked.write_loader(&mut shader, matrix);
    stored.define(&mut shader, false);
    if stored == Stored::Blocks {
        shader.lines(
            "
            fn one_term(k: u32, quad: u32) -> vec4f {
                let terms = unpack_terms(load_right(k & ~3u, quad));
                let is_odd = (k & 1u) == 1u;
                return select(select(terms[0], terms[1], is_odd), select(terms[2], terms[3], is_odd), (k & 2u) == 2u);
            }",
        );
    }
    let derived = Bound::quads(&mut shader, "derived", derived, Access::ReadWrite);
    write_function(&mut shader, transform);
    shader.thread_entry(blocks.value * terms.value * 8);
    wgsl!(
        shader,
        "let block = index / {};
        let term = index / 8u % {terms};
        let quad = block * 8u + index % 8u;",
        size(terms.value * 8)
    );
    let load = |x: usize| {
        let place = format!("(y * 3u + {x}u) * {terms} + term, quad");
        match stored {
            Stored::Blocks => format!("one_term({place})"),
            _ => stored.as_floats(&format!("load_right({place})")),
        }
    };
    let store = |y: usize, value: &str| {
        let instance = format!("{}u + x / {taps}u", y / taps * side);
        let tap = format!("{}u + x % {taps}u", y % taps * taps);
        let line = format!("((({instance}) * {blocks} + block) * {}u + {tap}) * {terms} + term", taps * taps);
        derived.store(&line, "index % 8u", value)
    };
    write_square(&mut shader, transform, form, load, store);
    shader.finish()
}

/// Writes `load_right` for derived weights, and gives the form of its quads. The variable `instance` selects
/// one matrix of the stack.
pub(super) fn write_derived_loader(shader: &mut Shader, derived: &View) -> Stored {
    let line =
        format!("(instance * {} + quad / 8u) * {} + k", size(derived.shape[1]), size(derived.shape[2]));
    let weights = Bound::quads(shader, "weights", derived, Access::Read);
    let value = weights.stored_quad(&line, "quad % 8u");
    wgsl!(shader, "\nfn load_right(k: u32, quad: u32) -> {} {{ return {value}; }}", weights.stored().ty());
    weights.stored()
}
