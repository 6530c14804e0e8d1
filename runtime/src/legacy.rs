//! Format 1, and its translation into format 2.
//!
//! Format 1 had no recipe. Its runtime knew Stable Diffusion's stages and ports by name, and the index held
//! only a few settings. [`upgrade`] writes down what that runtime did as a recipe, when the artifact is
//! opened, so that there is one way of painting. No other module of the runtime names a stage or a port.
//!
//! For example, `"latents": { "scale": [0.18215], "shift": [0], "inpaints": false }` becomes an `affine`
//! action and a run of `vae_decoder` after sampling, and the actions of image to image before it.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::format::recipe::{
    self, Action, Conditional, Control, ControlKind, FULL_STRENGTH, Frame, GUIDED, IMAGE, MASK, NEGATIVE,
    Overflow, PROMPT, PortOf, Preview, Process, Recipe, STRENGTH, Sample, SamplerPorts, TokenizerKind,
};
use crate::format::{self, ARTIFACT_VERSION, AddedToken, MAX_SIDE, Offer, Prediction, Stage, StageSize};

/// A tokenizer's table. It lies in the folder of the text encoder that it serves.
pub const TOKENIZER_FILE: &str = "tokenizer.bin";

/// The stage that sampling runs, and its ports.
const DENOISER: &str = "unet";
const SAMPLE: &str = "sample";
const TIMESTEP: &str = "timestep";
const PREDICTION: &str = "out_sample";
const CONTEXT: &str = "encoder_hidden_states";
/// An input of a denoiser that has learnt guidance, and so needs no second prediction.
const GUIDANCE: &str = "guidance_scale";

/// A text encoder's ports. The denoiser takes the pooled one under the same name.
const INPUT_IDS: &str = "input_ids";
const HIDDEN_STATES: &str = "hidden_states";
const POOLED: &str = "text_embeds";

/// An autoencoder's stages, and the ports that join them.
const ENCODER: &str = "vae_encoder";
const DECODER: &str = "vae_decoder";
const LATENT_PARAMETERS: &str = "latent_parameters";
const LATENT_SAMPLE: &str = "latent_sample";
const POSTERIOR_NOISE: &str = "noise";
const LATENTS: &str = "latents";

/// SDXL and its refiner have this encoder, and no other model of format 1 does.
const SDXL_ENCODER: &str = "text_encoder_2";

/// The red, green and blue that each latent channel adds to a preview. They are linear fits to the published
/// autoencoders, and the figures are ComfyUI's.
const SD_COLOURS: [[f32; 3]; 4] =
    [[0.3512, 0.2297, 0.3227], [0.325, 0.4974, 0.235], [-0.2829, 0.1762, 0.2721], [-0.212, -0.2616, -0.7177]];
const SDXL_COLOURS: [[f32; 3]; 4] = [
    [0.3651, 0.4232, 0.4341],
    [-0.2533, -0.0042, 0.1068],
    [0.1076, 0.1111, -0.0362],
    [-0.3165, -0.2492, -0.2188],
];

/// This is diffusers' strength for image to image. With a mask it is 1.
const DEFAULT_STRENGTH: f64 = 0.8;

/// No latent has this many channels. The bound keeps a damaged shape from making a huge recipe.
const MOST_CHANNELS: usize = 4096;

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Index {
    /// The fields that both formats have. The recipe is absent, and no size is marked as guided.
    #[serde(flatten)]
    shared: format::Index,
    /// It is absent where the stages cannot sample.
    sampling: Option<Sampling>,
}

#[derive(Clone, Debug, Deserialize)]
struct Sampling {
    /// A key of `samplers`.
    default_sampler: String,
    default_steps: u32,
    prediction: Prediction,
    /// ᾱ for each training timestep, before any rescaling to zero terminal SNR.
    alphas_cumprod: Vec<f32>,
    samplers: BTreeMap<String, Offer>,
    /// It is absent for a model that takes no prompt.
    text: Option<Text>,
    /// It is absent for a model that denoises pixels.
    latents: Option<Latents>,
}

#[derive(Clone, Debug, Deserialize)]
struct Text {
    /// Their hidden states are joined along the channels, in this order.
    encoders: Vec<TextEncoder>,
    /// The ids in one run of an encoder, the start and end tokens among them.
    chunk: usize,
    /// The longest prompt, without such tokens.
    max_tokens: usize,
    default_guidance: f32,
    /// Whether an absent negative prompt is zeros, or the empty prompt.
    zero_negative: bool,
}

#[derive(Clone, Debug, Deserialize)]
struct TextEncoder {
    stage: String,
    tokenizer: Tokenizer,
}

/// CLIP's byte-pair encoding, which is [`TokenizerKind::WordBpe`], with the ids that frame a chunk.
#[derive(Clone, Debug, Deserialize)]
struct Tokenizer {
    file: String,
    sha256: String,
    start: u32,
    end: u32,
    pad: u32,
    added: Vec<AddedToken>,
}

impl From<&Tokenizer> for recipe::Tokenizer {
    fn from(tokenizer: &Tokenizer) -> Self {
        Self {
            kind: TokenizerKind::WordBpe,
            file: tokenizer.file.clone(),
            sha256: tokenizer.sha256.clone(),
            added: tokenizer.added.clone(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
struct Latents {
    /// The decoder takes `latent / scale + shift`. Each has one number, or one for each channel.
    scale: Vec<f32>,
    shift: Vec<f32>,
    /// Whether the denoiser's sample goes on with a mask, and the latents of the masked picture.
    inpaints: bool,
}

/// The index of format 2 that paints what this one painted.
///
/// It cannot fail, since the stages of a damaged index may still run. Such an index gets a recipe that the
/// interpreter refuses.
pub(crate) fn upgrade(old: Index) -> format::Index {
    let mut index = old.shared;
    index.version = ARTIFACT_VERSION;
    for stage in &mut index.stages {
        if stage.name == DENOISER {
            mark_guided_sizes(stage);
        }
    }

    let is_autoencoder = index.stages.iter().all(|stage| stage.name == ENCODER || stage.name == DECODER);
    let outcome = match (old.sampling, &index.cannot_paint) {
        (Some(sampling), _) => sampled(&index.stages, sampling),
        (None, _) if is_autoencoder => round_trip(&index.stages),
        (None, Some(why)) => Err(without_flags(why)),
        (None, None) => Err(format!(
            "that needs a `{DENOISER}` stage from a sample of 1 to 4 channels and a timestep to a prediction \
             of the same shape"
        )),
    };
    index.cannot_paint = outcome.as_ref().err().cloned();
    index.recipe = outcome.ok();
    index
}

/// Format 1 listed each size of a guided denoiser twice, and the second has a batch of 2.
fn mark_guided_sizes(denoiser: &mut Stage) {
    let mut earlier = std::collections::BTreeSet::new();
    for size in &mut denoiser.sizes {
        let is_repeated = !earlier.insert(size.picture);
        size.guided = is_repeated && size.input(SAMPLE).is_some_and(|port| port.shape.first() == Some(&2));
    }
}

/// Format 1 stored messages that name the command's flags. This spells them as the runtime's messages do.
fn without_flags(message: &str) -> String {
    let mut words = Vec::new();
    for word in message.split(' ') {
        match word.strip_prefix("--") {
            Some(rest) if rest.starts_with(|c: char| c.is_ascii_lowercase()) => {
                let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '-').unwrap_or(rest.len());
                words.push(format!("option `{}`{}", rest[..end].replace('-', "_"), &rest[end..]));
            }
            _ => words.push(word.to_owned()),
        }
    }
    words.join(" ")
}

fn find<'a>(stages: &'a [Stage], name: &str) -> Option<&'a Stage> {
    stages.iter().find(|stage| stage.name == name)
}

fn first_size<'a>(stages: &'a [Stage], name: &str) -> Option<&'a StageSize> {
    find(stages, name)?.sizes.first()
}

/// A picture through an autoencoder and back: the decoding of its posterior's mean.
fn round_trip(stages: &[Stage]) -> Result<Recipe, String> {
    let lacks = |name| format!("it has no `{name}` stage, which a round trip of the option `image` needs");
    let encoder = find(stages, ENCODER).ok_or_else(|| lacks(ENCODER))?;
    let decoder = find(stages, DECODER).ok_or_else(|| lacks(DECODER))?;

    let not_a_picture =
        || "a round trip needs an autoencoder that takes and gives 1 to 4 channels".to_owned();
    let mut draft = Draft::default();
    let mut picture_channels = 0;
    let mut latent_channels = 0;
    for size in &encoder.sizes {
        const LONGEST: usize = MAX_SIDE as usize;
        let taken = size.input(SAMPLE).ok_or_else(not_a_picture)?;
        let [1, channels @ 1..=4, height @ 1..=LONGEST, width @ 1..=LONGEST] = taken.shape[..] else {
            return Err(not_a_picture());
        };
        let parameters = size.output(LATENT_PARAMETERS).ok_or_else(not_a_picture)?;
        let [1, parameter_channels, rows, columns] = parameters.shape[..] else {
            return Err(not_a_picture());
        };
        picture_channels = channels;
        latent_channels = parameter_channels / 2;

        let mean = [1, latent_channels, rows, columns];
        let takes_mean = |size: &&StageSize| size.input(LATENT_SAMPLE).is_some_and(|port| port.shape == mean);
        let Some(decoding) = decoder.sizes.iter().find(takes_mean) else {
            return Err(format!("`{DECODER}` does not take the shape {mean:?} that `{ENCODER}` gives"));
        };
        if !decoding.output(SAMPLE).is_some_and(|port| matches!(port.shape[..], [1, 1..=4, _, _])) {
            return Err(not_a_picture());
        }
        draft.sizes.push((width as u32, height as u32));
    }

    draft.control(IMAGE, ControlKind::Picture { channels: picture_channels }).required = true;
    draft.add(Action::Pixels { control: IMAGE.into(), hidden_by: None, into: "image".into() });
    draft.add(run(ENCODER, &[(SAMPLE, "image")], &[(LATENT_PARAMETERS, "parameters")]));
    let of = "parameters".into();
    draft.add(Action::Slice { of, axis: 1, start: 0, length: latent_channels, into: "mean".into() });
    draft.add(run(DECODER, &[(LATENT_SAMPLE, "mean")], &[(SAMPLE, "picture")]));
    Ok(draft.finish(None, "picture"))
}

/// Stable Diffusion, or a denoiser of pixels.
fn sampled(stages: &[Stage], sampling: Sampling) -> Result<Recipe, String> {
    let Some(denoiser) = find(stages, DENOISER) else { return Err(format!("it has no `{DENOISER}` stage")) };
    let mut draft = Draft::default();
    for size in denoiser.sizes.iter().filter(|size| !size.guided) {
        draft.sizes.extend(size.picture);
    }
    let size = denoiser.sizes.first();
    let has_input = |name: &str| size.is_some_and(|size| size.input(name).is_some());
    let state_shape = size.and_then(|size| size.output(PREDICTION)).map_or(&[][..], |port| &port.shape);

    let mut sample = Sample {
        scales: Vec::new(),
        stage: DENOISER.into(),
        ports: SamplerPorts { state: SAMPLE.into(), time: TIMESTEP.into(), prediction: PREDICTION.into() },
        inputs: BTreeMap::new(),
        state: "first".into(),
        extra: None,
        edit: None,
        preview: Preview { stage: None, pixels_per_element: 1, channels_last: false, colours: Vec::new() },
        into: "last".into(),
    };
    if let Some(text) = &sampling.text {
        let has_pooled = encode_prompts(&mut draft, stages, text, has_input(POOLED));
        sample.inputs.insert(CONTEXT.into(), "prompt.context".into());
        if has_pooled {
            sample.inputs.insert(POOLED.into(), "prompt.pooled".into());
        }
        if has_input(GUIDANCE) {
            draft.add(Action::Number { control: recipe::GUIDANCE.into(), into: "guidance".into() });
            sample.inputs.insert(GUIDANCE.into(), "guidance".into());
        }
    }

    let mut picture = "last";
    if let Some(latents) = &sampling.latents {
        if let (Some(&(width, _)), Some(&columns @ 1..)) = (draft.sizes.first(), state_shape.last()) {
            sample.preview.pixels_per_element = (width as usize / columns) as u32;
        }
        let mut encoders = sampling.text.iter().flat_map(|text| &text.encoders);
        let is_sdxl = encoders.any(|encoder| encoder.stage == SDXL_ENCODER);
        sample.preview.colours = if is_sdxl { SDXL_COLOURS.into() } else { SD_COLOURS.into() };

        let channels = state_shape.get(1).map_or(0, |&channels| channels.min(MOST_CHANNELS));
        match (find(stages, ENCODER), latents.inpaints) {
            (Some(_), true) => sample_inpainting(&mut draft, sample),
            (Some(_), false) => sample_with_edits(&mut draft, sample, channels),
            (None, true) => return Err(format!("it has no `{ENCODER}` stage, which inpainting needs")),
            (None, false) => sample_from_noise(&mut draft, sample),
        }
        draft.add(Action::Affine {
            of: "last".into(),
            divisor: latents.scale.clone(),
            shift: latents.shift.clone(),
            into: "latents".into(),
        });
        draft.add(run(DECODER, &[(LATENT_SAMPLE, "latents")], &[(SAMPLE, "picture")]));
        picture = "picture";
    } else {
        sample_from_noise(&mut draft, sample);
    }

    let mut samplers = sampling.samplers;
    for offer in samplers.values_mut() {
        if let Offer::Refusal(why) = offer {
            *why = without_flags(why);
        }
    }
    let upgraded = recipe::Sampling {
        default_sampler: sampling.default_sampler,
        default_steps: sampling.default_steps,
        guides: sampling.text.is_some() && !has_input(GUIDANCE),
        guidance_offset: 0.0,
        process: Process::Diffusion {
            prediction: sampling.prediction,
            alphas_cumprod: sampling.alphas_cumprod,
            samplers,
        },
    };
    Ok(draft.finish(Some(upgraded), picture))
}

/// Makes `prompt.context` and, if it returns true, `prompt.pooled`. Under guidance, the negative prompt's
/// come first in their batch.
///
/// A long prompt is encoded in chunks, each between its own start and end token, and their states are joined.
/// The first chunk of the last encoder that pools gives the pooled state.
fn encode_prompts(draft: &mut Draft, stages: &[Stage], text: &Text, takes_pooled: bool) -> bool {
    draft.control(PROMPT, ControlKind::Text { default: String::new() });
    draft.control(NEGATIVE, ControlKind::Text { default: String::new() });
    let guidance =
        ControlKind::Number { default: text.default_guidance.into(), default_with: BTreeMap::new() };
    draft.control(recipe::GUIDANCE, guidance);

    let encodes_negative: &[&str] = if text.zero_negative { &[GUIDED, NEGATIVE] } else { &[GUIDED] };
    let prompts = [(NEGATIVE, encodes_negative), (PROMPT, &[][..])];
    let mut has_pooled = false;
    for TextEncoder { stage, tokenizer } in &text.encoders {
        draft.tokenizers.insert(stage.clone(), tokenizer.into());
        let pools =
            takes_pooled && first_size(stages, stage).is_some_and(|size| size.output(POOLED).is_some());
        has_pooled |= pools;
        for (control, facts) in prompts {
            let frame = Frame {
                template: None,
                before: vec![tokenizer.start],
                after: vec![tokenizer.end],
                pad: tokenizer.pad,
                length: text.chunk,
                overflow: Overflow::Rows { max_tokens: text.max_tokens },
            };
            let tokenize = Action::Tokenize {
                control: Some(control.into()),
                tokenizer: stage.clone(),
                frame,
                into: "ids".into(),
            };
            draft.add_if(facts, &[], tokenize);

            let mut outputs = names(&[(HIDDEN_STATES, "states")]);
            if pools {
                outputs.insert(POOLED.into(), "pooled".into());
            }
            let inputs = names(&[(INPUT_IDS, "ids")]);
            draft.add_if(facts, &[], Action::Run { stage: stage.clone(), inputs, outputs, each_row: true });
            draft.add_if(
                facts,
                &[],
                Action::Chain { of: "states".into(), into: format!("{control}.{stage}") },
            );
            if pools {
                let into = format!("{control}.pooled");
                draft.add_if(
                    facts,
                    &[],
                    Action::Slice { of: "pooled".into(), axis: 0, start: 0, length: 1, into },
                );
            }
        }
    }
    for (control, facts) in prompts {
        let parts = text.encoders.iter().map(|encoder| format!("{control}.{}", encoder.stage)).collect();
        draft.add_if(facts, &[], Action::Join { parts, axis: 2, into: format!("{control}.context") });
    }

    let kinds: &[&str] = if has_pooled { &["context", "pooled"] } else { &["context"] };
    for kind in kinds {
        let positive = format!("{PROMPT}.{kind}");
        let negative = format!("{NEGATIVE}.{kind}");
        if text.zero_negative {
            draft.add_if(
                &[GUIDED],
                &[NEGATIVE],
                Action::Zeros { like: positive.clone(), into: negative.clone() },
            );
        }
        draft.add_if(&[GUIDED], &[], join(&[&negative, &positive], 0, &positive));
    }
    has_pooled
}

fn sample_from_noise(draft: &mut Draft, sample: Sample) {
    draft.add(noise("noise"));
    draft.add(start(None));
    draft.add(Action::Sample(sample.into()));
}

/// Text to image, image to image, and inpainting that blends the original back after each step.
///
/// Noise is drawn in the order of diffusers' pipelines: the picture's posterior sample, the first noise, and
/// then the masked picture's posterior sample.
fn sample_with_edits(draft: &mut Draft, sample: Sample, channels: usize) {
    add_edit_controls(draft, false);
    for action in encode_image(None, "original") {
        draft.add_if(&[IMAGE], &[], action);
    }
    draft.add(noise("noise"));
    draft.add_if(&[], &[IMAGE], start(None));
    draft.add_if(&[IMAGE], &[], start(Some("original")));
    draft.add_if(&[MASK, FULL_STRENGTH], &[], start(None));
    draft.add_if(&[], &[MASK], Action::Sample(sample.clone().into()));

    let blending = [
        // diffusers encodes the masked picture for these models too. Only its draw has any effect.
        noise("unused"),
        mask("mask"),
        Action::Affine { of: "mask".into(), divisor: vec![-1.0], shift: vec![1.0], into: "kept".into() },
        join(&vec!["kept"; channels], 1, "kept"),
        join(&["kept", "original", "noise"], 0, "edit"),
        Action::Sample(Sample { edit: Some("edit".into()), ..sample }.into()),
    ];
    for action in blending {
        draft.add_if(&[MASK], &[], action);
    }
}

/// Inpainting with a denoiser that also takes the mask and the latents of the masked picture.
fn sample_inpainting(draft: &mut Draft, sample: Sample) {
    add_edit_controls(draft, true);
    for action in encode_image(None, "original") {
        draft.add_if(&[], &[FULL_STRENGTH], action);
    }
    draft.add(noise("noise"));
    draft.add_if(&[FULL_STRENGTH], &[], start(None));
    draft.add_if(&[], &[FULL_STRENGTH], start(Some("original")));
    draft.add(mask("mask"));
    for action in encode_image(Some(MASK), "masked") {
        draft.add(action);
    }
    draft.add(join(&["mask", "masked"], 1, "extra"));
    draft.add(Action::Sample(Sample { extra: Some("extra".into()), ..sample }.into()));
}

fn add_edit_controls(draft: &mut Draft, are_required: bool) {
    draft.control(IMAGE, ControlKind::Picture { channels: 3 }).required = are_required;
    let mask = draft.control(MASK, ControlKind::Mask);
    mask.required = are_required;
    mask.needs = Some(IMAGE.into());
    let strength =
        ControlKind::Number { default: DEFAULT_STRENGTH, default_with: [(MASK.into(), 1.0)].into() };
    draft.control(STRENGTH, strength).needs = Some(IMAGE.into());
}

/// The actions that draw a sample of the image's posterior.
fn encode_image(hidden_by: Option<&str>, into: &str) -> [Action; 3] {
    [
        Action::Pixels { control: IMAGE.into(), hidden_by: hidden_by.map(Into::into), into: "image".into() },
        noise("posterior_noise"),
        run(ENCODER, &[(SAMPLE, "image"), (POSTERIOR_NOISE, "posterior_noise")], &[(LATENTS, into)]),
    ]
}

fn state_port() -> PortOf {
    PortOf { stage: DENOISER.into(), port: PREDICTION.into() }
}

fn noise(into: &str) -> Action {
    Action::Noise { like: state_port(), into: into.into() }
}

fn mask(into: &str) -> Action {
    Action::Mask { control: MASK.into(), like: state_port(), into: into.into() }
}

fn start(original: Option<&str>) -> Action {
    Action::Start { noise: "noise".into(), original: original.map(Into::into), into: "first".into() }
}

fn join(parts: &[&str], axis: usize, into: &str) -> Action {
    Action::Join { parts: strings(parts), axis, into: into.into() }
}

fn run(stage: &str, inputs: &[(&str, &str)], outputs: &[(&str, &str)]) -> Action {
    Action::Run { stage: stage.into(), inputs: names(inputs), outputs: names(outputs), each_row: false }
}

fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.into()).collect()
}

fn names(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(port, value)| (port.into(), value.into())).collect()
}

/// A recipe that is being written.
#[derive(Default)]
struct Draft {
    sizes: Vec<(u32, u32)>,
    controls: BTreeMap<String, Control>,
    tokenizers: BTreeMap<String, recipe::Tokenizer>,
    actions: Vec<Conditional>,
}

impl Draft {
    fn control(&mut self, name: &str, kind: ControlKind) -> &mut Control {
        self.controls.entry(name.into()).or_insert(Control { kind, required: false, needs: None })
    }

    fn add(&mut self, action: Action) {
        self.add_if(&[], &[], action);
    }

    fn add_if(&mut self, when: &[&str], unless: &[&str], action: Action) {
        self.actions.push(Conditional { when: strings(when), unless: strings(unless), action });
    }

    fn finish(self, sampling: Option<recipe::Sampling>, picture: &str) -> Recipe {
        let Self { sizes, controls, tokenizers, actions } = self;
        Recipe {
            tiles: None,
            sizes,
            controls,
            tokenizers,
            prompt_syntax: None,
            sampling,
            actions,
            picture: picture.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn upgraded(sampling: Value, cannot_paint: Value) -> format::Index {
        let size = json!({
            "picture": [16, 16], "inputs": [], "outputs": [{ "name": "out_sample", "shape": [1, 4, 2, 2] }],
            "variants": [],
        });
        let stage = json!({ "name": "unet", "tensors": 0, "parameters": 0, "inferred": 0, "pack": "", "sizes": [size] });
        let index = json!({
            "format": "diffc-artifact", "version": 1, "compiler": "", "architecture": "", "target": "",
            "precision": "", "assumptions": [], "unused": [], "stages": [stage], "sampling": sampling,
            "cannot_paint": cannot_paint,
        });
        upgrade(serde_json::from_value(index).unwrap())
    }

    #[test]
    fn the_refiner_gets_sdxls_colours() {
        let tokenizer = json!({ "file": "", "sha256": "", "start": 0, "end": 1, "pad": 1, "added": [] });
        for (encoder, colours) in [("text_encoder", SD_COLOURS), ("text_encoder_2", SDXL_COLOURS)] {
            let sampling = json!({
                "default_sampler": "euler", "default_steps": 20, "prediction": "epsilon", "alphas_cumprod": [],
                "samplers": {}, "latents": { "scale": [1], "shift": [0], "inpaints": false },
                "text": {
                    "encoders": [{ "stage": encoder, "tokenizer": tokenizer }], "chunk": 77, "max_tokens": 75,
                    "default_guidance": 7.5, "zero_negative": false,
                },
            });
            let recipe = upgraded(sampling, Value::Null).recipe.unwrap();
            let preview = recipe.actions.into_iter().find_map(|entry| match entry.action {
                Action::Sample(sample) => Some(sample.preview),
                _ => None,
            });
            let preview = preview.unwrap();
            assert_eq!((preview.pixels_per_element, &preview.colours[..]), (8, &colours[..]));
        }
    }

    #[test]
    fn stored_messages_lose_their_flags() {
        let index =
            upgraded(Value::Null, json!("supply one with --text-encoder-2; and --stage left out `unet`"));
        let expected = "supply one with option `text_encoder_2`; and option `stage` left out `unet`";
        assert_eq!(index.cannot_paint.as_deref(), Some(expected));
    }
}
