//! Finds the work that a `gate` makes needless.

use crate::{Graph, Op, Pointwise, Value};

/// When a value is needed.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Never,
    /// Only while this input is not zero.
    Behind(Value),
    Always,
}

impl Graph {
    /// For each value, the input that gates it, if one does. That input has one element, and while it is zero no
    /// output depends on the value.
    pub fn gates(&self) -> Vec<Option<Value>> {
        let mut needs = vec![Need::Never; self.values().len()];
        for (_, output) in self.outputs() {
            needs[output.index()] = Need::Always;
        }
        for value in self.values().rev() {
            let node = &self[value];
            for (position, operand) in node.operands().enumerate() {
                let mut need = needs[value.index()];
                if need == Need::Always
                    && position == 0
                    && node.op == Op::Pointwise(Pointwise::Gate)
                    && let Some(input) = self.scalar_input(node.args[1])
                {
                    need = Need::Behind(input);
                }
                let known = &mut needs[operand.index()];
                if *known == Need::Never {
                    *known = need;
                } else if need != Need::Never && need != *known {
                    *known = Need::Always;
                }
            }
        }
        needs
            .into_iter()
            .map(|need| if let Need::Behind(input) = need { Some(input) } else { None })
            .collect()
    }

    /// The input of one element that a value is a view of.
    fn scalar_input(&self, mut value: Value) -> Option<Value> {
        while matches!(self[value].op, Op::Reshape { .. } | Op::Transpose { .. } | Op::Slice { .. }) {
            value = self[value].args[0];
        }
        let is_scalar = self.shape(value).iter().all(|&extent| extent == 1);
        (is_scalar && matches!(self[value].op, Op::Input { .. })).then_some(value)
    }
}
