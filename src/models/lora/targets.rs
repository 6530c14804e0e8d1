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
pub(super) struct Targets<'a> {
    stages: Vec<(&'a str, Layers<'a>)>,
    /// No part is missing or left out, so one that the model lacks is another family's.
    can_paint: bool,
}
type Layers<'a> = HashMap<String, (&'a str, &'a [usize])>;

fn flat(name: &str) -> String {
    name.replace('.', "_")
}

fn unwrapped(name: &str) -> &str {
    WRAPPERS.iter().fold(name, |name, wrapper| name.strip_prefix(wrapper).unwrap_or(name))
}

impl<'a> Targets<'a> {
    pub(super) fn new(stages: &'a [Stage], can_paint: bool) -> Self {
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
        Self { stages: stages.iter().map(of_stage).collect(), can_paint }
    }

    /// `fits` tells whether the LoRA's matrices suit a shape.
    pub(super) fn find(&self, layer: &str, fits: impl Fn(&[usize]) -> bool) -> Target<'a> {
        let name = flat(&layer.replace(".processor.", "."));
        let name = unwrapped(&name);
        match PREFIXES.iter().find_map(|&(prefix, part)| Some((name.strip_prefix(prefix)?, part))) {
            Some((name, part)) => self.find_in(part, unwrapped(name)),
            // PEFT saves a lone encoder's layers without saying which it was.
            None if name.contains("encoder_layers_") => {
                match [Part::TextEncoder, Part::TextEncoder2].map(|part| self.find_in(part, name)) {
                    [first @ Target::Layer(.., shape), _] if fits(shape) => first,
                    [_, second @ Target::Layer(.., shape)] if fits(shape) => second,
                    [first, _] => first,
                }
            }
            None => self.find_in(Part::Unet, name),
        }
    }

    fn find_in(&self, part: Part, name: &str) -> Target<'a> {
        let name = name.strip_prefix("text_model_").unwrap_or(name);
        // diffusers' older files have the UNet's names for a text encoder's projections, and no number after `to_out`.
        let name = match name.rsplit_once("_to_") {
            Some((attention, projection)) if part.is_text() => format!("{attention}_{projection}_proj"),
            Some((_, "out")) => format!("{name}_0"),
            _ => name.into(),
        };

        let Some(number) = self.stages.iter().position(|(stage, _)| *stage == part.key()) else {
            return if self.can_paint { Target::Unknown } else { Target::NotRun };
        };
        let layers = &self.stages[number].1;
        if let Some(&(tensor, shape)) = layers.get(&name) {
            return Target::Layer(number, tensor, shape);
        }
        let in_first_layer = name.strip_prefix("encoder_layers_").and_then(|rest| rest.split_once('_'));
        if name == "text_projection"
            || in_first_layer
                .is_some_and(|(_, inside)| layers.contains_key(&format!("encoder_layers_0_{inside}")))
        {
            Target::NotRun
        } else {
            Target::Unknown
        }
    }
}
