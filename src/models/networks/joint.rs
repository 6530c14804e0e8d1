//! The blocks of a transformer with two streams, as FLUX.1 and SD 3 have them.
//!
//! The tokens of the text and those of the picture each have their own weights, and meet in one attention. Every
//! branch is `x + gate · f((1 + scale) · layer_norm(x) + shift)`, and each block makes its own shifts, scales and gates
//! from the *condition*, which is the embedded timestep and pooled prompt.

use std::ops::Range;

use diffc_ir::{Op, Pairing, Pointwise, TypeError, Value};

use super::blocks::{Builder, Built};

/// The names of the ports that both transformers have, which are diffusers'.
pub(crate) const STATE: &str = "hidden_states";
pub(crate) const TIME: &str = "timestep";
pub(crate) const CONTEXT: &str = "encoder_hidden_states";
pub(crate) const POOLED_PROMPT: &str = "pooled_projections";

/// The width of an embedded number.
pub(super) const SINES: usize = 256;
pub(super) const MLP_RATIO: usize = 4;
const EPS: f32 = 1e-6;

/// The names of one stream's layers of attention.
pub(super) struct Side {
    qkv: [&'static str; 3],
    norms: [&'static str; 2],
}

const TEXT: Side =
    Side { qkv: ["add_q_proj", "add_k_proj", "add_v_proj"], norms: ["norm_added_q", "norm_added_k"] };
pub(super) const PICTURE: Side = Side { qkv: ["to_q", "to_k", "to_v"], norms: ["norm_q", "norm_k"] };

#[derive(Clone, Copy)]
pub(super) struct Modulation {
    shift: Value,
    scale: Value,
    pub(super) gate: Value,
}

#[derive(Clone, Copy)]
pub(super) struct Streams {
    pub(super) text: Value,
    pub(super) picture: Value,
}

/// How one block differs from the others.
#[derive(Clone, Copy, Default)]
pub(super) struct Kind {
    /// The text only supplies keys and values, and comes out as it went in.
    pub(super) ends_text: bool,
    /// The picture has a second attention, over itself alone.
    pub(super) is_dual: bool,
}

/// What all blocks of one graph share.
pub(super) struct Blocks {
    pub(super) b: Builder,
    /// After its SiLU: `[batch, 1, width]`
    pub(super) condition: Value,
    pub(super) heads: usize,
    /// Whether each head of the queries and keys has an RMS norm.
    pub(super) norms_heads: bool,
    /// Of the text's tokens and then the picture's.
    pub(super) rotations: Option<Value>,
}

impl Builder {
    /// A number `[1]` as its cosines and sines: `[1, 1, SINES]`.
    pub(super) fn sines(&mut self, name: &str, number: Value) -> Built {
        let sines =
            self.op(name, Op::TimestepEmbedding { width: SINES, cos_first: true, shift: 0.0 }, &[number])?;
        self.reshape(format!("{name}.token"), sines, &[1, 1, SINES])
    }

    /// The condition, from the pooled prompt `[batch, channels]` and from numbers that each name their embedder.
    pub(super) fn condition(&mut self, pooled: Value, numbers: &[(&str, Value)], width: usize) -> Built {
        let shape = self.graph.shape(pooled).to_vec();
        let pooled = self.reshape("pooled", pooled, &[shape[0], 1, shape[1]])?;
        let mut sum = self.embedding_layers("time_text_embed.text_embedder", pooled, width)?;
        for &(embedder, number) in numbers {
            let name = format!("time_text_embed.{embedder}");
            let sines = self.sines(&format!("{name}.sines"), number)?;
            let embedded = self.embedding_layers(&name, sines, width)?;
            sum = self.add(format!("{name}.sum"), sum, embedded)?;
        }
        self.silu(sum)
    }
}

impl Blocks {
    fn width(&self) -> usize {
        self.b.graph.shape(self.condition)[2]
    }

    pub(super) fn tokens(&self, x: Value) -> usize {
        self.b.graph.shape(x)[1]
    }

    /// The vectors that a layer makes from the condition.
    fn terms(&mut self, name: &str, count: usize) -> Result<Vec<Value>, TypeError> {
        let width = self.width();
        let all = self.b.linear(&format!("{name}.linear"), self.condition, count * width)?;
        let mut terms = Vec::new();
        for index in 0..count {
            terms.push(self.b.range(
                format!("{name}.term{index}"),
                all,
                2,
                index * width..(index + 1) * width,
            )?);
        }
        Ok(terms)
    }

    pub(super) fn modulations(&mut self, name: &str, branches: usize) -> Result<Vec<Modulation>, TypeError> {
        let terms = self.terms(name, 3 * branches)?;
        Ok(terms.chunks(3).map(|own| Modulation { shift: own[0], scale: own[1], gate: own[2] }).collect())
    }

    pub(super) fn norm(&mut self, name: &str, x: Value, modulation: Modulation) -> Built {
        self.b.modulated_norm(name, x, modulation.scale, modulation.shift, EPS)
    }

    /// A modulated norm that starts no branch, and so has no gate.
    pub(super) fn last_norm(&mut self, name: &str, x: Value) -> Built {
        let terms = self.terms(name, 2)?;
        self.b.modulated_norm(name, x, terms[0], terms[1], EPS)
    }

    /// The queries, keys and values of some tokens, the first of which is number `first` of all.
    pub(super) fn qkv(
        &mut self,
        name: &str,
        side: &Side,
        x: Value,
        first: usize,
    ) -> Result<[Value; 3], TypeError> {
        let width = self.width();
        let mut qkv = [x; 3];
        for (part, layer) in qkv.iter_mut().zip(side.qkv) {
            *part = self.b.linear(&format!("{name}.{layer}"), x, width)?;
        }
        for (part, norm) in qkv.iter_mut().zip(side.norms) {
            *part = self.heads_of(&format!("{name}.{norm}"), *part, first..first + self.tokens(x))?;
        }
        Ok(qkv)
    }

    /// Norms and turns each head, as far as the model does.
    fn heads_of(&mut self, norm: &str, x: Value, tokens: Range<usize>) -> Built {
        let eps = self.norms_heads.then_some(EPS);
        if let Some(rotations) = self.rotations {
            let rotations = self.b.range("rotations.part", rotations, 1, tokens)?;
            let rotation = super::rotary::Rotation { rotations, pairing: Pairing::Adjacent, norm: eps };
            return self.b.rotate(norm, x, rotation);
        }
        let Some(eps) = eps else { return Ok(x) };
        let shape = self.b.graph.shape(x).to_vec();
        let split = [shape[0], shape[1], self.heads, shape[2] / self.heads];
        let heads = self.b.reshape(format!("{norm}.heads"), x, &split)?;
        let heads = self.b.rms_norm(norm, heads, eps)?;
        self.b.reshape(format!("{norm}.tokens"), heads, &shape)
    }

    /// A layer and its tanh-GELU.
    pub(super) fn hidden(&mut self, layer: &str, x: Value) -> Built {
        let h = self.b.linear(layer, x, MLP_RATIO * self.width())?;
        self.b.pointwise(format!("{layer}.gelu"), Pointwise::GeluTanh, &[h])
    }

    /// Ends a branch with a layer and a gate.
    pub(super) fn add_branch(&mut self, layer: &str, x: Value, h: Value, gate: Value) -> Built {
        let h = self.b.linear(layer, h, self.width())?;
        self.b.add_gated(layer, x, gate, h)
    }

    fn add_mlp(&mut self, name: &str, x: Value, modulation: Modulation) -> Built {
        let h = self.norm(&format!("{name}.norm"), x, modulation)?;
        let h = self.hidden(&format!("{name}.net.0.proj"), h)?;
        self.add_branch(&format!("{name}.net.2"), x, h, modulation.gate)
    }

    pub(super) fn double(&mut self, name: &str, streams: Streams, kind: Kind) -> Result<Streams, TypeError> {
        let Streams { mut text, mut picture } = streams;
        let attention = format!("{name}.attn");
        let text_tokens = self.tokens(text);

        let text_norm = format!("{name}.norm1_context");
        let mut of_text = Vec::new();
        let h = if kind.ends_text {
            self.last_norm(&text_norm, text)?
        } else {
            of_text = self.modulations(&text_norm, 2)?;
            self.norm(&text_norm, text, of_text[0])?
        };
        let text_qkv = self.qkv(&attention, &TEXT, h, 0)?;
        let of_picture = self.modulations(&format!("{name}.norm1"), if kind.is_dual { 3 } else { 2 })?;
        let h = self.norm(&format!("{name}.norm1"), picture, of_picture[0])?;
        let mut qkv = self.qkv(&attention, &PICTURE, h, text_tokens)?;
        for (role, label) in ["queries", "keys", "values"].into_iter().enumerate() {
            if role > 0 || !kind.ends_text {
                let parts = [text_qkv[role], qkv[role]];
                qkv[role] = self.b.op(format!("{attention}.{label}"), Op::Concat { axis: 1 }, &parts)?;
            }
        }
        let mixed = self.b.attend(&attention, &qkv, self.heads, false)?;

        let end = self.tokens(mixed);
        let own = self.b.range(format!("{attention}.picture"), mixed, 1, end - self.tokens(picture)..end)?;
        picture = self.add_branch(&format!("{attention}.to_out.0"), picture, own, of_picture[0].gate)?;
        if kind.is_dual {
            let second = format!("{name}.attn2");
            let h = self.norm(&format!("{second}.norm"), streams.picture, of_picture[2])?;
            let qkv = self.qkv(&second, &PICTURE, h, text_tokens)?;
            let h = self.b.attend(&second, &qkv, self.heads, false)?;
            picture = self.add_branch(&format!("{second}.to_out.0"), picture, h, of_picture[2].gate)?;
        }
        picture = self.add_mlp(&format!("{name}.ff"), picture, of_picture[1])?;

        if !kind.ends_text {
            let own = self.b.range(format!("{attention}.text"), mixed, 1, 0..text_tokens)?;
            text = self.add_branch(&format!("{attention}.to_add_out"), text, own, of_text[0].gate)?;
            text = self.add_mlp(&format!("{name}.ff_context"), text, of_text[1])?;
        }
        Ok(Streams { text, picture })
    }
}
