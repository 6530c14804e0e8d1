//! Stable Diffusion 1, 2 and XL: one or two CLIP text encoders, a conditional UNet and an autoencoder.
//! Any of the parts may be missing. The rest then compile and run, but do not paint.

mod fit;
mod recipe;
mod recognise;
mod scheduler;

use serde_json::Value;

use super::{Family, Part, Pipeline, autoencoder::is_alone, autoencoder::round_trip};
use crate::models::networks::autoencoder::{self, Autoencoder, VAE};
use crate::models::networks::clip::{self, Clip, Usage};
use crate::models::networks::conditional::controlnet::{self, ControlNet};
use crate::models::networks::conditional::{self, ConditionalUnet, Heads, Setting};
use crate::models::networks::unet2d::UNET;
use crate::models::parts::{Found, Parts};
use crate::models::recipe::Painting;
use crate::models::sharktank::punet;
use crate::models::sizes::{self, Sizing};
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage};
use crate::source::{CLASS_KEY, Config};
use crate::{Result, Size};

const TEXT_ENCODER: &str = "text_encoder";
/// SDXL's, which also gives the pooled state.
const TEXT_ENCODER_2: &str = "text_encoder_2";

const DEFAULT_MAX_TOKENS: usize = 225;

/// What a UNet that comes alone assumes of its text encoder and its autoencoder.
const USUAL_CHUNK: usize = 77;
const USUAL_FACTOR: u32 = 8;

pub(super) const FAMILY: Family = Family {
    parts: &[
        Part {
            tokenizer: Some("tokenizer"),
            lora_prefixes: &[
                "text_encoder_",
                "te_",
                "te1_",
                "text_encoders_clip_l_transformer_",
                "text_encoders_clip_h_transformer_",
            ],
            may_own_layer: clip::is_lora_name,
            ..Part::new(TEXT_ENCODER, &clip::NETWORK)
        },
        Part {
            tokenizer: Some("tokenizer_2"),
            lone_class: Some("CLIPTextModelWithProjection"),
            lora_prefixes: &["text_encoder_2_", "te2_", "text_encoders_clip_g_transformer_"],
            may_own_layer: clip::is_lora_name,
            ..Part::new(TEXT_ENCODER_2, &clip::NETWORK)
        },
        Part {
            lora_prefixes: &["unet_", "model_diffusion_model_", "diffusion_model_"],
            may_own_layer: |name| !clip::is_lora_name(name),
            ..Part::new(UNET, &conditional::NETWORK)
        },
        Part::new(VAE, &autoencoder::NETWORK),
    ],
    denoiser: Some(UNET),
    pipelines: &[
        "StableDiffusionPipeline",
        "StableDiffusionImg2ImgPipeline",
        "StableDiffusionInpaintPipeline",
        "StableDiffusionXLPipeline",
        "StableDiffusionXLImg2ImgPipeline",
        "StableDiffusionXLInpaintPipeline",
        "StableDiffusionControlNetPipeline",
        "StableDiffusionControlNetImg2ImgPipeline",
        "StableDiffusionControlNetInpaintPipeline",
        "StableDiffusionXLControlNetPipeline",
        "StableDiffusionXLControlNetImg2ImgPipeline",
        "StableDiffusionXLControlNetInpaintPipeline",
        "LatentConsistencyModelPipeline",
        "LatentConsistencyModelImg2ImgPipeline",
    ],
    // The safety checker, the watermark and IP-Adapter's encoder act outside the painting. The UNet's
    // shapes tell whether it takes an aesthetic score. A pipeline's ControlNets are read as add-ons are.
    inert_keys: &[
        "controlnet",
        "safety_checker",
        "requires_safety_checker",
        "feature_extractor",
        "image_encoder",
        "add_watermarker",
        "requires_aesthetics_score",
    ],
    recognise: recognise::parts_of,
    read,
};

/// Which Stable Diffusion a model descends from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Lineage {
    Sd1,
    Sd2,
    Xl,
}

impl Lineage {
    /// A UNet's structure tells, and never its width.
    fn of_unet(unet: &Found) -> Result<Self> {
        let (has_added_embedding, has_linear_projections) = match (&unet.config, &unet.tensors) {
            (Some(config), _) => (
                !config.peek("addition_embed_type", Value::Null)?.is_null(),
                config.peek("use_linear_projection", false)?,
            ),
            (None, Some(tensors)) => (tensors.has("add_embedding"), conditional::has_linear_projections(tensors)),
            (None, None) => (false, false),
        };
        Ok(if has_added_embedding {
            Self::Xl
        } else if has_linear_projections {
            Self::Sd2
        } else {
            Self::Sd1
        })
    }

    /// The lineage of a text encoder that comes without a UNet or a second encoder.
    fn of_lone_encoder(encoder: &Found, assumptions: &mut Vec<String>) -> Result<Self> {
        let is_open_clip = match (&encoder.config, &encoder.tensors) {
            (Some(config), _) => config.peek("hidden_act", String::new())? == "gelu",
            (None, Some(tensors)) => tensors.naming.scheme() == clip::OPEN_CLIP,
            (None, None) => false,
        };
        let (lineage, number) = if is_open_clip { (Self::Sd2, 2) } else { (Self::Sd1, 1) };
        if !encoder.config.as_ref().is_some_and(|config| config.has(clip::SKIPPED_LAYERS)) {
            assumptions.push(format!(
                "the text encoder is SD {number}'s, whose states end with the final norm; for SDXL's, compile its \
                 pipeline with the option `stage`"
            ));
        }
        Ok(lineage)
    }

    fn usage_of(self, encoder: &'static str) -> Usage {
        Usage {
            stage: encoder,
            is_open_clip: self == Self::Sd2 || encoder == TEXT_ENCODER_2,
            skipped_layers: if self == Self::Xl { 1 } else { 0 },
            normalises_context: self != Self::Xl,
            lacks_last_layer: self == Self::Sd2,
            pooling: if encoder == TEXT_ENCODER_2 { clip::Pooling::Projected } else { clip::Pooling::None },
            clip_skip: None,
        }
    }

    /// The latents' scale, and whose that is.
    fn scaling_factor(self) -> (f64, &'static str) {
        match self {
            Self::Sd1 | Self::Sd2 => (0.18215, "that of SD 1 and 2"),
            Self::Xl => (0.13025, "SDXL's"),
        }
    }
}

struct StableDiffusion {
    encoders: Vec<Clip>,
    denoiser: Option<Denoiser>,
    vae: Option<Autoencoder>,
    max_tokens: usize,
    sizes: Vec<Size>,
}

struct Denoiser {
    unet: ConditionalUnet,
    controlnets: Vec<ControlNet>,
    lineage: Lineage,
    /// Set for an exported UNet that does its own guiding.
    entry: Option<punet::Entry>,
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    let has_second_encoder =
        parts.found.contains_key(TEXT_ENCODER_2) || parts.surroundings.neighbours.contains(&TEXT_ENCODER_2);
    let lineage = match parts.found.get(UNET) {
        Some(unet) => Some(Lineage::of_unet(unet)?),
        None => has_second_encoder.then_some(Lineage::Xl),
    };
    let mut model = StableDiffusion {
        encoders: Vec::new(),
        denoiser: None,
        vae: None,
        max_tokens: choices.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS),
        sizes: Vec::new(),
    };

    for key in [TEXT_ENCODER, TEXT_ENCODER_2] {
        let Some(found) = parts.found.get(key) else { continue };
        let lineage = match lineage {
            Some(lineage) => lineage,
            None => Lineage::of_lone_encoder(found, assumptions)?,
        };
        let usage = Usage { clip_skip: choices.clip_skip, ..lineage.usage_of(key) };
        let mut clip = Clip::read(parts, usage, assumptions)?;
        for inversion in &choices.inversions {
            if lineage != Lineage::Xl {
                inversion.refuse_second_encoder(clip.width)?;
            }
            clip.add_inversion(inversion)?;
        }
        model.encoders.push(clip);
    }
    if !model.encoders.is_empty() {
        (choices.clip_skip, choices.inversions) = (None, Vec::new());
    }
    if parts.found.contains_key(VAE) {
        let usual = lineage.map(Lineage::scaling_factor);
        let scaling = Vec::from_iter(usual.map(|(factor, whose)| ("scaling_factor", factor.into(), whose)));
        model.vae = Some(Autoencoder::read(parts, scaling, assumptions)?);
    }
    if let Some(lineage) = lineage.filter(|_| parts.found.contains_key(UNET)) {
        model.denoiser = Some(model.read_denoiser(parts, lineage, choices, assumptions)?);
    }
    parts.note_inferred(assumptions);
    model.check_fit()?;

    if let Some(denoiser) = &model.denoiser {
        model.sizes = sizes::for_denoiser(parts, UNET, &denoiser.unet, choices, assumptions)?;
    } else if let Some(vae) = &model.vae {
        model.sizes = sizes::choose(parts, VAE, vae, &choices.sizes, choices.picture_size, assumptions)?;
    }
    Ok(Box::new(model))
}

/// Whether the model's index names one of diffusers' pipelines for latent consistency models.
fn is_consistency_pipeline(parts: &Parts) -> bool {
    let class = parts.pipeline.as_ref().and_then(|index| index.peek(CLASS_KEY, String::new()).ok());
    class.is_some_and(|class| class.starts_with("LatentConsistencyModel"))
}

/// The first configs had a `sample_size` of 32 by mistake, so diffusers' pipelines overrule it.
fn mend_sample_size(config: &mut Config, assumptions: &mut Vec<String>) {
    const SIDE: u32 = 64;
    let is_early = config.diffusers_version().is_some_and(|version| version < (0, 9));
    if is_early && config.peek("sample_size", SIDE).is_ok_and(|side| side < SIDE) {
        config.set("sample_size", SIDE.into());
        assumptions.push(format!("the UNet's sample_size is {SIDE}, as diffusers takes it in a config from before 0.9"));
    }
}

impl StableDiffusion {
    fn read_denoiser(
        &self,
        parts: &mut Parts,
        lineage: Lineage,
        choices: &mut Choices,
        assumptions: &mut Vec<String>,
    ) -> Result<Denoiser> {
        let found = &parts.found[UNET];
        let predicts_v = scheduler::predicts_v(parts.scheduler.as_ref(), found, lineage, choices.prediction)?;
        let export = punet::Export::of(found, lineage == Lineage::Xl, parts.found.len() == 1);

        let pooling_encoder = self.encoders.iter().find(|clip| clip.pooled_width.is_some());
        let pooled_width = pooling_encoder.and_then(|clip| clip.pooled_width);
        let hints = conditional::Hints {
            heads: if lineage == Lineage::Sd1 { Heads::Eight } else { Heads::SixtyFourWide },
            pooled_width: pooled_width.or(export.pooled_width()),
            pooling_encoder_width: pooling_encoder.map(|clip| clip.width),
        };
        let infer = |tensors: &Tensors, made: &mut Vec<String>| conditional::infer(tensors, hints, made);
        let mends_size = lineage != Lineage::Xl && self.vae.is_some() && !is_consistency_pipeline(parts);
        let config = parts.config(UNET, assumptions, infer)?;
        if mends_size {
            mend_sample_size(config, assumptions);
        }
        let (config, entry) = export.settle(config, choices.timestep_divisor.take(), assumptions)?;

        let setting = Setting {
            pixels_per_latent: self.vae.as_ref().map_or(USUAL_FACTOR, Sizing::factor),
            // SD 2 was published predicting v at 768×768, and ε at 512×512.
            usual_latent_side: match lineage {
                Lineage::Xl => 128,
                Lineage::Sd2 if predicts_v => 96,
                Lineage::Sd1 | Lineage::Sd2 => 64,
            },
            // Each chunk of a prompt has a start token and an end token.
            tokens: self.max_tokens.div_ceil(self.chunk() - 2) * self.chunk(),
            pooled_width: pooled_width.or(entry.map(|entry| entry.pooled_width)),
        };
        let unet = ConditionalUnet::from_config(config, setting, assumptions).map_err(|failure| failure.with_part(UNET))?;
        let mut controlnets = Vec::new();
        for key in &controlnet::KEYS[..std::mem::take(&mut choices.controlnets)] {
            controlnets.push(ControlNet::read(parts, key, &unet, assumptions)?);
        }
        Ok(Denoiser { unet, controlnets, lineage, entry })
    }

    /// The ids in one run of a text encoder.
    fn chunk(&self) -> usize {
        self.encoders.first().map_or(USUAL_CHUNK, Clip::length)
    }
}

impl Pipeline for StableDiffusion {
    fn architecture(&self) -> &'static str {
        match (&self.denoiser, &self.vae) {
            (Some(_), None) if self.encoders.is_empty() => conditional::NETWORK.class(),
            (Some(Denoiser { lineage: Lineage::Xl, .. }), _) => "StableDiffusionXLPipeline",
            (Some(_), _) => "StableDiffusionPipeline",
            (None, Some(vae)) => vae.class(),
            (None, None) => self.encoders.first().map_or(clip::NETWORK.class(), Clip::class),
        }
    }

    fn reason(&self) -> Option<String> {
        let family = match self.denoiser.as_ref()?.lineage {
            Lineage::Sd1 => "SD 1, whose UNet has convolutional projections",
            Lineage::Sd2 => "SD 2, whose UNet has linear projections",
            Lineage::Xl => "SDXL, whose UNet has an added embedding",
        };
        Some(format!("it is {family}"))
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        let mut stages = Vec::new();
        for clip in &self.encoders {
            stages.push((clip.name, vec![clip.stage()?]));
        }
        if let Some(Denoiser { unet, controlnets, entry, .. }) = &self.denoiser {
            let stage = match entry {
                Some(entry) => entry.stage(unet, &self.sizes)?,
                None => unet.stage(&self.sizes, controlnets)?,
            };
            stages.push((UNET, vec![stage]));
            for controlnet in controlnets {
                stages.push((controlnet.key, vec![controlnet.stage(unet, self.sizes[0])?]));
            }
        }
        if let Some(vae) = &self.vae {
            stages.push((VAE, vae.stages(&self.sizes)?));
        }
        Ok(stages)
    }

    fn painting(
        &self,
        parts: &Parts,
        stages: &[Stage],
        choices: &Choices,
        assumptions: &mut Vec<String>,
    ) -> Result<Painting> {
        if is_alone(stages) {
            return Ok(round_trip(stages));
        }
        let whole = match self.whole(stages) {
            Ok(whole) => whole,
            Err(why) => return Ok(Painting::impossible(why)),
        };
        // The scheduler is not read unless the stages paint, so a part compiles whatever the scheduler is.
        for name in self.encoders.iter().map(|clip| clip.name).chain([UNET, autoencoder::DECODER]) {
            if !stages.iter().any(|stage| stage.name() == name) {
                return Ok(Painting::without_stage(name));
            }
        }
        whole.painting(parts, choices, assumptions)
    }
}
