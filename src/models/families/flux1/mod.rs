//! FLUX.1 schnell and dev, as diffusers' `FluxPipeline` and its kin for edits paint: CLIP-L's pooled state, T5's states,
//! the transformer and its autoencoder. Any part but the transformer may be missing. The rest then run, but do not paint.

use std::rc::Rc;

use diffc_runtime::internal::recipe::{GUIDANCE, Overflow, PROMPT, Sampling};
use serde_json::json;

use super::{Family, Part, Pipeline};
use crate::Result;
use crate::models::canvas::{self, Canvas, Denoiser, FLUX1_LATENTS, check_width};
use crate::models::networks::autoencoder::{self, VAE};
use crate::models::networks::clip::{self, Clip, HIDDEN_STATES, INPUT_IDS, POOLED, Pooling, Usage};
use crate::models::networks::flux1::{self, Flux1, LEARNT_GUIDANCE};
use crate::models::networks::joint::{CONTEXT, POOLED_PROMPT, STATE, TIME};
use crate::models::networks::patches::TRANSFORMER;
use crate::models::networks::t5::{self, T5};
use crate::models::parts::Parts;
use crate::models::recipe::{Painting, RecipeBuilder};
use crate::models::scheduler::{self, Flow, Time};
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage};
use crate::source::Checkpoint;

const CLASS: &str = "FluxPipeline";
const CLIP: &str = "text_encoder";
const T5_ENCODER: &str = "text_encoder_2";

const TEXT_TOKENS: usize = 512;
const SCHNELL_STEPS: u32 = 4;
const DEV_STEPS: u32 = 28;
const DEV_GUIDANCE: f64 = 3.5;

pub(super) const FAMILY: Family = Family {
    parts: &[
        Part {
            tokenizer: Some("tokenizer"),
            lora_prefixes: &["text_encoder_", "te_", "te1_", "text_encoders_clip_l_transformer_"],
            may_own_layer: clip::is_lora_name,
            ..Part::new(CLIP, &clip::NETWORK)
        },
        Part {
            tokenizer: Some("tokenizer_2"),
            lora_prefixes: &["text_encoder_2_", "te2_", "te3_", "text_encoders_t5xxl_transformer_"],
            ..Part::new(T5_ENCODER, &t5::NETWORK)
        },
        Part::transformer(&flux1::NETWORK),
        Part::new(VAE, &autoencoder::NETWORK),
    ],
    denoiser: Some(TRANSFORMER),
    pipelines: &[CLASS, "FluxImg2ImgPipeline", "FluxInpaintPipeline"],
    inert_keys: &["image_encoder", "feature_extractor"],
    recognise,
    read,
};

fn recognise(file: &Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    let mut parts = canvas::recognise(file, &flux1::NETWORK)?;
    if !parts.is_empty() {
        for (key, network) in [(CLIP, &clip::NETWORK), (T5_ENCODER, &t5::NETWORK)] {
            parts.extend(Tensors::find(file, network)?.map(|tensors| (key, tensors)));
        }
    }
    Ok(parts)
}

struct Model {
    clip: Option<Clip>,
    t5: Option<T5>,
    transformer: Flux1,
    canvas: Canvas,
    text_tokens: usize,
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    let mut canvas = Canvas::read(parts, choices, &FLUX1_LATENTS, assumptions)?;
    let transformer = Flux1::read(parts, canvas.pixels_per_latent(), assumptions)?;
    let text_tokens = choices.max_tokens.unwrap_or(TEXT_TOKENS);
    let mut clip = None;
    if parts.found.contains_key(CLIP) {
        let usage = Usage { pooling: Pooling::Unprojected, ..Usage::of_last_layer(CLIP) };
        let encoder = Clip::read(parts, usage, assumptions)?;
        check_width(CLIP, encoder.width, transformer.pooled_width, "CLIP-L")?;
        clip = Some(encoder);
    }
    let mut t5 = None;
    if parts.found.contains_key(T5_ENCODER) {
        let encoder = T5::read(parts, T5_ENCODER, text_tokens, assumptions)?;
        check_width(T5_ENCODER, encoder.width, transformer.context_width, "T5-XXL's encoder")?;
        t5 = Some(encoder);
    }
    canvas.fit(parts, choices, transformer.grid, transformer.channels, assumptions)?;
    Ok(Box::new(Model { clip, t5, transformer, canvas, text_tokens }))
}

impl Pipeline for Model {
    fn architecture(&self) -> &'static str {
        if self.clip.is_none() && self.t5.is_none() { flux1::NETWORK.class() } else { CLASS }
    }

    fn reason(&self) -> Option<String> {
        let kind = if self.transformer.embeds_guidance { "dev, which embeds" } else { "schnell, which does not embed" };
        Some(format!("it is FLUX.1 {kind} its guidance"))
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        let mut stages = Vec::new();
        if let Some(clip) = &self.clip {
            stages.push((CLIP, vec![clip.stage()?]));
        }
        if let Some(t5) = &self.t5 {
            stages.push((T5_ENCODER, vec![t5.stage()?]));
        }
        stages.push((TRANSFORMER, vec![self.transformer.stage(&self.canvas.sizes, self.text_tokens)?]));
        stages.extend(self.canvas.stages()?);
        Ok(stages)
    }

    fn painting(&self, parts: &Parts, stages: &[Stage], _: &Choices, assumptions: &mut Vec<String>) -> Result<Painting> {
        let mut missing = Vec::new();
        if self.clip.is_none() {
            missing.push(format!("CLIP-L (the option `{CLIP}`: comfyanonymous/flux_text_encoders/clip_l.safetensors)"));
        }
        missing.extend(T5::lacking(self.t5.as_ref(), T5_ENCODER));
        let refusal = self.canvas.refusal(missing);
        let (None, Some(clip), Some(t5 @ T5 { vocabulary: Some(vocabulary), .. })) = (&refusal, &self.clip, &self.t5)
        else {
            return Ok(refusal.unwrap_or(Painting::Impossible(None)));
        };
        if let Err(why) = clip.check_vocabulary().and(vocabulary.check_fit(T5_ENCODER, t5.ids)) {
            return Ok(Painting::impossible(why));
        }

        let is_dev = self.transformer.embeds_guidance;
        let (default_steps, guidance) = if is_dev { (DEV_STEPS, DEV_GUIDANCE) } else { (SCHNELL_STEPS, 0.0) };
        let config =
            parts.scheduler.clone().unwrap_or_else(|| scheduler::assumed_flow(json!({ "use_dynamic_shifting": is_dev })));
        let sizes = &self.canvas.sizes;
        let process = Flow::new(Time::Sigma).process(config.clone(), self.transformer.grid, sizes, assumptions)?;
        let mut recipe = RecipeBuilder::new(sizes.clone());
        recipe.sampling(Sampling::by_euler(process, default_steps, false), config);
        recipe.text_controls(guidance, guidance);

        let tokenizer = recipe.tokenizer(CLIP, &clip.vocabulary);
        recipe.tokenize(Some(PROMPT), &tokenizer, clip.vocabulary.frame(clip.length(), Overflow::Cut), "ids");
        recipe.run(CLIP, &[(INPUT_IDS, "ids")], &[(POOLED, "pooled")]);
        let tokenizer = recipe.tokenizer(T5_ENCODER, vocabulary);
        recipe.tokenize(Some(PROMPT), &tokenizer, vocabulary.frame(t5.length, Overflow::Cut), "ids");
        recipe.run(T5_ENCODER, &[(INPUT_IDS, "ids")], &[(HIDDEN_STATES, "context")]);

        let mut inputs = vec![(CONTEXT, "context"), (POOLED_PROMPT, "pooled")];
        if is_dev {
            recipe.number(GUIDANCE, "guidance");
            inputs.push((LEARNT_GUIDANCE, "guidance"));
        }
        let denoiser = Denoiser { state: STATE, time: TIME, inputs, takes_tokens: true };
        self.canvas.paint(recipe, stages, denoiser)
    }
}
