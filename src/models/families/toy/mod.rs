//! A made-up family, which exists only in the tests. It shows that a family is one folder and one line, and is
//! as unlike Stable Diffusion as a small model can be:
//!
//! - It has three text encoders of different lengths and widths.
//! - Its denoiser is a transformer whose state has three axes, with a token for each patch of 2×2 pixels.
//! - It samples by flow matching.
//! - Two internal stages join the encoders' states, and turn the patches into a picture.
//!
//! `tests/conformance/make_toy_references.py` has the same model in PyTorch.

mod transformer;

use diffc_codegen::Instance;
use diffc_ir::{Graph, Op, TypeError};
use diffc_runtime::internal::recipe::{
    GUIDED, NEGATIVE, Overflow, PROMPT, Preview, Process, Sample, SamplerPorts, Sampling,
};

use self::transformer::{CONTEXT, PATCH, PREDICTION, STATE, TIME, TRANSFORMER, Transformer};
use super::{Family, Part, Pipeline};
use crate::models::networks::blocks::Builder;
use crate::models::networks::clip::{self, Clip, HIDDEN_STATES, INPUT_IDS, Usage};
use crate::models::parts::Parts;
use crate::models::recipe::{Painting, RecipeBuilder};
use crate::models::{Choices, Stage, sizes};
use crate::source::CLASS_KEY;
use crate::{Result, Size};

const CLASS: &str = "ToyPipeline";
const ENCODERS: [&str; 3] = ["text_encoder", "text_encoder_2", "text_encoder_3"];

pub(super) const FAMILY: Family = Family {
    parts: &[
        Part { tokenizer: Some("tokenizer"), ..Part::new(ENCODERS[0], &clip::NETWORK) },
        Part { tokenizer: Some("tokenizer_2"), ..Part::new(ENCODERS[1], &clip::NETWORK) },
        Part { tokenizer: Some("tokenizer_3"), ..Part::new(ENCODERS[2], &clip::NETWORK) },
        Part::new(TRANSFORMER, &transformer::NETWORK),
    ],
    denoiser: Some(TRANSFORMER),
    pipelines: &[CLASS],
    inert_keys: &[],
    // It has no single files.
    recognise: |_| Ok(Vec::new()),
    read,
};

struct Toy {
    encoders: Vec<Clip>,
    transformer: Transformer,
    sizes: Vec<Size>,
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    let mut encoders = Vec::new();
    for stage in ENCODERS {
        let usage = Usage::of_last_layer(stage);
        encoders.push(Clip::read(parts, usage, assumptions)?);
    }
    let config = parts.config(TRANSFORMER, assumptions, |tensors, _| Err(tensors.not_whole("has no config")))?;
    let transformer = Transformer::from_config(config.clone())?;
    let sizes = sizes::choose(parts, TRANSFORMER, &transformer, &choices.sizes, None, assumptions)?;
    Ok(Box::new(Toy { encoders, transformer, sizes }))
}

impl Pipeline for Toy {
    fn architecture(&self) -> &'static str {
        CLASS
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        let mut stages = Vec::new();
        for clip in &self.encoders {
            stages.push((clip.name, vec![clip.stage()?]));
        }
        let context_tokens = self.encoders.iter().map(Clip::length).sum();
        stages.push((TRANSFORMER, vec![self.transformer.stage(&self.sizes, context_tokens)?]));
        Ok(stages)
    }

    fn painting(&self, parts: &Parts, _: &[Stage], _: &Choices, _: &mut Vec<String>) -> Result<Painting> {
        let Some(scheduler) = parts.scheduler.clone() else { return Ok(Painting::impossible("it has no scheduler")) };
        let mut settings = scheduler.clone();
        settings.require(CLASS_KEY, &["FlowMatchEulerDiscreteScheduler".into()])?;
        let training_steps = settings.take("num_train_timesteps", 1000)?;
        let process = Process::Flow { training_steps, shift: settings.take("shift", 1.0)?, shifts: Vec::new(), last: None, takes_sigma: false, is_reversed: false };
        settings.finish()?;

        let mut recipe = RecipeBuilder::new(self.sizes.clone());
        recipe.sampling(Sampling::by_euler(process, 4, true), scheduler);
        recipe.text_controls(3.0, 3.0);
        recipe.glue(Stage::new(vec![Instance::new(self.join_states()?, None)], []));
        recipe.glue(Stage::build(&[], &self.sizes, unpatch)?);

        self.encode(&mut recipe, PROMPT, "context");
        recipe.only(&[GUIDED], &[], |recipe| {
            self.encode(recipe, NEGATIVE, "negative");
            recipe.join(&["negative", "context"], 0, "context");
        });
        recipe.noise((TRANSFORMER, PREDICTION), "noise");
        recipe.start("noise", None, "first");
        recipe.sample(Sample {
            scales: Vec::new(),
            stage: TRANSFORMER.into(),
            ports: SamplerPorts { state: STATE.into(), time: TIME.into(), prediction: PREDICTION.into() },
            inputs: [(CONTEXT.into(), "context".into())].into(),
            state: "first".into(),
            extra: None,
            edit: None,
            preview: patch_preview(),
            into: "patches".into(),
        });
        recipe.run("unpatch", &[("patches", "patches")], &[("picture", "picture")]);
        Ok(recipe.finish("picture"))
    }
}

impl Toy {
    fn encode(&self, recipe: &mut RecipeBuilder, prompt: &str, into: &str) {
        for clip in &self.encoders {
            let tokenizer = recipe.tokenizer(clip.name, &clip.vocabulary);
            recipe.tokenize(Some(prompt), &tokenizer, clip.vocabulary.frame(clip.length(), Overflow::Cut), "ids");
            recipe.run(clip.name, &[(INPUT_IDS, "ids")], &[(HIDDEN_STATES, clip.name)]);
        }
        recipe.run("join_states", &ENCODERS.map(|name| (name, name)), &[("context", into)]);
    }

    /// Pads each encoder's states to the transformer's width, and joins them along the tokens.
    fn join_states(&self) -> Result<Graph, TypeError> {
        let mut b = Builder::new("join_states");
        let mut padded = Vec::new();
        for clip in &self.encoders {
            let states = b.input(clip.name, &[1, clip.length(), clip.width])?;
            let lacking = self.transformer.width.saturating_sub(clip.width);
            let pad = Op::Pad { before: vec![0; 3], after: vec![0, 0, lacking] };
            padded.push(b.op(format!("{}.padded", clip.name), pad, &[states])?);
        }
        let context = b.op("context", Op::Concat { axis: 1 }, &padded)?;
        b.graph.add_output("context", context);
        Ok(b.graph)
    }
}

/// A token's channels are its patch's red pixels in rows, then its green ones, and then its blue ones.
fn unpatch(size: Size) -> Result<Graph, TypeError> {
    let rows = size.height as usize / PATCH;
    let columns = size.width as usize / PATCH;
    let mut b = Builder::new("unpatch");
    let patches = b.input("patches", &[1, rows * columns, 3 * PATCH * PATCH])?;
    let split = b.op("split", Op::Reshape { shape: vec![rows, columns, 3, PATCH, PATCH] }, &[patches])?;
    let planes = b.op("planes", Op::Transpose { perm: vec![2, 0, 3, 1, 4] }, &[split])?;
    let picture = b.op("picture", Op::Reshape { shape: vec![1, 3, rows * PATCH, columns * PATCH] }, &[planes])?;
    b.graph.add_output("picture", picture);
    Ok(b.graph)
}

/// Shows each patch in its mean colour.
fn patch_preview() -> Preview {
    let pixels = PATCH * PATCH;
    let mut colours = vec![[0.0; 3]; 3 * pixels];
    for (channel, colour) in colours.iter_mut().enumerate() {
        colour[channel / pixels] = 1.0 / pixels as f32;
    }
    Preview { stage: None, pixels_per_element: PATCH as u32, channels_last: true, colours }
}
