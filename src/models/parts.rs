//! Gathers each part's config and tensors from the model, from the option `weights`, and from the options
//! that replace parts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use diffc_ir::Graph;
use diffc_runtime::internal::recipe::TokenizerKind;

use super::families::{self, FAMILIES, is_text_encoder};
use super::given::{self, Given, Reading, Surroundings};
use super::networks::conditional::controlnet;
use super::networks::patches::TRANSFORMER;
use super::networks::unet2d::UNET;
use super::networks::{Network, clip, language, t5};
use super::tensors::Tensors;
use super::tokenizer::{self, Vocabulary};
use crate::source::{CLASS_KEY, Checkpoint, Config};
use crate::{Failure, Result};

/// What the files say of one part. It has a config, tensors, or both.
#[derive(Default)]
pub(crate) struct Found {
    /// `None` for a graph's stage.
    pub(crate) network: Option<&'static Network>,
    pub(crate) config: Option<Config>,
    /// Whether the config was read off the tensors.
    pub(crate) is_inferred: bool,
    /// The tensors of the model's own file, which may be a listing.
    pub(crate) tensors: Option<Rc<Tensors>>,
    /// The tensors of the option `weights`.
    pub(crate) values: Option<Rc<Tensors>>,
    /// Whether it keeps its own values, whatever the option `weights` is.
    pub(crate) is_replacement: bool,
    /// Graphs in the text form that take the places of its stages.
    pub(crate) graphs: Vec<Graph>,
    /// By the names of their stages, what those graphs read in place of the part's tensors.
    pub(crate) graph_values: BTreeMap<String, Found>,
    /// The scheduler config that a replacement came with.
    pub(crate) scheduler: Option<Config>,
}

impl Found {
    /// A part that a config describes, with its tensors in a file of its own.
    fn described(config: Config, file: Option<&Rc<Checkpoint>>) -> Result<Self> {
        let network = Network::of(&config, &families::networks_of(families::all_parts()))?;
        let tensors = file.map(|file| Tensors::of(file, network)).transpose()?;
        Ok(Self {
            network: Some(network),
            config: Some(config),
            tensors: tensors.map(Rc::new),
            ..Self::default()
        })
    }

    /// The tensors that the values come from, or else the listing.
    pub(crate) fn values_or_listing(&self) -> Option<&Rc<Tensors>> {
        self.values.as_ref().or(self.tensors.as_ref())
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Rc<Tensors>> {
        self.tensors.iter().chain(&self.values)
    }

    /// A file in which the part was not recognised. It is still compared with the part's stages, so that a
    /// message names what is missing.
    fn expected_in(&self, key: &str, file: &Rc<Checkpoint>) -> Result<Rc<Tensors>> {
        Ok(Rc::new(match self.network {
            // A search for a text encoder could find the file's other one.
            Some(network) if !is_text_encoder(key) => Tensors::of(file, network)?,
            _ => Tensors::as_named(file, None),
        }))
    }
}

/// The files of the option `weights`, for graphs in the text form.
#[derive(Default)]
pub(super) struct GraphWeights {
    file: Option<Rc<Checkpoint>>,
    part_files: BTreeMap<&'static str, Rc<Checkpoint>>,
}

impl GraphWeights {
    pub(super) fn of(weights: Given) -> Self {
        let part_files = weights.part_files.into_iter().map(|(key, file)| (key, Rc::new(file))).collect();
        Self { file: weights.file.map(Rc::new), part_files }
    }

    /// Of a pipeline's folder, a graph reads the part that its stage is named after.
    pub(super) fn for_graph(&self, graph: &Graph) -> Result<Found> {
        let of_part = self.part_files.iter().rfind(|(key, _)| graph.stage().starts_with(*key));
        let file = self.file.as_ref().or(of_part.map(|(_, file)| file));
        let values = file.map(|file| families::graph::tensors_for(graph, file)).transpose()?;
        Ok(Found { values: values.map(Rc::new), ..Found::default() })
    }
}

pub(crate) struct Parts {
    /// By the parts' keys.
    pub(crate) found: BTreeMap<&'static str, Found>,
    pub(crate) vocabularies: BTreeMap<&'static str, Vocabulary>,
    pub(crate) scheduler: Option<Config>,
    /// The settings of `model_index.json` that may change a picture.
    pub(crate) pipeline: Option<Config>,
    pub(crate) surroundings: Surroundings,
    /// The model's file, where it is a single one.
    pub(super) file: Option<Rc<Checkpoint>>,
    pub(super) notes: Vec<String>,
}

impl Parts {
    pub(super) fn of(given: Given) -> Result<Self> {
        let Given { description, file, mut part_files, vocabularies, notes, .. } = given;
        let mut parts = Self {
            found: BTreeMap::new(),
            vocabularies,
            scheduler: description.scheduler,
            pipeline: description.pipeline,
            surroundings: description.surroundings,
            file: file.map(Rc::new),
            notes,
        };
        for (key, config) in description.parts {
            let file = part_files.remove(key).map(Rc::new);
            parts.found.insert(key, Found::described(config, file.as_ref())?);
        }
        if let Some(file) = parts.file.clone() {
            parts.add_single_file(&file)?;
        }
        if let Some(config) = description.lone_config {
            parts.add_lone_config(config)?;
        }
        if let Some(file) = parts.file.as_ref().filter(|_| !parts.text_encoders().is_empty())
            && let Some(vocabulary) = tokenizer::carried_by(file)?
            && let Some(key) = parts.text_encoders().into_iter().find(|key| parts.suits(key, &vocabulary))
        {
            parts.vocabularies.insert(key, vocabulary);
        }
        Ok(parts)
    }

    fn add_single_file(&mut self, file: &Rc<Checkpoint>) -> Result<()> {
        for (key, tensors) in families::recognise(file)? {
            let network = tensors.network;
            let described = self.found.remove(key).filter(|found| found.network == network);
            let config = described.and_then(|found| found.config);
            self.found
                .insert(key, Found { network, config, tensors: Some(Rc::new(tensors)), ..Found::default() });
        }
        // A file with a description of its own must hold every part of it.
        for (key, found) in &mut self.found {
            if found.tensors.is_none() {
                found.tensors = Some(found.expected_in(key, file)?);
            }
        }
        Ok(())
    }

    /// Takes in a config that no pipeline or description has named.
    fn add_lone_config(&mut self, config: Config) -> Result<()> {
        let (key, network) = part_described_by(&config)?;
        let is_that_part =
            |found_key: &&str| *found_key == key || is_text_encoder(found_key) && is_text_encoder(key);
        if self.found.len() <= 1 && self.found.keys().all(is_that_part) {
            self.found = [(key, Found::described(config, self.file.as_ref())?)].into();
        } else if let Some(found) = self.found.get_mut(key)
            && found.network == Some(network)
        {
            found.config = Some(config);
        }
        // Any other config is of a part that the file lacks, and only happens to lie beside it.
        Ok(())
    }

    fn text_encoders(&self) -> Vec<&'static str> {
        self.found.keys().copied().filter(|key| is_text_encoder(key)).collect()
    }

    /// Whether a tokenizer is of the kind that a text encoder needs.
    fn suits(&self, key: &str, vocabulary: &Vocabulary) -> bool {
        self.found[key].network == Some(reader_of(vocabulary.kind).0)
    }

    /// Removes a part, and its tokenizer. With `any_encoder`, a model's only text encoder serves for any other.
    fn take(&mut self, key: &str, any_encoder: bool) -> Option<(Found, Option<Vocabulary>)> {
        let key = match self.text_encoders()[..] {
            [only] if any_encoder && is_text_encoder(key) => only,
            _ => key,
        };
        Some((self.found.remove(key)?, self.vocabularies.remove(key)))
    }

    /// Takes values, and whatever settings are still lacking, from the option `weights`.
    pub(super) fn add_weights(&mut self, mut given: Given) -> Result<()> {
        if self.found.values().all(|found| found.config.is_some()) {
            given.description.lone_config = None;
        }
        let mut weights = Self::of(given)?;
        let has_one_encoder = self.text_encoders().len() == 1;
        for (&key, found) in &mut self.found {
            if let Some((theirs, vocabulary)) = weights.take(key, has_one_encoder)
                && theirs.network == found.network
            {
                found.config = found.config.take().or(theirs.config);
                found.values = theirs.tensors;
                weights.vocabularies.extend(vocabulary.map(|vocabulary| (key, vocabulary)));
            }
            if let (None, Some(file)) = (&found.values, &weights.file) {
                found.values = Some(found.expected_in(key, file)?);
            }
        }
        weights.vocabularies.append(&mut self.vocabularies);
        self.vocabularies = weights.vocabularies;
        self.scheduler = self.scheduler.take().or(weights.scheduler);
        self.pipeline = self.pipeline.take().or(weights.pipeline);
        self.surroundings.is_latent |= weights.surroundings.is_latent;
        Ok(())
    }

    /// Takes a part from another model, in place of any that this one has.
    pub(super) fn replace(&mut self, key: &'static str, path: &Path, reading: Reading) -> Result<()> {
        let given = given::open_part(path, key, reading)?;
        if let Some(file) = &given.file
            && FAMILIES.iter().any(|family| family.denoiser == Some(key))
        {
            given::refuse_foreign(file)?;
        }
        let mut other = Self::of(given)?;
        let Some((found, vocabulary)) = other.take(key, true) else {
            let message = format!("{path:?} has no {key}; give the option `{key}` a model that has one");
            return Err(Failure::options(message).with_setting(key).with_part(key));
        };
        self.found.insert(key, Found { is_replacement: true, scheduler: other.scheduler, ..found });
        self.vocabularies.extend(vocabulary.map(|vocabulary| (key, vocabulary)));
        Ok(())
    }

    /// Adds a network that is no part of the model's family, such as a ControlNet. The option that names it is its key
    /// without a number.
    pub(super) fn add_on(
        &mut self,
        key: &'static str,
        path: &Path,
        network: &'static Network,
        reading: Reading,
    ) -> Result<()> {
        let Given { description, file, .. } = given::open_add_on(path, reading)?;
        let file = file.map(Rc::new);
        let is_its = |config: &Config| {
            let class = config.peek(CLASS_KEY, String::new()).unwrap_or_default();
            network.classes.contains(&class.as_str())
        };
        // Any other config only happens to lie beside the file.
        let config = description.lone_config.filter(is_its);
        let tensors = file.as_ref().map(|file| Tensors::find(file, network)).transpose()?.flatten();
        if let Some(file) = file.as_ref().filter(|_| *network == controlnet::NETWORK) {
            controlnet::refuse_other_kinds(file)?;
        }
        if tensors.is_none() && (config.is_none() || file.is_some()) {
            let option = key.split('_').next().unwrap_or(key);
            let what = if *network == controlnet::NETWORK { "a ControlNet" } else { "a tiny autoencoder" };
            let message =
                format!("{path:?} is not {what}; give the option `{option}` the file or the folder of one");
            return Err(Failure::options(message).with_setting(option));
        }
        let tensors = tensors.map(Rc::new);
        self.found.insert(
            key,
            Found { network: Some(network), config, tensors, is_replacement: true, ..Found::default() },
        );
        Ok(())
    }

    /// Gives a part graphs to run in place of its own stages. They read the part's tensors.
    pub(super) fn add_graphs(&mut self, option: &'static str, graphs: Vec<Graph>) -> Result<()> {
        let key = if option == UNET && self.found.contains_key(TRANSFORMER) { TRANSFORMER } else { option };
        let Some(found) = self.found.get_mut(key) else {
            let message = format!(
                "a graph takes the place of a model's own `{key}`, and this model has none; give a whole model, or its description"
            );
            return Err(Failure::options(message).with_setting(option));
        };
        found.graphs = graphs;
        Ok(())
    }

    /// Gives the values of the option `weights` to the graphs alone, since the other parts have their own.
    pub(super) fn add_weights_to_graphs(&mut self, weights: &GraphWeights) -> Result<()> {
        for found in self.found.values_mut() {
            found.is_replacement = true;
            for graph in &found.graphs {
                found.graph_values.insert(graph.stage().into(), weights.for_graph(graph)?);
            }
        }
        Ok(())
    }

    /// Gives each tokenizer to the next text encoder of its kind.
    pub(super) fn replace_tokenizers(&mut self, paths: &[PathBuf], reading: Reading) -> Result<()> {
        let mut encoders = self.text_encoders();
        for path in paths {
            let mut vocabulary = tokenizer::open(path, reading.downloads)?;
            let Some(place) = encoders.iter().position(|key| self.suits(key, &vocabulary)) else {
                let (_, kind, encoder) = reader_of(vocabulary.kind);
                let message = format!(
                    "the tokenizer {path:?} is {kind}, but the model has no {encoder} left to take it; give the option \
                     `tokenizer` one that suits its text encoder, and the option `text_encoder` if it has none"
                );
                return Err(Failure::options(message).with_setting("tokenizer"));
            };
            if vocabulary.update_to_qwen3() {
                self.notes
                    .push("the tokenizer is an earlier Qwen's, and is given Qwen3's added tokens".into());
            }
            self.vocabularies.insert(encoders.remove(place), vocabulary);
        }
        Ok(())
    }

    /// The config of a part. If the part has none, `infer` reads one off its tensors, and
    /// lists what it had to assume.
    pub(crate) fn config(
        &mut self,
        key: &str,
        assumptions: &mut Vec<String>,
        infer: impl FnOnce(&Tensors, &mut Vec<String>) -> Result<Config>,
    ) -> Result<&mut Config> {
        let label = if self.found.len() > 1 { format!("{key}: ") } else { String::new() };
        let lacking =
            || Failure::model(format!("the model has no `{key}`, which its family needs")).with_part(key);
        let found = self.found.get_mut(key).ok_or_else(lacking)?;
        if let (None, Some(tensors)) = (&found.config, &found.tensors) {
            let mut assumed = Vec::new();
            found.config = Some(infer(tensors, &mut assumed).map_err(|failure| failure.with_part(key))?);
            found.is_inferred = true;
            assumptions.extend(assumed.into_iter().map(|assumption| format!("{label}{assumption}")));
        }
        found.config.as_mut().ok_or_else(lacking)
    }

    /// Says how to change the settings that were inferred. A family calls it once it has read every config.
    pub(crate) fn note_inferred(&self, assumptions: &mut Vec<String>) {
        if self.found.values().any(|found| found.is_inferred) {
            assumptions.push(
                "no config says otherwise; to change the settings above, put a config.json beside the file, or edit the \
                 description that the option `write_description` writes"
                    .into(),
            );
        }
    }
}

/// The network that reads a kind of tokenizer's ids, whose kind that is, and what a message calls the network.
fn reader_of(kind: TokenizerKind) -> (&'static Network, &'static str, &'static str) {
    match kind {
        TokenizerKind::WordBpe => (&clip::NETWORK, "CLIP's", "CLIP"),
        TokenizerKind::ByteBpe => (&language::NETWORK, "Qwen's", "language model"),
        TokenizerKind::Unigram => (&t5::NETWORK, "T5's", "T5"),
    }
}

/// The key and the network of the part that a config on its own describes.
fn part_described_by(config: &Config) -> Result<(&'static str, &'static Network)> {
    let network = Network::of(config, &families::networks_of(families::all_parts()))?;
    let classes: Vec<String> = config.peek::<Option<_>>("architectures", None)?.unwrap_or_default();
    let mut candidates: Vec<_> = families::all_parts().filter(|part| part.network == network).collect();
    candidates.sort_by_key(|part| (!classes.iter().any(|class| part.lone_class == Some(class)), part.key));
    Ok((candidates[0].key, network))
}
