//! `--like`: the part of a picture's record that says what it was painted from, and the way back from a record to flags.
//!
//! A file is recorded by its path from the picture's folder, and by the start of its SHA-256. A path that would show
//! more than the user's nearby folders is cut to the file's name, since people share their pictures.

use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use diffc_runtime::internal::{Index, hex};
use sha2::{Digest, Sha256};

use super::add_ons::{AddOnFlags, StepRange, with_weight};
use super::flags::CompileFlags;
use super::output;
use super::paint::PictureFlags;
use super::record::Record;
use crate::models::{CONTROLNET_KEYS, Model};
use crate::source::{self, Downloads};
use crate::{Adapter, Failure, Lora, Precision, Prediction, PromptSyntax, Result, Size};

/// As in the short hashes of A1111 and of the sites that share models.
const HASH_DIGITS: usize = 10;
const MOST_FOLDERS_UP: usize = 2;
const IMAGE: &str = "Init image";
const MASK: &str = "Mask";
/// The key of each option that names a part's file, and that part's own key.
const PARTS: [(&str, Option<&str>); 6] = [
    ("Weights", None),
    ("UNet", Some("unet")),
    ("VAE", Some("vae")),
    ("Text encoder", Some("text_encoder")),
    ("Text encoder 2", Some("text_encoder_2")),
    ("Text encoder 3", Some("text_encoder_3")),
];

impl CompileFlags {
    /// In the order of [`PARTS`].
    fn parts(&mut self) -> [&mut Option<PathBuf>; 6] {
        [
            &mut self.weights,
            &mut self.unet,
            &mut self.vae,
            &mut self.text_encoder,
            &mut self.text_encoder_2,
            &mut self.text_encoder_3,
        ]
    }
}

fn folder_of(file: &Path) -> PathBuf {
    let folder = file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    folder.canonicalize().unwrap_or(folder.into())
}

fn hash_key(key: &str) -> String {
    format!("{key} hash")
}

/// What a picture is painted from, as it is gathered.
pub(super) struct Origin {
    pub(super) record: Record,
    /// Where the picture goes.
    folder: PathBuf,
}

impl Origin {
    pub(super) fn new(picture: &Path, flags: &PictureFlags, precision: &str) -> Result<Self> {
        let mut origin = Self { record: Record::default(), folder: folder_of(picture) };
        for (key, path) in [(IMAGE, &flags.image), (MASK, &flags.mask)] {
            // A pipe cannot be read again.
            if let Some(path) = path.as_ref().filter(|path| path.is_file()) {
                origin.add_file(key, path, Some(source::file_digest(path)?));
            }
        }
        for (number, path) in (1..).zip(flags.references.iter().filter(|path| path.is_file())) {
            origin.add_file(&format!("Reference {number}"), path, Some(source::file_digest(path)?));
        }
        for (number, (path, _)) in (1..).zip(&flags.add_ons.controls).filter(|(_, (path, _))| path.is_file())
        {
            origin.add_file(&format!("Control {number}"), path, Some(source::file_digest(path)?));
        }
        origin.record.add("Precision", Some(precision));
        Ok(origin)
    }

    /// An artifact has its LoRAs in its weights, so one hash of its manifests' hashes stands for everything.
    pub(super) fn add_artifact(&mut self, index: &Index) {
        let packs: Option<String> = index.stages.iter().map(|stage| stage.pack_sha256.as_deref()).collect();
        self.add_hash("Artifact", packs.map(|packs| hex(&Sha256::digest(packs))));
    }

    pub(super) fn add_model(&mut self, path: &Path, model: &Model, flags: &CompileFlags) -> Result<()> {
        self.record.add_text("Model", &path.file_name().unwrap_or_default().to_string_lossy());
        self.add_hash("Model", model.digest(None)?);
        for ((key, part), path) in PARTS.into_iter().zip(flags.clone().parts()) {
            if let Some(path) = path {
                self.add_file(key, path, model.digest(part)?);
            }
        }
        for (number, Lora { path, weight }) in (1..).zip(&flags.loras) {
            self.add_file(&format!("LoRA {number}"), path, Some(lora_digest(path)?));
            self.record.add(&format!("LoRA {number} weight"), Some(weight));
        }
        for (number, Adapter { name, path }) in (1..).zip(&flags.adapters) {
            self.add_file(&format!("Adapter {number}"), path, Some(lora_digest(path)?));
            self.record.add_text(&format!("Adapter {number} name"), name);
        }
        for ((number, path), part) in (1..).zip(&flags.controlnets).zip(CONTROLNET_KEYS) {
            self.add_file(&format!("ControlNet {number}"), path, model.digest(Some(part))?);
        }
        for (number, path) in (1..).zip(&flags.embeddings) {
            self.add_file(&format!("Embedding {number}"), path, Some(plain_digest(path)?));
        }
        for (number, path) in (1..).zip(&flags.tokenizers) {
            self.add_file(&format!("Tokenizer {number}"), path, None);
        }

        let record = &mut self.record;
        record.add("Clip skip", flags.clip_skip);
        record.add("Prediction", flags.prediction.map(Prediction::name));
        record.add("Random weights", flags.random_weights);
        record.add("EMA", (flags.ema || flags.no_ema).then_some(flags.ema));
        record.add("Max tokens", flags.max_tokens);
        record.add("Signed int8", flags.int8_bytes);
        record.add("Timestep divisor", flags.timestep_divisor);
        Ok(())
    }

    fn add_hash(&mut self, key: &str, digest: Option<String>) {
        self.record.add(&hash_key(key), digest.as_ref().map(|digest| &digest[..HASH_DIGITS]));
    }

    fn add_file(&mut self, key: &str, path: &Path, digest: Option<String>) {
        let name = Path::new(path.file_name().unwrap_or_default());
        let is_near = |relative: &PathBuf| {
            let ups = relative.components().filter(|part| *part == Component::ParentDir).count();
            // A folder that both are in must be deeper than those that hold users' homes.
            let shared = self.folder.components().count().saturating_sub(ups);
            relative.is_relative() && ups <= MOST_FOLDERS_UP && (ups == 0 && shared > 1 || shared > 2)
        };
        // What is not here is on the hub.
        let recorded = match path.exists() {
            true => pathdiff::diff_paths(folder_of(path).join(name), &self.folder)
                .filter(is_near)
                .unwrap_or(name.into()),
            false => path.into(),
        };
        self.record.add_text(key, &recorded.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/"));
        self.add_hash(key, digest);
    }
}

const DOWNLOADS: Downloads = Downloads { shows_progress: true, prefers_half: false };

fn lora_digest(path: &Path) -> Result<String> {
    source::file_digest(&source::lora::locate(path, DOWNLOADS)?)
}

fn plain_digest(path: &Path) -> Result<String> {
    source::file_digest(&source::local_file(path, DOWNLOADS)?)
}

/// The record of the picture that `--like` names.
pub(super) struct Likeness {
    path: PathBuf,
    record: Record,
    /// Where the files that it names are looked for.
    folders: [PathBuf; 3],
}

impl Likeness {
    pub(super) fn read(path: &Path, model: &Path) -> Result<Self> {
        let folders = [folder_of(path), PathBuf::new(), folder_of(model)];
        Ok(Self { path: path.into(), record: super::picture_file::record(path)?, folders })
    }

    /// Only diffc records a precision.
    fn is_foreign(&self) -> bool {
        self.record.get("Precision").is_none()
    }

    /// Gives a flag the recorded value, unless it has one.
    fn fill_with<T>(&self, flag: &mut Option<T>, key: &str, parse: impl Fn(&str) -> Option<T>) -> Result<()> {
        let Some(text) = self.record.get(key).filter(|_| flag.is_none()) else { return Ok(()) };
        *flag = parse(&text);
        if flag.is_some() {
            return Ok(());
        }
        let problem = format!("{:?} has {text:?} for its {key}, which diffc does not know", self.path);
        if !self.is_foreign() {
            return Err(Failure::options(format!("{problem}; give that setting with its own flag")));
        }
        output::note(&format!("note: {problem}, so it is left out"));
        Ok(())
    }

    fn fill<T: FromStr>(&self, flag: &mut Option<T>, key: &str) -> Result<()> {
        self.fill_with(flag, key, |text| text.parse().ok())
    }

    /// The file under a key, if there is one. Where `digest` can tell, it has the recorded hash.
    fn find(
        &self,
        key: &str,
        flag: &str,
        digest: Option<fn(&Path) -> Result<String>>,
    ) -> Result<Option<PathBuf>> {
        let Some(recorded) = self.record.get(key).map(PathBuf::from) else { return Ok(None) };
        let name = Path::new(recorded.file_name().unwrap_or_default());
        let places = self.folders.iter().flat_map(|folder| [folder.join(&recorded), folder.join(name)]);
        let mut candidates: Vec<PathBuf> = places.filter(|place| place.exists()).collect();
        if candidates.is_empty() && source::is_on_hub(&recorded) {
            candidates.push(recorded.clone());
        }

        let hash = self.record.get(&hash_key(key)).unwrap_or_default();
        for candidate in &candidates {
            if digest.map(|digest| digest(candidate)).transpose()?.is_none_or(|own| own.starts_with(&hash)) {
                return Ok(Some(candidate.clone()));
            }
        }
        let problem = match candidates.first() {
            Some(other) => format!("but {other:?} has another hash than its {hash:?}"),
            None => "which is not beside the picture or the model, or in this folder".into(),
        };
        Err(Failure::options(format!(
            "{:?} was painted with {recorded:?}, {problem}; give {flag} the file",
            self.path
        )))
    }

    /// Gives a flag that may repeat the files under a key and 1, 2 and so on, unless it has any.
    fn fill_list(
        &self,
        paths: &mut Vec<PathBuf>,
        key: &str,
        flag: &str,
        digest: Option<fn(&Path) -> Result<String>>,
    ) -> Result<()> {
        if paths.is_empty() {
            while let Some(path) = self.find(&format!("{key} {}", paths.len() + 1), flag, digest)? {
                paths.push(path);
            }
        }
        Ok(())
    }

    /// Fills in the flags of a picture that are not given.
    pub(super) fn fill_picture(&self, picture: &mut PictureFlags, sizes: &mut Vec<Size>) -> Result<()> {
        let settings = &mut picture.settings;
        settings.prompt = settings.prompt.take().or(self.record.prompt.clone());
        settings.negative = settings.negative.take().or(self.record.negative.clone());
        self.fill(&mut settings.steps, "Steps")?;
        self.fill(&mut settings.sampler, "Sampler")?;
        self.fill(&mut settings.spacing, "Spacing")?;
        self.fill(&mut settings.sigmas, "Schedule type")?;
        self.fill(&mut settings.guidance, "CFG scale")?;
        self.fill(&mut settings.prompt_syntax, "Prompt syntax")?;
        self.fill(&mut picture.seed, "Seed")?;
        let mut size = sizes.pop();
        self.fill(&mut size, "Tile")?;
        self.fill(&mut size, "Size")?;
        sizes.extend(size);

        if self.is_foreign() {
            output::note("note: another tool painted that picture, and its seed gives other noise here");
            settings.prompt_syntax.get_or_insert(PromptSyntax::A1111);
            return Ok(());
        }
        for (flag, key, name) in [(&mut picture.image, IMAGE, "--image"), (&mut picture.mask, MASK, "--mask")]
        {
            if flag.is_none() {
                *flag = self.find(key, name, Some(plain_digest))?;
            }
        }
        self.fill_list(&mut picture.references, "Reference", "--reference", Some(plain_digest))?;
        self.fill(&mut picture.strength, "Denoising strength")?;
        self.fill_add_ons(&mut picture.add_ons)
    }

    /// Any `--control` replaces all the recorded hints, and any `--with` all the recorded adapters.
    fn fill_add_ons(&self, flags: &mut AddOnFlags) -> Result<()> {
        if flags.controls.is_empty() {
            let has_own_ranges = !flags.ranges.is_empty();
            let mut paths = Vec::new();
            self.fill_list(&mut paths, "Control", "--control", Some(plain_digest))?;
            for (number, path) in (1..).zip(paths) {
                let (mut scale, mut range) = (None, None::<StepRange>);
                self.fill(&mut scale, &format!("Control {number} scale"))?;
                self.fill(&mut range, &format!("Control {number} range"))?;
                flags.controls.push((path, scale.unwrap_or(1.0)));
                flags.ranges.extend(range.filter(|_| !has_own_ranges));
            }
        }
        let chosen = &mut flags.adapters.chosen;
        if chosen.is_empty() {
            let recorded = (1..).map_while(|number| self.record.get(&format!("With {number}")));
            chosen.extend(recorded.filter_map(|text| with_weight(&text).ok()));
        }
        self.fill(&mut flags.hires, "Hires resize")?;
        self.fill(&mut flags.hires_strength, "Hires strength")?;
        self.fill(&mut flags.hires_steps, "Hires steps")
    }

    /// Fills in the flags of a compile that are not given. Any `--lora` replaces all the recorded ones, and so does
    /// any `--embedding`.
    pub(super) fn fill_compile(&self, flags: &mut CompileFlags) -> Result<()> {
        self.fill(&mut flags.clip_skip, "Clip skip")?;
        if self.is_foreign() {
            return Ok(());
        }
        let has_values = flags.weights.is_some() || flags.random_weights.is_some();
        if !has_values {
            self.fill(&mut flags.random_weights, "Random weights")?;
        }
        for ((key, part), flag) in PARTS.into_iter().zip(flags.parts()) {
            if flag.is_none() && (part.is_some() || !has_values) {
                *flag =
                    self.find(key, &format!("--{}", part.unwrap_or("weights").replace('_', "-")), None)?;
            }
        }
        if flags.loras.is_empty() {
            let key = |loras: &[Lora]| format!("LoRA {}", loras.len() + 1);
            while let Some(path) = self.find(&key(&flags.loras), "--lora", Some(lora_digest))? {
                let mut weight = None;
                self.fill(&mut weight, &format!("{} weight", key(&flags.loras)))?;
                flags.loras.push(Lora::new(path, weight.unwrap_or(1.0)));
            }
        }
        if flags.adapters.is_empty() {
            let mut paths = Vec::new();
            self.fill_list(&mut paths, "Adapter", "--adapter", Some(lora_digest))?;
            for (number, path) in (1..).zip(paths) {
                let name = self.record.get(&format!("Adapter {number} name")).unwrap_or_default();
                flags.adapters.push(Adapter::new(name, path));
            }
        }
        self.fill_list(&mut flags.controlnets, "ControlNet", "--controlnet", None)?;
        self.fill_list(&mut flags.embeddings, "Embedding", "--embedding", Some(plain_digest))?;
        self.fill_list(&mut flags.tokenizers, "Tokenizer", "--tokenizer", None)?;

        self.fill_with(&mut flags.precision, "Precision", |text| {
            Precision::ALL.into_iter().find(|own| own.name() == text)
        })?;
        self.fill_with(&mut flags.prediction, "Prediction", |text| {
            Prediction::ALL.into_iter().find(|own| own.name() == text)
        })?;
        let mut ema = (flags.ema || flags.no_ema).then_some(flags.ema);
        self.fill(&mut ema, "EMA")?;
        (flags.ema, flags.no_ema) = (ema == Some(true), ema == Some(false));
        self.fill(&mut flags.max_tokens, "Max tokens")?;
        self.fill(&mut flags.int8_bytes, "Signed int8")?;
        let is_divisor = |divisor: &u32| (159..=160).contains(divisor);
        self.fill_with(&mut flags.timestep_divisor, "Timestep divisor", |text| {
            text.parse().ok().filter(is_divisor)
        })
    }

    /// Says where the new picture's weights are not known to be the old one's.
    pub(super) fn note_differences(&self, origin: &Record) {
        let keys = PARTS.iter().map(|(key, _)| *key).chain(["Model", "Artifact"]).map(str::to_owned);
        for key in keys.chain((1..=CONTROLNET_KEYS.len()).map(|number| format!("ControlNet {number}"))) {
            let key = &key;
            if let Some((then, now)) = self.record.get(&hash_key(key)).zip(origin.get(&hash_key(key)))
                && then != now
            {
                output::note(&format!(
                    "note: {:?} was painted with another {key}: its hash was {then:?}, and is {now:?}",
                    self.path
                ));
            }
        }
        if origin.get("Model").is_none() && self.record.get("Model").is_some() {
            output::note(
                "note: an artifact has its own weights, LoRAs and clip skip, so the picture's are not applied",
            );
        }
    }
}
