//! `diffc cache`, and what it holds: the artifacts that `generate MODEL` compiles, by content and options;
//! pipelines; and the verdicts of trials.

use std::fs;
use std::path::{Path, PathBuf};

use diffc_codegen::Platform;
use diffc_runtime::internal::{hex, is_pipeline_cache, is_trial_record};
use sha2::{Digest, Sha256};

use super::output;
use crate::build::Build;
use crate::error::IoContext;
use crate::files::{Contents, Destination, remove_abandoned, written};
use crate::models::Model;
use crate::{Failure, Options, Result};

const CACHE_VARIABLE: &str = "DIFFC_CACHE";
pub(super) const PIPELINES: &str = "pipelines";
pub(super) const TRIALS: &str = "trials";
const KEY_BYTES: usize = 16;

pub(super) fn root() -> Result<PathBuf> {
    let given = std::env::var_os(CACHE_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let root = given.or_else(|| Some(dirs::cache_dir()?.join("diffc")));
    root.ok_or_else(|| Failure::output(format!("this user has no cache folder; set {CACHE_VARIABLE} to one")))
}

/// Print where the cache is
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Remove the compiled models, pipelines and trials in it. Tunings stay
    #[arg(long)]
    clear: bool,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let root = root()?;
    if arguments.clear {
        clear(&root)?;
    }
    output::print(&root.display().to_string())
}

/// The folder may be one that the user keeps other things in, so only what has diffc's marks is removed.
fn clear(root: &Path) -> Result<()> {
    remove_abandoned(root);
    for entry in root.read_dir().into_iter().flatten().flatten() {
        // An artifact under another name is one that the user compiled, and means to keep.
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_key = name.len() == 2 * KEY_BYTES && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_key
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && let Some(files) = written::in_artifact(&entry.path())
        {
            files.remove(&entry.path())?;
        }
    }

    remove_own_files(&root.join(PIPELINES), is_pipeline_cache)?;
    remove_own_files(&root.join(TRIALS), is_trial_record)
}

fn remove_own_files(folder: &Path, is_own: fn(&Path) -> bool) -> Result<()> {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if is_own(&entry.path()) {
            fs::remove_file(entry.path()).writing(&entry.path())?;
            // This fails, as it should, while any file is left.
            let _ = fs::remove_dir(folder);
        }
    }
    Ok(())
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
        model.hash_into(&mut hasher)?;
        Ok(Self { folder: root()?.join(hex(&hasher.finalize()[..KEY_BYTES])), model, options, platform })
    }

    pub(super) fn compile(&self) -> Result<()> {
        output::note(&format!("compiling into {}", self.folder.display()));
        if let Some(root) = self.folder.parent() {
            fs::create_dir_all(root).writing(root)?;
        }
        let destination = Destination::new(&self.folder, Contents::CacheEntry)?;
        let program = self.model.program();
        let build = Build::start(&program, &self.model.inputs, destination, self.options.dump_ir.as_deref())?;
        build.finish(&self.platform, self.options.codegen())
    }
}
