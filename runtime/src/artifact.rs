//! Reads an artifact's files. Nothing here needs a device.

use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::format::recipe::Tokenizer;
use crate::format::{
    ARTIFACT_FORMAT, ARTIFACT_VERSION, INDEX_FILE, Index, MAX_SIDE, Manifest, PACK_SCHEMA, PACK_VERSION,
    Plan, Stage, Variant, hex,
};
use crate::{Error, legacy};

/// An artifact's folder and its index.
#[derive(Debug)]
pub struct Artifact {
    root: PathBuf,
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
        read_json::<Header>(&root.join(INDEX_FILE)).is_ok_and(|header| header.format == ARTIFACT_FORMAT)
    }

    /// Reads the index. One of format 1 is translated, so the rest of the runtime knows only format 2.
    pub fn open(root: &Path) -> Result<Self, Error> {
        let path = root.join(INDEX_FILE);
        if fs::metadata(&path)
            .is_err_and(|e| matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory))
        {
            return Err(Error::NotAnArtifact(root.into()));
        }
        let index: Index = match read_json::<Header>(&path)? {
            Header { format, .. } if format != ARTIFACT_FORMAT => {
                return Err(Error::NotAnArtifact(root.into()));
            }
            Header { version, .. } if version > ARTIFACT_VERSION => {
                return Err(Error::NewerFormat { version });
            }
            Header { version: ARTIFACT_VERSION, .. } => read_json(&path)?,
            _ => legacy::upgrade(read_json(&path)?),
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
        Ok(Self { root: root.into(), index })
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
        let path = self.path(&stage.pack)?;
        let manifest: Manifest = read_json(&path)?;
        match manifest {
            Manifest { schema, .. } if schema != PACK_SCHEMA => {
                Err(Error::damaged(path, "is not a diffc pack"))
            }
            Manifest { version, .. } if version > PACK_VERSION => Err(Error::NewerFormat { version }),
            _ => Ok(manifest),
        }
    }

    /// A variant's plan.
    pub fn plan(&self, variant: &Variant) -> Result<Plan, Error> {
        read_json(&self.path(&variant.plan)?)
    }

    pub(crate) fn shader(&self, file: &str) -> Result<String, Error> {
        let path = self.path(file)?;
        fs::read_to_string(&path).map_err(|error| Error::unreadable(path, error))
    }

    /// Fails if a shader of the plan is not a whole one. naga accepted each when it was compiled, so this
    /// tells a damaged file from one that a driver refuses.
    pub(crate) fn check_shaders(&self, plan: &Plan) -> Result<(), Error> {
        for file in &plan.pipelines {
            let module = wgpu::naga::front::wgsl::parse_str(&self.shader(file)?);
            let is_whole = |module: wgpu::naga::Module| {
                let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
                module.entry_points.len() == 1 && validator.validate(&module).is_ok()
            };
            if !module.is_ok_and(is_whole) {
                return Err(Error::damaged(self.path(file)?, "is not a whole shader"));
            }
        }
        Ok(())
    }

    /// A tokenizer's table, checked against its hash.
    pub(crate) fn table(&self, tokenizer: &Tokenizer) -> Result<Vec<u8>, Error> {
        let path = self.path(&tokenizer.file)?;
        let bytes = fs::read(&path).map_err(|error| Error::unreadable(&path, error))?;
        if hex(&Sha256::digest(&bytes)) == tokenizer.sha256 {
            Ok(bytes)
        } else {
            Err(Error::damaged(path, "does not match its SHA-256"))
        }
    }

    /// Where a file that the artifact names is. No name reaches outside the folder.
    pub(crate) fn path(&self, file: impl AsRef<Path>) -> Result<PathBuf, Error> {
        let file = file.as_ref();
        if file.components().all(|component| matches!(component, Component::Normal(_))) {
            Ok(self.root.join(file))
        } else {
            Err(Error::damaged(file, "is outside its folder"))
        }
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let bytes = fs::read(path).map_err(|error| Error::unreadable(path, error))?;
    serde_json::from_slice(&bytes).map_err(|error| Error::unreadable(path, error))
}
