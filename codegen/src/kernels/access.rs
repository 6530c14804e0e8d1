//! Kernels read and write views through a [`Bound`], usually four columns (a quad) at a time.
//!
//! A view is aligned if each of its quads is one `vec4` in memory, and it is then bound as an array of those.
//! Any other view gets a function that gathers a quad, with zeros past the last column. Callers keep rows and
//! quads in range, so nothing relies on what a device does with an index outside a binding.
//!
//! An i8 view is bound as words, each of which is a quad. The bytes past its last column are zero. An f16
//! view is bound as words too, so it needs no feature, except where a shader that has the type f16 reads it.
//! An f16 view can be written only if it is aligned.

use diffc_ir::{DType, List};

use super::arithmetic::{ZERO, quotient, remainder, sum, times};
use super::contraction::Stored;
use super::shader::{Access, Shader, wgsl};
use super::template::{offset, size};
use super::view::{View, merged};

pub(crate) const WIDEN: &str = "
    // Four f16.
    fn widen(stored: vec2u) -> vec4f {
        return vec4f(unpack2x16float(stored.x), unpack2x16float(stored.y));
    }";

/// `pack2x16float` may round either way, so the value is rounded before it. A shader may assume that no float
/// is NaN, so the test is on bits.
pub(crate) const NARROW: &str = "
    // The nearest f16. What f16 cannot hold becomes NaN, so that it fails the run and paints no wrong picture.
    fn narrow(value: vec4f) -> vec2u {
        let bits = bitcast<vec4u>(value);
        let fits = all((bits & vec4u(0x7fffffffu)) < vec4u(0x477ff000u));
        let rounded = bitcast<vec4f>((bits + vec4u(0x1000u)) & vec4u(0xffffe000u));
        return select(vec2u(0x7e007e00u), vec2u(pack2x16float(rounded.xy), pack2x16float(rounded.zw)), fits);
    }";

pub(super) const TO_HALF: &str = "
    // A conversion may give 65,504 for anything larger. Such a quad gets a NaN, which spoils every sum that it is in.
    fn to_half(value: vec4f) -> vec4h {
        let largest = max(max(abs(value.x), abs(value.y)), max(abs(value.z), abs(value.w)));
        let first = select(bitcast<u32>(value.x), 0x7fc00000u, largest > 65504.0);
        return vec4h(vec4f(bitcast<f32>(first), value.yzw));
    }";

/// A view bound to a shader.
pub(super) struct Bound {
    name: String,
    view: View,
    /// How many of the view's leading axes the shader's `instance` variable selects.
    instance_axes: usize,
    /// How many elements are in one entry of the bound array: 1 or 4.
    width: usize,
    /// The index of the view's first element in the binding.
    start: usize,
    /// If an i8 view is read and written as floats, this is its number of columns. `view` is then its words.
    packed: Option<usize>,
    /// Whether the bound array's entries are `vec4h`.
    is_typed_f16: bool,
}

impl Bound {
    /// Binds a view for [`Self::quad`], or with [`Access::ReadWrite`] for [`Self::store`].
    pub(super) fn quads(shader: &mut Shader, name: &str, view: &View, access: Access) -> Self {
        Self::instanced(shader, name, view, 0, access)
    }

    /// Binds a stack of matrices as [`Self::quads`] binds one. The variable `instance` selects the matrix.
    pub(super) fn instanced(
        shader: &mut Shader,
        name: &str,
        view: &View,
        instance_axes: usize,
        access: Access,
    ) -> Self {
        if view.dtype == DType::I8 {
            let words = Self::new(shader, name, view, instance_axes, access, 1);
            return Self { packed: Some(view.columns()), ..words };
        }
        let width = if is_aligned(view) { 4 } else { 1 };
        let bound = Self::new(shader, name, view, instance_axes, access, width);
        if width == 1 {
            match access {
                Access::Read => bound.write_gather(shader, "vec4f"),
                Access::ReadWrite => bound.write_scatter(shader),
            }
        } else if bound.stored() == Stored::PackedHalves {
            shader.define(WIDEN);
            if access == Access::ReadWrite {
                shader.may_overflow = true;
                shader.define(NARROW);
            }
        }
        bound
    }

    /// Binds an i8 view for [`Self::quad`] to give four words at a time.
    fn word_quads(shader: &mut Shader, name: &str, view: &View) -> Self {
        let width = if is_aligned(&view.words()) { 4 } else { 1 };
        let bound = Self::new(shader, name, view, 0, Access::Read, width);
        if width == 1 {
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
        // The heading gives a broadcast axis the extent 1, as it has in memory.
        let mut stored = Vec::new();
        for (extent, stride) in view.axes() {
            stored.push(if stride == 0 { 1 } else { extent });
        }
        let prefix = match view.dtype {
            DType::I8 => "i8",
            DType::F16 => "f16",
            DType::F32 => "",
            DType::Blocks(_) => unreachable!("blocks have loaders of their own"),
        };
        let is_typed_f16 =
            view.dtype == DType::F16 && width == 4 && access == Access::Read && shader.has_f16();
        let ty = match (view.dtype, width) {
            _ if is_typed_f16 => "array<vec4h>",
            (DType::I8 | DType::F16, 1) => "array<u32>",
            (DType::I8, _) => "array<vec4u>",
            (DType::F16, _) => "array<vec2u>",
            (_, 1) => "array<f32>",
            _ => "array<vec4f>",
        };
        let view = if view.dtype == DType::I8 { view.words() } else { view.clone() };
        let start = shader.bind(name, ty, &view, access);
        shader.describe(&format!("{name}: {prefix}{}", List(&stored)));
        Self { name: name.into(), view, instance_axes, width, start, packed: None, is_typed_f16 }
    }

    /// An expression for one element. If the view is f32, the expression can also be assigned to.
    pub(super) fn element(&self, row: &str, column: &str) -> String {
        let name = &self.name;
        let index = self.index(row, column);
        if self.view.dtype == DType::F16 && self.width == 1 {
            format!("unpack2x16float({name}[{}])[{}]", quotient(&index, 2), remainder(&index, 2))
        } else {
            format!("{name}[{index}]")
        }
    }

    /// An expression for a quad.
    pub(super) fn quad(&self, row: &str, quad: &str) -> String {
        self.stored().as_floats(&self.stored_quad(row, quad))
    }

    /// The form in which [`Self::stored_quad`] gives a quad.
    pub(super) fn stored(&self) -> Stored {
        if self.packed.is_some() {
            Stored::Bytes
        } else if self.is_typed_f16 {
            Stored::Halves
        } else if self.width == 4 && self.view.dtype == DType::F16 {
            Stored::PackedHalves
        } else {
            Stored::Floats
        }
    }

    /// An expression that only loads a quad, and does not convert it.
    pub(super) fn stored_quad(&self, row: &str, quad: &str) -> String {
        if self.width == 1 && self.packed.is_none() {
            format!("gather_{}({row}, {quad})", self.name)
        } else {
            self.element(row, quad)
        }
    }

    /// A statement that stores a quad.
    pub(super) fn store(&self, row: &str, quad: &str, value: &str) -> String {
        if let Some(columns) = self.packed {
            format!("{} = {};", self.element(row, quad), packed_word(value, quad, columns))
        } else if self.width == 1 {
            format!("scatter_{}({row}, {quad}, {value});", self.name)
        } else if self.view.dtype == DType::F16 {
            format!("{} = narrow({value});", self.element(row, quad))
        } else {
            format!("{} = {value};", self.element(row, quad))
        }
    }

    /// An expression for an index into the bound array. If its entries are quads, `column` counts quads.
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

    /// Writes `gather_{name}`, which reads a quad of the type `ty` one element at a time.
    ///
    /// It must not test `columns == inside`. With a single column, SwiftShader finds that false for every lane.
    fn write_gather(&self, shader: &mut Shader, ty: &str) {
        let name = &self.name;
        let elements =
            ["x", "y", "z", "w"].map(|lane| self.element("row", &format!("inside.{lane}"))).join(", ");
        wgsl!(
            shader,
            "
            fn gather_{name}(row: u32, quad: u32) -> {ty} {{
                let columns = quad * 4u + vec4u(0u, 1u, 2u, 3u);
                let last = vec4u({});
                let inside = min(columns, last);
                let values = {ty}({elements});
                return select({ty}(), values, columns <= last);
            }}",
            size(self.view.columns() - 1)
        );
    }

    /// Writes `scatter_{name}`, which stores a quad one element at a time.
    fn write_scatter(&self, shader: &mut Shader) {
        let name = &self.name;
        let columns = self.view.columns();
        wgsl!(shader, "\nfn scatter_{name}(row: u32, quad: u32, values: vec4f) {{");
        for (position, lane) in ["x", "y", "z", "w"].into_iter().enumerate().take(columns) {
            let column = format!("quad * 4u + {position}u");
            let store = format!("{} = values.{lane};", self.element("row", &column));
            // A lane needs no check if even the last quad has it.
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
    let mut axes = view.axes();
    let Some((columns, column_stride)) = axes.next_back() else { return false };
    let rows_are_aligned = axes.all(|(extent, stride)| extent == 1 || stride.is_multiple_of(4));
    columns.is_multiple_of(4) && column_stride == 1 && rows_are_aligned && view.offset.is_multiple_of(4)
}

/// A word's signed bytes as a `vec4i`. `unpack4xI8` would need an extension.
pub(super) fn unpacked(word: &str) -> String {
    format!("(vec4i(bitcast<i32>({word})) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u)")
}

/// The quad `value` as a word of four signed bytes. The bytes past the last of `columns` are zero.
fn packed_word(value: &str, quad: &str, columns: usize) -> String {
    let mask = if columns.is_multiple_of(4) {
        "vec4u(255u)".into()
    } else {
        let inside = format!("{quad} * 4u + vec4u(0u, 1u, 2u, 3u) < vec4u({})", size(columns));
        format!("select(vec4u(), vec4u(255u), {inside})")
    };
    format!("dot(bitcast<vec4u>(vec4i({value})) & {mask}, vec4u(0x1u, 0x100u, 0x10000u, 0x1000000u))")
}

/// The terms that add up to the address of element number `index` of some axes, each of which is an extent
/// and a stride. The address is in units of `width` elements.
fn coordinates(index: &str, axes: &[(usize, usize)], width: usize) -> Vec<String> {
    let runs = merged(axes.iter().copied());
    let mut terms = Vec::new();
    for (position, &(extent, stride)) in runs.iter().enumerate() {
        if stride == 0 {
            continue;
        }
        let inner: usize = runs[position + 1..].iter().map(|&(extent, _)| extent).product();
        let mut coordinate = quotient(index, inner);
        // The index is in range, so the outermost coordinate is too.
        if position > 0 {
            coordinate = remainder(&coordinate, extent);
        }
        terms.push(times(&coordinate, stride / width));
    }
    terms
}

/// Binds the views of a product's left operand, and writes `load_left`, for which a place is a row. Gives the
/// form of its quads. A lone view, or a pair of f16, is read as it is stored, and others as [`write_joined_input`] reads them.
/// If the operand `is_padded`, a place may be past the last row.
pub(super) fn write_left_loader(shader: &mut Shader, sources: &[View], is_padded: bool) -> Stored {
    let row = if is_padded { &format!("min(place, {})", size(sources[0].rows() - 1)) } else { "place" };
    let (stored, value) = match sources {
        [source] if source.dtype != DType::I8 => {
            let bound = Bound::quads(shader, "input", source, Access::Read);
            (bound.stored(), bound.stored_quad(row, "quad"))
        }
        [first, second] if [first, second].iter().all(|own| own.dtype == DType::F16 && is_aligned(own)) => {
            let bounds = [("input0", first), ("input1", second)]
                .map(|(name, view)| Bound::quads(shader, name, view, Access::Read));
            let stored = bounds[0].stored();
            let boundary = size(first.quads());
            wgsl!(
                shader,
                "
                fn load_input(row: u32, quad: u32) -> {} {{
                    if quad < {boundary} {{ return {}; }}
                    return {};
                }}",
                stored.ty(),
                bounds[0].stored_quad("row", "quad"),
                bounds[1].stored_quad("row", &format!("quad - {boundary}")),
            );
            (stored, format!("load_input({row}, quad)"))
        }
        _ => {
            write_joined_input(shader, sources);
            let stored = if sources[0].dtype == DType::I8 { Stored::Words } else { Stored::Floats };
            (stored, format!("load_input({row}, quad)"))
        }
    };
    wgsl!(shader, "\nfn load_left(place: u32, quad: u32) -> {} {{ return {value}; }}", stored.ty());
    stored
}

/// Binds views that have the same rows, and writes `load_input(row, quad)`, which reads them as if they were
/// joined along their columns. If the views are i8, a column is a word, and the function gives four words.
pub(super) fn write_joined_input(shader: &mut Shader, sources: &[View]) {
    let is_bytes = sources[0].dtype == DType::I8;
    let element = if is_bytes { "u32" } else { "f32" };
    let ty = if is_bytes { "vec4u" } else { "vec4f" };
    let columns = |source: &View| if is_bytes { source.quads() } else { source.columns() };
    // If a quad can span two sources, they are read one column at a time.
    let by_quads = sources[..sources.len() - 1].iter().all(|source| columns(source).is_multiple_of(4));
    let position = if by_quads { "quad" } else { "column" };

    let mut cases = Vec::new();
    let mut start = 0;
    for (index, source) in sources.iter().enumerate() {
        let name = if sources.len() == 1 { "input".into() } else { format!("input{index}") };
        let within = if start == 0 { position.into() } else { format!("{position} - {}", size(start)) };
        let value = if by_quads && is_bytes {
            Bound::word_quads(shader, &name, source).quad("row", &within)
        } else if by_quads {
            Bound::quads(shader, &name, source, Access::Read).quad("row", &within)
        } else {
            Bound::elements(shader, &name, source, Access::Read).element("row", &within)
        };
        start += if by_quads { columns(source).div_ceil(4) } else { columns(source) };
        if by_quads && index + 1 == sources.len() {
            cases.push(format!("return {value};"));
        } else {
            cases.push(format!("if {position} < {} {{ return {value}; }}", size(start)));
        }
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
