//! A Stable Diffusion pipeline's folder: a subfolder for each part.

use serde_json::Value;

use super::family::CLASS_KEY;
use super::folder::{self, CONFIG, Folder, SCHEDULER_CONFIG};
use super::{Config, Family, Part, Source, Wanted, tokenizer};
use crate::error::{Error, Result};

const CLASSES: [&str; 8] = [
    "StableDiffusionPipeline",
    "StableDiffusionImg2ImgPipeline",
    "StableDiffusionInpaintPipeline",
    "StableDiffusionXLPipeline",
    "StableDiffusionXLImg2ImgPipeline",
    "StableDiffusionXLInpaintPipeline",
    "LatentConsistencyModelPipeline",
    "LatentConsistencyModelImg2ImgPipeline",
];

/// The checker, the watermark and IP-Adapter's encoder act outside the painting. The UNet's own
/// shapes tell whether it takes an aesthetic score.
const NOT_RUN: [&str; 6] = [
    "safety_checker",
    "requires_safety_checker",
    "feature_extractor",
    "image_encoder",
    "add_watermarker",
    "requires_aesthetics_score",
];

const TOKENIZERS: [(Part, &str); 2] = [(Part::TextEncoder, "tokenizer"), (Part::TextEncoder2, "tokenizer_2")];

/// Whether a `model_index.json` is that of such a pipeline, or of one that diffc must refuse by its class.
pub(super) fn is_in(index: &Config) -> bool {
    Part::ALL.iter().any(|part| part.is_text() && index.has(part.key()))
        || index.peek(CLASS_KEY, String::new()).is_ok_and(|class| CLASSES.contains(&class.as_str()))
}

/// Reads all the small files before any weights. A part that is `replaced` is not read.
pub(super) fn open(
    folder: &dyn Folder,
    index: Option<Config>,
    wanted: Wanted,
    replaced: &[Part],
) -> Result<Source> {
    // An index lists a part that the pipeline lacks as `[null, null]`.
    let listed = |key: &str| {
        index.as_ref().map(|index| index.peek(key, Value::Null).is_ok_and(|entry| entry[1].is_string()))
    };
    let mut source = Source::default();
    if let Some(mut settings) = index.clone() {
        settings.require(CLASS_KEY, &CLASSES.map(Value::from))?;
        for keys in [&NOT_RUN[..], &Part::ALL.map(Part::key), &TOKENIZERS.map(|(_, key)| key), &["scheduler"]]
        {
            settings.ignore(keys);
        }
        source.description.pipeline = Some(settings);
    }
    if listed("safety_checker") == Some(true) {
        source.notes.push("the pipeline's safety checker is not run".into());
    }

    for part in
        Part::ALL.into_iter().filter(|part| !replaced.contains(part) && listed(part.key()) != Some(false))
    {
        match folder.file(&format!("{}/{CONFIG}", part.key()))? {
            Some(path) => drop(source.description.parts.insert(part, part.classify(Config::read(&path)?)?)),
            None => source.is_partial = true,
        }
    }
    if source.description.parts.is_empty() && replaced.is_empty() {
        return Err(Error::Model(format!(
            "{} has none of its pipeline's parts; download it again",
            folder.name()
        )));
    }
    for (part, subfolder) in TOKENIZERS.into_iter().filter(|(_, subfolder)| listed(subfolder) != Some(false))
    {
        match tokenizer::read(folder, subfolder)? {
            Some(vocabulary) => drop(source.vocabularies.insert(part, vocabulary)),
            None => source.is_partial = true,
        }
    }
    source.description.scheduler =
        folder.file(&format!("scheduler/{SCHEDULER_CONFIG}"))?.map(|path| Config::read(&path)).transpose()?;
    source.is_partial |= source.description.scheduler.is_none();

    for (&part, config) in source.description.parts.iter().filter(|_| wanted != Wanted::Structure) {
        let is_text = Family::of(config)? == Family::TextEncoder;
        source.files.insert(part, folder::weights(folder, &[&format!("{}/", part.key())], is_text)?);
    }
    Ok(source)
}
