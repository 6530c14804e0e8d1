//! FLUX.2's transformer, at any width and depth.
//!
//! Its tokens are those of the text, those of the picture, and those of any references. A *double* block has its own
//! weights for the text and for the rest, and one attention over them all. A *single* block treats all tokens alike,
//! and runs its attention beside its MLP. The timestep gives each block's scales, shifts and gates.

mod config;
mod infer;
mod naming;

use diffc_codegen::Instance;
use diffc_ir::{Graph, LENGTH_SUFFIX, Op, Pairing, TypeError, Value};

use super::Network;
use super::blocks::{Builder, Built};
use super::joint::{CONTEXT, STATE, TIME};
use super::patches::{PREDICTION, TRAITS, TRANSFORMER};
use super::rotary::Rotation;
use crate::models::Stage;
use crate::models::parts::Parts;
use crate::models::sizes::Sizing;
use crate::{Result, Size};

pub(crate) const NETWORK: Network = Network {
    classes: &["Flux2Transformer2DModel"],
    model_types: &[],
    telltale_key: Some("timestep_guidance_channels"),
    telltale_tensor: "single_stream_modulation.linear.weight",
    find: |file| naming::ORIGINALS.find(file),
};

/// The names of its stage's ports, beside those of `joint`.
pub(crate) const REFERENCES: &str = "references";
pub(crate) const REFERENCE_IDS: &str = "reference_ids";

/// A token's position is its picture's number times ten, its row, its column, and its place in the text.
const AXES: usize = 4;

/// What a family knows about the transformer's place in it.
#[derive(Clone, Copy)]
pub(crate) struct Setting {
    /// How many pixels of a side one token stands for.
    pub(crate) pixels_per_token: u32,
    pub(crate) text_tokens: usize,
    /// Whether an index says that it is a klein, whose pipeline runs no embedding of the guidance.
    pub(crate) is_klein: bool,
}

pub(crate) struct Flux2 {
    setting: Setting,
    size: Option<Size>,
    pub(crate) channels: usize,
    pub(crate) context_width: usize,
    heads: usize,
    head_width: usize,
    mlp_width: usize,
    time_width: usize,
    double_blocks: usize,
    single_blocks: usize,
    axis_widths: Vec<usize>,
    theta: f32,
    eps: f32,
}

/// What one instance of the stage is built for.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) size: Size,
    pub(crate) is_guided: bool,
    /// The most tokens that the references may have together.
    pub(crate) reference_tokens: usize,
}

/// The shift, the scale and the gate of one branch.
#[derive(Clone, Copy)]
struct Modulation {
    shift: Value,
    scale: Value,
    gate: Value,
}

/// The names that a double block has for the layers of the text, or for those of the pictures.
struct Side {
    qkv: [&'static str; 3],
    norms: [&'static str; 2],
    out: &'static str,
    suffix: &'static str,
    modulation: &'static str,
}

const SIDES: [Side; 2] = [
    Side {
        qkv: ["add_q_proj", "add_k_proj", "add_v_proj"],
        norms: ["norm_added_q", "norm_added_k"],
        out: "to_add_out",
        suffix: "_context",
        modulation: "double_stream_modulation_txt",
    },
    Side {
        qkv: ["to_q", "to_k", "to_v"],
        norms: ["norm_q", "norm_k"],
        out: "to_out.0",
        suffix: "",
        modulation: "double_stream_modulation_img",
    },
];

impl Sizing for Flux2 {
    fn factor(&self) -> u32 {
        self.setting.pixels_per_token
    }

    fn stated_size(&self) -> Option<Size> {
        self.size
    }

    fn usual_side(&self) -> u32 {
        64 * self.factor()
    }

    fn pixels_per_element(&self, _channels: usize) -> Option<u32> {
        None
    }
}

impl Flux2 {
    pub(crate) fn read(parts: &mut Parts, setting: Setting, assumptions: &mut Vec<String>) -> Result<Self> {
        let config = parts.config(TRANSFORMER, assumptions, infer::infer)?;
        Self::from_config(config.clone(), setting, assumptions)
            .map_err(|failure| failure.with_part(TRANSFORMER))
    }

    fn width(&self) -> usize {
        self.heads * self.head_width
    }

    /// The rows and the columns of a picture's tokens.
    pub(crate) fn grid(&self, size: Size) -> (usize, usize) {
        ((size.height / self.factor()) as usize, (size.width / self.factor()) as usize)
    }

    pub(crate) fn stage(&self, shapes: &[Shape]) -> Result<Stage> {
        let mut instances = Vec::new();
        for &shape @ Shape { size, is_guided, reference_tokens } in shapes {
            let instance = Instance::new(self.build(shape)?, Some((size.width, size.height)));
            let tag =
                if reference_tokens > 0 { format!("references{reference_tokens}") } else { String::new() };
            instances.push(Instance { is_guided, tag, ..instance });
        }
        let modules = [
            "x_embedder",
            "context_embedder",
            "time_guidance_embed.timestep_embedder",
            "transformer_blocks",
            "single_transformer_blocks",
            "proj_out",
        ];
        Ok(Stage {
            traits: TRAITS,
            lora_layers: |stage| naming::ORIGINALS.lora_layers(stage),
            ..Stage::new(instances, modules.map(String::from))
        })
    }

    fn build(&self, Shape { size, is_guided, reference_tokens }: Shape) -> Result<Graph, TypeError> {
        let batch = if is_guided { 2 } else { 1 };
        let text_tokens = self.setting.text_tokens;
        let (rows, columns) = self.grid(size);
        let picture = text_tokens..text_tokens + rows * columns;
        let mut b = Builder::new(TRANSFORMER);
        let state = b.input(STATE, &[batch, picture.len(), self.channels])?;
        let time = b.input(TIME, &[1])?;
        let context = b.fixed_input(CONTEXT, &[batch, text_tokens, self.context_width])?;
        let condition = self.condition(&mut b, time)?;

        let text = b.projection("context_embedder", context, self.width())?;
        let mut pictures = b.projection("x_embedder", state, self.width())?;
        let places = b.iota("positions.text", &[1, text_tokens, 1, 1], 1, 0)?;
        let mut positions =
            vec![b.along_axis(places, AXES - 1, AXES)?, b.grid_positions(rows, columns, AXES)?];
        let mut count = None;
        if reference_tokens > 0 {
            // The references come last, so a count of the keys hides the room that they leave.
            let (references, given) = short_input(&mut b, REFERENCES, reference_tokens, self.channels)?;
            let (ids, _) = short_input(&mut b, REFERENCE_IDS, reference_tokens, AXES)?;
            let mut references = b.projection("x_embedder", references, self.width())?;
            if is_guided {
                references = b.op("references.twice", Op::Concat { axis: 0 }, &[references; 2])?;
            }
            pictures = b.op("pictures", Op::Concat { axis: 1 }, &[pictures, references])?;
            positions.push(b.reshape("positions.references", ids, &[1, reference_tokens, 1, AXES])?);
            let others = b.iota("count.others", &[1], 0, picture.end)?;
            count = Some(b.add("count", given, others)?);
        }
        let positions = b.op("positions", Op::Concat { axis: 1 }, &positions)?;
        let positions = b.range("positions.used", positions, 3, 0..self.axis_widths.len())?;
        let rotations = Op::Rotations { widths: self.axis_widths.clone(), theta: self.theta };
        let rotations = b.op("rotations", rotations, &[positions])?;

        let mut blocks = Blocks { model: self, b, rotations, count };
        let mut modulations = Vec::new();
        for side in &SIDES {
            modulations.push(blocks.modulations(side.modulation, condition, 2)?);
        }
        let mut streams = [text, pictures];
        for index in 0..self.double_blocks {
            streams = blocks.double(&format!("transformer_blocks.{index}"), streams, &modulations)?;
        }
        let mut x = blocks.b.op("tokens", Op::Concat { axis: 1 }, &streams)?;
        let modulation = blocks.modulations("single_stream_modulation", condition, 1)?[0];
        let all = 0..blocks.b.graph.shape(x)[1];
        for index in 0..self.single_blocks {
            // Only the picture's own tokens are read after the last block.
            let kept = if index + 1 == self.single_blocks { &picture } else { &all };
            x = blocks.single(&format!("single_transformer_blocks.{index}"), x, modulation, kept.clone())?;
        }

        let mut b = blocks.b;
        let terms = b.projection("norm_out.linear", condition, 2 * self.width())?;
        let scale = b.range("norm_out.scale", terms, 2, 0..self.width())?;
        let shift = b.range("norm_out.shift", terms, 2, self.width()..2 * self.width())?;
        let x = b.modulated_norm("norm_out", x, scale, shift, self.eps)?;
        let prediction = b.projection("proj_out", x, self.channels)?;
        b.graph.add_output(PREDICTION, prediction);
        Ok(b.graph)
    }

    /// What every modulation is made from: `[1, 1, width]`. The timestep is σ.
    fn condition(&self, b: &mut Builder, time: Value) -> Built {
        const EMBEDDER: &str = "time_guidance_embed.timestep_embedder";
        let time = b.affine(time, 1000.0, 0.0)?;
        let sines = Op::TimestepEmbedding { width: self.time_width, cos_first: true, shift: 0.0 };
        let x = b.op("time_guidance_embed.time_proj", sines, &[time])?;
        let x = b.reshape("time_guidance_embed.token", x, &[1, 1, self.time_width])?;
        let x = b.projection(&format!("{EMBEDDER}.linear_1"), x, self.width())?;
        let x = b.silu(x)?;
        let x = b.projection(&format!("{EMBEDDER}.linear_2"), x, self.width())?;
        b.silu(x)
    }
}

/// An input that may have fewer tokens, and the number that it has.
fn short_input(
    b: &mut Builder,
    name: &str,
    tokens: usize,
    width: usize,
) -> Result<(Value, Value), TypeError> {
    Ok((b.fixed_input(name, &[1, tokens, width])?, b.fixed_input(&format!("{name}{LENGTH_SUFFIX}"), &[1])?))
}

/// What all blocks of one graph share.
struct Blocks<'a> {
    model: &'a Flux2,
    b: Builder,
    /// Of every token.
    rotations: Value,
    /// How many of the tokens are keys, where there is room for more.
    count: Option<Value>,
}

impl Blocks<'_> {
    fn modulations(
        &mut self,
        name: &str,
        condition: Value,
        branches: usize,
    ) -> Result<Vec<Modulation>, TypeError> {
        let width = self.model.width();
        let terms = self.b.projection(&format!("{name}.linear"), condition, 3 * branches * width)?;
        let mut modulations = Vec::new();
        for branch in 0..branches {
            let mut term = |kind: &str, index: usize| {
                let start = (3 * branch + index) * width;
                self.b.range(format!("{name}.{kind}{branch}"), terms, 2, start..start + width)
            };
            modulations.push(Modulation {
                shift: term("shift", 0)?,
                scale: term("scale", 1)?,
                gate: term("gate", 2)?,
            });
        }
        Ok(modulations)
    }

    fn norm(&mut self, name: &str, x: Value, modulation: Modulation) -> Built {
        self.b.modulated_norm(name, x, modulation.scale, modulation.shift, self.model.eps)
    }

    /// Queries or keys, whose first token is number `first` of all.
    fn rotate(&mut self, norm: &str, x: Value, first: usize) -> Built {
        let tokens = first..first + self.b.graph.shape(x)[1];
        let rotations = self.b.range("rotations.part", self.rotations, 1, tokens)?;
        self.b.rotate(norm, x, Rotation { rotations, pairing: Pairing::Adjacent, norm: Some(self.model.eps) })
    }

    fn attend(&mut self, name: &str, qkv: &[Value]) -> Built {
        self.b.attend(name, &[qkv, self.count.as_slice()].concat(), self.model.heads, false)
    }

    /// The gated MLP whose gate and then value are the last rows of a layer with `width` rows.
    fn mlp(&mut self, layer: &str, x: Value, width: usize) -> Built {
        let middle = width - self.model.mlp_width;
        let gate = self.b.projected_rows(layer, "gate", x, width, middle - self.model.mlp_width..middle)?;
        let value = self.b.projected_rows(layer, "value", x, width, middle..width)?;
        self.b.gated(layer, gate, value)
    }

    /// `streams` and `modulations` are those of the text and of the pictures.
    fn double(
        &mut self,
        name: &str,
        mut streams: [Value; 2],
        modulations: &[Vec<Modulation>],
    ) -> Result<[Value; 2], TypeError> {
        let width = self.model.width();
        let firsts = [0, self.model.setting.text_tokens];
        let mut parts: [Vec<Value>; 3] = Default::default();
        for (index, side) in SIDES.iter().enumerate() {
            let h =
                self.norm(&format!("{name}.norm1{}", side.suffix), streams[index], modulations[index][0])?;
            for (role, layer) in side.qkv.into_iter().enumerate() {
                let mut part = self.b.projection(&format!("{name}.attn.{layer}"), h, width)?;
                if let Some(norm) = side.norms.get(role) {
                    part = self.rotate(&format!("{name}.attn.{norm}"), part, firsts[index])?;
                }
                parts[role].push(part);
            }
        }
        let mut qkv = Vec::new();
        for (role, parts) in ["queries", "keys", "values"].into_iter().zip(&parts) {
            qkv.push(self.b.op(format!("{name}.attn.{role}"), Op::Concat { axis: 1 }, parts)?);
        }
        let mixed = self.attend(&format!("{name}.attn"), &qkv)?;

        for (index, side) in SIDES.iter().enumerate() {
            let x = streams[index];
            let out = format!("{name}.attn.{}", side.out);
            let tokens = firsts[index]..firsts[index] + self.b.graph.shape(x)[1];
            let h = self.b.range(format!("{out}.input"), mixed, 1, tokens)?;
            let h = self.b.projection(&out, h, width)?;
            let x = self.b.add_gated(&out, x, modulations[index][0].gate, h)?;

            let mlp = format!("{name}.ff{}", side.suffix);
            let h = self.norm(&format!("{name}.norm2{}", side.suffix), x, modulations[index][1])?;
            let h = self.mlp(&format!("{mlp}.linear_in"), h, 2 * self.model.mlp_width)?;
            let h = self.b.projection(&format!("{mlp}.linear_out"), h, width)?;
            streams[index] = self.b.add_gated(&mlp, x, modulations[index][1].gate, h)?;
        }
        Ok(streams)
    }

    /// Gives only the tokens that are `kept`.
    fn single(
        &mut self,
        name: &str,
        x: Value,
        modulation: Modulation,
        kept: std::ops::Range<usize>,
    ) -> Built {
        let width = self.model.width();
        let layer = format!("{name}.attn.to_qkv_mlp_proj");
        let rows = 3 * width + 2 * self.model.mlp_width;
        let all = self.norm(&format!("{name}.norm"), x, modulation)?;
        let own = self.b.range(format!("{name}.norm.kept"), all, 1, kept.clone())?;

        let queries = self.b.projected_rows(&layer, "q", own, rows, 0..width)?;
        let queries = self.rotate(&format!("{name}.attn.norm_q"), queries, kept.start)?;
        let keys = self.b.projected_rows(&layer, "k", all, rows, width..2 * width)?;
        let keys = self.rotate(&format!("{name}.attn.norm_k"), keys, 0)?;
        let values = self.b.projected_rows(&layer, "v", all, rows, 2 * width..3 * width)?;
        let mixed = self.attend(&format!("{name}.attn"), &[queries, keys, values])?;
        let gated = self.mlp(&layer, own, rows)?;

        let both = self.b.op(format!("{name}.attn.both"), Op::Concat { axis: 2 }, &[mixed, gated])?;
        let h = self.b.projection(&format!("{name}.attn.to_out"), both, width)?;
        let x = self.b.range(format!("{name}.kept"), x, 1, kept)?;
        self.b.add_gated(name, x, modulation.gate, h)
    }
}
