//! How Stable Diffusion paints: what diffusers' text-to-image, image-to-image and inpainting pipelines do,
//! as one recipe.

use diffc_runtime::internal::recipe::{
    COMFY, CONTROL, Control, ControlKind, FULL_STRENGTH, GUIDANCE, GUIDED, IMAGE, MASK, NEGATIVE, Overflow, PROMPT, Preview, Sample,
};

use super::{Lineage, StableDiffusion, is_consistency_pipeline, scheduler};
use crate::Result;
use crate::models::Choices;
use crate::models::networks::autoencoder::{Autoencoder, DECODER, LATENT_SAMPLE, PICTURE, Scaling};
use crate::models::networks::clip::{HIDDEN_STATES, INPUT_IDS, POOLED};
use crate::models::networks::conditional::controlnet::ControlNet;
use crate::models::networks::conditional::{CONTEXT, ConditionalUnet, GUIDANCE_SCALE, TEXT_EMBEDS};
use crate::models::networks::unet2d::{self, PREDICTION, UNET};
use crate::models::parts::Parts;
use crate::models::recipe::{Painting, RecipeBuilder, Sampled};
use crate::models::scheduler::{Mends, diffusion};
use crate::models::sizes::Sizing;

/// The defaults of diffusers' pipelines. SDXL's for inpainting has the usual guidance.
const USUAL_GUIDANCE: f64 = 7.5;
const XL_GUIDANCE: f64 = 5.0;
const CONSISTENCY_GUIDANCE: f64 = 8.5;
const CONSISTENCY_STEPS: u32 = 4;
/// diffusers' strength for image to image. With a mask it is 1.
const DEFAULT_STRENGTH: f64 = 0.8;

/// The red, green and blue that each latent channel adds to a preview. They are linear fits to the published
/// autoencoders, and the figures are ComfyUI's.
const COLOURS: [[f32; 3]; 4] =
    [[0.3512, 0.2297, 0.3227], [0.325, 0.4974, 0.235], [-0.2829, 0.1762, 0.2721], [-0.212, -0.2616, -0.7177]];
const XL_COLOURS: [[f32; 3]; 4] =
    [[0.3651, 0.4232, 0.4341], [-0.2533, -0.0042, 0.1068], [0.1076, 0.1111, -0.0362], [-0.3165, -0.2492, -0.2188]];

/// The port whose shape the latents have.
const LATENT_SHAPE: (&str, &str) = (UNET, PREDICTION);

/// A model that has every part which it needs to paint.
pub(super) struct Whole<'a> {
    pub(super) model: &'a StableDiffusion,
    pub(super) unet: &'a ConditionalUnet,
    pub(super) controlnets: &'a [ControlNet],
    pub(super) lineage: Lineage,
    pub(super) vae: &'a Autoencoder,
    pub(super) scaling: &'a Scaling,
    /// Whether it can start from a picture.
    pub(super) edits: bool,
    /// Whether its UNet takes a mask and a masked picture after the sample.
    pub(super) inpaints: bool,
}

impl Whole<'_> {
    pub(super) fn painting(
        &self,
        parts: &Parts,
        choices: &Choices,
        assumptions: &mut Vec<String>,
    ) -> Result<Painting> {
        let mut negative_is_zeros = self.unet.added.is_some();
        if let Some(mut settings) = parts.pipeline.clone() {
            negative_is_zeros &= settings.take("force_zeros_for_empty_prompt", true)?;
            settings.finish_as_diffusers(assumptions)?;
        }
        let mut config = scheduler::config(parts, self.lineage, choices.prediction, assumptions)?;
        let is_consistency = is_consistency_pipeline(parts);
        let mut mends = Mends::default();
        if self.lineage != Lineage::Xl && !is_consistency {
            // The pipeline for inpainting is the one that leaves clipping as it is.
            mends = Mends { offsets_steps: true, never_clips: !self.inpaints, inpaints_without_prk: true };
        }
        let mut sampling = diffusion(&mut config, choices.prediction, Sampled::Latents, mends, assumptions)?;
        sampling.guides = !self.unet.has_learnt_guidance();

        let mut recipe = RecipeBuilder::new(self.model.sizes.clone());
        if is_consistency {
            sampling.default_steps = sampling.default_steps.min(CONSISTENCY_STEPS);
            recipe.text_controls(CONSISTENCY_GUIDANCE, CONSISTENCY_GUIDANCE);
        } else if self.lineage == Lineage::Xl && !self.inpaints {
            recipe.text_controls(XL_GUIDANCE, USUAL_GUIDANCE);
        } else {
            recipe.text_controls(USUAL_GUIDANCE, USUAL_GUIDANCE);
        }
        if self.edits {
            recipe.edit_controls(self.vae.in_channels, DEFAULT_STRENGTH, self.inpaints);
        }
        self.encode_prompts(&mut recipe, sampling.guides, negative_is_zeros);
        self.start(&mut recipe);
        self.sample(&mut recipe);
        recipe.affine("latents", &self.scaling.scale, &self.scaling.shift, "latents");
        recipe.run(DECODER, &[(LATENT_SAMPLE, "latents")], &[(PICTURE, "picture")]);
        recipe.sampling(sampling, config);
        Ok(recipe.finish("picture"))
    }

    /// What the UNet takes from the text encoders, under names that follow a prompt's control.
    fn conditions(&self) -> &'static [&'static str] {
        if self.unet.added.is_some() { &["context", "pooled"] } else { &["context"] }
    }

    /// Makes `prompt.context` and `prompt.pooled`. With guidance, the negative prompt's come first in each.
    fn encode_prompts(&self, recipe: &mut RecipeBuilder, guides: bool, negative_is_zeros: bool) {
        let mut prompts: Vec<(&str, &[&str])> = vec![(PROMPT, &[])];
        if guides {
            prompts.insert(0, (NEGATIVE, if negative_is_zeros { &[GUIDED, NEGATIVE] } else { &[GUIDED] }));
        }

        // Each encoder takes both prompts in turn, so that it is loaded only once.
        let overflow = Overflow::Rows { max_tokens: self.model.max_tokens };
        for clip in &self.model.encoders {
            let tokenizer = recipe.tokenizer(clip.name, &clip.vocabulary);
            recipe.only(&[COMFY], &[], |recipe| {
                recipe.tokenize(None, &tokenizer, clip.vocabulary.frame(clip.length(), Overflow::Cut), "ids");
                recipe.run(clip.name, &[(INPUT_IDS, "ids")], &[(HIDDEN_STATES, "empty")]);
            });
            for &(prompt, facts) in &prompts {
                let states = format!("{prompt}.{}", clip.name);
                let pooled = format!("{prompt}.pooled");
                let mut outputs = vec![(HIDDEN_STATES, states.as_str())];
                if clip.pooled_width.is_some() {
                    outputs.push((POOLED, &pooled));
                }
                recipe.only(facts, &[], |recipe| {
                    recipe.tokenize(Some(prompt), &tokenizer, clip.vocabulary.frame(clip.length(), overflow), "ids");
                    recipe.run_each_row(clip.name, &[(INPUT_IDS, "ids")], &outputs);
                    recipe.weigh(&states, "ids", "empty", &states);
                });
            }
        }

        // A long prompt is encoded in chunks, whose states are chained. Its first chunk gives the pooled state.
        for &(prompt, facts) in &prompts {
            let states: Vec<String> =
                self.model.encoders.iter().map(|clip| format!("{prompt}.{}", clip.name)).collect();
            let context = format!("{prompt}.context");
            let pooled = format!("{prompt}.pooled");
            recipe.only(facts, &[], |recipe| {
                recipe.join(&states, 2, &context);
                recipe.chain(&context, &context);
                if self.unet.added.is_some() {
                    recipe.slice(&pooled, 0, 0..1, &pooled);
                }
            });
        }

        if !guides {
            return;
        }
        for condition in self.conditions() {
            let positive = format!("{PROMPT}.{condition}");
            let negative = format!("{NEGATIVE}.{condition}");
            if negative_is_zeros {
                recipe.only(&[GUIDED], &[NEGATIVE], |recipe| recipe.zeros(&positive, &negative));
            }
            recipe.only(&[GUIDED], &[], |recipe| recipe.join(&[&negative, &positive], 0, &positive));
        }
    }

    /// Makes `first`, the state that sampling starts from. Noise is drawn in the order of diffusers' pipelines:
    /// the picture's posterior sample, the first noise, and then the masked picture's posterior sample.
    fn start(&self, recipe: &mut RecipeBuilder) {
        if self.edits {
            // At full strength an inpainting UNet sees only the masked picture.
            let unless: &[&str] = if self.inpaints { &[FULL_STRENGTH] } else { &[] };
            recipe.only(&[IMAGE], unless, |recipe| self.encode_picture(recipe, None, "original"));
        }
        recipe.noise(LATENT_SHAPE, "noise");
        recipe.start("noise", None, "first");
        if self.edits {
            // Inpainting at full strength keeps that start from pure noise. Image to image never does.
            recipe.only(&[IMAGE], &[MASK], |recipe| recipe.start("noise", Some("original"), "first"));
            recipe.only(&[MASK], &[FULL_STRENGTH], |recipe| recipe.start("noise", Some("original"), "first"));
        }
    }

    /// Takes `first` to `latents`.
    fn sample(&self, recipe: &mut RecipeBuilder) {
        let colours = if self.lineage == Lineage::Xl { XL_COLOURS } else { COLOURS };
        let preview = Preview {
            pixels_per_element: self.unet.factor(),
            channels_last: false,
            colours: colours.into_iter().take(self.unet.out_channels).collect(),
            stage: None,
        };
        let mut sample = unet2d::sample("first", preview, "latents");
        sample.inputs.insert(CONTEXT.into(), format!("{PROMPT}.context"));
        if self.unet.added.is_some() {
            sample.inputs.insert(TEXT_EMBEDS.into(), format!("{PROMPT}.pooled"));
        }
        if self.unet.has_learnt_guidance() {
            recipe.number(GUIDANCE, "guidance");
            sample.inputs.insert(GUIDANCE_SCALE.into(), "guidance".into());
        }

        if self.inpaints {
            recipe.mask(MASK, LATENT_SHAPE, "mask");
            self.encode_picture(recipe, Some(MASK), "masked");
            recipe.join(&["mask", "masked"], 1, "extra");
            self.steer(recipe, Sample { extra: Some("extra".into()), ..sample });
        } else if self.edits {
            recipe.only(&[], &[MASK], |recipe| self.steer(recipe, sample.clone()));
            // Any other UNet inpaints by having the original blended back in after each step.
            recipe.only(&[MASK], &[], |recipe| {
                // diffusers encodes the masked picture for these models too. Only its draw has any effect.
                if !self.vae.is_tiny() {
                    recipe.noise(LATENT_SHAPE, "unused");
                }
                recipe.mask(MASK, LATENT_SHAPE, "mask");
                recipe.affine("mask", &[-1.0], &[1.0], "kept");
                recipe.join(&vec!["kept"; self.unet.out_channels], 1, "kept");
                recipe.join(&["kept", "original", "noise"], 0, "edit");
                self.steer(recipe, Sample { edit: Some("edit".into()), ..sample });
            });
        } else {
            self.steer(recipe, sample);
        }
    }

    /// Samples, with the ControlNets if the request has hints for them.
    fn steer(&self, recipe: &mut RecipeBuilder, mut sample: Sample) {
        if self.controlnets.is_empty() {
            return recipe.sample(sample);
        }
        let kind = ControlKind::Hints { count: self.controlnets.len() };
        recipe.control(CONTROL, Control { kind, required: false, needs: None });
        recipe.only(&[], &[CONTROL], |recipe| recipe.sample(sample.clone()));
        recipe.only(&[CONTROL], &[], |recipe| {
            for (index, controlnet) in self.controlnets.iter().enumerate() {
                let port = controlnet.hint_port();
                recipe.hint(index, &port);
                recipe.affine(&port, &[2.0], &[0.5], &port);
                sample.inputs.insert(port.clone(), port);
                sample.scales.push(controlnet.scale_port());
            }
            recipe.sample(sample);
        });
    }

    /// Makes the latents of the request's picture.
    fn encode_picture(&self, recipe: &mut RecipeBuilder, hidden_by: Option<&str>, into: &str) {
        recipe.pixels(IMAGE, hidden_by, "pixels");
        self.vae.encode_in(recipe, LATENT_SHAPE, into);
    }
}
