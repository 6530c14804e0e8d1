//! Each operation's attributes, in both directions.

use std::collections::BTreeMap;

use super::lexer::{Cursor, ParseError, Token};
use crate::{List, Op, Pairing, Pointwise, Window};

/// The name of every operation that is not pointwise.
const OPERATIONS: [&str; 28] = [
    "apply_norm",
    "argmax",
    "attention",
    "concat",
    "contract",
    "conv2d",
    "gather",
    "group_norm",
    "input",
    "int_contract",
    "iota",
    "layer_norm",
    "linear",
    "lookup",
    "magnitudes",
    "merge_moments",
    "moments",
    "normalize",
    "pad",
    "partial_attention",
    "reshape",
    "rms_norm",
    "rope",
    "rotations",
    "slice",
    "timestep_embedding",
    "transpose",
    "upsample",
];

/// The attributes as `key=value` words. Those that have their default are left out.
pub(super) fn print(op: &Op) -> Vec<String> {
    let window = |window: Window| {
        let default = Window::default();
        let words = [
            (window.upsample != default.upsample).then(|| format!("upsample={}", window.upsample)),
            (window.pad != default.pad).then(|| format!("pad={}", List(&window.pad))),
            (window.stride != default.stride).then(|| format!("stride={}", window.stride)),
        ];
        words.into_iter().flatten().collect()
    };
    match op {
        &Op::Input { fixed, optional, .. } => {
            let flags = [("fixed", fixed), ("optional", optional)].into_iter().filter(|&(_, is_set)| is_set);
            flags.map(|(flag, _)| format!("{flag}=true")).collect()
        }
        Op::Weight(_) | Op::Linear | Op::ApplyNorm | Op::ArgMax | Op::Magnitudes | Op::Pointwise(_) => vec![],
        Op::Lookup => vec![],
        Op::RowNorm { eps, .. } => vec![format!("eps={eps:?}")],
        Op::Iota { shape, axis, start } => {
            let mut words = vec![format!("shape={}", List(shape)), format!("axis={axis}")];
            words.extend((*start > 0).then(|| format!("start={start}")));
            words
        }
        Op::Rotations { widths, theta } => {
            vec![format!("widths={}", List(widths)), format!("theta={theta:?}")]
        }
        Op::Rope { pairing, eps } => {
            let mut words = vec![format!("pairing={}", pairing_name(*pairing))];
            words.extend(eps.map(|eps| format!("eps={eps:?}")));
            words
        }
        Op::Gather { first } => Vec::from_iter((*first > 0).then(|| format!("first={first}"))),
        Op::Moments { chunk } => vec![format!("chunk={chunk}")],
        &Op::Conv2d { stride, pad } => window(Window { stride, pad, upsample: 1 }),
        Op::Contract(own) | Op::IntContract(own) => window(*own),
        Op::GroupNorm { groups, eps } | Op::Normalize { groups, eps } | Op::MergeMoments { groups, eps } => {
            vec![format!("groups={groups}"), format!("eps={eps:?}")]
        }
        Op::Attention { heads, scale, .. } | Op::PartialAttention { heads, scale } => {
            let causal = matches!(op, Op::Attention { causal: true, .. }).then(|| "causal=true".into());
            [format!("heads={heads}"), format!("scale={scale:?}")].into_iter().chain(causal).collect()
        }
        Op::TimestepEmbedding { width, cos_first, shift } => {
            vec![format!("width={width}"), format!("cos_first={cos_first}"), format!("shift={shift:?}")]
        }
        Op::Pad { before, after } => {
            vec![format!("before={}", List(before)), format!("after={}", List(after))]
        }
        Op::Upsample { factors } => vec![format!("factors={}", List(factors))],
        Op::Concat { axis } => vec![format!("axis={axis}")],
        Op::Slice { axis, start, len } => {
            vec![format!("axis={axis}"), format!("start={start}"), format!("len={len}")]
        }
        Op::Transpose { perm } => vec![format!("perm={}", List(perm))],
        Op::Reshape { shape } => vec![format!("shape={}", List(shape))],
    }
}

/// A node's attributes that have not been read yet, each as a cursor at its value.
pub(super) struct Attributes<'a> {
    unread: BTreeMap<&'a str, Cursor<'a>>,
    /// At the operation's name, where a missing attribute is reported.
    operation: Cursor<'a>,
}

impl<'a> Attributes<'a> {
    pub(super) fn parse(cursor: &mut Cursor<'a>, operation: Cursor<'a>) -> Result<Self, ParseError> {
        let mut unread = BTreeMap::new();
        while cursor.is_attribute() {
            let start = cursor.offset();
            let key = cursor.take(Token::Word, "an attribute")?;
            cursor.expect("=")?;
            if unread.insert(key, cursor.clone()).is_some() {
                return Err(cursor.error_at(start, format!("`{key}` is given twice")));
            }
            if cursor.eat("[") {
                cursor.list("]", |cursor| cursor.take(Token::Number, "a number"))?;
            } else if cursor.is(Token::Word) {
                cursor.take(Token::Word, "a value")?;
            } else {
                cursor.take(Token::Number, "a value")?;
            }
        }
        Ok(Self { unread, operation })
    }

    /// The named operation, other than an input or a weight, with these attributes. `has_bias` tells whether an
    /// operand was named `bias`.
    pub(super) fn into_op(mut self, name: &str, has_bias: bool) -> Result<Op, ParseError> {
        let (integer, float, integers) = (Cursor::integer, Cursor::float, Cursor::integers);
        let op = match name {
            "conv2d" => Op::Conv2d {
                stride: self.get_or("stride", integer, 1)?,
                pad: self.get_or("pad", sides, [0; 4])?,
            },
            "linear" => Op::Linear,
            "group_norm" => {
                Op::GroupNorm { groups: self.get("groups", integer)?, eps: self.get("eps", float)? }
            }
            "contract" => Op::Contract(self.window()?),
            "int_contract" => Op::IntContract(self.window()?),
            "magnitudes" => Op::Magnitudes,
            "normalize" => {
                Op::Normalize { groups: self.get("groups", integer)?, eps: self.get("eps", float)? }
            }
            "attention" => Op::Attention {
                heads: self.get("heads", integer)?,
                scale: self.get("scale", float)?,
                causal: self.get_or("causal", boolean, false)?,
                has_bias,
            },
            "layer_norm" | "rms_norm" => {
                Op::RowNorm { centred: name == "layer_norm", eps: self.get("eps", float)? }
            }
            "lookup" => Op::Lookup,
            "iota" => Op::Iota {
                shape: self.get("shape", integers)?,
                axis: self.get("axis", integer)?,
                start: self.get_or("start", integer, 0)?,
            },
            "rotations" => {
                Op::Rotations { widths: self.get("widths", integers)?, theta: self.get("theta", float)? }
            }
            "rope" => Op::Rope {
                pairing: self.get("pairing", pairing)?,
                eps: self.get_or("eps", |cursor| cursor.float().map(Some), None)?,
            },
            "gather" => Op::Gather { first: self.get_or("first", integer, 0)? },
            "argmax" => Op::ArgMax,
            "moments" => Op::Moments { chunk: self.get("chunk", integer)? },
            "merge_moments" => {
                Op::MergeMoments { groups: self.get("groups", integer)?, eps: self.get("eps", float)? }
            }
            "apply_norm" => Op::ApplyNorm,
            "partial_attention" => {
                Op::PartialAttention { heads: self.get("heads", integer)?, scale: self.get("scale", float)? }
            }
            "timestep_embedding" => Op::TimestepEmbedding {
                width: self.get("width", integer)?,
                cos_first: self.get("cos_first", boolean)?,
                shift: self.get("shift", float)?,
            },
            "pad" => Op::Pad { before: self.get("before", integers)?, after: self.get("after", integers)? },
            "upsample" => Op::Upsample { factors: self.get("factors", integers)? },
            "concat" => Op::Concat { axis: self.get("axis", integer)? },
            "slice" => Op::Slice {
                axis: self.get("axis", integer)?,
                start: self.get("start", integer)?,
                len: self.get("len", integer)?,
            },
            "transpose" => Op::Transpose { perm: self.get("perm", integers)? },
            "reshape" => Op::Reshape { shape: self.get("shape", integers)? },
            _ => Op::Pointwise(pointwise(name).ok_or_else(|| self.unknown_operation(name))?),
        };
        self.finish(op)
    }

    fn unknown_operation(&self, name: &str) -> ParseError {
        let mut known = [&OPERATIONS[..], &Pointwise::ALL.map(Pointwise::name)].concat();
        known.sort_unstable();
        let name: String = name.chars().take(40).collect();
        let problem = format!(
            "expected an operation, found {name:?}. docs/ir.md describes those that there are: {}",
            known.join(", ")
        );
        self.operation.error_at(self.operation.offset(), problem)
    }

    pub(super) fn into_input(mut self, name: String, shape: Vec<usize>) -> Result<Op, ParseError> {
        let (fixed, optional) =
            (self.get_or("fixed", boolean, false)?, self.get_or("optional", boolean, false)?);
        self.finish(Op::Input { name, shape, fixed, optional })
    }

    fn window(&mut self) -> Result<Window, ParseError> {
        Ok(Window {
            upsample: self.get_or("upsample", Cursor::integer, 1)?,
            pad: self.get_or("pad", sides, [0; 4])?,
            stride: self.get_or("stride", Cursor::integer, 1)?,
        })
    }

    fn finish(self, op: Op) -> Result<Op, ParseError> {
        match self.unread.first_key_value() {
            Some((key, at)) => {
                Err(at.error_at(at.offset(), format!("{} has no attribute `{key}`", op.name())))
            }
            None => Ok(op),
        }
    }

    fn get<T>(
        &mut self,
        key: &str,
        read: fn(&mut Cursor<'a>) -> Result<T, ParseError>,
    ) -> Result<T, ParseError> {
        match self.unread.remove(key) {
            Some(mut at) => read(&mut at),
            None => Err(self
                .operation
                .error_at(self.operation.offset(), format!("this operation needs `{key}=`"))),
        }
    }

    fn get_or<T>(
        &mut self,
        key: &str,
        read: fn(&mut Cursor<'a>) -> Result<T, ParseError>,
        default: T,
    ) -> Result<T, ParseError> {
        self.unread.remove(key).map_or(Ok(default), |mut at| read(&mut at))
    }
}

pub(super) fn pointwise(name: &str) -> Option<Pointwise> {
    Pointwise::ALL.into_iter().find(|function| function.name() == name)
}

fn pairing_name(pairing: Pairing) -> &'static str {
    match pairing {
        Pairing::Adjacent => "adjacent",
        Pairing::Halves => "halves",
    }
}

fn pairing(cursor: &mut Cursor<'_>) -> Result<Pairing, ParseError> {
    let found = [Pairing::Adjacent, Pairing::Halves].into_iter().find(|&own| cursor.eat(pairing_name(own)));
    found.ok_or_else(|| cursor.expected("`adjacent` or `halves`"))
}

fn boolean(cursor: &mut Cursor<'_>) -> Result<bool, ParseError> {
    [true, false]
        .into_iter()
        .find(|value| cursor.eat(&value.to_string()))
        .ok_or_else(|| cursor.expected("`true` or `false`"))
}

fn sides(cursor: &mut Cursor<'_>) -> Result<[isize; 4], ParseError> {
    let start = cursor.offset();
    cursor.expect("[")?;
    cursor
        .list("]", Cursor::signed)?
        .try_into()
        .map_err(|_| cursor.error_at(start, "expected [top,left,bottom,right]"))
}
