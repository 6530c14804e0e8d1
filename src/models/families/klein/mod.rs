//! FLUX.2-klein: Qwen3 as a text encoder, FLUX.2's transformer, and its autoencoder. Any of the parts may be missing.
//! The rest then compile and run, but do not paint.

mod recipe;
mod references;

use std::rc::Rc;

use self::references::References;
use super::{Family, Part, Pipeline};
use crate::models::networks::autoencoder::{self, Autoencoder, VAE};
use crate::models::networks::flux2::{self, Flux2, Setting, Shape};
use crate::models::networks::patches::{PATCH, TRANSFORMER};
use crate::models::networks::language::{self, LanguageModel, Usage};
use crate::models::parts::Parts;
use crate::models::recipe::Painting;
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage, sizes};
use crate::source::Checkpoint;
use crate::{Failure, Result, Size};

const CLASS: &str = "Flux2KleinPipeline";
const TEXT_ENCODER: &str = "text_encoder";

/// What diffusers' pipeline has: the length of every prompt, and the states of the encoder that it joins.
const TEXT_TOKENS: usize = 512;
const STATES: [usize; 3] = [9, 18, 27];
/// What a part that comes alone assumes of the others.
const USUAL_PIXELS_PER_TOKEN: u32 = 16;

pub(super) const FAMILY: Family = Family {
    parts: &[
        Part { tokenizer: Some("tokenizer"), lora_prefixes: &["text_encoder_", "te_"], ..Part::new(TEXT_ENCODER, &language::NETWORK) },
        Part::transformer(&flux2::NETWORK),
        Part::new(VAE, &autoencoder::NETWORK),
    ],
    denoiser: Some(TRANSFORMER),
    pipelines: &[CLASS],
    inert_keys: &[],
    recognise,
    read,
};

fn recognise(file: &Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    let mut parts = Vec::new();
    for part in FAMILY.parts {
        // An autoencoder without either of the others is another family's.
        if part.key != VAE || !parts.is_empty() {
            parts.extend(Tensors::find(file, part.network)?.map(|tensors| (part.key, tensors)));
        }
    }
    Ok(parts)
}

struct Klein {
    encoder: Option<LanguageModel>,
    transformer: Option<Flux2>,
    vae: Option<Autoencoder>,
    text_tokens: usize,
    /// Only an index tells.
    is_distilled: Option<bool>,
    sizes: Vec<Size>,
    references: References,
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    if choices.prediction.is_some() {
        let message = "FLUX.2 predicts the slope of a flow, and nothing else; leave out the option `prediction`";
        return Err(Failure::options(message).with_setting("prediction"));
    }
    let mut model = Klein {
        encoder: None,
        transformer: None,
        vae: None,
        text_tokens: choices.max_tokens.unwrap_or(TEXT_TOKENS),
        is_distilled: None,
        sizes: Vec::new(),
        references: References::default(),
    };
    if let Some(mut settings) = parts.pipeline.clone() {
        model.is_distilled = Some(settings.take("is_distilled", false)?);
        settings.finish_as_diffusers(assumptions)?;
    }
    if parts.found.contains_key(TEXT_ENCODER) {
        let usage = Usage {
            stage: TEXT_ENCODER,
            length: model.text_tokens,
            states: |_| STATES.into(),
            is_alone: !parts.found.contains_key(TRANSFORMER),
            counts_padding: false,
        };
        model.encoder = Some(LanguageModel::read(parts, usage, assumptions)?);
    }
    if parts.found.contains_key(VAE) {
        model.vae.insert(Autoencoder::read(parts, Vec::new(), assumptions)?).serve_patches(PATCH);
    }
    if parts.found.contains_key(TRANSFORMER) {
        let setting = Setting {
            pixels_per_token: model.vae.as_ref().map_or(USUAL_PIXELS_PER_TOKEN, Autoencoder::pixels_per_patch),
            text_tokens: model.text_tokens,
            is_klein: parts.pipeline.is_some(),
        };
        model.transformer = Some(Flux2::read(parts, setting, assumptions)?);
    }
    parts.note_inferred(assumptions);
    model.check_fit()?;

    if let Some(transformer) = &model.transformer {
        let first_reference = references::first_size(choices, transformer)?;
        model.sizes = sizes::choose(parts, TRANSFORMER, transformer, &choices.sizes, first_reference, assumptions)?;
        model.references = References::take(choices, transformer, &model.sizes)?;
    } else if let Some(vae) = &model.vae {
        model.sizes = sizes::choose(parts, VAE, vae, &choices.sizes, None, assumptions)?;
    }
    Ok(Box::new(model))
}

impl Klein {
    /// Fails on a part that is another model's.
    fn check_fit(&self) -> Result<()> {
        let refusal = |part: &str, problem: String| Err(Failure::model(problem).with_part(part));
        let Some(transformer) = &self.transformer else { return Ok(()) };
        if let Some(LanguageModel { width, states, .. }) = &self.encoder
            && states.len() * width != transformer.context_width
        {
            let problem = format!(
                "the text encoder gives {} states of {width} channels, but the transformer takes {} in all. klein 4B \
                 needs Qwen3-4B, and klein 9B needs Qwen3-8B; give the option `text_encoder` the right one",
                states.len(),
                transformer.context_width
            );
            return refusal(TEXT_ENCODER, problem);
        }
        if let Some(vae) = self.vae.as_ref().filter(|vae| vae.patch_channels() != Some(transformer.channels)) {
            let problem = format!(
                "the autoencoder is an {} with {} latent channels, but the transformer takes FLUX.2's patches of {}; \
                 give the option `vae` FLUX.2's own",
                vae.class(),
                vae.latent_channels,
                transformer.channels
            );
            return refusal(VAE, problem);
        }
        Ok(())
    }

    /// The transformer's instances. Those of one size and batch are in order of their room for references.
    fn shapes(&self) -> Vec<Shape> {
        let guidings: &[bool] = if self.is_distilled == Some(true) { &[false] } else { &[false, true] };
        let mut shapes = Vec::new();
        for &size in &self.sizes {
            for &is_guided in guidings {
                for &reference_tokens in [0].iter().chain(&self.references.rooms) {
                    shapes.push(Shape { size, is_guided, reference_tokens });
                }
            }
        }
        shapes
    }

    /// The sizes that are painted, and then any others that references have.
    fn encoded_sizes(&self) -> Vec<Size> {
        let others = self.references.sizes.iter().filter(|size| !self.sizes.contains(size));
        self.sizes.iter().chain(others).copied().collect()
    }
}

impl Pipeline for Klein {
    fn architecture(&self) -> &'static str {
        match (&self.encoder, &self.transformer, &self.vae) {
            (Some(encoder), None, None) => encoder.class(),
            (None, Some(_), None) => flux2::NETWORK.class(),
            _ => CLASS,
        }
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        let mut stages = Vec::new();
        if let Some(encoder) = &self.encoder {
            stages.push((TEXT_ENCODER, vec![encoder.stage()?]));
        }
        if let Some(transformer) = &self.transformer {
            stages.push((TRANSFORMER, vec![transformer.stage(&self.shapes())?]));
        }
        if let Some(vae) = &self.vae {
            // The encoder of an artifact with references takes only their sizes, which stay within diffusers' area.
            let encoded = if self.references.most > 0 { &self.references.sizes } else { &self.sizes };
            let mut own = vae.stages_at(encoded, &self.sizes)?;
            if self.transformer.is_some() {
                own.extend(vae.unpatching(&self.sizes)?);
            }
            stages.push((VAE, own));
        }
        Ok(stages)
    }

    fn painting(&self, parts: &Parts, _: &[Stage], _: &Choices, assumptions: &mut Vec<String>) -> Result<Painting> {
        match self.whole() {
            Ok(whole) => whole.painting(parts, assumptions),
            Err(why) => Ok(Painting::impossible(why)),
        }
    }
}
