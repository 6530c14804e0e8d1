//! The closed set of operations.

use crate::Weight;

/// What a node computes. Each variant lists its operands in order.
///
/// `Conv2d`, `Linear` and `GroupNorm` are how models are published. The `channels-last` pass
/// turns them into `Contract` and `Normalize`, and `split` turns `Normalize` into its three parts.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Op {
    /// A tensor that the caller gives. A `fixed` one is the same at every sampling step, and an
    /// `optional` one is zero unless it is given.
    Input { name: String, shape: Vec<usize>, fixed: bool, optional: bool },
    /// A constant, computed from the checkpoint when the pack is written.
    Weight(Weight),

    /// `x [N,C,H,W]`, `weight [O,C,kh,kw]` and optionally `bias [O]`. `pad` is top, left,
    /// bottom, right; a negative amount crops.
    Conv2d { stride: usize, pad: [isize; 4] },
    /// `x [..,C]`, `weight [O,C]` and optionally `bias [O]`.
    Linear,
    /// `x [N,C,..]`, `scale [C]`, `shift [C]`.
    GroupNorm { groups: usize, eps: f32 },
    /// `x [..,C]`, optionally `scale [C]`, and then optionally `shift [C]`. Each row is divided by its root mean
    /// square, which is an RMS norm. If it is `centred` first, that is a layer norm.
    RowNorm { centred: bool, eps: f32 },
    /// `ids [..]` and `table [V,C]` to `[..,C]`: for each id, row `id − first`, or zeros if the
    /// table has no such row.
    Gather { first: usize },
    /// As `Gather` from the first row, where `ids` is an input and `table` is a weight. The runtime fetches only the
    /// rows that the ids name, so the table is never on the device.
    Lookup,
    /// Each element's index along an axis, plus `start`.
    Iota { shape: Vec<usize>, axis: usize, start: usize },
    /// `x [..,T]` to `[..,1]`: where each row's largest element first occurs.
    ArgMax,
    /// `x [..,C]` to `[2,C]`: each channel's largest magnitude, and its mean square.
    Magnitudes,

    /// One or more sources `[N,H,W,Ci]`, read as if joined along their channels, then
    /// `weight [O,kh,kw,C]`. With a 1×1 weight and the default window, sources have any rank.
    Contract(Window),
    /// As `Contract`, on i8: one or more sources, `zero_points [O]`, then an i8 weight. Each result
    /// is the exact Σ x · (weight − zero point), rounded once to f32.
    IntContract(Window),
    /// Group normalisation of one or more sources `[N,..,Ci]`, read as if joined along their
    /// channels, then `scale [C]` and `shift [C]`.
    Normalize { groups: usize, eps: f32 },
    /// Sources as for `Normalize`, to `[N,chunks,3,C]`: for each `chunk` pixels and each channel,
    /// the count, the mean and the sum of squared deviations.
    Moments { chunk: usize },
    /// `moments [N,chunks,3,C]`, `scale [C]`, `shift [C]` to `[N,2,C]`: the factor and the offset
    /// that normalise each channel.
    MergeMoments { groups: usize, eps: f32 },
    /// Sources as for `Normalize`, then the result of `MergeMoments`.
    ApplyNorm,

    /// `q [N,T,C]`, `k [N,S,K]`, `v [N,S,K]`: softmax(scale · q·kᵀ + bias)·v for each of `heads` equal
    /// ranges of channels. If K is less than C, each of its heads serves several consecutive heads of q.
    /// With `has_bias`, the next operand broadcasts to `[N,heads,T,S]`. With a last operand `[1]`, only that
    /// many of the keys count, from 1 to S. In `causal` attention, query i sees no key after i.
    Attention { heads: usize, scale: f32, causal: bool, has_bias: bool },
    /// Attention over some of the keys, to `[N,T,C+4·heads]`. After the result comes, four times for
    /// each head, the logarithm of its softmax's denominator, by which such parts are weighed.
    PartialAttention { heads: usize, scale: f32 },
    /// `t [N]` to `[N,width]`: the sines, then the cosines (the other way round with
    /// `cos_first`), of t · 10000^(−i / (width/2 − shift)). An odd width ends with a zero.
    TimestepEmbedding { width: usize, cos_first: bool, shift: f32 },
    /// `positions [..,A]` to `[..,D]`: the cosine and the sine of each pair's angle, side by side. Axis a has
    /// `widths[a]` channels, whose pair i turns by position · theta^(−2i / width).
    Rotations { widths: Vec<usize>, theta: f32 },
    /// `x [..,D]`, and `rotations` that broadcast to it: turns each pair of channels. With `eps`, an RMS norm comes
    /// first, which may have a `scale [D]`.
    Rope { pairing: Pairing, eps: Option<f32> },
    /// Operands of equal rank, whose axes of extent 1 broadcast.
    Pointwise(Pointwise),

    /// Zeros before and after each axis.
    Pad { before: Vec<usize>, after: Vec<usize> },
    /// Each element repeated along each axis: nearest-neighbour upsampling.
    Upsample { factors: Vec<usize> },
    /// The operands joined along an axis.
    Concat { axis: usize },
    /// A range of one axis.
    Slice { axis: usize, start: usize, len: usize },
    /// Axis `i` of the result is axis `perm[i]` of the operand.
    Transpose { perm: Vec<usize> },
    /// The same elements in the same order.
    Reshape { shape: Vec<usize> },
}

impl Op {
    /// The operation's name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input { .. } => "input",
            Self::Weight(_) => "weight",
            Self::Conv2d { .. } => "conv2d",
            Self::Linear => "linear",
            Self::GroupNorm { .. } => "group_norm",
            Self::RowNorm { centred: true, .. } => "layer_norm",
            Self::RowNorm { centred: false, .. } => "rms_norm",
            Self::Lookup => "lookup",
            Self::Iota { .. } => "iota",
            Self::Rotations { .. } => "rotations",
            Self::Rope { .. } => "rope",
            Self::Gather { .. } => "gather",
            Self::ArgMax => "argmax",
            Self::Magnitudes => "magnitudes",
            Self::Contract(_) => "contract",
            Self::IntContract(_) => "int_contract",
            Self::Normalize { .. } => "normalize",
            Self::Moments { .. } => "moments",
            Self::MergeMoments { .. } => "merge_moments",
            Self::ApplyNorm => "apply_norm",
            Self::Attention { .. } => "attention",
            Self::PartialAttention { .. } => "partial_attention",
            Self::TimestepEmbedding { .. } => "timestep_embedding",
            Self::Pointwise(function) => function.name(),
            Self::Pad { .. } => "pad",
            Self::Upsample { .. } => "upsample",
            Self::Concat { .. } => "concat",
            Self::Slice { .. } => "slice",
            Self::Transpose { .. } => "transpose",
            Self::Reshape { .. } => "reshape",
        }
    }

    /// Whether the operation's kernel can apply pointwise steps to its result before storing it.
    pub fn takes_epilogue(&self) -> bool {
        self.window().is_some()
            || matches!(
                self,
                Self::Gather { .. } | Self::Lookup | Self::Attention { .. } | Self::Pointwise(_)
            )
            || matches!(
                self,
                Self::Normalize { .. } | Self::ApplyNorm | Self::RowNorm { .. } | Self::Rope { .. }
            )
    }

    /// A contraction's window. Its last operand is then its matrix.
    pub fn window(&self) -> Option<Window> {
        match *self {
            Self::Contract(window) | Self::IntContract(window) => Some(window),
            _ => None,
        }
    }
}

/// Which two of a row's D channels are pair i.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// 2i and 2i + 1, as in the image transformers.
    Adjacent,
    /// i and i + D/2, as in the language models.
    Halves,
}

/// A function of corresponding elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pointwise {
    /// `a + b`
    Add,
    /// `a · b`
    Mul,
    /// `a − b`
    Sub,
    /// `b − a`
    SubFrom,
    /// `a / b`
    Div,
    /// `b / a`
    DivInto,
    /// `tanh(a)`
    Tanh,
    /// `1 / (1 + exp(−a))`
    Sigmoid,
    /// `a · (1 + tanh(√(2/π) · (a + 0.044715 · a³))) / 2`
    GeluTanh,
    /// `a / (1 + exp(−a))`
    Silu,
    /// `a · (1 + erf(a / √2)) / 2`
    Gelu,
    /// `a / (1 + exp(−1.702 · a))`
    QuickGelu,
    /// The lesser of `a` and `b`.
    Min,
    /// The greater of `a` and `b`.
    Max,
    /// `exp(a)`
    Exp,
    /// `1 / √a`
    Rsqrt,
    /// The greater of `a` and 0. Unlike `max`, it keeps a NaN.
    Relu,
    /// `a` where that is positive, and else `a · b`.
    Prelu,
    /// `a · b`, and 0 where `b` is, whatever `a` is. So while `b` is 0, `a` need not be computed.
    Gate,
    /// The nearest of −128 to 127, with ties to even. The result is i8, so it ends an epilogue.
    Quantize,
}

impl Pointwise {
    /// Every function.
    pub const ALL: [Self; 20] = [
        Self::Add,
        Self::Mul,
        Self::Sub,
        Self::SubFrom,
        Self::Div,
        Self::DivInto,
        Self::Tanh,
        Self::Sigmoid,
        Self::GeluTanh,
        Self::Silu,
        Self::Gelu,
        Self::QuickGelu,
        Self::Min,
        Self::Max,
        Self::Exp,
        Self::Rsqrt,
        Self::Relu,
        Self::Prelu,
        Self::Gate,
        Self::Quantize,
    ];

    /// The function's name in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Mul => "mul",
            Self::Sub => "sub",
            Self::SubFrom => "sub_from",
            Self::Div => "div",
            Self::DivInto => "div_into",
            Self::Tanh => "tanh",
            Self::Sigmoid => "sigmoid",
            Self::GeluTanh => "gelu_tanh",
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::QuickGelu => "quick_gelu",
            Self::Min => "min",
            Self::Max => "max",
            Self::Exp => "exp",
            Self::Rsqrt => "rsqrt",
            Self::Relu => "relu",
            Self::Prelu => "prelu",
            Self::Gate => "gate",
            Self::Quantize => "quantize",
        }
    }

    /// Whether the function takes a second operand.
    pub fn is_binary(self) -> bool {
        self.reversed() != Some(self) || matches!(self, Self::Add | Self::Mul | Self::Min | Self::Max)
    }

    /// The function that gives the same result with its operands swapped, if there is one. It lets `fuse` attach a
    /// function to either.
    pub fn reversed(self) -> Option<Self> {
        match self {
            Self::Sub => Some(Self::SubFrom),
            Self::SubFrom => Some(Self::Sub),
            Self::Div => Some(Self::DivInto),
            Self::DivInto => Some(Self::Div),
            Self::Prelu | Self::Gate => None,
            other => Some(other),
        }
    }
}

/// How a contraction addresses its sources: they are upsampled, then padded, then strided over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The nearest-neighbour factor on both sides.
    pub upsample: usize,
    /// Zeros at the top, left, bottom and right. A negative amount crops.
    pub pad: [isize; 4],
    /// The step between windows on both sides.
    pub stride: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self { upsample: 1, pad: [0; 4], stride: 1 }
    }
}
