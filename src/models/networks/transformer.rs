//! Layers and blocks that work on tokens, `[batch, tokens, channels]`.

use diffc_ir::{Op, Pointwise, Value, Weight};

use super::blocks::{Builder, Built, Norm, parameter};

/// What cross-attention reads.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    /// The hidden states of the prompt's tokens.
    pub(crate) states: Value,
    /// How many of the states count. If it is `None`, all of them do.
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
        let shape = self.graph.shape(x);
        shape[shape.len() - 1]
    }

    pub(crate) fn layer_norm(&mut self, name: &str, x: Value, eps: f32) -> Built {
        self.layer(name, Op::RowNorm { centred: true, eps }, x, &[self.width(x)])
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
        let channels = self.channels(x);
        // Channels that do not fill a last head are dropped, as diffusers drops them.
        let inner = channels / heads * heads;
        let proj_in = format!("{name}.proj_in");
        let proj_out = format!("{name}.proj_out");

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
        let h = self.layer_norm(&format!("{name}.norm1"), x, EPS)?;
        x = self.attention(&format!("{name}.attn1"), x, h, Context { states: h, length: None }, heads)?;

        let h = self.layer_norm(&format!("{name}.norm2"), x, EPS)?;
        x = self.attention(&format!("{name}.attn2"), x, h, context, heads)?;

        let h = self.layer_norm(&format!("{name}.norm3"), x, EPS)?;
        let h = self.geglu(&format!("{name}.ff.net.0.proj"), h, 4 * width)?;
        let h = self.linear(&format!("{name}.ff.net.2"), h, width)?;
        self.add(format!("{name}.ff"), h, x)
    }

    /// Attends from `queries` to `context`, and adds the result to `residual`.
    fn attention(
        &mut self,
        name: &str,
        residual: Value,
        queries: Value,
        context: Context,
        heads: usize,
    ) -> Built {
        let width = self.width(residual);
        let q = self.projection(&format!("{name}.to_q"), queries, width)?;
        let k = self.projection(&format!("{name}.to_k"), context.states, width)?;
        let v = self.projection(&format!("{name}.to_v"), context.states, width)?;
        let mut operands = vec![q, k, v];
        if let Some(length) = context.length {
            operands.push(length);
        }
        let h = self.attend(name, &operands, heads, false)?;
        let h = self.linear(&format!("{name}.to_out.0"), h, width)?;
        self.add(name, h, residual)
    }

    /// Multiplies the first half of a linear layer's outputs by the GELU of the second half. The halves are built
    /// as two layers, so that the GELU and the product can each be fused into one.
    fn geglu(&mut self, name: &str, x: Value, width: usize) -> Built {
        let gate = self.half_of_linear(name, "gate", x, width, width)?;
        let value = self.half_of_linear(name, "value", x, 0, width)?;
        let gate = self.pointwise(format!("{name}.gelu"), Pointwise::Gelu, &[gate])?;
        self.pointwise(name, Pointwise::Mul, &[value, gate])
    }

    /// Computes the `len` outputs from `start` on, of a linear layer that has twice as many.
    fn half_of_linear(&mut self, name: &str, role: &str, x: Value, start: usize, len: usize) -> Built {
        let shape = [2 * len, self.width(x)];
        let rows_of = |whole: Weight| Weight::Slice { inner: Box::new(whole), axis: 0, start, len };
        let weight = self.graph.add_weight(rows_of(parameter(name, "weight", &shape)))?;
        let bias = self.graph.add_weight(rows_of(parameter(name, "bias", &shape[..1])))?;
        self.op(format!("{name}.{role}"), Op::Linear, &[x, weight, bias])
    }
}
