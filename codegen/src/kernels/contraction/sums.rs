//! A contraction's arithmetic says which types it multiplies, and how it adds the products.

use crate::kernels::access::unpacked;
use crate::kernels::shader::{Shader, wgsl};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    Float,
    /// A term is a word of four signed bytes, and sums are exact. Σ x·(w − zero point) is computed
    /// as Σ x·w − zero point · Σ x, so the inner loop sees only the bytes as they are stored.
    Integer {
        /// Whether the device has `dot4I8Packed`.
        packed_dot: bool,
    },
}

impl Arithmetic {
    pub(crate) fn is_integer(self) -> bool {
        matches!(self, Self::Integer { .. })
    }

    /// The type of four terms.
    pub(crate) fn terms(self) -> &'static str {
        if self.is_integer() { "vec4u" } else { "vec4f" }
    }

    /// The type of four columns' sums.
    pub(super) fn sums(self) -> &'static str {
        if self.is_integer() { "vec4i" } else { "vec4f" }
    }

    /// The multiplications in one term.
    pub(crate) fn products(self) -> usize {
        if self.is_integer() { 4 } else { 1 }
    }

    /// About how many instructions one term takes.
    pub(super) fn instructions(self) -> usize {
        if self == (Self::Integer { packed_dot: false }) { 4 } else { 1 }
    }

    /// Writes `accumulate`, and for integers `total` and `corrected`.
    pub(super) fn write(self, shader: &mut Shader) {
        let Self::Integer { packed_dot } = self else { return write_accumulate(shader, "vec4f") };
        let dot = if packed_dot {
            "dot4I8Packed(a, b)".into()
        } else {
            format!("dot({}, {})", unpacked("a"), unpacked("b"))
        };
        wgsl!(
            shader,
            "
            fn dot_bytes(a: u32, b: u32) -> i32 {{ return {dot}; }}

            fn products(a: u32, b: vec4u) -> vec4i {{
                return vec4i(dot_bytes(a, b.x), dot_bytes(a, b.y), dot_bytes(a, b.z), dot_bytes(a, b.w));
            }}

            // Adds sixteen products to each of four sums.
            fn accumulate(sums: vec4i, a: vec4u, b0: vec4u, b1: vec4u, b2: vec4u, b3: vec4u) -> vec4i {{
                return sums + products(a.x, b0) + products(a.y, b1) + products(a.z, b2) + products(a.w, b3);
            }}

            // The sum of sixteen bytes.
            fn total(a: vec4u) -> i32 {{ return dot(products(0x01010101u, a), vec4i(1)); }}

            fn corrected(sums: vec4i, row_sum: i32, quad: u32) -> vec4f {{
                return vec4f(sums - row_sum * load_zero_points(quad));
            }}"
        );
    }
}

/// Writes `accumulate` for floats. `ty` is `vec4f` or `vec4h`.
pub(crate) fn write_accumulate(shader: &mut Shader, ty: &str) {
    wgsl!(
        shader,
        "
        // Adds four terms to four sums.
        fn accumulate(sums: {ty}, a: {ty}, b0: {ty}, b1: {ty}, b2: {ty}, b3: {ty}) -> {ty} {{
            return fma({ty}(a.w), b3, fma({ty}(a.z), b2, fma({ty}(a.y), b1, fma({ty}(a.x), b0, sums))));
        }}"
    );
}
