//! Gathers each part's config and tensors from `MODEL`, `--weights` and the options that replace parts.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::family;
use super::tensors::Tensors;
use crate::Options;
use crate::error::{Error, Result};
use crate::source::{self, Checkpoint, Config, Description, Family, Part, Source, Vocabulary};

/// What the files say of one part. It has a config, its own tensors, or both.
pub(super) struct Found {
    /// `None` for a graph.
    pub(super) family: Option<Family>,
    pub(super) config: Option<Config>,
    /// Whether the config was read off the part's own tensors.
    pub(super) is_inferred: bool,
    pub(super) own: Option<Rc<Tensors>>,
    /// The tensors of `--weights`.
    pub(super) given: Option<Rc<Tensors>>,
    pub(super) is_replacement: bool,
    /// The scheduler config that a replacement came with.
    pub(super) scheduler: Option<Config>,
}

impl Found {
    pub(super) fn new(family: Option<Family>, config: Option<Config>, own: Option<Tensors>) -> Self {
        Self {
            family,
            config,
            is_inferred: false,
            own: own.map(Rc::new),
            given: None,
            is_replacement: false,
            scheduler: None,
        }
    }

    /// The tensors that values come from, else the listing.
    pub(super) fn tensors(&self) -> Option<&Rc<Tensors>> {
        self.given.as_ref().or(self.own.as_ref())
    }
}

pub(super) struct Parts {
    pub(super) found: BTreeMap<Part, Found>,
    pub(super) vocabularies: BTreeMap<Part, Vocabulary>,
    pub(super) scheduler: Option<Config>,
    pub(super) pipeline: Option<Config>,
    pub(super) is_latent: bool,
    pub(super) is_first_encoder: bool,
    /// The source's file, where it is one.
    pub(super) file: Option<Rc<Checkpoint>>,
    pub(super) notes: Vec<String>,
}

impl Parts {
    pub(super) fn of(source: Source) -> Result<Self> {
        let Source { description, checkpoint, mut files, vocabularies, notes, .. } = source;
        let (file, mut found) = (checkpoint.map(Rc::new), BTreeMap::<Part, Found>::new());
        let described = |config: Config, file: Option<&Rc<Checkpoint>>| {
            let family = Some(Family::of(&config)?);
            Ok::<_, Error>(Found::new(
                family,
                Some(config),
                file.map(|file| Tensors::new(file, family)).transpose()?,
            ))
        };
        for (part, config) in description.parts {
            found.insert(part, described(config, files.remove(&part).map(Rc::new).as_ref())?);
        }
        for (part, family, tensors) in file.as_ref().map(family::recognise).transpose()?.unwrap_or_default() {
            let config =
                found.remove(&part).filter(|own| own.family == Some(family)).and_then(|own| own.config);
            found.insert(part, Found::new(Some(family), config, Some(tensors)));
        }
        // A file with a description of its own must hold every part of it.
        for (part, own) in found.iter_mut().filter(|(_, own)| own.own.is_none()) {
            let tensors =
                file.as_ref().map(|file| Tensors::new(file, own.family.filter(|_| !part.is_text())));
            own.own = tensors.transpose()?.map(Rc::new);
        }
        // A config of a part that the file lacks only happens to lie beside it.
        if let Some(config) = description.model {
            let (part, family) = (Part::of(&config)?, Family::of(&config)?);
            let is_alone =
                found.len() == 1 && found.keys().all(|own| *own == part || own.is_text() && part.is_text());
            if found.is_empty() || is_alone {
                found = [(part, described(config, file.as_ref())?)].into();
            } else if let Some(own) = found.get_mut(&part).filter(|own| own.family == Some(family)) {
                own.config = Some(config);
            }
        }
        let Description { scheduler, pipeline, is_latent, is_first_encoder, .. } = description;
        Ok(Self { found, vocabularies, scheduler, pipeline, is_latent, is_first_encoder, file, notes })
    }

    /// A part, or the only text encoder where a text encoder is asked for alone.
    pub(super) fn take(&mut self, part: Part, is_alone: bool) -> Option<Found> {
        let texts: Vec<Part> = self.found.keys().copied().filter(|own| own.is_text()).collect();
        self.found.remove(&match texts[..] {
            [only] if part.is_text() && is_alone => only,
            _ => part,
        })
    }

    /// Takes values, and whatever settings are still lacking, from `--weights`.
    pub(super) fn add_weights(&mut self, mut source: Source) -> Result<()> {
        if self.found.values().all(|own| own.config.is_some()) {
            source.description.model = None;
        }
        let mut weights = Self::of(source)?;
        let is_alone = self.found.keys().filter(|part| part.is_text()).count() == 1;
        for (&part, own) in &mut self.found {
            let theirs = weights.take(part, is_alone).filter(|theirs| theirs.family == own.family);
            let (config, tensors) = theirs.map_or((None, None), |theirs| (theirs.config, theirs.own));
            own.config = own.config.take().or(config);
            // A file without the part is still compared with it, so that a message names what is missing.
            own.given = match (tensors, &weights.file) {
                (None, Some(file)) => {
                    Some(Rc::new(Tensors::new(file, own.family.filter(|_| !part.is_text()))?))
                }
                (tensors, _) => tensors,
            };
        }
        weights.vocabularies.append(&mut self.vocabularies);
        self.vocabularies = weights.vocabularies;
        self.scheduler = self.scheduler.take().or(weights.scheduler);
        self.pipeline = self.pipeline.take().or(weights.pipeline);
        self.is_latent |= weights.is_latent;
        Ok(())
    }

    /// Follows `--unet`, `--vae` and the text encoders' options.
    pub(super) fn replace(&mut self, options: &Options) -> Result<()> {
        for (part, path) in options.replacements() {
            let source = source::open_part(path, part, options)?;
            source
                .checkpoint
                .iter()
                .filter(|_| part == Part::Unet)
                .try_for_each(Checkpoint::check_is_a_model)?;
            let mut other = Self::of(source)?;
            let found = other.take(part, true).ok_or_else(|| {
                Error::Options(format!(
                    "{path:?} has no {}; give {} a model that has one",
                    part.key(),
                    part.flag()
                ))
            })?;
            self.found.insert(part, Found { is_replacement: true, scheduler: other.scheduler, ..found });
            self.vocabularies.extend(other.vocabularies.remove_entry(&part));
        }
        Ok(())
    }
}
