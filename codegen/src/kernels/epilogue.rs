//! An epilogue is the pointwise steps that a kernel applies to its result before it stores that result. A
//! bias, an activation or a residual therefore needs no dispatch and no memory.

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

/// A bound on the argument keeps a device from an infinity, but would also turn a NaN into a number.
const SQUASHED: &str = "
    // Passes on a NaN or an infinity in x, which stands for an overflow.
    fn squashed(x: vec4f, result: vec4f) -> vec4f {
        return select(result, x, (bitcast<vec4u>(x) & vec4u(0x7f800000u)) == vec4u(0x7f800000u));
    }";

#[derive(Default)]
pub(super) struct Epilogue {
    /// Each step's function, and its second operand if it has one.
    steps: Vec<(Pointwise, Option<View>)>,
}

impl Epilogue {
    /// `operands` has a view for each step that has an operand.
    pub(super) fn new(steps: &[Step], operands: &[View]) -> Self {
        let mut operands = operands.iter().cloned();
        let mut epilogue = Self::default();
        for step in steps {
            let operand = if step.operand.is_some() { operands.next() } else { None };
            epilogue.steps.push((step.function, operand));
        }
        epilogue
    }

    /// The same steps with another in front of them.
    pub(super) fn after(mut self, function: Pointwise, operand: Option<&View>) -> Self {
        self.steps.insert(0, (function, operand.cloned()));
        self
    }

    /// The steps for a part of a result whose shape is `whole`. `part` takes that part from any view of that
    /// shape.
    pub(super) fn for_part(&self, whole: &[usize], part: impl Fn(&View) -> View) -> Self {
        let mut steps = Vec::new();
        for (function, operand) in &self.steps {
            let operand = operand.as_ref().map(|view| part(&view.broadcast(whole)));
            steps.push((*function, operand));
        }
        Self { steps }
    }

    /// A word for what each step does to `output`. Kernels and bindings are named after these.
    fn roles(&self, output: &View) -> Vec<&'static str> {
        let mut roles = Vec::new();
        for (function, operand) in &self.steps {
            roles.push(match (function, operand) {
                (Pointwise::Add, Some(View { memory: Memory::Weight(_), .. })) => "bias",
                (Pointwise::Add, Some(operand)) if operand.shape == output.shape => "residual",
                (Pointwise::Add, _) => "offset",
                (Pointwise::Mul, _) => "factor",
                (Pointwise::Gate, _) => "gated",
                (Pointwise::Min, _) => "at_most",
                (Pointwise::Max, _) => "at_least",
                (Pointwise::Sub, _) => "subtrahend",
                (Pointwise::SubFrom, _) => "minuend",
                (Pointwise::Div, _) => "divisor",
                (Pointwise::DivInto, _) => "dividend",
                _ => function.name(),
            });
        }
        roles
    }

    /// The steps as the end of a kernel's name: `_bias_silu`.
    pub(super) fn suffix(&self, output: &View) -> String {
        self.roles(output).iter().map(|role| format!("_{role}")).collect()
    }

    /// Binds the operands and `output`, and writes `finish(row, quad, result)`.
    pub(super) fn write(&self, shader: &mut Shader, output: &View) {
        self.write_instanced(shader, output, 0);
    }

    /// Does what [`Self::write`] does for a stack of matrices. The variable `instance` selects the matrix.
    pub(super) fn write_instanced(&self, shader: &mut Shader, output: &View, instance_axes: usize) {
        self.write_finish(shader, output, instance_axes, None);
    }

    /// Does what [`Self::write`] does, and ends `finish` with a statement that may use the stored `value`.
    pub(super) fn write_then(&self, shader: &mut Shader, output: &View, last: &str) {
        self.write_finish(shader, output, 0, Some(last));
    }

    fn write_finish(&self, shader: &mut Shader, output: &View, instance_axes: usize, last: Option<&str>) {
        let bound = Bound::instanced(shader, "output", output, instance_axes, Access::ReadWrite);
        let mut statements = self.statements(shader, output, instance_axes, &bound);
        statements.push(bound.store("row", "quad", "value"));
        statements.extend(last.map(String::from));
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
    /// `bound` is the binding of `output`. An operand that `output` overwrites is read through that binding.
    pub(super) fn statements(
        &self,
        shader: &mut Shader,
        output: &View,
        instance_axes: usize,
        bound: &Bound,
    ) -> Vec<String> {
        let roles = self.roles(output);
        if self.steps.iter().any(|&(function, _)| function == Pointwise::Gelu) {
            shader.lines(GELU);
        }
        if self.steps.iter().any(|(function, _)| matches!(function, Pointwise::Tanh | Pointwise::Sigmoid)) {
            shader.define(SQUASHED);
        }
        let mut statements = Vec::new();
        for (position, (function, operand)) in self.steps.iter().enumerate() {
            let operand = match operand {
                Some(view) if view.memory == output.memory => bound.quad("row", "quad"),
                Some(view) => {
                    let name = binding_name(&roles, position);
                    let view = view.broadcast(&output.shape);
                    Bound::instanced(shader, &name, &view, instance_axes, Access::Read).quad("row", "quad")
                }
                None => String::new(),
            };
            statements.push(statement(*function, &operand));
        }
        statements
    }
}

/// The name for the operand of one step. Steps with the same role get `bias`, `bias1`, `bias2` and so on.
fn binding_name(roles: &[&str], position: usize) -> String {
    let role = roles[position];
    let earlier = roles[..position].iter().filter(|&&other| other == role).count();
    if earlier == 0 { role.into() } else { format!("{role}{earlier}") }
}

/// The statement that applies a function to `value`. A function of one argument ignores `operand`.
fn statement(function: Pointwise, operand: &str) -> String {
    match function {
        Pointwise::Add => format!("value += {operand};"),
        Pointwise::Mul => format!("value *= {operand};"),
        Pointwise::Sub => format!("value -= {operand};"),
        Pointwise::SubFrom => format!("value = {operand} - value;"),
        Pointwise::Div => format!("value /= {operand};"),
        Pointwise::DivInto => format!("value = {operand} / value;"),
        Pointwise::Min => format!("value = min(value, {operand});"),
        Pointwise::Max => format!("value = max(value, {operand});"),
        Pointwise::Exp => "value = exp(value);".into(),
        Pointwise::Rsqrt => "value = inverseSqrt(value);".into(),
        // WGSL lets a device assume that nothing is infinite, so the exponent is bounded.
        Pointwise::Silu => "value /= 1.0 + exp(min(-value, vec4f(80.0)));".into(),
        Pointwise::QuickGelu => "value /= 1.0 + exp(min(-1.702 * value, vec4f(80.0)));".into(),
        Pointwise::Sigmoid => "value = squashed(value, 1.0 / (1.0 + exp(min(-value, vec4f(80.0)))));".into(),
        Pointwise::Tanh => "value = squashed(value, tanh(clamp(value, vec4f(-10.0), vec4f(10.0))));".into(),
        // (1 + tanh(y)) / 2 is the sigmoid of 2y.
        Pointwise::GeluTanh => "{
            let x = clamp(value, vec4f(-10.0), vec4f(10.0));
            value /= 1.0 + exp(-x * (1.5957691 + 0.07135482 * x * x));
        }"
        .into(),
        Pointwise::Gelu => "value = gelu(value);".into(),
        // A compiler may turn a `select` against 0 into `max`, which hides a NaN.
        Pointwise::Relu => "value = 0.5 * value + 0.5 * abs(value);".into(),
        Pointwise::Prelu => format!("value *= select(vec4f(1.0), {operand}, value < vec4f());"),
        // Behind a closed gate the value may be any bits, so they are cleared and not multiplied.
        Pointwise::Gate => format!(
            "{{
            let scale = {operand};
            value = scale * bitcast<vec4f>(bitcast<vec4u>(value) & (vec4u() - vec4u(scale != vec4f())));
        }}"
        ),
        Pointwise::Quantize => "value = clamp(round(value), vec4f(-128.0), vec4f(127.0));".into(),
    }
}
