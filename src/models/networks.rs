//! Reads each part's config, in the light of the others, and builds its stages.

use std::collections::BTreeMap;

use super::autoencoder::{self, Autoencoder};
use super::clip::{self, Clip, Role};
use super::conditional::{self, ConditionalUnet, Entry, Setting};
use super::parts::{Found, Parts};
use super::settings::set_sample_size;
use super::tensors::Tensors;
use super::unet2d::{self, Unet};
use super::{Lineage, Sizing, Stage, int8, scheduler, sizes};
use crate::Options;
use crate::error::{Error, Result};
use crate::source::{Config, Family, Part};

const DEFAULT_MAX_TOKENS: u32 = 225;
const MOST_TOKENS: u32 = 1500;
/// What a UNet without them assumes of its text encoder and its autoencoder.
const USUAL_CHUNK: usize = 77;
const USUAL_FACTOR: u32 = 8;

#[derive(Default)]
pub(super) struct Networks {
    pub(super) text: Vec<Clip>,
    pub(super) plain: Option<Unet>,
    pub(super) conditional: Option<(ConditionalUnet, Lineage)>,
    pub(super) vae: Option<Autoencoder>,
    pub(super) max_tokens: usize,
}

/// The part's config, which is read off its tensors if it has none. `assumptions` gains those that
/// `infer` makes, under the part's name where the model has several.
fn config<'a>(
    found: &'a mut Found,
    label: Option<Part>,
    assumptions: &mut Vec<String>,
    infer: impl FnOnce(&Tensors, &mut Vec<String>) -> Result<Config>,
) -> Result<&'a mut Config> {
    if let (None, Some(own)) = (&found.config, &found.own) {
        if own.is_cut() && !(found.family == Some(Family::ConditionalUnet) && own.has("mid_block.resnets.1"))
        {
            return Err(Error::Model(format!(
                "{:?} stops after {:?}, so the UNet's levels, its middle block and its way up are unknown. A listing is \
                 completed only once a conditional UNet's middle block is in it; give more of it, or put its config.json beside it",
                own.file.path,
                own.file.last_listed.as_deref().unwrap_or_default()
            )));
        }
        let mut made = Vec::new();
        (found.config, found.is_inferred) = (Some(infer(own, &mut made)?), true);
        let label = label.map(|part| format!("{}: ", part.key())).unwrap_or_default();
        assumptions.extend(made.into_iter().map(|assumption| format!("{label}{assumption}")));
    }
    found.config.as_mut().ok_or_else(|| Error::Internal("a part has neither a config nor tensors".into()))
}

impl Networks {
    pub(super) fn read(parts: &mut Parts, options: &Options, assumptions: &mut Vec<String>) -> Result<Self> {
        let max_tokens = options.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        if !(1..=MOST_TOKENS).contains(&max_tokens) {
            return Err(Error::Options(format!("--max-tokens must be 1 to {MOST_TOKENS}, not {max_tokens}")));
        }
        let mut networks = Self { max_tokens: max_tokens as usize, ..Self::default() };
        let unet = parts.found.get(&Part::Unet).filter(|unet| unet.family == Some(Family::ConditionalUnet));
        let lineage = match unet {
            Some(unet) => Some(conditional::lineage(unet.config.as_ref(), unet.own.as_deref())?),
            None => (parts.is_first_encoder || parts.found.contains_key(&Part::TextEncoder2))
                .then_some(Lineage::Xl),
        };
        let has_several = parts.found.len() > 1;
        let label = |part| has_several.then_some(part);

        for (&part, found) in parts.found.iter_mut().filter(|(part, _)| part.is_text()) {
            let role = Role { part, lineage: lineage.map_or_else(|| lone_lineage(found, assumptions), Ok)? };
            let config = config(found, label(part), assumptions, |own, made| clip::infer(own, role, made))?;
            networks.text.push(Clip::from_config(config, role, parts.vocabularies.remove(&part))?);
        }
        if let Some(found) = parts.found.get_mut(&Part::Vae) {
            let tensors = found.own.clone().or(found.given.clone());
            let config = config(found, label(Part::Vae), assumptions, |own, made| {
                autoencoder::infer(own, lineage, made)
            })?;
            tensors.into_iter().for_each(|tensors| autoencoder::keep_present_halves(config, &tensors));
            networks.vae = Some(Autoencoder::from_config(config.clone())?);
        }
        match (parts.found.get_mut(&Part::Unet), lineage) {
            (Some(found), Some(lineage)) if found.family == Some(Family::ConditionalUnet) => {
                let is_v =
                    scheduler::predicts_v(parts.scheduler.as_ref(), found, lineage, options.prediction)?;
                let entry = found
                    .own
                    .as_ref()
                    .and_then(|own| Entry::of(&own.file.input_shapes))
                    .filter(|_| !has_several);
                let text = networks.text.iter().find_map(|clip| Some((clip.pooled_width?, clip.width)));
                let text = text.or(entry.map(|entry| (entry.pooled_width, 0)));
                let is_punet = lineage == Lineage::Xl && found.config.is_none() && int8::is_in(found);
                let infer =
                    |own: &Tensors, made: &mut Vec<String>| conditional::infer(own, lineage, text, made);
                let config = config(found, label(Part::Unet), assumptions, infer)?;
                conditional::set_divisor(config, options.timestep_divisor, is_punet, assumptions)?;
                Entry::settle(entry, config, has_several);
                let setting = networks.setting(lineage, is_v);
                networks.conditional =
                    Some((ConditionalUnet::from_config(config.clone(), setting)?, lineage));
            }
            (Some(_), _) if has_several => {
                return Err(Error::Options(
                    "a UNet2DModel paints pixels without a prompt, so it goes with no autoencoder or text encoder; give each alone".into(),
                ));
            }
            (Some(found), _) => {
                networks.plain =
                    Some(Unet::from_config(config(found, None, assumptions, unet2d::infer)?.clone())?)
            }
            (None, _) => {}
        }
        if options.timestep_divisor.is_some() && networks.conditional.is_none() {
            return Err(Error::Options(
                "--timestep-divisor is for a conditional UNet, which this model lacks; leave it out".into(),
            ));
        }
        if parts.found.values().any(|found| found.is_inferred) {
            assumptions.push(
                "no config says otherwise; to change the settings above, put a config.json beside the file, or edit what \
                 `inspect --write-description` writes"
                    .into(),
            );
        }
        Ok(networks)
    }

    /// The ids in one run of a text encoder.
    pub(super) fn chunk(&self) -> usize {
        self.text.first().map_or(USUAL_CHUNK, Clip::length)
    }

    fn setting(&self, lineage: Lineage, is_v: bool) -> Setting {
        Setting {
            pixels_per_latent: self.vae.as_ref().map_or(USUAL_FACTOR, Sizing::factor),
            // SD 2 was published predicting v at 768×768, and ε at 512×512.
            usual_latent_side: match lineage {
                Lineage::Xl => 128,
                Lineage::Sd2 if is_v => 96,
                Lineage::Sd1 | Lineage::Sd2 => 64,
            },
            tokens: self.max_tokens.div_ceil(self.chunk() - 2) * self.chunk(),
            pooled_width: self.text.iter().find_map(|clip| clip.pooled_width),
        }
    }

    pub(super) fn class(&self) -> &'static str {
        let first = |family: Family| family.classes()[0];
        match (&self.conditional, &self.vae, &self.text[..]) {
            (Some(_), None, []) => first(Family::ConditionalUnet),
            (Some((_, Lineage::Xl)), ..) => "StableDiffusionXLPipeline",
            (Some(_), ..) => "StableDiffusionPipeline",
            (None, Some(vae), _) => vae.class(),
            (None, None, []) => first(Family::Unet),
            (None, None, [first, ..]) => {
                Family::TextEncoder.classes()[usize::from(first.pooled_width.is_some())]
            }
        }
    }

    /// Each part's stages, at the sizes that the denoiser, or else the autoencoder, settles. Its
    /// config then states the first.
    pub(super) fn stages(
        &self,
        parts: &mut Parts,
        options: &Options,
        assumptions: &mut Vec<String>,
    ) -> Result<BTreeMap<Part, Vec<Stage>>> {
        let leader: Option<(Part, &dyn Sizing, u32)> = match (&self.conditional, &self.plain, &self.vae) {
            (Some((unet, _)), ..) => Some((Part::Unet, unet, unet.factor())),
            (_, Some(unet), _) => Some((Part::Unet, unet, 1)),
            (_, _, vae) => vae.as_ref().map(|vae| (Part::Vae, vae as &dyn Sizing, 1)),
        };
        let mut sizes = Vec::new();
        if let Some((part, sizing, unit)) = leader
            && let Some(Found { config: Some(config), own, .. }) = parts.found.get_mut(&part)
        {
            let input_shapes = own.as_ref().map_or(&[][..], |own| &own.file.input_shapes);
            let picture = options.picture_size.filter(|_| part == Part::Vae);
            sizes = sizes::choose(sizing, options, picture, input_shapes, assumptions)?;
            set_sample_size(config, sizes[0], unit);
        }

        let mut stages = BTreeMap::new();
        for clip in &self.text {
            stages.insert(clip.part, vec![clip.stage()?]);
        }
        let conditional = self.conditional.as_ref().map(|(unet, _)| unet.stage(&sizes));
        let unet = conditional.or_else(|| self.plain.as_ref().map(|unet| unet.stage(&sizes))).transpose()?;
        stages.extend(unet.map(|stage| (Part::Unet, vec![stage])));
        stages.extend(
            self.vae.as_ref().map(|vae| vae.stages(&sizes)).transpose()?.map(|stages| (Part::Vae, stages)),
        );
        Ok(stages)
    }
}

/// Whose a text encoder is, when no other part tells.
fn lone_lineage(found: &Found, assumptions: &mut Vec<String>) -> Result<Lineage> {
    let is_open_clip = match (&found.config, &found.own) {
        (Some(config), _) => config.peek("hidden_act", String::new())? == "gelu",
        (None, own) => own.as_ref().is_some_and(|own| own.naming.is_open_clip()),
    };
    if !found.config.as_ref().is_some_and(|config| config.has(clip::SKIPPED_LAYERS)) {
        assumptions.push(format!(
            "the text encoder is SD {}'s, whose states end with the final norm; for SDXL's, compile its pipeline with --stage",
            1 + usize::from(is_open_clip)
        ));
    }
    Ok(if is_open_clip { Lineage::Sd2 } else { Lineage::Sd1 })
}
