//! Z-Image and its Turbo, as diffusers' `ZImagePipeline` and its kin for edits paint: Qwen3, the transformer, and FLUX.1's
//! autoencoder. Any part but the transformer may be missing. The rest then run, but do not paint.

use std::rc::Rc;

use diffc_runtime::internal::recipe::{GUIDED, NEGATIVE, PROMPT, Sampling};
use serde_json::json;

use super::{Family, Part, Pipeline};
use crate::Result;
use crate::models::canvas::{self, Canvas, Denoiser, FLUX1_LATENTS, check_width};
use crate::models::networks::autoencoder::{self, VAE};
use crate::models::networks::clip::{HIDDEN_STATES, INPUT_IDS};
use crate::models::networks::language::{self, LanguageModel, PADDING, Usage};
use crate::models::networks::patches::{PATCH, TRANSFORMER};
use crate::models::networks::z_image::{self, CONTEXT, STATE, TIME, ZImage};
use crate::models::parts::Parts;
use crate::models::recipe::{Painting, RecipeBuilder};
use crate::models::scheduler::{self, Flow, Time};
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage};
use crate::source::Checkpoint;

const CLASS: &str = "ZImagePipeline";
const TEXT_ENCODER: &str = "text_encoder";

const TEXT_TOKENS: usize = 512;
/// Qwen3's chat template, with thinking left on.
const TEMPLATE: [&str; 2] = ["<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"];
const TURBO_STEPS: u32 = 8;
const TURBO_SHIFT: f64 = 3.0;

pub(super) const FAMILY: Family = Family {
    parts: &[
        Part {
            tokenizer: Some("tokenizer"),
            lora_prefixes: &["text_encoder_", "te_"],
            ..Part::new(TEXT_ENCODER, &language::NETWORK)
        },
        Part::transformer(&z_image::NETWORK),
        Part::new(VAE, &autoencoder::NETWORK),
    ],
    denoiser: Some(TRANSFORMER),
    pipelines: &[CLASS, "ZImageImg2ImgPipeline", "ZImageInpaintPipeline"],
    inert_keys: &[],
    recognise,
    read,
};

fn recognise(file: &Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    let mut parts = canvas::recognise(file, &z_image::NETWORK)?;
    if !parts.is_empty() {
        parts.extend(Tensors::find(file, &language::NETWORK)?.map(|tensors| (TEXT_ENCODER, tensors)));
    }
    Ok(parts)
}

struct Model {
    encoder: Option<LanguageModel>,
    transformer: ZImage,
    canvas: Canvas,
    text_tokens: usize,
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    let mut canvas = Canvas::read(parts, choices, &FLUX1_LATENTS, assumptions)?;
    let transformer = ZImage::read(parts, canvas.pixels_per_latent(), assumptions)?;
    let text_tokens = choices.max_tokens.unwrap_or(TEXT_TOKENS);
    let mut encoder = None;
    if parts.found.contains_key(TEXT_ENCODER) {
        let usage = Usage {
            stage: TEXT_ENCODER,
            length: text_tokens,
            states: |layers| vec![layers.saturating_sub(1)],
            is_alone: false,
            counts_padding: true,
        };
        let own = LanguageModel::read(parts, usage, assumptions)?;
        check_width(TEXT_ENCODER, own.states.len() * own.width, transformer.context_width, "Qwen3-4B")?;
        encoder = Some(own);
    }
    canvas.fit(parts, choices, transformer.grid, transformer.latent_channels * PATCH * PATCH, assumptions)?;
    Ok(Box::new(Model { encoder, transformer, canvas, text_tokens }))
}

impl Pipeline for Model {
    fn architecture(&self) -> &'static str {
        if self.encoder.is_none() { z_image::NETWORK.class() } else { CLASS }
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        let mut stages = Vec::new();
        if let Some(encoder) = &self.encoder {
            stages.push((TEXT_ENCODER, vec![encoder.stage()?]));
        }
        stages.push((TRANSFORMER, vec![self.transformer.stage(&self.canvas.sizes, self.text_tokens)?]));
        stages.extend(self.canvas.stages()?);
        Ok(stages)
    }

    fn painting(&self, parts: &Parts, stages: &[Stage], _: &Choices, assumptions: &mut Vec<String>) -> Result<Painting> {
        let refusal = self.canvas.refusal(LanguageModel::lacking(self.encoder.as_ref(), "Qwen/Qwen3-4B"));
        let (None, Some(encoder @ LanguageModel { vocabulary: Some(vocabulary), .. })) = (&refusal, &self.encoder) else {
            return Ok(refusal.unwrap_or(Painting::Impossible(None)));
        };
        if let Err(why) = vocabulary.check_fit(TEXT_ENCODER, encoder.ids) {
            return Ok(Painting::impossible(why));
        }

        assumptions.push(
            "the model is Z-Image-Turbo, which neither its shapes nor its configs tell; for the base model, give the \
             option `steps` 50 and the option `guidance` 5"
                .into(),
        );
        let config = parts.scheduler.clone().unwrap_or_else(|| {
            assumptions.push(format!("the scheduler's shift is {TURBO_SHIFT}, Turbo's; a scheduler_config.json sets another"));
            scheduler::assumed_flow(json!({ "shift": TURBO_SHIFT }))
        });
        let sizes = &self.canvas.sizes;
        let process = Flow::new(Time::Reversed).process(config.clone(), self.transformer.grid, sizes, assumptions)?;
        let mut recipe = RecipeBuilder::new(sizes.clone());
        recipe.sampling(Sampling { guidance_offset: 1.0, ..Sampling::by_euler(process, TURBO_STEPS, true) }, config);
        recipe.text_controls(0.0, 0.0);

        let tokenizer = recipe.tokenizer(TEXT_ENCODER, vocabulary);
        let encode = |recipe: &mut RecipeBuilder, prompt: &str, [context, padding]: [&str; 2]| {
            recipe.tokenize(Some(prompt), &tokenizer, vocabulary.templated(self.text_tokens, TEMPLATE), "ids");
            recipe.run(TEXT_ENCODER, &[(INPUT_IDS, "ids")], &[(HIDDEN_STATES, context), (PADDING, padding)]);
        };
        encode(&mut recipe, PROMPT, ["context", "padding"]);
        recipe.only(&[GUIDED], &[], |recipe| {
            encode(recipe, NEGATIVE, ["negative.context", "negative.padding"]);
            recipe.join(&["negative.context", "context"], 0, "context");
            recipe.join(&["negative.padding", "padding"], 0, "padding");
        });
        let inputs = vec![(CONTEXT, "context"), (PADDING, "padding")];
        self.canvas.paint(recipe, stages, Denoiser { state: STATE, time: TIME, inputs, takes_tokens: false })
    }
}
