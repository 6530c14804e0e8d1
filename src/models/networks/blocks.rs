//! Layers and blocks as diffusers publishes them: NCHW, one operation at a time.
//!
//! A layer's name is its path in diffusers, which also names its tensors. Input widths come from
//! the values, so a block fits whatever precedes it.

use std::collections::BTreeMap;

use diffc_ir::{Graph, Node, Op, Pointwise, TypeError, Value, Weight};

pub(crate) type Built = Result<Value, TypeError>;

#[derive(Clone, Copy)]
pub(crate) struct Norm {
    pub(crate) groups: usize,
    pub(crate) eps: f32,
}

/// A layer's `weight` or `bias`.
pub(crate) fn parameter(layer: &str, kind: &str, shape: &[usize]) -> Weight {
    Weight::Source { name: format!("{layer}.{kind}"), shape: shape.to_vec() }
}

pub(crate) struct Builder {
    pub(crate) graph: Graph,
}

impl Builder {
    pub(crate) fn new(stage: &str) -> Self {
        Self { graph: Graph::new(stage) }
    }

    pub(crate) fn op(&mut self, label: impl Into<String>, op: Op, args: &[Value]) -> Built {
        self.graph.add(Node::new(label, op, args))
    }

    pub(crate) fn input(&mut self, name: &str, shape: &[usize]) -> Built {
        let input = Op::Input { name: name.into(), shape: shape.to_vec(), fixed: false, optional: false };
        self.op(name, input, &[])
    }

    /// An input that is the same at every sampling step.
    pub(crate) fn fixed_input(&mut self, name: &str, shape: &[usize]) -> Built {
        let input = Op::Input { name: name.into(), shape: shape.to_vec(), fixed: true, optional: false };
        self.op(name, input, &[])
    }

    /// Visits another graph's values in order, as [`Graph::rewrite`] does, and gives what stands for its outputs here.
    pub(crate) fn copy(
        &mut self,
        other: &Graph,
        mut visit: impl FnMut(&mut Self, Value, Node) -> Built,
    ) -> Result<Vec<(String, Value)>, TypeError> {
        let mut copies: Vec<Value> = Vec::new();
        for value in other.values() {
            let operands = Vec::from_iter(other[value].operands().map(|operand| copies[operand.index()]));
            copies.push(visit(self, value, other[value].with_operands(&operands))?);
        }
        Ok(other.outputs().map(|(name, value)| (name.into(), copies[value.index()])).collect())
    }

    /// Adds another graph, which reads the `inputs` of its own inputs' names. `prefix` goes before its labels and the
    /// names of its tensors.
    pub(crate) fn inline(
        &mut self,
        other: &Graph,
        prefix: &str,
        inputs: &BTreeMap<String, Value>,
    ) -> Result<Vec<(String, Value)>, TypeError> {
        self.copy(other, |b, _, node| match &node.op {
            Op::Input { name, .. } if inputs.contains_key(name) => Ok(inputs[name]),
            Op::Weight(weight) => b.graph.add_weight(weight.renamed(&|name| format!("{prefix}{name}"))),
            _ => b.graph.add(Node { label: format!("{prefix}{}", node.label), ..node }),
        })
    }

    /// Turns each square of pixels into channels. Channel `c` at `(dy, dx)` becomes `(c · side + dy) · side + dx`.
    pub(crate) fn pixel_unshuffle(&mut self, name: &str, x: Value, side: usize) -> Built {
        let shape = self.graph.shape(x);
        let [batch, channels, rows, columns] = [shape[0], shape[1], shape[2] / side, shape[3] / side];
        let x = self.reshape(format!("{name}.split"), x, &[batch, channels, rows, side, columns, side])?;
        let x = self.op(format!("{name}.gathered"), Op::Transpose { perm: vec![0, 1, 3, 5, 2, 4] }, &[x])?;
        self.reshape(name, x, &[batch, channels * side * side, rows, columns])
    }

    /// The reverse, for a batch of one.
    pub(crate) fn pixel_shuffle(&mut self, name: &str, x: Value, side: usize) -> Built {
        let shape = self.graph.shape(x);
        let [channels, rows, columns] = [shape[1] / (side * side), shape[2], shape[3]];
        let x = self.reshape(format!("{name}.split"), x, &[channels, side, side, rows, columns])?;
        let x = self.op(format!("{name}.spread"), Op::Transpose { perm: vec![0, 3, 1, 4, 2] }, &[x])?;
        self.reshape(name, x, &[1, channels, rows * side, columns * side])
    }

    pub(crate) fn channels(&self, x: Value) -> usize {
        self.graph.shape(x)[1]
    }

    /// An operation on `x` with the layer's weight and bias. The bias has one value for each row of the weight.
    pub(crate) fn layer(&mut self, name: &str, op: Op, x: Value, weight_shape: &[usize]) -> Built {
        let weight = self.graph.add_weight(parameter(name, "weight", weight_shape))?;
        let bias = self.graph.add_weight(parameter(name, "bias", &weight_shape[..1]))?;
        self.op(name, op, &[x, weight, bias])
    }

    /// A convolution that keeps the picture's size.
    pub(crate) fn conv(&mut self, name: &str, x: Value, width: usize, side: usize) -> Built {
        let conv = Op::Conv2d { stride: 1, pad: [side as isize / 2; 4] };
        self.layer(name, conv, x, &[width, self.channels(x), side, side])
    }

    pub(crate) fn linear(&mut self, name: &str, x: Value, width: usize) -> Built {
        let shape = self.graph.shape(x);
        self.layer(name, Op::Linear, x, &[width, shape[shape.len() - 1]])
    }

    pub(crate) fn group_norm(&mut self, name: &str, x: Value, Norm { groups, eps }: Norm) -> Built {
        self.layer(name, Op::GroupNorm { groups, eps }, x, &[self.channels(x)])
    }

    pub(crate) fn pointwise(
        &mut self,
        label: impl Into<String>,
        function: Pointwise,
        args: &[Value],
    ) -> Built {
        self.op(label, Op::Pointwise(function), args)
    }

    pub(crate) fn silu(&mut self, x: Value) -> Built {
        self.pointwise(format!("{}.silu", self.graph[x].label), Pointwise::Silu, &[x])
    }

    /// A constant that broadcasts over a picture. It has one number, or one for each channel.
    pub(crate) fn constant(&mut self, values: &[f32]) -> Built {
        let fill = |&value: &f32| Weight::Fill { value, shape: vec![1; 4] };
        let weight = match values {
            [only] => fill(only),
            _ => Weight::Concat(values.iter().map(fill).collect(), 1),
        };
        self.graph.add_weight(weight)
    }

    /// Computes `x · factor + offset`. A step that would change nothing is left out.
    pub(crate) fn affine(&mut self, mut x: Value, factor: f32, offset: f32) -> Built {
        if factor != 1.0 {
            x = self.with_scalar(Pointwise::Mul, x, factor)?;
        }
        if offset != 0.0 {
            x = self.with_scalar(Pointwise::Add, x, offset)?;
        }
        Ok(x)
    }

    fn with_scalar(&mut self, function: Pointwise, x: Value, value: f32) -> Built {
        let shape = vec![1; self.graph.shape(x).len()];
        let scalar = self.graph.add_weight(Weight::Fill { value, shape })?;
        let label = format!("{}.{}", self.graph[x].label, function.name());
        self.pointwise(label, function, &[x, scalar])
    }

    pub(crate) fn add(&mut self, label: impl Into<String>, a: Value, b: Value) -> Built {
        self.pointwise(label, Pointwise::Add, &[a, b])
    }

    /// `TimestepEmbedding`: two linear layers with SiLU between.
    pub(crate) fn embedding_layers(&mut self, name: &str, x: Value, width: usize) -> Built {
        let x = self.linear(&format!("{name}.linear_1"), x, width)?;
        let x = self.silu(x)?;
        self.linear(&format!("{name}.linear_2"), x, width)
    }

    /// Rearranges a picture as `[batch, pixels, channels]`.
    pub(crate) fn tokens(&mut self, name: &str, x: Value) -> Built {
        let shape = self.graph.shape(x);
        let flat = Op::Reshape { shape: vec![shape[0], shape[1], shape[2] * shape[3]] };
        let x = self.op(format!("{name}.flat"), flat, &[x])?;
        self.op(format!("{name}.tokens"), Op::Transpose { perm: vec![0, 2, 1] }, &[x])
    }

    /// Rearranges tokens as a picture with the same sides as the picture `like`.
    pub(crate) fn picture(&mut self, name: &str, tokens: Value, like: Value) -> Built {
        let mut shape = self.graph.shape(like).to_vec();
        shape[1] = self.graph.shape(tokens)[2];
        let x = self.op(format!("{name}.planes"), Op::Transpose { perm: vec![0, 2, 1] }, &[tokens])?;
        self.op(format!("{name}.picture"), Op::Reshape { shape }, &[x])
    }

    /// Scaled dot-product attention. The operands are q, k and v, and optionally the number of keys that count.
    pub(crate) fn attend(&mut self, name: &str, operands: &[Value], heads: usize, causal: bool) -> Built {
        let head_width = self.graph.shape(operands[0])[2] / heads;
        let scale = (head_width as f64).powf(-0.5) as f32;
        self.op(format!("{name}.mixed"), Op::Attention { heads, scale, causal, has_bias: false }, operands)
    }

    /// A network's last norm and convolution. `prefix` is empty, or ends with a dot.
    pub(crate) fn head(&mut self, prefix: &str, x: Value, channels: usize, norm: Norm) -> Built {
        let x = self.group_norm(&format!("{prefix}conv_norm_out"), x, norm)?;
        let x = self.silu(x)?;
        self.conv(&format!("{prefix}conv_out"), x, channels, 3)
    }

    /// `ResnetBlock2D`. The timestep's embedding, if there is one, is added between the two convolutions.
    pub(crate) fn resnet(
        &mut self,
        name: &str,
        x: Value,
        time: Option<Value>,
        width: usize,
        norm: Norm,
    ) -> Built {
        let h = self.group_norm(&format!("{name}.norm1"), x, norm)?;
        let h = self.silu(h)?;
        let mut h = self.conv(&format!("{name}.conv1"), h, width, 3)?;
        if let Some(time) = time {
            let time = self.silu(time)?;
            let time = self.linear(&format!("{name}.time_emb_proj"), time, width)?;
            let shape = vec![self.graph.shape(time)[0], width, 1, 1];
            let time = self.op(format!("{name}.time"), Op::Reshape { shape }, &[time])?;
            h = self.add(format!("{name}.timed"), h, time)?;
        }

        let h = self.group_norm(&format!("{name}.norm2"), h, norm)?;
        let h = self.silu(h)?;
        let shortcut = if self.channels(x) == width {
            x
        } else {
            self.conv(&format!("{name}.conv_shortcut"), x, width, 1)?
        };
        let h = self.conv(&format!("{name}.conv2"), h, width, 3)?;
        self.add(name, h, shortcut)
    }

    /// Attention among a picture's pixels, with a norm before and a residual after. Channels that
    /// do not fill a last head are dropped, as diffusers drops them.
    pub(crate) fn spatial_attention(&mut self, name: &str, x: Value, head_width: usize, norm: Norm) -> Built {
        let channels = self.channels(x);
        let heads = channels / head_width;
        let h = self.group_norm(&format!("{name}.group_norm"), x, norm)?;
        let tokens = self.tokens(name, h)?;
        let mut project = |layer: &str| self.linear(&format!("{name}.{layer}"), tokens, heads * head_width);
        let qkv = [project("to_q")?, project("to_k")?, project("to_v")?];
        let h = self.attend(name, &qkv, heads, false)?;
        let h = self.linear(&format!("{name}.to_out.0"), h, channels)?;
        let h = self.picture(name, h, x)?;
        self.add(name, h, x)
    }

    /// `Downsample2D`. Without `symmetric` padding, zeros go below and to the right only.
    pub(crate) fn downsample(&mut self, name: &str, mut x: Value, symmetric: bool) -> Built {
        if !symmetric {
            let pad = Op::Pad { before: vec![0; 4], after: vec![0, 0, 1, 1] };
            x = self.op(format!("{name}.padded"), pad, &[x])?;
        }
        let channels = self.channels(x);
        let conv = Op::Conv2d { stride: 2, pad: [symmetric.into(); 4] };
        self.layer(&format!("{name}.conv"), conv, x, &[channels, channels, 3, 3])
    }

    /// `Upsample2D`. If the `skip` that it will be joined to has an odd side, the doubled picture is
    /// cropped to match.
    pub(crate) fn upsample(&mut self, name: &str, x: Value, skip: Option<Value>) -> Built {
        let mut x = self.op(format!("{name}.doubled"), Op::Upsample { factors: vec![1, 1, 2, 2] }, &[x])?;
        if let Some(skip) = skip {
            for axis in [2, 3] {
                let len = self.graph.shape(skip)[axis];
                if len != self.graph.shape(x)[axis] {
                    x = self.op(format!("{name}.cropped"), Op::Slice { axis, start: 0, len }, &[x])?;
                }
            }
        }
        self.conv(&format!("{name}.conv"), x, self.channels(x), 3)
    }
}
