//! Reads an artifact's files. Nothing here needs a device.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::format::recipe::Tokenizer;
use crate::format::{
    ARTIFACT_FORMAT, ARTIFACT_VERSION, Bundle, INDEX_FILE, Index, MAX_SIDE, Manifest, PACK_SCHEMA,
    PACK_VERSION, Plan, Shard, Stage, Variant, hex, text_sha256,
};
use crate::{Error, Files, legacy};

/// An artifact's files and its index.
pub struct Artifact {
    pub(crate) files: Files,
    /// The contents of `artifact.json`.
    pub index: Index,
}

/// The fields that every version of the index has.
#[derive(Deserialize)]
struct Header {
    format: String,
    version: u32,
}

impl Artifact {
    /// Whether diffc wrote the folder, in any version of the format.
    pub fn is_at(root: &Path) -> bool {
        let Ok(bytes) = Files::in_folder(root).read(INDEX_FILE) else { return false };
        serde_json::from_slice::<Header>(&bytes).is_ok_and(|header| header.format == ARTIFACT_FORMAT)
    }

    /// Reads the index in a folder.
    pub fn open(root: &Path) -> Result<Self, Error> {
        Self::new(Files::in_folder(root))
    }

    /// Reads the index. One of format 1 is translated, so the rest of the runtime knows only format 2.
    pub(crate) fn new(files: Files) -> Result<Self, Error> {
        if files.lacks(INDEX_FILE) {
            return Err(Error::NotAnArtifact(files.root()));
        }
        let path = files.path(INDEX_FILE);
        let bytes = files.read(INDEX_FILE)?;
        let index: Index = match parse::<Header>(&path, &bytes)? {
            Header { format, .. } if format != ARTIFACT_FORMAT => {
                return Err(Error::NotAnArtifact(files.root()));
            }
            Header { version, .. } if version > ARTIFACT_VERSION => {
                return Err(Error::NewerFormat { version });
            }
            Header { version: ARTIFACT_VERSION, .. } => parse(&path, &bytes)?,
            _ => legacy::upgrade(parse(&path, &bytes)?),
        };
        let is_empty =
            |stage: &Stage| stage.sizes.is_empty() || stage.sizes.iter().any(|size| size.variants.is_empty());
        if index.stages.iter().any(is_empty) {
            return Err(Error::damaged(path, "lists a stage without a plan"));
        }
        let pictures = index.stages.iter().flat_map(|stage| &stage.sizes).filter_map(|size| size.picture);
        let painted = index.recipe.iter().flat_map(|recipe| recipe.sizes.iter().copied());
        if pictures.chain(painted).flat_map(<[u32; 2]>::from).any(|side| !(1..=MAX_SIDE).contains(&side)) {
            return Err(Error::damaged(path, "lists a picture of an impossible size"));
        }
        Ok(Self { files, index })
    }

    /// The named stage, which has at least one size, each with at least one variant. Internal stages are
    /// not found.
    pub fn stage(&self, name: &str) -> Result<&Stage, Error> {
        self.index.public_stages().find(|stage| stage.name == name).ok_or_else(|| {
            let names: Vec<&str> = self.index.public_stages().map(|stage| stage.name.as_str()).collect();
            Error::Request(format!("the artifact has no stage {name:?}; it has: {}", names.join(", ")))
        })
    }

    /// A stage's pack manifest.
    pub fn manifest(&self, stage: &Stage) -> Result<Manifest, Error> {
        let path = self.files.path(&stage.pack);
        let bytes = self.files.read(&stage.pack)?;
        let manifest: Manifest = parse(&path, &bytes)?;
        if manifest.schema != PACK_SCHEMA {
            return Err(Error::damaged(path, "is not a diffc pack"));
        }
        if manifest.version > PACK_VERSION {
            return Err(Error::NewerFormat { version: manifest.version });
        }
        check_text(&path, &bytes, stage.pack_sha256.as_deref())?;
        Ok(manifest)
    }

    /// A variant's plan.
    pub fn plan(&self, variant: &Variant) -> Result<Plan, Error> {
        self.checked_json(&variant.plan, variant.plan_sha256.as_deref())
    }

    pub(crate) fn checked_json<T: DeserializeOwned>(
        &self,
        file: &str,
        sha256: Option<&str>,
    ) -> Result<T, Error> {
        let path = self.files.path(file);
        let bytes = self.files.read(file)?;
        let document = parse(&path, &bytes)?;
        check_text(&path, &bytes, sha256)?;
        Ok(document)
    }

    /// The text of some shaders: from their bundles, or where there are none from their own files.
    pub fn shaders(&self, files: &[&str], bundles: &[Bundle]) -> Result<Vec<String>, Error> {
        let mut bundled: HashMap<String, String> = HashMap::new();
        if !files.is_empty() {
            for Bundle { file, sha256 } in bundles {
                bundled.extend(self.checked_json::<HashMap<_, _>>(file, Some(sha256))?);
            }
        }
        let mut sources = Vec::new();
        for &file in files {
            sources.push(match bundled.get(file) {
                Some(source) => source.clone(),
                None => String::from_utf8(self.files.read(file)?)
                    .map_err(|error| Error::unreadable(self.files.path(file), error))?,
            });
        }
        Ok(sources)
    }

    /// Fails if a shader of the plan is not a whole one. naga accepted each when it was compiled, so this
    /// tells a damaged file from one that a driver refuses, in an artifact that has no hashes.
    pub(crate) fn check_shaders(&self, plan: &Plan) -> Result<(), Error> {
        let files: Vec<&str> = plan.pipelines.iter().map(String::as_str).collect();
        for (file, source) in files.iter().zip(self.shaders(&files, &plan.bundles)?) {
            let module = wgpu::naga::front::wgsl::parse_str(&source);
            let is_whole = |module: wgpu::naga::Module| {
                let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
                module.entry_points.len() == 1 && validator.validate(&module).is_ok()
            };
            if !module.is_ok_and(is_whole) {
                return Err(Error::damaged(self.files.path(file), "is not a whole shader"));
            }
        }
        Ok(())
    }

    /// A tokenizer's table, checked against its hash.
    pub fn table(&self, tokenizer: &Tokenizer) -> Result<Vec<u8>, Error> {
        self.checked_bytes(&tokenizer.file, &tokenizer.sha256)
    }

    /// The whole of a small shard of a stage, likewise.
    pub(crate) fn shard(&self, stage: &Stage, shard: &Shard) -> Result<Vec<u8>, Error> {
        let (Some(file), Some(sha256)) = (&shard.file, &shard.sha256) else { return Err(Error::NoWeights) };
        self.checked_bytes(&stage.beside_pack(file), sha256)
    }

    fn checked_bytes(&self, file: &str, sha256: &str) -> Result<Vec<u8>, Error> {
        let bytes = self.files.read(file)?;
        if hex(&Sha256::digest(&bytes)) == sha256 {
            Ok(bytes)
        } else {
            Err(Error::damaged(self.files.path(file), "does not match its SHA-256"))
        }
    }
}

fn parse<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes).map_err(|error| Error::unreadable(path, error))
}

/// Format 1 gives no hash of a text file.
fn check_text(path: &Path, text: &[u8], sha256: Option<&str>) -> Result<(), Error> {
    if sha256.is_some_and(|expected| text_sha256(text) != expected) {
        return Err(Error::damaged(path, "does not match its SHA-256"));
    }
    Ok(())
}
