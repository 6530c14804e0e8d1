//! The names of an operation's operands. Code asks a node for an operand by its role, so an optional one can be
//! added without moving the others.

use crate::{Node, Op, Value};

/// What an operand is to its operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each operation's comment says what its operands are")]
pub enum Role {
    Input,
    Other,
    Weight,
    Bias,
    Scale,
    Shift,
    ZeroPoints,
    Coefficients,
    Ids,
    Table,
    Queries,
    Keys,
    Values,
    Count,
    Positions,
    Rotations,
}

impl Role {
    /// Its name in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "x",
            Self::Other => "y",
            Self::Weight => "w",
            Self::Bias => "bias",
            Self::Scale => "scale",
            Self::Shift => "shift",
            Self::ZeroPoints => "zero_points",
            Self::Coefficients => "merged",
            Self::Ids => "ids",
            Self::Table => "table",
            Self::Queries => "q",
            Self::Keys => "k",
            Self::Values => "v",
            Self::Count => "count",
            Self::Positions => "positions",
            Self::Rotations => "rotations",
        }
    }
}

impl Op {
    /// The role of each operand, if it has so many. There are fewer roles if it cannot take that many.
    pub fn roles(&self, count: usize) -> Vec<Role> {
        use Role::*;
        let after_inputs = |last: &[Role]| [&vec![Input; count.saturating_sub(last.len())], last].concat();
        let mut roles = match self {
            Self::Input { .. } | Self::Weight(_) | Self::Iota { .. } => Vec::new(),
            Self::Conv2d { .. } | Self::Linear => vec![Input, Weight, Bias],
            Self::GroupNorm { .. } | Self::RowNorm { .. } | Self::MergeMoments { .. } => {
                vec![Input, Scale, Shift]
            }
            Self::Gather { .. } | Self::Lookup => vec![Ids, Table],
            Self::Contract(_) => after_inputs(&[Weight]),
            Self::IntContract(_) => after_inputs(&[ZeroPoints, Weight]),
            Self::Normalize { .. } => after_inputs(&[Scale, Shift]),
            Self::ApplyNorm => after_inputs(&[Coefficients]),
            Self::Attention { has_bias: true, .. } => vec![Queries, Keys, Values, Bias, Count],
            Self::Attention { .. } | Self::PartialAttention { .. } => vec![Queries, Keys, Values, Count],
            Self::Rope { .. } => vec![Input, Rotations, Scale],
            Self::Rotations { .. } => vec![Positions],
            Self::Pointwise(_) => vec![Input, Other],
            Self::ArgMax
            | Self::Magnitudes
            | Self::Moments { .. }
            | Self::TimestepEmbedding { .. }
            | Self::Pad { .. }
            | Self::Upsample { .. }
            | Self::Concat { .. }
            | Self::Slice { .. }
            | Self::Transpose { .. }
            | Self::Reshape { .. } => after_inputs(&[]),
        };
        roles.truncate(count);
        roles
    }
}

impl Node {
    /// The place among the arguments of the first that has a role.
    pub fn position(&self, role: Role) -> Option<usize> {
        self.op.roles(self.args.len()).iter().position(|&own| own == role)
    }

    /// That argument.
    pub fn arg(&self, role: Role) -> Option<Value> {
        self.position(role).map(|position| self.args[position])
    }
}
