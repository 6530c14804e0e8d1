//! The blocks that today's transformers and language models share: RMS norms, rotated heads, gated MLPs and
//! modulation. None of their layers has a bias.

use std::ops::Range;

use diffc_ir::{Op, Pairing, Pointwise, Value, Weight};

use super::blocks::{Builder, Built, parameter};

/// How the heads of queries and keys are turned.
#[derive(Clone, Copy)]
pub(crate) struct Rotation {
    /// `[1, tokens, 1, head width]`
    pub(crate) rotations: Value,
    pub(crate) pairing: Pairing,
    /// The eps of the RMS norm that each head goes through first, if it does.
    pub(crate) norm: Option<f32>,
}

impl Builder {
    /// A range of one axis, or the value itself if that is all of it.
    pub(crate) fn range(
        &mut self,
        label: impl Into<String>,
        x: Value,
        axis: usize,
        range: Range<usize>,
    ) -> Built {
        if range.len() == self.graph.shape(x)[axis] {
            return Ok(x);
        }
        self.op(label, Op::Slice { axis, start: range.start, len: range.len() }, &[x])
    }

    pub(crate) fn reshape(&mut self, label: impl Into<String>, x: Value, shape: &[usize]) -> Built {
        self.op(label, Op::Reshape { shape: shape.into() }, &[x])
    }

    /// Each element's index along an axis, plus `start`. Unlike a constant it is not in the pack, which is therefore
    /// the same at every size.
    pub(crate) fn iota(&mut self, label: &str, shape: &[usize], axis: usize, start: usize) -> Built {
        self.op(label, Op::Iota { shape: shape.into(), axis, start }, &[])
    }

    pub(crate) fn rms_norm(&mut self, name: &str, x: Value, eps: f32) -> Built {
        let shape = self.graph.shape(x);
        let scale = self.graph.add_weight(parameter(name, "weight", &shape[shape.len() - 1..]))?;
        self.op(name, Op::RowNorm { centred: false, eps }, &[x, scale])
    }

    /// Some `rows` of the result of a layer that has `width` in all. `part` names them.
    pub(crate) fn projected_rows(
        &mut self,
        name: &str,
        part: &str,
        x: Value,
        width: usize,
        rows: Range<usize>,
    ) -> Built {
        let shape = self.graph.shape(x);
        let whole = parameter(name, "weight", &[width, shape[shape.len() - 1]]);
        let matrix = Weight::Slice { inner: whole.into(), axis: 0, start: rows.start, len: rows.len() };
        let matrix = self.graph.add_weight(matrix)?;
        self.op(format!("{name}.{part}"), Op::Linear, &[x, matrix])
    }

    /// Queries or keys `[batch, tokens, channels]`, with each head turned. `norm` is the name of any norm.
    pub(crate) fn rotate(&mut self, norm: &str, x: Value, rotation: Rotation) -> Built {
        let shape = self.graph.shape(x).to_vec();
        let width = self.graph.shape(rotation.rotations)[3];
        let mut heads =
            self.reshape(format!("{norm}.heads"), x, &[shape[0], shape[1], shape[2] / width, width])?;
        if let Some(eps) = rotation.norm {
            heads = self.rms_norm(norm, heads, eps)?;
        }
        let rope = Op::Rope { pairing: rotation.pairing, eps: None };
        let heads = self.op(format!("{norm}.rotated"), rope, &[heads, rotation.rotations])?;
        self.reshape(format!("{norm}.tokens"), heads, &shape)
    }

    /// SwiGLU: `silu(gate) · value`
    pub(crate) fn gated(&mut self, name: &str, gate: Value, value: Value) -> Built {
        let gate = self.silu(gate)?;
        self.pointwise(format!("{name}.gated"), Pointwise::Mul, &[value, gate])
    }

    /// `(1 + scale) · layer_norm(x) + shift`
    pub(crate) fn modulated_norm(
        &mut self,
        name: &str,
        x: Value,
        scale: Value,
        shift: Value,
        eps: f32,
    ) -> Built {
        let normal = self.op(name, Op::RowNorm { centred: true, eps }, &[x])?;
        let factor = self.affine(scale, 1.0, 1.0)?;
        let scaled = self.pointwise(format!("{name}.scaled"), Pointwise::Mul, &[normal, factor])?;
        self.add(format!("{name}.shifted"), scaled, shift)
    }

    /// `x + gate · branch`
    pub(crate) fn add_gated(&mut self, name: &str, x: Value, gate: Value, branch: Value) -> Built {
        let branch = self.pointwise(format!("{name}.gated"), Pointwise::Mul, &[branch, gate])?;
        self.add(format!("{name}.sum"), branch, x)
    }
}
