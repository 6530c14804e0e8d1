//! diffusers' folders: a pipeline with a subfolder for each part, or one network's files side by side.
//!
//! The small files are read first, so that a model which diffc refuses outright is not downloaded.

use std::path::Path;

use serde_json::Value;

use super::description::{Description, is_config};
use super::{Given, Wanted};
use crate::models::families::{self, FAMILIES, Family, all_parts, networks_of};
use crate::models::networks::{Network, clip};
use crate::models::tokenizer;
use crate::source::folder::{self, CONFIG, Folder, Library, PIPELINE_INDEX};
use crate::source::{CLASS_KEY, Config};
use crate::{Failure, Result};

const SCHEDULER: &str = "scheduler";
const SCHEDULER_CONFIG: &str = "scheduler_config.json";

pub(super) fn open(files: &dyn Folder, wanted: Wanted, skipped: &[&str]) -> Result<Given> {
    if let Some(index) = folder::config(files, PIPELINE_INDEX)? {
        if let Some(family) = family_of_several_parts(&index) {
            return open_pipeline(files, family, Some(index), wanted, skipped);
        }
        if wanted != Wanted::Values {
            check_lone_denoiser(index)?;
        }
    }
    open_network(files, wanted, skipped)
}

/// The family that an index is of, by its class or else by its text encoders. In the second case the class
/// is then refused by name.
fn family_of_several_parts(index: &Config) -> Option<&'static Family> {
    let class = index.peek(CLASS_KEY, String::new()).unwrap_or_default();
    let families = || FAMILIES.iter().copied().rev().filter(|family| family.parts.len() > 1);
    let lists_an_encoder =
        |family: &&Family| family.parts.iter().any(|part| part.tokenizer.is_some() && index.has(part.key));
    let lists_its_denoiser = |family: &&Family| family.denoiser.is_some_and(|key| index.has(key));
    let named = families().find(|family| family.pipelines.contains(&class.as_str()));
    named
        .or(families().filter(lists_an_encoder).find(lists_its_denoiser))
        .or(families().find(lists_an_encoder))
}

/// Fails unless an index is that of a denoiser with only a scheduler. A pipeline with any other part, such as
/// a decoder, would have its latents painted as pixels.
fn check_lone_denoiser(mut index: Config) -> Result<()> {
    let mut classes = Vec::new();
    for family in FAMILIES.iter().filter(|family| family.parts.len() == 1) {
        index.ignore(family.denoiser.as_slice());
        classes.extend(family.pipelines.iter().map(|&class| Value::from(class)));
    }
    index.ignore(&[SCHEDULER]);
    index.finish()?;
    index.require(CLASS_KEY, &classes)
}

fn library_of(network: Option<&Network>) -> Library {
    if network.is_some_and(|network| !network.model_types.is_empty()) {
        Library::Transformers
    } else {
        Library::Diffusers
    }
}

/// Reads a folder whose index names no pipeline of several parts. The network lies at its top, or in a
/// denoiser's subfolder.
fn open_network(files: &dyn Folder, wanted: Wanted, skipped: &[&str]) -> Result<Given> {
    let mut subfolders: Vec<String> = Vec::new();
    for key in FAMILIES.iter().filter_map(|family| family.denoiser) {
        if !subfolders.contains(&format!("{key}/")) {
            subfolders.push(format!("{key}/"));
        }
    }
    subfolders.push(String::new());

    let mut given = Given::default();
    let mut network = None;
    if let Some((subfolder, path)) = folder::first(files, &subfolders, &[CONFIG])? {
        let config = Config::read(&path)?;
        network = match Network::of(&config, &networks_of(all_parts())) {
            Err(failure) if wanted != Wanted::Values => return Err(failure),
            outcome => outcome.ok(),
        };
        // A folder on the hub may only be read through its downloads, so nothing counts as lying around it.
        if files.is_local() {
            given.description = around(&path)?;
        }
        given.description.lone_config = Some(config);
        subfolders = vec![subfolder];
    } else {
        files.note_incomplete();
    }

    // The family whose denoiser the network is, if it is one.
    let family = FAMILIES.iter().find(|family| {
        family.parts.iter().any(|part| Some(part.key) == family.denoiser && Some(part.network) == network)
    });
    let has_other_parts = family.is_some_and(|family| family.parts.len() > 1);
    if let Some(family) = family.filter(|_| has_other_parts && !subfolders[0].is_empty()) {
        return open_pipeline(files, family, None, wanted, skipped);
    }
    if family.is_some() || network.is_none() {
        let places = [format!("{SCHEDULER}/"), String::new()];
        if let Some((_, path)) = folder::first(files, &places, &[SCHEDULER_CONFIG])? {
            given.description.scheduler = Some(Config::read(&path)?);
        }
        if given.description.scheduler.is_none() && !has_other_parts {
            files.note_incomplete();
        }
    }
    // The repository of a language model or a T5 has its tokenizer beside its weights. One that diffc cannot read is missed only by
    // a model that paints, and that then says which it needs.
    let encoders = all_parts().filter(|part| part.tokenizer.is_some() && *part.network != clip::NETWORK);
    if let Some(part) = encoders.filter(|part| Some(part.network) == network).min_by_key(|part| part.key) {
        match tokenizer::read(files, "") {
            Ok(Some(vocabulary)) => given.vocabularies.extend([(part.key, vocabulary)]),
            Ok(None) => files.note_incomplete(),
            Err(_) => {}
        }
    }
    if given.description.lone_config.is_none() || wanted != Wanted::Structure {
        given.file = Some(folder::weights(files, &subfolders, library_of(network))?);
    }
    Ok(given)
}

fn open_pipeline(
    files: &dyn Folder,
    family: &Family,
    index: Option<Config>,
    wanted: Wanted,
    skipped: &[&str],
) -> Result<Given> {
    // An index lists a part that the pipeline lacks as `[null, null]`. Without an index, any part may be there.
    let is_listed = |key: &str| {
        index.as_ref().map(|index| index.peek(key, Value::Null).is_ok_and(|entry| entry[1].is_string()))
    };
    let mut given = Given { lists_controlnet: is_listed("controlnet") == Some(true), ..Given::default() };
    if let Some(index) = index.clone() {
        given.description.pipeline = Some(pipeline_settings(index, family)?);
    }
    if is_listed("safety_checker") == Some(true) {
        given.notes.push("the pipeline's safety checker is not run".into());
    }

    let mut present = Vec::new();
    for part in family.parts {
        if skipped.contains(&part.key) || is_listed(part.key) == Some(false) {
            continue;
        }
        let Some(mut config) = folder::config(files, &format!("{}/{CONFIG}", part.key))? else {
            files.note_incomplete();
            continue;
        };
        Network::of(&config, &[part.network])
            .map_err(|failure| failure.with_part(part.key))?
            .label(&mut config);
        given.description.parts.insert(part.key, config);
        present.push(part);
    }
    if present.is_empty() && skipped.is_empty() {
        return Err(Failure::model(format!(
            "{} has none of its pipeline's parts; download it again",
            files.name()
        )));
    }

    for part in family.parts {
        let Some(subfolder) = part.tokenizer.filter(|subfolder| is_listed(subfolder) != Some(false)) else {
            continue;
        };
        match tokenizer::read(files, subfolder)? {
            Some(vocabulary) => given.vocabularies.extend([(part.key, vocabulary)]),
            None => files.note_incomplete(),
        }
    }
    given.description.scheduler = folder::config(files, &format!("{SCHEDULER}/{SCHEDULER_CONFIG}"))?;
    if given.description.scheduler.is_none() {
        files.note_incomplete();
    }

    if wanted != Wanted::Structure {
        for part in present {
            let file = folder::weights(files, &[format!("{}/", part.key)], library_of(Some(part.network)));
            given.part_files.insert(part.key, file.map_err(|failure| failure.with_part(part.key))?);
        }
    }
    Ok(given)
}

/// An index without its parts and what has no effect. The family accounts for the rest.
fn pipeline_settings(mut index: Config, family: &Family) -> Result<Config> {
    let classes: Vec<Value> = family.pipelines.iter().map(|&class| class.into()).collect();
    index.clone().require(CLASS_KEY, &classes)?;
    index.ignore(family.inert_keys);
    index.ignore(&[SCHEDULER]);
    for part in family.parts {
        index.ignore(&[part.key]);
        index.ignore(part.tokenizer.as_slice());
    }
    Ok(index)
}

/// The configs that lie beside a checkpoint or a listing.
pub(super) fn configs_beside(file: &Path) -> Result<Description> {
    let lone_config = read_if_present(&file.with_file_name(CONFIG))?.filter(is_config);
    Ok(Description { lone_config, ..around(file)? })
}

/// The scheduler config beside a file, and what the pipeline says whose subfolder the file is in.
pub(super) fn around(file: &Path) -> Result<Description> {
    let scheduler = read_if_present(&file.with_file_name(SCHEDULER_CONFIG))?;
    let mut description = Description { scheduler, ..Description::default() };
    let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
    let Some(subfolder) = file.parent() else { return Ok(description) };
    let Some(key) = families::all_keys().into_iter().find(|key| subfolder.ends_with(key)) else {
        return Ok(description);
    };

    if families::is_text_encoder(key) {
        let mut neighbours = families::all_keys();
        neighbours.retain(|&other| {
            other != key && families::is_text_encoder(other) && subfolder.with_file_name(other).is_dir()
        });
        description.surroundings.neighbours = neighbours;
    }
    if FAMILIES.iter().any(|family| family.denoiser == Some(key)) {
        let index = read_if_present(&subfolder.with_file_name(PIPELINE_INDEX))?;
        description.surroundings.is_latent = index.is_some_and(|index| check_lone_denoiser(index).is_err());
        if description.scheduler.is_none() {
            description.scheduler =
                read_if_present(&subfolder.with_file_name(SCHEDULER).join(SCHEDULER_CONFIG))?;
        }
    }
    Ok(description)
}

fn read_if_present(path: &Path) -> Result<Option<Config>> {
    if path.exists() { Config::read(path).map(Some) } else { Ok(None) }
}
