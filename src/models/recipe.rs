//! What a family writes its recipe with. `runtime/src/format/recipe.rs` says what each action does.
//!
//! Values have names, and each call adds one action that makes one:
//!
//! ```text
//! let mut recipe = RecipeBuilder::new(sizes);
//! recipe.pixels(IMAGE, None, "image");
//! recipe.run("filter", &[("input", "image")], &[("output", "picture")]);
//! recipe.finish("picture")
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use diffc_runtime::internal::recipe::{
    Action, Conditional, Control, ControlKind, Frame, GUIDANCE, HIRES, IMAGE, MASK, NEGATIVE, PROMPT, PortOf,
    Recipe, STRENGTH, Sample, Sampling, Tiles,
};

use super::Stage;
use super::tokenizer::Vocabulary;
use crate::source::Config;
use crate::{PromptSyntax, Size};

/// The name of a tokenizer's table, in the folder of the stage that it serves.
const TOKENIZER_FILE: &str = "tokenizer.bin";

/// How a model's stages paint, or why they do not.
pub(crate) enum Painting {
    Possible(Box<Method>),
    /// The reason continues "this model cannot paint: ". There is none for stages that are not meant to.
    Impossible(Option<String>),
}

pub(crate) struct Method {
    pub(crate) recipe: Recipe,
    /// The tokenizers' tables, by their paths in the artifact.
    pub(crate) tables: BTreeMap<String, Vec<u8>>,
    /// Small stages without weights that do the arithmetic between the networks.
    pub(crate) glue: Vec<Stage>,
    /// The config that the sampling follows, which the model's description keeps.
    pub(crate) scheduler: Option<Config>,
}

/// What a denoiser works on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sampled {
    Pixels,
    Latents,
}

impl Painting {
    pub(crate) fn impossible(why: impl Into<String>) -> Self {
        Self::Impossible(Some(why.into()))
    }

    pub(crate) fn without_stage(name: &str) -> Self {
        Self::impossible(format!("the option `stage` left out `{name}`"))
    }

    /// A stage that the recipe runs, and that is neither among `stages` nor its own glue.
    pub(super) fn missing_stage(&self, stages: &[Stage]) -> Option<&str> {
        let Self::Possible(method) = self else { return None };
        for Conditional { action, .. } in &method.recipe.actions {
            let name = match action {
                Action::Run { stage, .. } => stage,
                Action::Sample(sample) => &sample.stage,
                _ => continue,
            };
            if !stages.iter().chain(&method.glue).any(|stage| stage.name() == name) {
                return Some(name);
            }
        }
        None
    }
}

pub(crate) struct RecipeBuilder {
    method: Method,
    /// The facts that the actions being added depend on.
    when: Vec<String>,
    unless: Vec<String>,
}

/// A stage's name, and the name of one of its ports.
type Port<'a> = (&'a str, &'a str);
/// Ports' names, each with the name of its value.
type Bindings<'a> = &'a [(&'a str, &'a str)];

impl RecipeBuilder {
    pub(crate) fn new(sizes: Vec<Size>) -> Self {
        let recipe = Recipe {
            sizes: sizes.into_iter().map(|size| (size.width, size.height)).collect(),
            controls: BTreeMap::new(),
            tokenizers: BTreeMap::new(),
            prompt_syntax: None,
            sampling: None,
            actions: Vec::new(),
            picture: String::new(),
            tiles: None,
        };
        let method = Method { recipe, tables: BTreeMap::new(), glue: Vec::new(), scheduler: None };
        Self { method, when: Vec::new(), unless: Vec::new() }
    }

    /// Ends the recipe with the value that is its picture.
    pub(crate) fn finish(mut self, picture: &str) -> Painting {
        self.method.recipe.picture = picture.into();
        Painting::Possible(Box::new(self.method))
    }

    /// Ends a recipe that takes its picture through a stage in tiles, and so has no actions.
    pub(crate) fn tiles(mut self, tiles: Tiles) -> Painting {
        self.method.recipe.tiles = Some(tiles);
        self.finish("")
    }

    /// Says how the recipe samples, and which scheduler config that was read from.
    pub(crate) fn sampling(&mut self, sampling: Sampling, scheduler: Config) {
        self.method.recipe.sampling = Some(sampling);
        self.method.scheduler = Some(scheduler);
    }

    pub(crate) fn control(&mut self, name: &str, control: Control) {
        self.method.recipe.controls.insert(name.into(), control);
    }

    /// Takes a prompt, a negative prompt and guidance, which may have another default with a mask.
    pub(crate) fn text_controls(&mut self, default_guidance: f64, with_mask: f64) {
        let default_with =
            (with_mask != default_guidance).then(|| (MASK.into(), with_mask)).into_iter().collect();
        let guidance = ControlKind::Number { default: default_guidance, default_with };
        let text = || ControlKind::Text { default: String::new() };
        for (name, kind) in [(PROMPT, text()), (NEGATIVE, text()), (GUIDANCE, guidance)] {
            self.control(name, Control { kind, required: false, needs: None });
        }
    }

    /// Takes a picture to start from, a mask and a strength, which is 1 with a mask. With several sizes, that also
    /// allows a second pass.
    pub(crate) fn edit_controls(&mut self, channels: usize, default_strength: f64, required: bool) {
        let strength =
            ControlKind::Number { default: default_strength, default_with: [(MASK.into(), 1.0)].into() };
        self.control(IMAGE, Control { kind: ControlKind::Picture { channels }, required, needs: None });
        self.control(MASK, Control { kind: ControlKind::Mask, required, needs: Some(IMAGE.into()) });
        self.control(STRENGTH, Control { kind: strength, required: false, needs: Some(IMAGE.into()) });
        if !required && self.method.recipe.sizes.len() > 1 {
            self.control(HIRES, Control { kind: ControlKind::Hires, required: false, needs: None });
        }
    }

    /// Packs the tokenizer of a stage, and gives its name in the recipe.
    pub(crate) fn tokenizer(&mut self, stage: &str, vocabulary: &Vocabulary) -> String {
        let file = format!("{stage}/{TOKENIZER_FILE}");
        let (tokenizer, table) = vocabulary.in_artifact(&file);
        self.method.tables.insert(file, table);
        self.method.recipe.tokenizers.insert(stage.into(), tokenizer);
        stage.into()
    }

    /// The actions that `add` adds run only `when` all of some facts hold, and `unless` any of some others does.
    pub(crate) fn only(&mut self, when: &[&str], unless: &[&str], add: impl FnOnce(&mut Self)) {
        let outer_when = self.when.clone();
        let outer_unless = self.unless.clone();
        self.when.extend(when.iter().map(|&fact| fact.into()));
        self.unless.extend(unless.iter().map(|&fact| fact.into()));
        add(self);
        self.when = outer_when;
        self.unless = outer_unless;
    }

    fn add(&mut self, action: Action) {
        let conditional = Conditional { when: self.when.clone(), unless: self.unless.clone(), action };
        self.method.recipe.actions.push(conditional);
    }

    /// With no control, the text is empty.
    pub(crate) fn tokenize(&mut self, control: Option<&str>, tokenizer: &str, frame: Frame, into: &str) {
        self.add(Action::Tokenize {
            control: control.map(Into::into),
            tokenizer: tokenizer.into(),
            frame,
            into: into.into(),
        });
    }

    /// A recipe that weighs takes prompts of any syntax.
    pub(crate) fn weigh(&mut self, of: &str, ids: &str, empty: &str, into: &str) {
        self.method.recipe.prompt_syntax = Some(PromptSyntax::Plain);
        self.add(Action::Weigh { of: of.into(), ids: ids.into(), empty: empty.into(), into: into.into() });
    }

    pub(crate) fn number(&mut self, control: &str, into: &str) {
        self.add(Action::Number { control: control.into(), into: into.into() });
    }

    pub(crate) fn pixels(&mut self, control: &str, hidden_by: Option<&str>, into: &str) {
        self.add(Action::Pixels {
            control: control.into(),
            hidden_by: hidden_by.map(Into::into),
            into: into.into(),
        });
    }

    pub(crate) fn reference(&mut self, index: usize, into: &str) {
        self.add(Action::Reference { index, into: into.into() });
    }

    pub(crate) fn hint(&mut self, index: usize, into: &str) {
        self.add(Action::Hint { index, into: into.into() });
    }

    pub(crate) fn mask(&mut self, control: &str, like: Port<'_>, into: &str) {
        self.add(Action::Mask { control: control.into(), like: port_of(like), into: into.into() });
    }

    pub(crate) fn noise(&mut self, like: Port<'_>, into: &str) {
        self.add(Action::Noise { like: port_of(like), into: into.into() });
    }

    pub(crate) fn zeros(&mut self, like: &str, into: &str) {
        self.add(Action::Zeros { like: like.into(), into: into.into() });
    }

    pub(crate) fn join(&mut self, parts: &[impl AsRef<str>], axis: usize, into: &str) {
        let parts = parts.iter().map(|part| part.as_ref().into()).collect();
        self.add(Action::Join { parts, axis, into: into.into() });
    }

    pub(crate) fn slice(&mut self, of: &str, axis: usize, range: Range<usize>, into: &str) {
        self.add(Action::Slice {
            of: of.into(),
            axis,
            start: range.start,
            length: range.len(),
            into: into.into(),
        });
    }

    pub(crate) fn chain(&mut self, of: &str, into: &str) {
        self.add(Action::Chain { of: of.into(), into: into.into() });
    }

    pub(crate) fn affine(&mut self, of: &str, divisor: &[f32], shift: &[f32], into: &str) {
        self.add(Action::Affine {
            of: of.into(),
            divisor: divisor.into(),
            shift: shift.into(),
            into: into.into(),
        });
    }

    pub(crate) fn run(&mut self, stage: &str, inputs: Bindings<'_>, outputs: Bindings<'_>) {
        self.add(Action::Run {
            stage: stage.into(),
            inputs: map(inputs),
            outputs: map(outputs),
            each_row: false,
        });
    }

    pub(crate) fn run_each_row(&mut self, stage: &str, inputs: Bindings<'_>, outputs: Bindings<'_>) {
        self.add(Action::Run {
            stage: stage.into(),
            inputs: map(inputs),
            outputs: map(outputs),
            each_row: true,
        });
    }

    /// Adds an internal stage to the artifact. The recipe runs it as it runs any other.
    pub(crate) fn glue(&mut self, stage: Stage) {
        self.method.glue.push(Stage { is_internal: true, ..stage });
    }

    pub(crate) fn start(&mut self, noise: &str, original: Option<&str>, into: &str) {
        self.add(Action::Start {
            noise: noise.into(),
            original: original.map(Into::into),
            into: into.into(),
        });
    }

    pub(crate) fn sample(&mut self, sample: Sample) {
        self.add(Action::Sample(Box::new(sample)));
    }
}

fn port_of((stage, port): Port<'_>) -> PortOf {
    PortOf { stage: stage.into(), port: port.into() }
}

fn map(bindings: Bindings<'_>) -> BTreeMap<String, String> {
    bindings.iter().map(|&(port, value)| (port.into(), value.into())).collect()
}
