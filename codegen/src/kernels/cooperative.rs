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

    /// The elements in one entry of a matrix's array. Whole quads make a GPU's reads and writes wide, but naga
    /// can give Metal, whose matrices are the small ones, only an array of single elements.
    fn entry_width(self) -> usize {
        if self.side == 8 { 1 } else { 4 }
    }

    /// The type of an array that holds one matrix of `f16` or `f32`. Its lines lie end to end.
    pub(super) fn array(self, element: &str) -> String {
        let entries = self.side * self.side / self.entry_width();
        match self.entry_width() {
            1 => format!("array<{element}, {entries}>"),
            _ => format!("array<vec4<{element}>, {entries}>"),
        }
    }

    /// The arguments that point a load or a store at a matrix's array.
    fn place(self, array: &str) -> String {
        format!("&{array}[0], {}u", self.side / self.entry_width())
    }

    /// An expression that loads a left factor from an array whose lines are its rows.
    pub(super) fn left(self, array: &str) -> String {
        format!("coopLoadT<{}>({})", self.ty("f16", "A"), self.place(array))
    }

    /// The same for a right factor whose columns are the lines.
    pub(super) fn right(self, array: &str) -> String {
        format!("coopLoad<{}>({})", self.ty("f16", "B"), self.place(array))
    }

    /// A statement that stores a matrix of sums in an array, row by row.
    pub(super) fn store(self, sums: &str, array: &str) -> String {
        format!("coopStoreT({sums}, {});", self.place(array))
    }

    /// The entries of one quad of a matrix's array. `line` and `quad` wrap at the matrix's edge, and neither is a sum.
    fn entries(self, array: &str, line: &str, quad: &str) -> Vec<String> {
        let side_quads = self.side / 4;
        let index = format!("{line} % {}u * {side_quads}u + {quad} % {side_quads}u", self.side);
        match self.entry_width() {
            1 => (0..4).map(|lane| format!("{array}[({index}) * 4u + {lane}u]")).collect(),
            _ => vec![format!("{array}[{index}]")],
        }
    }

    /// An expression for one quad of a matrix's array.
    pub(super) fn quad(self, array: &str, line: &str, quad: &str) -> String {
        format!("vec4({})", self.entries(array, line, quad).join(", "))
    }

    /// Statements that set one quad in each of four lines of a matrix's array, to the four vectors of `values`.
    /// `group` counts such groups of lines.
    pub(super) fn set_four_lines(self, array: &str, group: &str, quad: &str, values: &str) -> String {
        let mut statements = Vec::new();
        for line in 0..4 {
            let index = format!("({group} % {}u * 4u + {line}u)", self.side / 4);
            statements.push(self.set_quad(array, &index, quad, &format!("{values}[{line}]")));
        }
        statements.join("\n")
    }

    /// Statements that set one quad of a matrix's array to the vector named `value`.
    pub(super) fn set_quad(self, array: &str, line: &str, quad: &str, value: &str) -> String {
        let entries = self.entries(array, line, quad);
        if let [entry] = &entries[..] {
            return format!("{entry} = {value};");
        }
        let mut statements = Vec::new();
        for (lane, entry) in entries.iter().enumerate() {
            statements.push(format!("{entry} = {value}[{lane}];"));
        }
        statements.join("\n")
    }
}
