//! Whether Stable Diffusion's parts fit each other, and whether they are enough to paint with.

use super::recipe::Whole;
use super::{Denoiser, StableDiffusion, TEXT_ENCODER, TEXT_ENCODER_2};
use crate::models::Stage;
use crate::models::networks::autoencoder::{ENCODER, VAE};
use crate::models::networks::conditional::ConditionalUnet;
use crate::models::networks::unet2d::UNET;
use crate::{Failure, Result};

fn misfit(problem: &str, part: &str) -> Result<()> {
    let message =
        format!("the parts do not fit each other: {problem}. Give the option `{part}` one of the UNet's family");
    Err(Failure::model(message).with_part(part))
}

fn lacks(what: &str, part: &str) -> String {
    format!("it has no {what}; supply one with the option `{part}`")
}

impl StableDiffusion {
    fn context_width(&self) -> usize {
        self.encoders.iter().map(|clip| clip.width).sum()
    }

    /// What to say of the encoder that the UNet still lacks, if any. SDXL's refiner has only the second.
    fn missing_encoder(&self, unet: &ConditionalUnet) -> Option<String> {
        let has = |key: &str| self.encoders.iter().any(|clip| clip.name == key);
        if self.context_width() < unet.context_width && !has(TEXT_ENCODER) {
            return Some(lacks("text encoder", TEXT_ENCODER));
        }
        if unet.added.is_some() && !has(TEXT_ENCODER_2) {
            return Some(lacks("second text encoder", TEXT_ENCODER_2));
        }
        None
    }

    /// Fails on parts that are there and do not fit.
    pub(super) fn check_fit(&self) -> Result<()> {
        let Some(Denoiser { unet, .. }) = &self.denoiser else { return Ok(()) };
        if let Some(vae) = &self.vae {
            let given = vae.latent_channels;
            let needed = unet.out_channels;
            if given != needed {
                return misfit(&format!("the VAE has {given} latent channels, but the UNet denoises {needed}"), VAE);
            }
            if vae.scaling().is_none() {
                return misfit("the VAE's latents are patches, as FLUX.2's are", VAE);
            }
        }

        let given = self.context_width();
        let needed = unet.context_width;
        if given != needed && self.missing_encoder(unet).is_none() {
            let problem = format!("the text encoders give a context {given} wide, but the UNet takes {needed}");
            return misfit(&problem, TEXT_ENCODER);
        }

        let needed = unet.added.map(|added| added.pooled_width);
        if let Some(given) = self.encoders.iter().find_map(|clip| clip.pooled_width)
            && Some(given) != needed
        {
            let needed = needed.map_or("none".into(), |width| width.to_string());
            return misfit(&format!("the pooled text is {given} wide, but the UNet takes {needed}"), TEXT_ENCODER_2);
        }
        if self.encoders.iter().any(|clip| clip.length() != self.chunk()) {
            return misfit("the text encoders take different numbers of tokens", TEXT_ENCODER);
        }
        Ok(())
    }

    /// The parts as a model that paints, or else why they are not one, given the stages that are compiled.
    pub(super) fn whole(&self, stages: &[Stage]) -> Result<Whole<'_>, String> {
        let Some(Denoiser { unet, controlnets, lineage, .. }) = &self.denoiser else { return Err(lacks("UNet", UNET)) };
        let decoding_vae = self.vae.as_ref().filter(|vae| vae.decodes());
        let mut missing = Vec::new();
        if decoding_vae.is_none() {
            missing.push(lacks("VAE to decode with", VAE));
        }
        missing.extend(self.missing_encoder(unet));
        let Some((vae, scaling)) = decoding_vae.and_then(|vae| Some((vae, vae.scaling()?))) else {
            return Err(missing.join("; and "));
        };
        if !missing.is_empty() {
            return Err(missing.join("; and "));
        }

        // An inpainting UNet also takes a mask, and the latents of the masked picture.
        let channels = unet.out_channels;
        let inpainting_channels = 2 * channels + 1;
        let inpaints = unet.in_channels == inpainting_channels;
        if unet.in_channels != channels && !inpaints {
            return Err(format!(
                "its UNet takes {} channels, and only {channels}, or {inpainting_channels} for inpainting, are implemented",
                unet.in_channels
            ));
        }
        for clip in &self.encoders {
            clip.check_vocabulary()?;
        }

        let edits = stages.iter().any(|stage| stage.name() == ENCODER) && vae.in_channels <= 4;
        if inpaints && !edits {
            return Err(format!("it is an inpainting model, and has no `{ENCODER}` stage to encode a picture with"));
        }
        Ok(Whole { model: self, unet, controlnets, lineage: *lineage, vae, scaling, edits, inpaints })
    }
}
