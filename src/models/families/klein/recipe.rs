//! How FLUX.2-klein paints, which is what diffusers' `Flux2KleinPipeline` does.

use diffc_ir::{Graph, Op, TypeError};
use diffc_runtime::internal::recipe::{
    Control, ControlKind, GUIDED, NEGATIVE, PROMPT, Preview, REFERENCE, Sample, SamplerPorts, Sampling,
    Shift, has_references,
};
use serde_json::json;

use super::{Klein, TEXT_ENCODER};
use crate::models::Stage;
use crate::models::networks::autoencoder::{DECODER, ENCODER, LATENT_SAMPLE, LATENTS, PICTURE, TOKENS, UNPATCH};
use crate::models::networks::blocks::Builder;
use crate::models::networks::clip::{HIDDEN_STATES, INPUT_IDS};
use crate::models::networks::flux2::{Flux2, REFERENCE_IDS, REFERENCES};
use crate::models::networks::joint::{CONTEXT, STATE, TIME};
use crate::models::networks::language::LanguageModel;
use crate::models::networks::patches::{PREDICTION, TRANSFORMER};
use crate::models::parts::Parts;
use crate::models::recipe::{Painting, RecipeBuilder};
use crate::models::scheduler::{self, Flow, Time};
use crate::models::sizes::Sizing;
use crate::models::tokenizer::Vocabulary;
use crate::{Result, Size};

/// Qwen3's chat template, with thinking turned off.
const TEMPLATE: [&str; 2] = ["<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"];

const DISTILLED_STEPS: u32 = 4;
const BASE_STEPS: u32 = 50;
const BASE_GUIDANCE: f64 = 4.0;

/// The internal stage that turns latents into tokens, and its port for each token's row and column.
const PACK: &str = "pack";
const PLACES: &str = "places";

/// The red, green and blue that each of the autoencoder's 32 channels adds to a preview. The figures are ComfyUI's.
#[rustfmt::skip]
const COLOURS: [[f32; 3]; 32] = [
    [0.0058, 0.0113, 0.0073], [0.0495, 0.0443, 0.0836], [-0.0099, 0.0096, 0.0644], [0.2144, 0.3009, 0.3652],
    [0.0166, -0.0039, -0.0054], [0.0157, 0.0103, -0.016], [-0.0398, 0.0902, -0.0235], [-0.0052, 0.0095, 0.0109],
    [-0.3527, -0.2712, -0.1666], [-0.0301, -0.0356, -0.018], [-0.0107, 0.0078, 0.0013], [0.0746, 0.009, -0.0941],
    [0.0156, 0.0169, 0.007], [-0.0034, -0.004, -0.0114], [0.0032, 0.0181, 0.008], [-0.0939, -0.0008, 0.0186],
    [0.0018, 0.0043, 0.0104], [0.0284, 0.0056, -0.0127], [-0.0024, -0.0022, -0.003], [0.1207, -0.0026, 0.0065],
    [0.0128, 0.0101, 0.0142], [0.0137, -0.0072, -0.0007], [0.0095, 0.0092, -0.0059], [0.0, -0.0077, -0.0049],
    [-0.0465, -0.0204, -0.0312], [0.0095, 0.0012, -0.0066], [0.029, -0.0034, 0.0025], [0.022, 0.0169, -0.0048],
    [-0.0332, -0.0457, -0.0468], [-0.0085, 0.0389, 0.0609], [-0.0076, 0.0003, -0.0043], [-0.0111, -0.046, -0.0614],
];

/// A model that has every part which it needs to paint.
pub(super) struct Whole<'a> {
    model: &'a Klein,
    vocabulary: &'a Vocabulary,
    transformer: &'a Flux2,
}

impl Klein {
    /// The model if it can paint, or else what it lacks and where to get that.
    pub(super) fn whole(&self) -> Result<Whole<'_>, String> {
        let Some(transformer) = &self.transformer else {
            return Err("it is a text encoder, and has no transformer; give it to one as the option `text_encoder`".into());
        };
        let (qwen, klein) = if transformer.context_width == 3 * 4096 { ("8B", "9B") } else { ("4B", "4B") };
        let mut missing = LanguageModel::lacking(self.encoder.as_ref(), &format!("Qwen/Qwen3-{qwen}"));
        if !self.vae.as_ref().is_some_and(|vae| vae.decodes() && (vae.encodes() || self.references.most == 0)) {
            missing.push(format!("its whole autoencoder (the option `vae`: black-forest-labs/FLUX.2-klein-{klein})"));
        }
        let (Some(LanguageModel { ids, vocabulary: Some(vocabulary), .. }), []) = (&self.encoder, &missing[..]) else {
            return Err(format!("it lacks {}. Those names are on Hugging Face", missing.join(", and ")));
        };
        vocabulary.check_fit(TEXT_ENCODER, *ids)?;
        Ok(Whole { model: self, vocabulary, transformer })
    }
}

impl Whole<'_> {
    pub(super) fn painting(&self, parts: &Parts, assumptions: &mut Vec<String>) -> Result<Painting> {
        let Klein { is_distilled, sizes, .. } = self.model;
        let config = parts.scheduler.clone().unwrap_or_else(|| {
            scheduler::assumed_flow(json!({ "use_dynamic_shifting": true }))
        });
        let shifts = sizes.iter().map(|&size| self.shift(size)).collect();
        let process = Flow::new(Time::Sigma).with_shifts(config.clone(), shifts, assumptions)?;
        let (default_steps, guidance) = match is_distilled {
            Some(false) => (BASE_STEPS, BASE_GUIDANCE),
            Some(true) | None => (DISTILLED_STEPS, 1.0),
        };
        if is_distilled.is_none() {
            assumptions.push(format!(
                "the model is distilled, which its shapes cannot tell; for a base model, give the option `steps` \
                 {BASE_STEPS} and the option `guidance` {BASE_GUIDANCE}"
            ));
        }
        let guides = *is_distilled != Some(true);

        let mut recipe = RecipeBuilder::new(sizes.clone());
        recipe.sampling(Sampling::by_euler(process, default_steps, guides), config);
        recipe.text_controls(guidance, guidance);
        recipe.glue(Stage::build(&[], &self.model.encoded_sizes(), |size| self.pack(size))?);

        self.encode(&mut recipe, PROMPT, "context");
        if guides {
            recipe.only(&[GUIDED], &[], |recipe| {
                self.encode(recipe, NEGATIVE, "negative");
                recipe.join(&["negative", "context"], 0, "context");
            });
        }
        self.encode_references(&mut recipe);
        recipe.noise((PACK, LATENTS), "noise");
        recipe.run(PACK, &[(LATENTS, "noise")], &[(TOKENS, "noise")]);
        recipe.start("noise", None, "first");
        self.sample(&mut recipe);
        recipe.run(UNPATCH, &[(TOKENS, "tokens")], &[(LATENTS, "latents")]);
        recipe.run(DECODER, &[(LATENT_SAMPLE, "latents")], &[(PICTURE, "picture")]);
        Ok(recipe.finish("picture"))
    }

    /// The logarithm of the shift is a line in the number of tokens, at 10 steps and at 200. Between those it is a line
    /// in the steps, except for a large picture.
    fn shift(&self, size: Size) -> Shift {
        let (rows, columns) = self.transformer.grid(size);
        let tokens = (rows * columns) as f64;
        let at_200 = 0.00016927 * tokens + 0.45666666;
        let at_10 = 8.73809524e-5 * tokens + 1.89833333;
        let per_step = if tokens > 4300.0 { 0.0 } else { (at_200 - at_10) / 190.0 };
        Shift { size: (size.width, size.height), base: at_200 - 200.0 * per_step, per_step }
    }

    fn encode(&self, recipe: &mut RecipeBuilder, prompt: &str, into: &str) {
        let tokenizer = recipe.tokenizer(TEXT_ENCODER, self.vocabulary);
        let frame = self.vocabulary.templated(self.model.text_tokens, TEMPLATE);
        recipe.tokenize(Some(prompt), &tokenizer, frame, "ids");
        recipe.run(TEXT_ENCODER, &[(INPUT_IDS, "ids")], &[(HIDDEN_STATES, into)]);
    }

    /// Makes `references` and `reference_ids`, which have the tokens of every reference end to end.
    fn encode_references(&self, recipe: &mut RecipeBuilder) {
        let references = &self.model.references;
        let kind = ControlKind::References {
            most: references.most,
            multiple: self.transformer.factor(),
            sizes: references.sizes.iter().map(|size| (size.width, size.height)).collect(),
        };
        recipe.control(REFERENCE, Control { kind, required: false, needs: None });
        for index in 0..references.most {
            recipe.only(&[&has_references(index + 1)], &[], |recipe| {
                recipe.reference(index, "pixels");
                recipe.run(ENCODER, &[(PICTURE, "pixels")], &[(LATENTS, "latents")]);
                recipe.run(PACK, &[(LATENTS, "latents")], &[(TOKENS, "tokens"), (PLACES, "places")]);
                recipe.slice("places", 2, 0..1, "zeros");
                recipe.zeros("zeros", "zeros");
                recipe.affine("zeros", &[1.0], &[10.0 * (index + 1) as f32], "number");
                recipe.join(&["number", "places", "zeros"], 2, "positions");
                for (all, own) in [(REFERENCES, "tokens"), (REFERENCE_IDS, "positions")] {
                    let joined = if index == 0 { vec![own] } else { vec![all, own] };
                    recipe.join(&joined, 1, all);
                }
            });
        }
    }

    /// Takes `first` to `tokens`.
    fn sample(&self, recipe: &mut RecipeBuilder) {
        // A token is a patch of 2×2 latents, and a preview shows their mean.
        let colours = COLOURS.iter().flat_map(|colour| [colour.map(|share| share / 4.0); 4]);
        let mut sample = Sample {
            stage: TRANSFORMER.into(),
            ports: SamplerPorts { state: STATE.into(), time: TIME.into(), prediction: PREDICTION.into() },
            inputs: [(CONTEXT.into(), "context".into())].into(),
            state: "first".into(),
            extra: None,
            edit: None,
            scales: Vec::new(),
            preview: Preview {
                stage: None,
                pixels_per_element: self.transformer.factor(),
                channels_last: true,
                colours: colours.take(self.transformer.channels).collect(),
            },
            into: "tokens".into(),
        };
        recipe.only(&[], &[REFERENCE], |recipe| recipe.sample(sample.clone()));
        if self.model.references.most > 0 {
            sample.inputs.extend([REFERENCES, REFERENCE_IDS].map(|port| (port.into(), port.into())));
            recipe.only(&[REFERENCE], &[], |recipe| recipe.sample(sample));
        }
    }

    fn pack(&self, size: Size) -> Result<Graph, TypeError> {
        let (rows, columns) = self.transformer.grid(size);
        let mut b = Builder::new(PACK);
        let latents = b.input(LATENTS, &[1, self.transformer.channels, rows, columns])?;
        let tokens = b.tokens(LATENTS, latents)?;
        b.graph.add_output(TOKENS, tokens);
        let down = b.iota("rows", &[1, rows, columns, 1], 1, 0)?;
        let across = b.iota("columns", &[1, rows, columns, 1], 2, 0)?;
        let places = b.op("grid", Op::Concat { axis: 3 }, &[down, across])?;
        let places = b.reshape(PLACES, places, &[1, rows * columns, 2])?;
        b.graph.add_output(PLACES, places);
        Ok(b.graph)
    }
}
