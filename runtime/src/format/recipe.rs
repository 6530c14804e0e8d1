//! A recipe says how an artifact's stages join into a picture. The compiler writes it, and each runtime
//! interprets it, so neither runtime knows any model.
//!
//! A recipe is a list of actions on named tensors, which are called values. The actions run in order, and
//! that is also the order in which noise is drawn. This one paints with a denoiser of pixels:
//!
//! ```json
//! [
//!   { "do": "noise", "like": { "stage": "net", "port": "y" }, "into": "noise" },
//!   { "do": "start", "noise": "noise", "into": "first" },
//!   { "do": "sample", "stage": "net", "ports": { "state": "x", "time": "t", "prediction": "y" },
//!     "inputs": {}, "state": "first", "preview": { "pixels_per_element": 1 }, "into": "picture" }
//! ]
//! ```
//!
//! The host computes only what these actions name. Any other arithmetic between two networks belongs in a
//! small internal stage, which is compiled like any other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{AddedToken, Offer, Prediction, PromptSyntax};

/// The controls that the runtimes' settings can give.
pub const PROMPT: &str = "prompt";
pub const NEGATIVE: &str = "negative";
pub const GUIDANCE: &str = "guidance";
pub const IMAGE: &str = "image";
pub const MASK: &str = "mask";
pub const STRENGTH: &str = "strength";
pub const REFERENCE: &str = "reference";
pub const CONTROL: &str = "control";
pub const HIRES: &str = "hires";
pub const ADAPTERS: &str = "adapters";

/// The fact that the request's guidance is above 1, in a recipe whose sampling `guides`.
pub const GUIDED: &str = "guided";
/// The fact that the request's strength is 1, which it is wherever the control has no value.
pub const FULL_STRENGTH: &str = "full_strength";
/// The fact that the request's prompts have ComfyUI's syntax.
pub const COMFY: &str = "comfy";

/// The fact that the request has at least so many references.
pub fn has_references(count: usize) -> String {
    format!("{REFERENCE}.{count}")
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    /// The width and height of each picture that it can paint. The first is the default.
    pub sizes: Vec<(u32, u32)>,
    /// What a request may give, by name. Anything else is refused, except for empty text.
    pub controls: BTreeMap<String, Control>,
    pub tokenizers: BTreeMap<String, Tokenizer>,
    /// The syntax of a request that names none. A recipe without it cannot weigh tokens, and takes only plain text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt_syntax: Option<PromptSyntax>,
    /// Absent where no action samples, as in an autoencoder's round trip.
    pub sampling: Option<Sampling>,
    pub actions: Vec<Conditional>,
    /// The value that is the result: [1, 1 to 4 channels, height, width], from −1 to 1.
    pub picture: String,
    /// A recipe with these has no actions. It takes the control `image` at any size, and its one size is a tile's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tiles: Option<Tiles>,
}

/// How a picture goes through a stage a tile at a time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tiles {
    pub stage: String,
    /// The ports of a tile and of its result: [1, 1 to 4 channels, rows, columns], from 0 to 1.
    pub input: String,
    pub output: String,
    /// The port that is 1 where the tile lies outside the picture: [1, 1, rows, columns].
    pub outside: String,
    /// How many times larger the result is, on each side.
    pub scale: u32,
    /// The pixels across and down that a tile does not give, at each edge which is inside the picture.
    pub margin: (u32, u32),
    /// The picture is mirrored until its sides are multiples of this. Those of a tile and the margins are too.
    pub multiple: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Control {
    #[serde(flatten)]
    pub kind: ControlKind,
    /// A request without it is refused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub required: bool,
    /// Another control, without which this one is refused, and has no default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needs: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ControlKind {
    Text {
        /// A default that is not empty counts as given.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        default: String,
    },
    Number {
        default: f64,
        /// The default in place of that, where the named control is given.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        default_with: BTreeMap<String, f64>,
    },
    /// Pixels at the size being painted: grey, grey and alpha, RGB or RGBA, for 1 to 4 channels.
    Picture { channels: usize },
    /// One byte for each pixel at the size being painted. Those of 128 or more are set.
    Mask,
    /// At `most` so many RGB pictures. Each is cropped about its centre until its sides are multiples of `multiple`, and
    /// must then have one of the `sizes`. The first one's size is the default for the picture, if the recipe paints it.
    References { most: usize, multiple: u32, sizes: Vec<(u32, u32)> },
    /// No RGB picture, or one for each of `count` ControlNets, with a scale and a range of steps. It counts as given if
    /// any scale is not 0. The size of the first such hint is the default for the picture, if the recipe paints it.
    Hints { count: usize },
    /// A weight for any of the stages' adapters, by name.
    Adapters { names: Vec<String> },
    /// A second pass. The recipe runs again at another of its sizes, with the enlarged first picture as its `image`.
    Hires,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tokenizer {
    pub kind: TokenizerKind,
    /// The table, in the form that the kind has.
    pub file: String,
    pub sha256: String,
    pub added: Vec<AddedToken>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenizerKind {
    /// Byte-pair encoding of lower-case words with marked ends. The table is little-endian u32: the id of
    /// each byte, the id of each byte at a word's end, and then for each merge, in order of rank, the ids
    /// of its left part, right part and result.
    WordBpe,
    /// Byte-pair encoding as Qwen has it: case is kept, and a word takes the space before it. The table has the same
    /// form, and a byte has the same id at a word's end as elsewhere.
    ByteBpe,
    /// SentencePiece's unigram model, as T5 has it. The table starts with four u32: the number of pieces, the id of
    /// unknown text, and the sizes of the last two of its parts. Those are each piece's score as an f64, the compiled
    /// normaliser, and the pieces' texts with a line end between them.
    Unigram,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sampling {
    pub default_sampler: String,
    pub default_steps: u32,
    /// Whether guidance above 1 takes two predictions, from the stages' `guided` sizes.
    pub guides: bool,
    /// It is added to the request's guidance, for a pipeline that does not count that from 1.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub guidance_offset: f64,
    pub process: Process,
}

fn is_zero(number: &f64) -> bool {
    *number == 0.0
}

impl Sampling {
    /// That of a flow, which has one sampler.
    pub fn by_euler(process: Process, default_steps: u32, guides: bool) -> Self {
        Self { default_sampler: "euler".into(), default_steps, guides, guidance_offset: 0.0, process }
    }
}

/// How the model was taught to get from noise to a picture.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Process {
    /// An edit of N steps takes the last ⌊N · strength⌋.
    Diffusion {
        prediction: Prediction,
        /// ᾱ for each training timestep, before any rescaling to zero terminal SNR.
        alphas_cumprod: Vec<f32>,
        /// By the samplers' names.
        samplers: BTreeMap<String, Offer>,
    },
    /// The state is (1 − σ) · picture + σ · noise, and the prediction is its slope in σ. Step i of N is at
    /// σ = shift · t / (1 + (shift − 1) · t), where t = 1 − i / N, and its time is `training_steps` · σ, or σ itself
    /// with `takes_sigma`. A size that is among the `shifts` has its own shift.
    /// The only sampler is `euler`. An edit leaves out the first ⌊N − N · strength⌋ steps.
    Flow {
        training_steps: u32,
        shift: f64,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        shifts: Vec<Shift>,
        /// With this, t falls evenly from 1 at the first step to this at the last.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        last: Option<f64>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        takes_sigma: bool,
        /// Whether the time counts 1 − σ in place of σ, and the prediction is the slope in that.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_reversed: bool,
    },
}

/// At one size, N steps have the shift exp(`base` + `per_step` · N).
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shift {
    pub size: (u32, u32),
    pub base: f64,
    pub per_step: f64,
}

/// An action, and the requests that it runs for. A fact is [`GUIDED`], [`FULL_STRENGTH`], [`COMFY`],
/// [`has_references`], or the name of a control, which holds if the request gives that control.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Conditional {
    /// All of these facts must hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub when: Vec<String>,
    /// None of these may.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unless: Vec<String>,
    #[serde(flatten)]
    pub action: Action,
}

/// `into` names the value that an action makes. It replaces any earlier value of that name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
pub enum Action {
    /// A text control as ids: [rows, the frame's length]. Without a control, the text is empty.
    Tokenize {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        control: Option<String>,
        tokenizer: String,
        frame: Frame,
        into: String,
    },
    /// The states [rows, tokens, width] of the value `ids`, with the weights that the prompt's syntax gives those
    /// tokens. ComfyUI's syntax also reads `empty`, which is one row of states of the empty text.
    Weigh { of: String, ids: String, empty: String, into: String },
    /// A number control, as a tensor of shape `[1]`.
    Number { control: String, into: String },
    /// A picture control, as [1, channels, height, width] from −1 to 1. Where the mask control `hidden_by` is
    /// set, every channel is 0.
    Pixels {
        control: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        hidden_by: Option<String>,
        into: String,
    },
    /// The reference of this index, as [1, 3, its height, its width] from −1 to 1.
    Reference { index: usize, into: String },
    /// The hint of this index, at the size being painted, as [1, 3, height, width] from −1 to 1.
    Hint { index: usize, into: String },
    /// A mask control, as [1, 1, rows, columns] of 0 and 1, where those are the last two extents of a port.
    /// Each element takes the first of the pixels that it covers.
    Mask { control: String, like: PortOf, into: String },
    /// The next standard normal values of the seed, in a port's shape.
    Noise { like: PortOf, into: String },
    /// Zeros in a value's shape.
    Zeros { like: String, into: String },
    /// Values end to end along an axis.
    Join { parts: Vec<String>, axis: usize, into: String },
    /// A range of one axis.
    Slice { of: String, axis: usize, start: usize, length: usize, into: String },
    /// [rows, tokens, …] as [1, rows · tokens, …].
    Chain { of: String, into: String },
    /// `of / divisor + shift` in f32. Each has one number, or one for each index of axis 1.
    Affine { of: String, divisor: Vec<f32>, shift: Vec<f32>, into: String },
    /// Runs a stage. `inputs` and `outputs` give the value of each port that is used, and a port with preset
    /// values gets those. With `each_row`, the stage runs once for each index of its inputs' axis 0, and the
    /// outputs are joined along that axis.
    Run {
        stage: String,
        inputs: BTreeMap<String, String>,
        outputs: BTreeMap<String, String>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        each_row: bool,
    },
    /// The state that sampling starts from: the noise at the sampler's first deviation, or else the original
    /// with as much of the noise as the first step expects.
    Start {
        noise: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        original: Option<String>,
        into: String,
    },
    /// Takes a state through every step of the sampler.
    Sample(Box<Sample>),
}

/// A port of a stage, at the size being painted and without guidance. An output comes before an input of the
/// same name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortOf {
    pub stage: String,
    pub port: String,
}

/// How a prompt's ids are laid out in a row: `before`, the ids, `after`, and `pad` up to `length`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Frame {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
    pub pad: u32,
    pub length: usize,
    pub overflow: Overflow,
    /// The texts that go before and after the prompt, and are tokenized as one with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<[String; 2]>,
}

/// What becomes of the ids that do not fit in one row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Overflow {
    /// They are dropped.
    Cut,
    /// They go on in further rows. Every such action of one picture gives as many rows as the longest needs.
    /// A prompt of more than `max_tokens` ids is refused.
    Rows { max_tokens: usize },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// The denoiser. Its plans have a sampler. It runs in the first plan for the picture's size that takes the inputs.
    pub stage: String,
    pub ports: SamplerPorts,
    /// The value of each other port. A port with preset values gets those.
    pub inputs: BTreeMap<String, String>,
    /// The first state, in the prediction's shape at batch 1. It may have any number of axes.
    pub state: String,
    /// What follows the state in each item of its port, and is the same at every step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extra: Option<String>,
    /// The three planes of the plan's `edit`, end to end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edit: Option<String>,
    /// For each hint, the optional port that takes its scale at every step. That is 0 outside the hint's range.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scales: Vec<String>,
    pub preview: Preview,
    pub into: String,
}

/// The ports of a denoiser that change at every step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SamplerPorts {
    pub state: String,
    pub time: String,
    pub prediction: String,
}

/// How a step's guess at the final state becomes a rough picture, with one pixel for each element.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preview {
    /// How many of the picture's pixels an element spans, on each side.
    pub pixels_per_element: u32,
    /// Whether the state is [1, elements, channels], and not [1, channels, rows, columns].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub channels_last: bool,
    /// The red, green and blue that each channel adds. A channel without a row adds nothing. With no rows,
    /// the channels are the picture's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub colours: Vec<[f32; 3]>,
    /// A stage that makes a sharp preview instead, where the device has room for it beside the denoiser. Its one input is
    /// the guess, in the state's shape, and its one output is a picture from −1 to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
}
