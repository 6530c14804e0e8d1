//! Whether Stable Diffusion's parts fit each other, and how they paint together.

use std::collections::BTreeMap;

use diffc_runtime::internal::legacy::{DECODER, DENOISER, Latents, TOKENIZER_FILE, Text, TextEncoder};

use super::clip::Clip;
use super::networks::Networks;
use crate::error::{Error, Result};
use crate::source::{Config, Part};

const DEFAULT_GUIDANCE: f32 = 7.5;

/// What sampling needs besides a schedule.
pub(super) struct Pipeline {
    pub(super) text: Text,
    pub(super) latents: Latents,
    /// The tokenizers' tables, by their paths in the artifact.
    pub(super) tables: BTreeMap<String, Vec<u8>>,
}

impl Networks {
    /// The part that the UNet's context still lacks, if any. SDXL's refiner has only the second.
    fn missing_encoder(&self) -> Option<Part> {
        let ((unet, _), has) =
            (self.conditional.as_ref()?, |part| self.text.iter().any(|clip| clip.part == part));
        let is_filled = self.text.iter().map(|clip| clip.width).sum::<usize>() >= unet.context_width;
        let needed = [(Part::TextEncoder, !is_filled), (Part::TextEncoder2, unet.added.is_some())];
        needed.into_iter().find(|&(part, is_needed)| is_needed && !has(part)).map(|(part, _)| part)
    }

    /// Fails on parts that are there and do not fit.
    pub(super) fn check_fit(&self) -> Result<()> {
        let Some((unet, _)) = &self.conditional else { return Ok(()) };
        let refuse = |problem: String, part: Part| {
            Err(Error::Model(format!(
                "the parts do not fit each other: {problem}. Give {} one of the UNet's family",
                part.flag()
            )))
        };
        if let Some(vae) = &self.vae {
            let (own, needed) = (vae.latent_channels, unet.out_channels);
            if own != needed {
                return refuse(
                    format!("the VAE has {own} latent channels, but the UNet denoises {needed}"),
                    Part::Vae,
                );
            }
            if vae.latents(false).is_none() {
                return refuse("the VAE's latents are patches, as FLUX.2's are".into(), Part::Vae);
            }
        }
        let (own, needed) = (self.text.iter().map(|clip| clip.width).sum::<usize>(), unet.context_width);
        if own != needed && self.missing_encoder().is_none() {
            return refuse(
                format!("the text encoders give a context {own} wide, but the UNet takes {needed}"),
                Part::TextEncoder,
            );
        }
        match (
            self.text.iter().find_map(|clip| clip.pooled_width),
            unet.added.map(|added| added.pooled_width),
        ) {
            (Some(own), needed) if Some(own) != needed => {
                let needed = needed.map_or("none".into(), |width| width.to_string());
                refuse(
                    format!("the pooled text is {own} wide, but the UNet takes {needed}"),
                    Part::TextEncoder2,
                )
            }
            _ if self.text.iter().any(|clip| clip.length() != self.chunk()) => {
                refuse("the text encoders take different numbers of tokens".into(), Part::TextEncoder)
            }
            _ => Ok(()),
        }
    }

    /// Why the parts do not paint, given the stages that are compiled.
    pub(super) fn obstacle(&self, stages: &[&str]) -> Option<String> {
        let Some((unet, _)) = &self.conditional else { return Some(lacks(Part::Unet)) };
        let decoder = self.vae.as_ref().is_none_or(|vae| !vae.decodes()).then_some(Part::Vae);
        let missing: Vec<String> = decoder.into_iter().chain(self.missing_encoder()).map(lacks).collect();
        if !missing.is_empty() {
            return Some(missing.join("; and "));
        }
        let (inputs, outputs) = (unet.in_channels, unet.out_channels);
        if inputs != outputs && inputs != 2 * outputs + 1 {
            return Some(format!(
                "its UNet takes {inputs} channels, and only {outputs}, or {} for inpainting, are implemented",
                2 * outputs + 1
            ));
        }
        if let Some(clip) = self.text.iter().find(|clip| clip.vocabulary.largest_id() as usize >= clip.ids) {
            return Some(format!(
                "`{}` has {} tokens, but its tokenizer's ids reach {}; give a diffusers folder with its own tokenizer",
                clip.part.key(),
                clip.ids,
                clip.vocabulary.largest_id()
            ));
        }
        let mut needed = self.text.iter().map(|clip| clip.part.key()).chain([DENOISER, DECODER]);
        needed.find(|stage| !stages.contains(stage)).map(|stage| format!("--stage left out `{stage}`"))
    }

    /// `settings` are the pipeline's own.
    pub(super) fn pipeline(&self, settings: Option<Config>) -> Result<Option<Pipeline>> {
        let (Some((unet, _)), Some(vae)) = (&self.conditional, &self.vae) else { return Ok(None) };
        let mut zero_negative = unet.added.is_some();
        if let Some(mut settings) = settings {
            zero_negative &= settings.take("force_zeros_for_empty_prompt", true)?;
            settings.finish()?;
        }
        let (encoders, tables) = self.text.iter().map(encoder).unzip();
        let text = Text {
            encoders,
            chunk: self.chunk(),
            max_tokens: self.max_tokens,
            default_guidance: DEFAULT_GUIDANCE,
            zero_negative,
        };
        Ok(vae.latents(unet.in_channels > unet.out_channels).map(|latents| Pipeline {
            text,
            latents,
            tables,
        }))
    }
}

fn lacks(part: Part) -> String {
    let what = match part {
        Part::TextEncoder => "text encoder",
        Part::TextEncoder2 => "second text encoder",
        Part::Unet => "UNet",
        Part::Vae => "VAE to decode with",
    };
    format!("it has no {what}; supply one with {}", part.flag())
}

/// An encoder's entry in the artifact, and its tokenizer's file.
fn encoder(Clip { part, vocabulary, .. }: &Clip) -> (TextEncoder, (String, Vec<u8>)) {
    let file = format!("{}/{TOKENIZER_FILE}", part.key());
    let (tokenizer, table) = vocabulary.in_artifact(&file);
    (TextEncoder { stage: part.key().into(), tokenizer }, (file, table))
}
