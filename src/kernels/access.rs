//! Reading and writing views, four columns (a quad) at a time.
//!
//! An aligned view is bound as `vec4f`s. Any other gets a function that gathers a quad, with zeros
//! past the last column. Callers keep rows and quads in range: nothing relies on what a device
//! does with an index outside a binding.

use diffc_ir::{DType, List};

use super::arithmetic::{quotient, remainder, sum, times};
use super::shader::{Access, Shader, wgsl};
use super::view::{View, merged};

/// A view bound to a shader.
pub(super) struct Bound {
    name: String,
    view: View,
    /// How many of the view's leading axes the shader's `instance` variable selects.
    instance_axes: usize,
    /// Elements per entry of the bound array.
    width: usize,
    start: usize,
}

impl Bound {
    /// Binds a view for [`Self::quad`], or with [`Access::ReadWrite`] for [`Self::store`].
    pub(super) fn quads(shader: &mut Shader, name: &str, view: &View, access: Access) -> Self {
        Self::instanced(shader, name, view, 0, access)
    }

    /// As [`Self::quads`], for the one matrix of a stack that `instance` selects.
    pub(super) fn instanced(
        shader: &mut Shader,
        name: &str,
        view: &View,
        instance_axes: usize,
        access: Access,
    ) -> Self {
        let mut outer = view.axes().rev();
        let is_aligned =
            outer.next().is_some_and(|(columns, stride)| columns.is_multiple_of(4) && stride == 1)
                && outer.all(|(extent, stride)| extent == 1 || stride.is_multiple_of(4))
                && view.offset.is_multiple_of(4);
        let bound = Self::new(shader, name, view, instance_axes, access, if is_aligned { 4 } else { 1 });
        match access {
            _ if is_aligned => {}
            Access::Read => bound.write_gather(shader),
            Access::ReadWrite => bound.write_scatter(shader),
        }
        bound
    }

    /// Binds a view for [`Self::element`].
    pub(super) fn elements(shader: &mut Shader, name: &str, view: &View, access: Access) -> Self {
        Self::new(shader, name, view, 0, access, 1)
    }

    fn new(
        shader: &mut Shader,
        name: &str,
        view: &View,
        instance_axes: usize,
        access: Access,
        width: usize,
    ) -> Self {
        let start = shader.bind(name, if width == 4 { "array<vec4f>" } else { "array<f32>" }, view, access);
        let stored: Vec<usize> =
            view.axes().map(|(extent, stride)| if stride == 0 { 1 } else { extent }).collect();
        shader.describe(&format!("{name}: {}", List(&stored)));
        Self { name: name.into(), view: view.clone(), instance_axes, width, start }
    }

    /// An expression for one element, which can also be assigned to.
    pub(super) fn element(&self, row: &str, column: &str) -> String {
        format!("{}[{}]", self.name, self.index(row, column))
    }

    /// An expression for a quad.
    pub(super) fn quad(&self, row: &str, quad: &str) -> String {
        if self.width == 4 { self.element(row, quad) } else { format!("gather_{}({row}, {quad})", self.name) }
    }

    /// A statement that stores a quad.
    pub(super) fn store(&self, row: &str, quad: &str, value: &str) -> String {
        match self.width {
            4 => format!("{} = {value};", self.element(row, quad)),
            _ => format!("scatter_{}({row}, {quad}, {value});", self.name),
        }
    }

    fn index(&self, row: &str, column: &str) -> String {
        let axes: Vec<(usize, usize)> = self.view.axes().collect();
        let (instances, matrix) = axes.split_at(self.instance_axes);
        let (rows, columns) = matrix.split_at(matrix.len() - 1);
        let mut terms = vec![format!("{}u", self.start / self.width)];
        terms.extend(coordinates("instance", instances, self.width));
        terms.extend(coordinates(row, rows, self.width));
        terms.extend(coordinates(column, columns, 1));
        sum(terms.iter().map(String::as_str))
    }

    fn write_gather(&self, shader: &mut Shader) {
        let (name, columns) = (&self.name, self.view.columns());
        let elements =
            ["x", "y", "z", "w"].map(|lane| self.element("row", &format!("inside.{lane}"))).join(", ");
        wgsl!(
            shader,
            "
            fn gather_{name}(row: u32, quad: u32) -> vec4f {{
                let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
                let inside = min(columns, vec4u({}u));
                let values = vec4f({elements});
                return select(vec4f(), values, columns == inside);
            }}",
            columns - 1
        );
    }

    fn write_scatter(&self, shader: &mut Shader) {
        let (name, columns) = (&self.name, self.view.columns());
        wgsl!(shader, "\nfn scatter_{name}(row: u32, quad: u32, values: vec4f) {{");
        for (position, lane) in ["x", "y", "z", "w"].into_iter().enumerate().take(columns) {
            let column = format!("quad * 4u + {position}u");
            let store = format!("{} = values.{lane};", self.element("row", &column));
            if position <= (columns - 1) % 4 {
                shader.lines(&store);
            } else {
                wgsl!(shader, "if {column} < {columns}u {{ {store} }}");
            }
        }
        shader.lines("}");
    }
}

/// The type to bind a weight's quads as, and the expression that widens one, named `stored`.
pub(super) fn stored_quads(dtype: DType) -> (&'static str, &'static str) {
    match dtype {
        DType::F32 => ("array<vec4f>", "stored"),
        DType::F16 => ("array<vec2u>", "vec4f(unpack2x16float(stored.x), unpack2x16float(stored.y))"),
    }
}

/// The terms of the address of the `index`th element of some axes, in units of `width` elements.
fn coordinates(index: &str, axes: &[(usize, usize)], width: usize) -> Vec<String> {
    let runs = merged(axes.iter().copied());
    let term = |(position, &(extent, stride)): (usize, &(usize, usize))| {
        let inner: usize = runs[position + 1..].iter().map(|&(extent, _)| extent).product();
        let outer = quotient(index, inner);
        let coordinate = if position == 0 { outer } else { remainder(&outer, extent) };
        (stride > 0).then(|| times(&coordinate, stride / width))
    };
    runs.iter().enumerate().filter_map(term).collect()
}

/// Binds views that have the same rows, and writes `load_input(row, quad)`, which reads them as if
/// they were joined along their columns.
pub(super) fn write_joined_input(shader: &mut Shader, sources: &[View]) {
    let name = |index: usize| if sources.len() == 1 { "input".into() } else { format!("input{index}") };
    let by_quads = sources[..sources.len() - 1].iter().all(|source| source.columns().is_multiple_of(4));
    let (position, unit) = if by_quads { ("quad", 4) } else { ("column", 1) };

    let mut cases = Vec::new();
    let mut start = 0;
    for (index, source) in sources.iter().enumerate() {
        let own = if start == 0 { position.into() } else { format!("{position} - {start}u") };
        let value = if by_quads {
            Bound::quads(shader, &name(index), source, Access::Read).quad("row", &own)
        } else {
            Bound::elements(shader, &name(index), source, Access::Read).element("row", &own)
        };
        start += source.columns().div_ceil(unit);
        cases.push(if by_quads && index + 1 == sources.len() {
            format!("return {value};")
        } else {
            format!("if {position} < {start}u {{ return {value}; }}")
        });
    }

    let cases = cases.join("\n");
    if by_quads {
        wgsl!(shader, "\nfn load_input(row: u32, quad: u32) -> vec4f {{\n{cases}\n}}");
    } else {
        wgsl!(
            shader,
            "
            fn input_at(row: u32, column: u32) -> f32 {{
                {cases}
                return 0.0;
            }}

            fn load_input(row: u32, quad: u32) -> vec4f {{
                let first = quad * 4u;
                return vec4f(input_at(row, first), input_at(row, first + 1u), input_at(row, first + 2u), input_at(row, first + 3u));
            }}"
        );
    }
}
