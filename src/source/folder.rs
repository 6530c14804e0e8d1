//! diffusers' folders: a pipeline with `unet/` and `scheduler/`, or one model's files side by side.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::CLASS_KEY;
use super::family::is_model_config;
use super::reading::note_input;
use super::{
    Checkpoint, Config, Description, Family, Part, Source, Wanted, foreign, open_weights_file, pipeline,
    sharded,
};
use crate::error::{Error, Result};

const PIPELINE_INDEX: &str = "model_index.json";
const VARIANTS: [&str; 2] = ["fp16", "bf16"];
pub(super) const CONFIG: &str = "config.json";
pub(super) const SCHEDULER_CONFIG: &str = "scheduler_config.json";

/// A folder here or on the hub.
pub(super) trait Folder {
    /// The folder as the user gave it.
    fn name(&self) -> String;
    /// Where a file of the folder is on this machine, if the folder has it.
    fn file(&self, name: &str) -> Result<Option<PathBuf>>;
    /// What the files around a config say. A folder on the hub has none: only `file` may read its cache.
    fn around(&self, _config: &Path) -> Result<Description> {
        Ok(Description::default())
    }
}

pub(super) struct Local<'a>(pub(super) &'a Path);

impl Folder for Local<'_> {
    fn name(&self) -> String {
        format!("{:?}", self.0)
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        // A broken link counts as a file, so that reading it names the fault.
        Ok(Some(self.0.join(name)).filter(|path| path.symlink_metadata().is_ok()))
    }

    fn around(&self, config: &Path) -> Result<Description> {
        scheduler_beside(config)
    }
}

/// Reads the small files first, so that a model which diffc refuses outright is not downloaded.
pub(super) fn open(folder: &dyn Folder, wanted: Wanted, replaced: &[Part]) -> Result<Source> {
    let index = folder.file(PIPELINE_INDEX)?.map(|path| Config::read(&path)).transpose()?;
    match index {
        Some(index) if pipeline::is_in(&index) => {
            return pipeline::open(folder, Some(index), wanted, replaced);
        }
        Some(index) if wanted != Wanted::Values => check_pipeline(index)?,
        _ => {}
    }
    let config = first(folder, &["unet/", ""], &[CONFIG])?;
    let mut source = Source::default();
    if let Some((_, path)) = &config {
        source.description = Description { model: Some(Config::read(path)?), ..folder.around(path)? };
    }
    let family = match source.description.model.as_ref().map(Family::of) {
        Some(Err(error)) if wanted != Wanted::Values => return Err(error),
        family => family.and_then(Result::ok),
    };
    let subfolders =
        config.as_ref().map_or(&["unet/", ""][..], |(subfolder, _)| std::slice::from_ref(subfolder));
    if family == Some(Family::ConditionalUnet) && subfolders == ["unet/"] {
        return pipeline::open(folder, None, wanted, replaced);
    }
    if !matches!(family, Some(Family::Autoencoder | Family::TextEncoder)) {
        if let Some((_, path)) = first(folder, &["scheduler/", ""], &[SCHEDULER_CONFIG])? {
            source.description.scheduler = Some(Config::read(&path)?);
        }
        source.is_partial = config.is_none()
            || family != Some(Family::ConditionalUnet) && source.description.scheduler.is_none();
    }
    if config.is_none() || wanted != Wanted::Structure {
        source.checkpoint = Some(weights(folder, subfolders, family == Some(Family::TextEncoder))?);
    }
    Ok(source)
}

/// The weights in the first of the subfolders that has any: full precision before a variant, and
/// safetensors before a pickle. transformers has its own names for them.
pub(super) fn weights(folder: &dyn Folder, subfolders: &[&str], is_text: bool) -> Result<Checkpoint> {
    let stems = if is_text { ["model", "pytorch_model"] } else { ["diffusion_pytorch_model"; 2] };
    let (mut names, plain) = (Vec::new(), format!("{}.safetensors", stems[0]));
    for (stem, end) in stems.into_iter().zip(["safetensors", "bin"]) {
        for variant in [String::new()].into_iter().chain(VARIANTS.map(|variant| format!(".{variant}"))) {
            let (whole, index) =
                (format!("{stem}{variant}.{end}"), format!("{stem}.{end}.index{variant}.json"));
            // Saving in shards leaves an older whole file behind. Each library then takes these in its own order.
            names.extend(if is_text { [whole, index] } else { [index, whole] });
        }
    }
    let (subfolder, path) = first(folder, subfolders, &Vec::from_iter(names.iter().map(String::as_str)))?.ok_or_else(|| {
        Error::Model(format!(
            "{} has no {}{plain}, or its shards, variants or pickle. Give a whole diffusers folder, or name the file itself; a LoRA goes with --lora",
            folder.name(),
            if let [subfolder] = subfolders { subfolder } else { "" },
        ))
    })?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut checkpoint = match name.ends_with(".json") {
        true => sharded::open(&path, |shard| folder.file(&format!("{subfolder}{shard}")))?,
        false => open_weights_file(&path)?,
    };
    if VARIANTS.iter().any(|variant| name.contains(variant)) {
        checkpoint
            .notes
            .push(format!("the weights are those of {subfolder}{name}, since {plain} is not there"));
    }
    Ok(checkpoint)
}

/// Notes as inputs the files of a folder that some run could read, whether or not this one does: other
/// parts, other variants of the weights, and the shards of any index. A picture or an earlier output
/// that lies among them is no input.
pub(super) fn note_inputs(root: &Path) {
    const STARTS: [&str; 6] = [
        "diffusion_pytorch_model.",
        "pytorch_model.",
        "model.",
        "pytorch_lora_weights.",
        "adapter_model.",
        "merges.",
    ];
    const ENDS: [&str; 6] =
        [CONFIG, PIPELINE_INDEX, "vocab.json", "tokenizer.json", "tokens.json", "tokens_map.json"];
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files = Vec::new();
    for entry in entries(root) {
        files.extend(entries(&entry));
        files.push(entry);
    }
    for file in files {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let is_weights_or_table = STARTS.iter().any(|start| name.starts_with(start))
            && [".safetensors", ".bin", ".txt"].iter().any(|end| name.ends_with(end));
        if is_weights_or_table || ENDS.iter().any(|end| name.ends_with(end)) {
            note_input(&file);
        }
        if name.contains(".index.") && name.ends_with(".json") {
            // Reading the index notes it too.
            let shards = Config::read(&file)
                .and_then(|index| index.peek(sharded::MAP_KEY, BTreeMap::<String, String>::new()));
            for shard in shards.unwrap_or_default().values() {
                note_input(&file.with_file_name(shard));
            }
        }
    }
}

/// The main branch's files, where a folder is a model's in the hub's cache. Any other is itself.
pub(super) fn snapshot(folder: &Path) -> PathBuf {
    let commit = super::read_text(&folder.join("refs/main"))
        .ok()
        .filter(|commit| commit.trim().bytes().all(|byte| byte.is_ascii_hexdigit()));
    commit
        .map(|commit| folder.join("snapshots").join(commit.trim()))
        .filter(|files| files.is_dir())
        .unwrap_or_else(|| folder.into())
}

/// The first of the files that exists, and its subfolder. A Git LFS pointer counts only if there is
/// nothing else, since people fetch just one variant.
fn first<'a>(
    folder: &dyn Folder,
    subfolders: &[&'a str],
    names: &[&str],
) -> Result<Option<(&'a str, PathBuf)>> {
    let mut pointer = None;
    for &subfolder in subfolders {
        for name in names {
            if let Some(path) = folder.file(&format!("{subfolder}{name}"))? {
                if !foreign::is_pointer(&super::read_start(&path)?) {
                    return Ok(Some((subfolder, path)));
                }
                pointer.get_or_insert((subfolder, path));
            }
        }
    }
    Ok(pointer)
}

/// A pipeline with any other part, such as a decoder, would have its latents painted as pixels.
fn check_pipeline(mut index: Config) -> Result<()> {
    index.ignore(&["unet", "scheduler"]);
    index.finish()?;
    index.require(CLASS_KEY, &["DDPMPipeline", "DDIMPipeline", "PNDMPipeline"].map(Value::from))
}

/// The configs that lie beside a checkpoint or a listing.
pub(super) fn configs_beside(file: &Path) -> Result<Description> {
    let model = read_if_present(&file.with_file_name(CONFIG))?.filter(is_model_config);
    Ok(Description { model, ..scheduler_beside(file)? })
}

/// The one setting of LDM's YAML config that a checkpoint's shapes cannot tell.
pub(super) fn parameterization_beside(file: &Path) -> Result<Option<String>> {
    let text = Some(file.with_extension("yaml"))
        .filter(|yaml| yaml.is_file())
        .map(|yaml| super::read_text(&yaml))
        .transpose()?;
    let lines =
        || text.iter().flat_map(|text| text.lines()).map(str::trim).filter(|line| !line.starts_with('#'));
    let stated = lines().find_map(|line| line.strip_prefix("parameterization:"));
    // SGM's has none, and names a class such as `VScaling`.
    let value = stated.or_else(|| lines().find_map(|line| Some(line.split_once("denoiser_scaling.")?.1)));
    let word =
        value.and_then(|value| value.split(|c: char| !c.is_alphanumeric()).find(|word| !word.is_empty()));
    Ok(word.map(|word| word.trim_end_matches("Scaling").into()))
}

/// The scheduler config beside a file, or what the pipeline whose subfolder the file is in says.
pub(super) fn scheduler_beside(file: &Path) -> Result<Description> {
    let mut description = Description {
        scheduler: read_if_present(&file.with_file_name(SCHEDULER_CONFIG))?,
        ..Description::default()
    };
    let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
    description.is_first_encoder = file.parent().is_some_and(|folder| {
        folder.ends_with(Part::TextEncoder.key()) && folder.with_file_name(Part::TextEncoder2.key()).is_dir()
    });
    if let Some(unet) = file.parent().filter(|folder| folder.ends_with("unet")) {
        description.is_latent = read_if_present(&unet.with_file_name(PIPELINE_INDEX))?
            .is_some_and(|index| check_pipeline(index).is_err());
        if description.scheduler.is_none() {
            description.scheduler =
                read_if_present(&unet.with_file_name("scheduler").join(SCHEDULER_CONFIG))?;
        }
    }
    Ok(description)
}

fn read_if_present(path: &Path) -> Result<Option<Config>> {
    path.exists().then(|| Config::read(path)).transpose()
}
