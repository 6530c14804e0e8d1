//! Stable Diffusion 3 and 3.5: CLIP-L, bigG, perhaps T5, the transformer and its autoencoder. Any part but the
//! transformer may be missing. The rest then run, but paint only if that part is T5.

mod recipe;

use std::rc::Rc;

use super::{Family, Part, Pipeline};
use crate::models::canvas::{self, Canvas, Latents, check_width};
use crate::models::networks::autoencoder::{self, VAE};
use crate::models::networks::clip::{self, Clip, Pooling, Usage};
use crate::models::networks::patches::{PATCH, TRANSFORMER};
use crate::models::networks::sd3::{self, Sd3};
use crate::models::networks::t5::{self, T5};
use crate::models::parts::Parts;
use crate::models::recipe::Painting;
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage};
use crate::source::Checkpoint;
use crate::{Failure, Result};

const CLASS: &str = "StableDiffusion3Pipeline";
const CLIP_L: &str = "text_encoder";
const CLIP_G: &str = "text_encoder_2";
const T5_ENCODER: &str = "text_encoder_3";

const T5_TOKENS: usize = 256;
/// What a transformer that comes alone assumes of its CLIPs.
const USUAL_CLIP_TOKENS: usize = 77;

/// The colours are ComfyUI's figures.
#[rustfmt::skip]
const LATENTS: Latents = Latents {
    whose: "SD 3's",
    repository: "stabilityai/stable-diffusion-3.5-medium",
    scaling_factor: 1.5305,
    shift_factor: 0.0609,
    colours: [
        [-0.0645, 0.0177, 0.1052], [0.0028, 0.0312, 0.065], [0.1848, 0.0762, 0.036], [0.0944, 0.036, 0.0889],
        [0.0897, 0.0506, -0.0364], [-0.002, 0.1203, 0.0284], [0.0855, 0.0118, 0.0283], [-0.0539, 0.0658, 0.1047],
        [-0.0057, 0.0116, 0.07], [-0.0412, 0.0281, -0.0039], [0.1106, 0.1171, 0.122], [-0.0248, 0.0682, -0.0481],
        [0.0815, 0.0846, 0.1207], [-0.012, -0.0055, -0.0867], [-0.0749, -0.0634, -0.0456], [-0.1418, -0.1457, -0.1259],
    ],
};

pub(super) const FAMILY: Family = Family {
    parts: &[
        Part {
            tokenizer: Some("tokenizer"),
            lora_prefixes: &["text_encoder_", "te_", "te1_", "text_encoders_clip_l_transformer_"],
            may_own_layer: clip::is_lora_name,
            ..Part::new(CLIP_L, &clip::NETWORK)
        },
        Part {
            tokenizer: Some("tokenizer_2"),
            lora_prefixes: &["text_encoder_2_", "te2_", "text_encoders_clip_g_transformer_"],
            may_own_layer: clip::is_lora_name,
            ..Part::new(CLIP_G, &clip::NETWORK)
        },
        Part {
            tokenizer: Some("tokenizer_3"),
            lora_prefixes: &["text_encoder_3_", "te3_", "text_encoders_t5xxl_transformer_"],
            ..Part::new(T5_ENCODER, &t5::NETWORK)
        },
        Part::transformer(&sd3::NETWORK),
        Part::new(VAE, &autoencoder::NETWORK),
    ],
    denoiser: Some(TRANSFORMER),
    pipelines: &[CLASS, "StableDiffusion3Img2ImgPipeline", "StableDiffusion3InpaintPipeline"],
    inert_keys: &["image_encoder", "feature_extractor"],
    recognise,
    read,
};

fn recognise(file: &Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    let mut parts = canvas::recognise(file, &sd3::NETWORK)?;
    if !parts.is_empty() {
        for tensors in clip::find_all(file) {
            parts.push((if tensors.naming.prefix().contains("clip_g") { CLIP_G } else { CLIP_L }, tensors));
        }
        parts.extend(Tensors::find(file, &t5::NETWORK)?.map(|tensors| (T5_ENCODER, tensors)));
    }
    Ok(parts)
}

struct Model {
    /// In the order of their keys.
    clips: Vec<Clip>,
    t5: Option<T5>,
    transformer: Sd3,
    canvas: Canvas,
    t5_tokens: usize,
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    let mut canvas = Canvas::read(parts, choices, &LATENTS, assumptions)?;
    let transformer = Sd3::read(parts, canvas.pixels_per_latent(), assumptions)?;
    let mut clips = Vec::new();
    for key in [CLIP_L, CLIP_G] {
        let Some(found) = parts.found.get(key) else { continue };
        let mut pooling = Pooling::Projected;
        if key == CLIP_L && found.files().any(|tensors| !tensors.has_tensor("text_projection.weight")) {
            assumptions.push("CLIP-L has no projection in its file, so it gets the identity, as in diffusers".into());
            pooling = Pooling::Unprojected;
        }
        let usage = Usage {
            is_open_clip: key == CLIP_G,
            skipped_layers: 1,
            normalises_context: false,
            pooling,
            ..Usage::of_last_layer(key)
        };
        clips.push(Clip::read(parts, usage, assumptions)?);
    }
    let t5_tokens = choices.max_tokens.unwrap_or(T5_TOKENS);
    let mut t5 = None;
    if parts.found.contains_key(T5_ENCODER) {
        let encoder = T5::read(parts, T5_ENCODER, t5_tokens, assumptions)?;
        check_width(T5_ENCODER, encoder.width, transformer.context_width, "T5-XXL's encoder")?;
        t5 = Some(encoder);
    }
    if let [small, large] = &clips[..] {
        check_clips(small, large, &transformer)?;
    }
    canvas.fit(parts, choices, transformer.grid, transformer.latent_channels * PATCH * PATCH, assumptions)?;
    Ok(Box::new(Model { clips, t5, transformer, canvas, t5_tokens }))
}

/// Only the sums of the two encoders' widths must fit, so their order is checked too.
fn check_clips(small: &Clip, large: &Clip, transformer: &Sd3) -> Result<()> {
    let pooled: usize = [small, large].iter().filter_map(|clip| clip.pooled_width).sum();
    let problem = if small.width > large.width {
        format!("`{CLIP_L}` is wider than `{CLIP_G}`, so the two seem to be swapped")
    } else if pooled != transformer.pooled_width {
        format!("the two CLIPs pool {pooled} channels, but the transformer takes {}", transformer.pooled_width)
    } else if small.width + large.width > transformer.context_width {
        let (states, most) = (small.width + large.width, transformer.context_width);
        format!("the two CLIPs give {states} channels, but the transformer takes at most {most}")
    } else if small.length() != large.length() {
        format!("the two CLIPs read {} and {} tokens", small.length(), large.length())
    } else {
        return Ok(());
    };
    let message = format!(
        "the parts do not fit each other: {problem}; give the option `{CLIP_L}` CLIP-L, and the option `{CLIP_G}` bigG"
    );
    Err(Failure::model(message).with_part(CLIP_G))
}

impl Model {
    fn clip_tokens(&self) -> usize {
        self.clips.first().map_or(USUAL_CLIP_TOKENS, Clip::length)
    }
}

impl Pipeline for Model {
    fn architecture(&self) -> &'static str {
        if self.clips.is_empty() { sd3::NETWORK.class() } else { CLASS }
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        let mut stages = Vec::new();
        for clip in &self.clips {
            stages.push((clip.name, vec![clip.stage()?]));
        }
        if let Some(t5) = &self.t5 {
            stages.push((T5_ENCODER, vec![t5.stage()?]));
        }
        let text_tokens = self.clip_tokens() + self.t5_tokens;
        stages.push((TRANSFORMER, vec![self.transformer.stage(&self.canvas.sizes, text_tokens)?]));
        stages.extend(self.canvas.stages()?);
        Ok(stages)
    }

    fn painting(&self, parts: &Parts, stages: &[Stage], _: &Choices, assumptions: &mut Vec<String>) -> Result<Painting> {
        match self.refusal() {
            Some(refusal) => Ok(refusal),
            None => self.recipe(parts, stages, assumptions),
        }
    }
}
