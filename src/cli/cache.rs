//! `diffc cache`, and what it holds: the artifacts that `generate MODEL` compiles, by content and options, and pipelines.

use std::path::PathBuf;

use diffc_runtime::internal::{Artifact, hex};
use sha2::{Digest, Sha256};

use super::output;
use crate::build::build;
use crate::emit::{Contents, Destination, Platform};
use crate::error::IoContext;
use crate::models::Model;
use crate::{Error, Options, Result};

const CACHE_VARIABLE: &str = "DIFFC_CACHE";
pub(super) const PIPELINES: &str = "pipelines";
const KEY_BYTES: usize = 16;

pub(super) fn root() -> Result<PathBuf> {
    let given = std::env::var_os(CACHE_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let root = given.or_else(|| Some(dirs::cache_dir()?.join("diffc")));
    root.ok_or_else(|| Error::Output(format!("this user has no cache folder; set {CACHE_VARIABLE} to one")))
}

/// Print where the cache is
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Remove the compiled models and pipelines in it. Tunings stay
    #[arg(long)]
    clear: bool,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let root = root()?;
    // The folder may be one that the user keeps other things in.
    let is_own = |name: &str| {
        name == PIPELINES || name.len() == 2 * KEY_BYTES && name.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    for entry in root.read_dir().into_iter().flatten().flatten().filter(|_| arguments.clear) {
        if entry.file_name().to_str().is_some_and(is_own) && entry.path().is_dir() {
            std::fs::remove_dir_all(entry.path()).writing(&entry.path())?;
        }
    }
    output::print(&root.display().to_string())
}

/// The place of one model's artifact in the cache.
pub(super) struct Entry<'a> {
    pub(super) folder: PathBuf,
    model: &'a Model,
    options: &'a Options,
    platform: Platform,
}

impl<'a> Entry<'a> {
    pub(super) fn new(model: &'a Model, platform: Platform, options: &'a Options) -> Result<Self> {
        // Two builds of one version may write different kernels, so the key names the program's file.
        let program = std::env::current_exe().and_then(|path| path.metadata()).ok();
        let build = (env!("CARGO_PKG_VERSION"), program.map(|file| (file.len(), file.modified().ok())));
        let mut hasher = Sha256::new();
        hasher.update(format!("{:?}", (build, &platform, options.precision, &options.skip_passes)));
        model.hash_into(&mut hasher);
        Ok(Self { folder: root()?.join(hex(&hasher.finalize()[..KEY_BYTES])), model, options, platform })
    }

    pub(super) fn is_filled(&self) -> bool {
        Artifact::is_at(&self.folder)
    }

    pub(super) fn compile(&self) -> Result<()> {
        output::note(&format!("compiling into {}", self.folder.display()));
        if let Some(root) = self.folder.parent() {
            std::fs::create_dir_all(root).writing(root)?;
        }
        // The folder is the cache's own, so whatever is there in place of an artifact can go.
        if self.folder.exists() && Artifact::open(&self.folder).is_err() {
            std::fs::remove_dir_all(&self.folder).writing(&self.folder)?;
        }
        build(self.model, &self.platform, Destination::new(&self.folder, Contents::Artifact)?, self.options)
    }
}
