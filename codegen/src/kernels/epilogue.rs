//! The pointwise steps between a kernel's result and its store.

use diffc_ir::{Pointwise, Step};

use super::access::Bound;
use super::shader::{Access, Shader, wgsl};
use super::view::{Memory, View};

const GELU: &str = "
    // x · Φ(x). The normal tail is Abramowitz and Stegun's 7.1.26, which is within 1e-7.
    fn gelu(x: vec4f) -> vec4f {
        let z = min(abs(x) * 0.70710678, vec4f(9.0));
        let t = 1.0 / (1.0 + 0.3275911 * z);
        let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
        let tail = 0.5 * series * exp(-z * z);
        return x * select(tail, 1.0 - tail, x > vec4f());
    }";

#[derive(Default)]
pub(super) struct Epilogue(Vec<(Pointwise, Option<View>)>);

impl Epilogue {
    /// `operands` has a view for each step that has an operand.
    pub(super) fn new(steps: &[Step], operands: &[View]) -> Self {
        let mut operands = operands.iter().cloned();
        Self(steps.iter().map(|step| (step.function, step.operand.and_then(|_| operands.next()))).collect())
    }

    /// These steps, after another.
    pub(super) fn after(mut self, function: Pointwise, operand: Option<&View>) -> Self {
        self.0.insert(0, (function, operand.cloned()));
        self
    }

    /// The steps for a part of the result, which `part` takes from any view of the result's shape.
    pub(super) fn for_part(&self, whole: &[usize], part: impl Fn(&View) -> View) -> Self {
        let step = |(function, operand): &(_, Option<View>)| {
            (*function, operand.as_ref().map(|view| part(&view.broadcast(whole))))
        };
        Self(self.0.iter().map(step).collect())
    }

    /// What each step is called, by what it does to `output`.
    fn roles(&self, output: &View) -> Vec<&'static str> {
        let role = |(function, operand): &(Pointwise, Option<View>)| match (function, operand) {
            (Pointwise::Add, Some(View { memory: Memory::Weight(_), .. })) => "bias",
            (Pointwise::Add, Some(operand)) if operand.shape == output.shape => "residual",
            (Pointwise::Add, _) => "offset",
            (Pointwise::Mul, _) => "factor",
            (Pointwise::Min, _) => "at_most",
            (Pointwise::Max, _) => "at_least",
            _ => function.name(),
        };
        self.0.iter().map(role).collect()
    }

    /// The steps as the end of a kernel's name: `_bias_silu`.
    pub(super) fn suffix(&self, output: &View) -> String {
        self.roles(output).iter().map(|role| format!("_{role}")).collect()
    }

    /// Binds the operands and `output`, and writes `finish(row, quad, result)`.
    pub(super) fn write(&self, shader: &mut Shader, output: &View) {
        self.write_instanced(shader, output, 0);
    }

    /// As [`Self::write`], for the one matrix of a stack that `instance` selects.
    pub(super) fn write_instanced(&self, shader: &mut Shader, output: &View, instance_axes: usize) {
        let bound = Bound::instanced(shader, "output", output, instance_axes, Access::ReadWrite);
        let mut statements = self.statements(shader, output, instance_axes, &bound);
        statements.push(bound.store("row", "quad", "value"));
        wgsl!(
            shader,
            "
            fn finish(row: u32, quad: u32, result: vec4f) {{
                var value = result;
                {}
            }}",
            statements.join("\n")
        );
    }

    /// Binds the operands, and gives the statements that apply the steps to `value` at `row` and `quad`.
    /// An operand that `output` overwrites is read through that one's binding, `bound`.
    pub(super) fn statements(
        &self,
        shader: &mut Shader,
        output: &View,
        instance_axes: usize,
        bound: &Bound,
    ) -> Vec<String> {
        let roles = self.roles(output);
        if self.0.iter().any(|&(function, _)| function == Pointwise::Gelu) {
            shader.lines(GELU);
        }
        let mut statements = Vec::new();
        for (position, (function, operand)) in self.0.iter().enumerate() {
            let earlier = roles[..position].iter().filter(|&&role| role == roles[position]).count();
            let name =
                if earlier == 0 { roles[position].into() } else { format!("{}{earlier}", roles[position]) };
            let operand = match operand {
                Some(view) if view.memory == output.memory => bound.quad("row", "quad"),
                Some(view) => Bound::instanced(
                    shader,
                    &name,
                    &view.broadcast(&output.shape),
                    instance_axes,
                    Access::Read,
                )
                .quad("row", "quad"),
                None => String::new(),
            };
            statements.push(match function {
                Pointwise::Add => format!("value += {operand};"),
                Pointwise::Mul => format!("value *= {operand};"),
                Pointwise::Min => format!("value = min(value, {operand});"),
                Pointwise::Max => format!("value = max(value, {operand});"),
                Pointwise::Exp => "value = exp(value);".into(),
                Pointwise::Rsqrt => "value = inverseSqrt(value);".into(),
                // WGSL lets a device assume that nothing is infinite, so the exponent is bounded.
                Pointwise::Silu => "value /= 1.0 + exp(min(-value, vec4f(80.0)));".into(),
                Pointwise::QuickGelu => "value /= 1.0 + exp(min(-1.702 * value, vec4f(80.0)));".into(),
                Pointwise::Gelu => "value = gelu(value);".into(),
                Pointwise::Quantize => "value = clamp(round(value), vec4f(-128.0), vec4f(127.0));".into(),
            });
        }
        statements
    }
}
