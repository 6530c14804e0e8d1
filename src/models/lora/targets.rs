//! Which of a model's layers a LoRA's name means. kohya writes `_` for `.`, so all are compared that way.

use std::collections::HashMap;

use crate::models::Stage;
use crate::models::naming::ldm_spelling;
use crate::source::Part;

/// What tools put before a layer's name, whatever its part.
const WRAPPERS: [&str; 2] = ["base_model_model_", "lora_"];
/// Longer ones come before their beginnings.
const PREFIXES: [(&str, Part); 11] = [
    ("text_encoders_clip_g_transformer_", Part::TextEncoder2),
    ("text_encoders_clip_h_transformer_", Part::TextEncoder),
    ("text_encoders_clip_l_transformer_", Part::TextEncoder),
    ("text_encoder_2_", Part::TextEncoder2),
    ("te2_", Part::TextEncoder2),
    ("text_encoder_", Part::TextEncoder),
    ("te1_", Part::TextEncoder),
    ("te_", Part::TextEncoder),
    ("unet_", Part::Unet),
    ("model_diffusion_model_", Part::Unet),
    ("diffusion_model_", Part::Unet),
];

pub(super) enum Target<'a> {
    /// A stage's number, and the name and shape of its tensor.
    Layer(usize, &'a str, &'a [usize]),
    /// It is in a part that is not being compiled, or past the text encoder's layer that the UNet reads.
    NotRun,
    Unknown,
}

/// For each stage, its layers' matrices by every name that a LoRA may have for them.
pub(super) struct Targets<'a>(Vec<(&'a str, Layers<'a>)>);
type Layers<'a> = HashMap<String, (&'a str, &'a [usize])>;

fn flat(name: &str) -> String {
    name.replace('.', "_")
}

impl<'a> Targets<'a> {
    pub(super) fn new(stages: &'a [Stage]) -> Self {
        let of_stage = |stage: &'a Stage| {
            let in_ldm = ldm_spelling(stage.source_tensors().map(|(name, _)| name).collect());
            let mut layers = HashMap::new();
            for (name, shape) in stage.source_tensors().filter(|(_, shape)| shape.len() > 1) {
                if let Some(layer) = name.strip_suffix(".weight").or(name.strip_suffix(".weight:qs")) {
                    layers.extend(
                        [layer.into(), in_ldm(layer)].map(|spelled: String| (flat(&spelled), (name, shape))),
                    );
                }
            }
            (stage.name(), layers)
        };
        Self(stages.iter().map(of_stage).collect())
    }

    pub(super) fn find(&self, layer: &str) -> Target<'a> {
        let name = flat(&layer.replace(".processor.", "."));
        let name = WRAPPERS.iter().fold(&*name, |name, wrapper| name.strip_prefix(wrapper).unwrap_or(name));
        let unprefixed = if name.contains("encoder_layers_") { Part::TextEncoder } else { Part::Unet };
        let (name, part) = PREFIXES
            .iter()
            .find_map(|&(prefix, part)| Some((name.strip_prefix(prefix)?, part)))
            .unwrap_or((name, unprefixed));
        let name = name.strip_prefix("text_model_").unwrap_or(name);
        // diffusers' older files have the UNet's names for a text encoder's projections, and no number after `to_out`.
        let name = match name.rsplit_once("_to_") {
            Some((attention, projection)) if part.is_text() => format!("{attention}_{projection}_proj"),
            Some((_, "out")) => format!("{name}_0"),
            _ => name.into(),
        };

        let Some((number, (_, layers))) =
            self.0.iter().enumerate().find(|(_, (stage, _))| *stage == part.key())
        else {
            return Target::NotRun;
        };
        if let Some(&(tensor, shape)) = layers.get(&name) {
            return Target::Layer(number, tensor, shape);
        }
        let before = name.strip_prefix("encoder_layers_").and_then(|rest| {
            let (index, inside) = rest.split_once('_')?;
            Some(format!("encoder_layers_{}_{inside}", index.parse::<usize>().ok()?.checked_sub(1)?))
        });
        if name == "text_projection" || before.is_some_and(|before| layers.contains_key(&before)) {
            Target::NotRun
        } else {
            Target::Unknown
        }
    }
}
