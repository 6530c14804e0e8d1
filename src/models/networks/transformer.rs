//! Layers and blocks that work on tokens, `[batch, tokens, channels]`.

use diffc_ir::{Op, Pointwise, Value, Weight};

use super::blocks::{Builder, Built, Norm, parameter};

/// What cross-attention reads: a prompt's states, and how many of them count, unless all do.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(crate) states: Value,
    pub(crate) length: Option<Value>,
}

/// The settings of a `Transformer2DModel`.
#[derive(Clone, Copy)]
pub(crate) struct Transformer {
    pub(crate) heads: usize,
    pub(crate) depth: usize,
    pub(crate) groups: usize,
    /// Whether the projections in and out are linear layers, or 1×1 convolutions.
    pub(crate) is_linear: bool,
}

impl Builder {
    fn width(&self, x: Value) -> usize {
        self.graph.shape(x)[self.graph.shape(x).len() - 1]
    }

    pub(crate) fn layer_norm(&mut self, name: &str, x: Value, eps: f32) -> Built {
        self.layer(name, Op::LayerNorm { eps }, x, &[self.width(x)])
    }

    /// A linear layer without a bias.
    pub(crate) fn projection(&mut self, name: &str, x: Value, width: usize) -> Built {
        let matrix = self.graph.add_weight(parameter(name, "weight", &[width, self.width(x)]))?;
        self.op(name, Op::Linear, &[x, matrix])
    }

    /// `Transformer2DModel`: blocks on a picture's pixels, with a norm before and a residual after.
    pub(crate) fn spatial_transformer(
        &mut self,
        name: &str,
        x: Value,
        context: Context,
        settings: Transformer,
    ) -> Built {
        let Transformer { heads, depth, groups, is_linear } = settings;
        let (channels, inner) = (self.channels(x), self.channels(x) / heads * heads);
        let (proj_in, proj_out) = (format!("{name}.proj_in"), format!("{name}.proj_out"));

        let mut h = self.group_norm(&format!("{name}.norm"), x, Norm { groups, eps: 1e-6 })?;
        if is_linear {
            h = self.tokens(name, h)?;
            h = self.linear(&proj_in, h, inner)?;
        } else {
            h = self.conv(&proj_in, h, inner, 1)?;
            h = self.tokens(name, h)?;
        }
        for index in 0..depth {
            h = self.transformer_block(&format!("{name}.transformer_blocks.{index}"), h, context, heads)?;
        }
        if is_linear {
            h = self.linear(&proj_out, h, channels)?;
            h = self.picture(name, h, x)?;
        } else {
            h = self.picture(name, h, x)?;
            h = self.conv(&proj_out, h, channels, 1)?;
        }
        self.add(name, h, x)
    }

    /// `BasicTransformerBlock`: self-attention, cross-attention, then a GEGLU feed-forward.
    fn transformer_block(&mut self, name: &str, mut x: Value, context: Context, heads: usize) -> Built {
        const EPS: f32 = 1e-5;
        let width = self.width(x);
        for (number, context) in [(1, None), (2, Some(context))] {
            let (h, name) =
                (self.layer_norm(&format!("{name}.norm{number}"), x, EPS)?, format!("{name}.attn{number}"));
            let mut project = |layer: &str, x: Value| self.projection(&format!("{name}.{layer}"), x, width);
            let keys = context.map_or(h, |context| context.states);
            let mut operands = vec![project("to_q", h)?, project("to_k", keys)?, project("to_v", keys)?];
            operands.extend(context.and_then(|context| context.length));
            let h = self.attend(&name, &operands, heads, false)?;
            let h = self.linear(&format!("{name}.to_out.0"), h, width)?;
            x = self.add(name, h, x)?;
        }
        let h = self.layer_norm(&format!("{name}.norm3"), x, EPS)?;
        let h = self.geglu(&format!("{name}.ff.net.0.proj"), h, 4 * width)?;
        let h = self.linear(&format!("{name}.ff.net.2"), h, width)?;
        self.add(format!("{name}.ff"), h, x)
    }

    /// The first half of a linear layer, times the GELU of its second. As two layers, both
    /// functions can ride on them.
    fn geglu(&mut self, name: &str, x: Value, width: usize) -> Built {
        let shape = [2 * width, self.width(x)];
        let mut half = |role: &str, start: usize| {
            let mut rows = |kind: &str, shape: &[usize]| {
                let inner = Box::new(parameter(name, kind, shape));
                self.graph.add_weight(Weight::Slice { inner, axis: 0, start, len: width })
            };
            let args = [x, rows("weight", &shape)?, rows("bias", &shape[..1])?];
            self.op(format!("{name}.{role}"), Op::Linear, &args)
        };
        let (gate, value) = (half("gate", width)?, half("value", 0)?);
        let gate = self.pointwise(format!("{name}.gelu"), Pointwise::Gelu, &[gate])?;
        self.pointwise(name, Pointwise::Mul, &[value, gate])
    }
}
