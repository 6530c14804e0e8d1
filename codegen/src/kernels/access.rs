//! Reading and writing views, four columns (a quad) at a time.
//!
//! An aligned view is bound as `vec4f`s. Any other gets a function that gathers a quad, with zeros
//! past the last column. Callers keep rows and quads in range: nothing relies on what a device
//! does with an index outside a binding.
//!
//! An i8 view is bound as words, each a quad. Bytes past its last column are zero. An f16 view is bound as
//! words too, so it needs no feature. Only an aligned one can be written.

use diffc_ir::{DType, List};

use super::arithmetic::{ZERO, quotient, remainder, sum, times};
use super::shader::{Access, Shader, wgsl};
use super::template::{offset, size};
use super::view::{View, merged};

pub(super) const WIDEN: &str = "
    // Four f16.
    fn widen(stored: vec2u) -> vec4f {
        return vec4f(unpack2x16float(stored.x), unpack2x16float(stored.y));
    }";

pub(super) const NARROW: &str = "
    // What f16 cannot hold becomes NaN, so that it fails the run and paints no wrong picture.
    fn narrow(value: vec4f) -> vec2u {
        let kept = clamp(value, vec4f(-65504.0), vec4f(65504.0));
        return select(vec2u(0x7e007e00u), vec2u(pack2x16float(kept.xy), pack2x16float(kept.zw)), all(kept == value));
    }";

/// A view bound to a shader.
pub(super) struct Bound {
    name: String,
    view: View,
    /// How many of the view's leading axes the shader's `instance` variable selects.
    instance_axes: usize,
    /// Elements per entry of the bound array.
    width: usize,
    start: usize,
    /// The columns of an i8 view that is read and written as floats. `view` is then its words.
    packed: Option<usize>,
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
        let is_bytes = view.dtype == DType::I8;
        let width = if !is_bytes && is_aligned(view) { 4 } else { 1 };
        let bound = Self::new(shader, name, view, instance_axes, access, width);
        match access {
            _ if is_bytes => return Self { packed: Some(view.columns()), ..bound },
            _ if width == 4 && view.dtype == DType::F16 => {
                shader.define(WIDEN);
                if access == Access::ReadWrite {
                    shader.define(NARROW);
                }
            }
            _ if width == 4 => {}
            Access::Read => bound.write_gather(shader, "vec4f"),
            Access::ReadWrite => bound.write_scatter(shader),
        }
        bound
    }

    /// Binds an i8 view for [`Self::quad`] to give four words at a time.
    fn word_quads(shader: &mut Shader, name: &str, view: &View) -> Self {
        let bound =
            Self::new(shader, name, view, 0, Access::Read, if is_aligned(&view.words()) { 4 } else { 1 });
        if bound.width == 1 {
            bound.write_gather(shader, "vec4u");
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
        let stored: Vec<usize> =
            view.axes().map(|(extent, stride)| if stride == 0 { 1 } else { extent }).collect();
        let (view, types, prefix) = match view.dtype {
            DType::I8 => (view.words(), ["array<u32>", "array<vec4u>"], "i8"),
            DType::F16 => (view.clone(), ["array<u32>", "array<vec2u>"], "f16"),
            DType::F32 => (view.clone(), ["array<f32>", "array<vec4f>"], ""),
        };
        let start = shader.bind(name, types[width / 4], &view, access);
        shader.describe(&format!("{name}: {prefix}{}", List(&stored)));
        Self { name: name.into(), view, instance_axes, width, start, packed: None }
    }

    /// An expression for one element. One of f32 can also be assigned to.
    pub(super) fn element(&self, row: &str, column: &str) -> String {
        let (name, index) = (&self.name, self.index(row, column));
        match (self.view.dtype, self.width) {
            (DType::F16, 1) => {
                format!("unpack2x16float({name}[{}])[{}]", quotient(&index, 2), remainder(&index, 2))
            }
            _ => format!("{name}[{index}]"),
        }
    }

    /// An expression for a quad.
    pub(super) fn quad(&self, row: &str, quad: &str) -> String {
        match (self.packed, self.width) {
            (Some(_), _) => format!("vec4f({})", unpacked(&self.element(row, quad))),
            (_, 4) if self.view.dtype == DType::F16 => format!("widen({})", self.element(row, quad)),
            (_, 4) => self.element(row, quad),
            _ => format!("gather_{}({row}, {quad})", self.name),
        }
    }

    /// A statement that stores a quad.
    pub(super) fn store(&self, row: &str, quad: &str, value: &str) -> String {
        match (self.packed, self.width) {
            (Some(columns), _) => {
                let inside = format!("{quad} * 4u + vec4u(0u, 1u, 2u, 3u) < vec4u({})", size(columns));
                let mask = if columns.is_multiple_of(4) {
                    "vec4u(255u)".into()
                } else {
                    format!("select(vec4u(), vec4u(255u), {inside})")
                };
                let bytes = format!("bitcast<vec4u>(vec4i({value})) & {mask}");
                format!(
                    "{} = dot({bytes}, vec4u(0x1u, 0x100u, 0x10000u, 0x1000000u));",
                    self.element(row, quad)
                )
            }
            (_, 4) if self.view.dtype == DType::F16 => {
                format!("{} = narrow({value});", self.element(row, quad))
            }
            (_, 4) => format!("{} = {value};", self.element(row, quad)),
            _ => format!("scatter_{}({row}, {quad}, {value});", self.name),
        }
    }

    fn index(&self, row: &str, column: &str) -> String {
        let axes: Vec<(usize, usize)> = self.view.axes().collect();
        let (instances, matrix) = axes.split_at(self.instance_axes);
        let (rows, columns) = matrix.split_at(matrix.len() - 1);
        let mut terms = coordinates("instance", instances, self.width);
        terms.extend(coordinates(row, rows, self.width));
        terms.extend(coordinates(column, columns, 1));
        let from_start = sum(terms.iter().map(String::as_str));
        let start = offset(self.start / self.width);
        if from_start == ZERO {
            start.to_string()
        } else if start.value == 0 {
            from_start
        } else {
            format!("{start} + {from_start}")
        }
    }

    fn write_gather(&self, shader: &mut Shader, ty: &str) {
        let (name, columns) = (&self.name, self.view.columns());
        let elements =
            ["x", "y", "z", "w"].map(|lane| self.element("row", &format!("inside.{lane}"))).join(", ");
        wgsl!(
            shader,
            "
            fn gather_{name}(row: u32, quad: u32) -> {ty} {{
                let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
                let inside = min(columns, vec4u({}));
                let values = {ty}({elements});
                return select({ty}(), values, columns == inside);
            }}",
            size(columns - 1)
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
                wgsl!(shader, "if {column} < {} {{ {store} }}", size(columns));
            }
        }
        shader.lines("}");
    }
}

/// Whether every quad of a view is one `vec4`.
fn is_aligned(view: &View) -> bool {
    let mut outer = view.axes().rev();
    outer.next().is_some_and(|(columns, stride)| columns.is_multiple_of(4) && stride == 1)
        && outer.all(|(extent, stride)| extent == 1 || stride.is_multiple_of(4))
        && view.offset.is_multiple_of(4)
}

/// A word's signed bytes as a `vec4i`. `unpack4xI8` would need an extension.
pub(super) fn unpacked(word: &str) -> String {
    format!("(vec4i(bitcast<i32>({word})) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u)")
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
/// they were joined along their columns. Of i8 views it reads four words.
pub(super) fn write_joined_input(shader: &mut Shader, sources: &[View]) {
    let name = |index: usize| if sources.len() == 1 { "input".into() } else { format!("input{index}") };
    let is_bytes = sources[0].dtype == DType::I8;
    let (element, ty) = if is_bytes { ("u32", "vec4u") } else { ("f32", "vec4f") };
    let columns = |source: &View| if is_bytes { source.quads() } else { source.columns() };
    let by_quads = sources[..sources.len() - 1].iter().all(|source| columns(source).is_multiple_of(4));
    let (position, unit) = if by_quads { ("quad", 4) } else { ("column", 1) };

    let mut cases = Vec::new();
    let mut start = 0;
    for (index, source) in sources.iter().enumerate() {
        let within = if start == 0 { position.into() } else { format!("{position} - {}", size(start)) };
        let value = if by_quads && is_bytes {
            Bound::word_quads(shader, &name(index), source).quad("row", &within)
        } else if by_quads {
            Bound::quads(shader, &name(index), source, Access::Read).quad("row", &within)
        } else {
            Bound::elements(shader, &name(index), source, Access::Read).element("row", &within)
        };
        start += columns(source).div_ceil(unit);
        cases.push(if by_quads && index + 1 == sources.len() {
            format!("return {value};")
        } else {
            format!("if {position} < {} {{ return {value}; }}", size(start))
        });
    }

    let cases = cases.join("\n");
    if by_quads {
        wgsl!(shader, "\nfn load_input(row: u32, quad: u32) -> {ty} {{\n{cases}\n}}");
    } else {
        wgsl!(
            shader,
            "
            fn input_at(row: u32, column: u32) -> {element} {{
                {cases}
                return {element}();
            }}

            fn load_input(row: u32, quad: u32) -> {ty} {{
                let first = quad * 4u;
                return {ty}(input_at(row, first), input_at(row, first + 1u), input_at(row, first + 2u), input_at(row, first + 3u));
            }}"
        );
    }
}
