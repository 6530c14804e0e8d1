//! wgpu's cooperative matrices, as contractions and attention use them.
//!
//! A workgroup's work is cut into four parts, and one subgroup multiplies each. wgpu cannot fix the size of a
//! subgroup, and on most GPUs cannot tell it. So the workgroup has enough threads for four subgroups of the
//! widest size. If the subgroups are narrower, the spare ones only help to load and store.

use super::shader::{Shader, wgsl};

pub(super) const PARTS: usize = 4;

/// The matrices of one kernel. Factors are f16 and sums are f32.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrices {
    pub(super) side: usize,
    /// The widest subgroup that the kernel works with.
    pub(super) lanes: usize,
}

impl Matrices {
    /// Enables the matrices, and writes `whole(sums)`, through which every result must go.
    pub(super) fn prepare(self, shader: &mut Shader) {
        shader.enable("wgpu_cooperative_matrix");
        // A matrix needs only its own subgroup to take the same branch, but naga checks for the workgroup.
        shader.allow_divergence();
        shader.lines(
            "
            // Subgroups that are too wide leave some parts undone. Results then become NaN, which fails the run.
            var<private> undone: u32;
            fn whole(sums: vec4f) -> vec4f { return bitcast<vec4f>(bitcast<vec4u>(sums) | vec4u(undone)); }",
        );
    }

    /// Declares the subgroup's `part`, and `has_part`. A driver knows `lanes`, and folds the tests of it.
    pub(super) fn take_part(self, shader: &mut Shader) {
        wgsl!(
            shader,
            "undone = select(0u, 0x7fc00000u, lanes > {0}u);
            let has_part = lanes >= {0}u || subgroup < {PARTS}u;
            let part = subgroup % {PARTS}u;",
            self.lanes
        );
    }

    fn ty(self, element: &str, role: &str) -> String {
        format!("coop_mat{0}x{0}<{element}, {role}>", self.side)
    }

    /// An expression for a matrix of sums that are all zero.
    pub(super) fn zeros(self) -> String {
        format!("{}()", self.ty("f32", "C"))
    }

    /// An expression that loads a left factor from an array, in which its rows lie end to end.
    pub(super) fn left(self, array: &str) -> String {
        format!("coopLoadT<{}>(&{array}[0], {}u)", self.ty("f16", "A"), self.side)
    }

    /// The same for a right factor.
    pub(super) fn right(self, array: &str) -> String {
        format!("coopLoadT<{}>(&{array}[0], {}u)", self.ty("f16", "B"), self.side)
    }

    /// The same for a right factor whose columns lie end to end.
    pub(super) fn right_by_columns(self, array: &str) -> String {
        format!("coopLoad<{}>(&{array}[0], {}u)", self.ty("f16", "B"), self.side)
    }

    /// Statements that store the `vec4h` named `value` in a matrix's array. `line` and `quad` are names too,
    /// and are taken modulo the matrix's side.
    pub(super) fn store_quad(self, array: &str, line: &str, quad: &str, value: &str) -> String {
        let side = self.side;
        let mut statements = format!("let at = {line} % {side}u * {side}u + {quad} % {}u * 4u;\n", side / 4);
        for lane in 0..4 {
            statements += &format!("{array}[at + {lane}u] = {value}[{lane}]; ");
        }
        statements
    }
}
