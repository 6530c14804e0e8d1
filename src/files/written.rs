//! Which files of a folder diffc wrote, going by the lists and the marks that it left there.
//!
//! An artifact has a list of its files. The first release wrote none, and a list
//! can be damaged, so the files can also be traced: the index names the plans and the manifests, and
//! those name the shaders and the shards.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use diffc_codegen::web::{self, PAGE_FILE, RUNTIME_FILE};
use diffc_runtime::internal::TOKENIZER_FILE;
use diffc_runtime::internal::{ARTIFACT_FORMAT, Artifact, INDEX_FILE, Manifest, PACK_SCHEMA, Plan, hex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{IoContext, Result};
use crate::source::trellis::{self, MANIFEST_FILE};

pub(crate) const LIST_FILE: &str = "diffc-files.json";
const LIST_FORMAT: &str = "diffc-files";

/// The contents of [`LIST_FILE`].
#[derive(Serialize, Deserialize)]
pub(super) struct List {
    format: String,
    version: u32,
    /// Their paths in the artifact.
    pub(super) files: BTreeSet<String>,
    /// In the cache, the SHA-256 of each file. Shards have none here, since their manifests have theirs.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) sha256: BTreeMap<String, String>,
}

impl List {
    pub(super) fn new() -> Self {
        Self { format: LIST_FORMAT.into(), version: 1, files: BTreeSet::new(), sha256: BTreeMap::new() }
    }

    fn read(folder: &Path) -> Option<Self> {
        read_json::<Self>(&folder.join(LIST_FILE)).filter(|list| list.format == LIST_FORMAT)
    }
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// The files that diffc wrote in a folder.
#[derive(Default)]
pub(crate) struct Written {
    /// Their paths in the folder. They come from files that anyone can edit, so they are only compared
    /// with what a walk of the folder finds, and never followed to delete something.
    pub(super) files: BTreeSet<PathBuf>,
    /// False where damage may hide some of the files.
    pub(super) is_complete: bool,
}

impl Written {
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(PathBuf::as_path)
    }

    /// Whether diffc made a subfolder, for files of its own.
    pub(super) fn has_files_in(&self, subfolder: &Path) -> bool {
        self.files.range(subfolder.to_owned()..).next().is_some_and(|file| file.starts_with(subfolder))
    }

    /// Deletes the files, and the folders that this leaves empty.
    pub(crate) fn remove(&self, folder: &Path) -> Result<()> {
        self.remove_inside(folder, Path::new(""))
    }

    fn remove_inside(&self, root: &Path, subfolder: &Path) -> Result<()> {
        let folder = root.join(subfolder);
        let mut files = Vec::new();
        for entry in folder.read_dir().reading(&folder)? {
            let entry = entry.reading(&folder)?;
            let relative = subfolder.join(entry.file_name());
            if !entry.file_type().reading(&folder)?.is_dir() {
                files.push(relative);
            } else if self.has_files_in(&relative) {
                self.remove_inside(root, &relative)?;
            }
        }
        // The lists lie above what they list and go after it, so an interrupted removal can be finished.
        for file in files.iter().filter(|&file| self.files.contains(file)) {
            fs::remove_file(root.join(file)).writing(&root.join(file))?;
        }
        // This fails, as it should, where the user's files are left.
        let _ = fs::remove_dir(folder);
        Ok(())
    }
}

/// `None` unless the folder has the marks of an artifact, whole or damaged.
pub(crate) fn in_artifact(folder: &Path) -> Option<Written> {
    let index: serde_json::Value = read_json(&folder.join(INDEX_FILE)).unwrap_or_default();
    if index["format"].as_str().is_some_and(|format| format != ARTIFACT_FORMAT) {
        return None;
    }
    let list = List::read(folder);
    // The release of format 1 knows no list. Where it replaces a later artifact, it leaves that one's behind.
    let is_listed = list.is_some() && index["version"] != 1;
    let mut written =
        if is_listed { Written { files: BTreeSet::new(), is_complete: true } } else { trace(folder) };
    let has_stages_and_runtime = !written.files.is_empty() && web::is_own_runtime(&folder.join(RUNTIME_FILE));
    if list.is_none() && !Artifact::is_at(folder) && !has_stages_and_runtime {
        return None;
    }

    if let Some(list) = list {
        written.files.extend(list.files.into_iter().map(PathBuf::from));
    }
    let names =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| PathBuf::from(entry.file_name()));
    written.files.extend(names.filter(|name| web::is_own_extras(&folder.join(name))));
    written.files.extend([INDEX_FILE, LIST_FILE, RUNTIME_FILE, PAGE_FILE].map(PathBuf::from));
    if !web::is_own_page(&folder.join(PAGE_FILE)) {
        written.files.remove(Path::new(PAGE_FILE));
    }
    Some(written)
}

/// The files of an artifact's stages, by what its index, manifests and plans name.
fn trace(folder: &Path) -> Written {
    let mut manifests = Vec::new();
    let mut plans = Vec::new();
    let mut others = BTreeSet::new();
    let artifact = Artifact::open(folder);
    match &artifact {
        Ok(artifact) => {
            for stage in &artifact.index.stages {
                manifests.push(PathBuf::from(&stage.pack));
                for variant in stage.sizes.iter().flat_map(|size| &size.variants) {
                    plans.push(PathBuf::from(&variant.plan));
                    if let Some(trial) = &variant.trial {
                        others.insert(PathBuf::from(&trial.shader));
                        others.extend(trial.bundles.iter().map(|bundle| PathBuf::from(&bundle.file)));
                    }
                }
            }
            for recipe in artifact.index.recipe.iter() {
                others.extend(recipe.tokenizers.values().map(|tokenizer| PathBuf::from(&tokenizer.file)));
            }
        }
        Err(_) => find_stages(folder, &mut manifests, &mut plans),
    }

    let mut written = Written { files: others, is_complete: artifact.is_ok() };
    for path in manifests {
        match read_json::<Manifest>(&folder.join(&path)) {
            Some(manifest) => {
                let shards = manifest.all_shards().filter_map(|shard| shard.file.as_ref());
                written.files.extend(shards.map(|shard| path.with_file_name(shard)));
            }
            None => written.is_complete = false,
        }
        // Without an index, a tokenizer's table is known by the name and place that format 1 gave it.
        written.files.extend([path.with_file_name(TOKENIZER_FILE), path]);
    }
    for path in plans {
        match read_json::<Plan>(&folder.join(&path)) {
            Some(plan) => {
                written.files.extend(plan.pipelines.into_iter().map(PathBuf::from));
                written.files.extend(plan.bundles.into_iter().map(|bundle| PathBuf::from(bundle.file)));
            }
            None => written.is_complete = false,
        }
        written.files.insert(path);
    }
    written
}

/// Without an index, a stage's folder is known by its manifest's schema, and a plan by its contents.
fn find_stages(folder: &Path, manifests: &mut Vec<PathBuf>, plans: &mut Vec<PathBuf>) {
    for stage in folder.read_dir().into_iter().flatten().flatten() {
        let name = PathBuf::from(stage.file_name());
        let manifest: Option<Manifest> = read_json(&stage.path().join(MANIFEST_FILE));
        if !manifest.is_some_and(|manifest| manifest.schema == PACK_SCHEMA && name == *manifest.stage) {
            continue;
        }
        manifests.push(name.join(MANIFEST_FILE));
        for file in stage.path().read_dir().into_iter().flatten().flatten() {
            let may_be_plan = file.file_name().to_string_lossy().starts_with("plan");
            if may_be_plan && read_json::<Plan>(&file.path()).is_some() {
                plans.push(name.join(file.file_name()));
            }
        }
    }
}

/// `None` unless the folder has a pack's manifest.
pub(super) fn in_trellis_pack(folder: &Path) -> Option<Written> {
    let mut files = BTreeSet::from_iter(trellis::shards_at(folder)?.into_iter().map(PathBuf::from));
    files.insert(MANIFEST_FILE.into());
    Some(Written { files, is_complete: true })
}

/// The first file of a cache entry that does not have its hash. The runtime checks the shards as it loads them.
pub(crate) fn first_damaged(entry: &Path) -> Option<PathBuf> {
    let Some(list) = List::read(entry).filter(|list| !list.sha256.is_empty()) else {
        return Some(entry.join(LIST_FILE));
    };
    for (file, expected) in &list.sha256 {
        let path = entry.join(file);
        if !fs::read(&path).is_ok_and(|bytes| sha256(&bytes) == *expected) {
            return Some(path);
        }
    }
    None
}
