//! `diffc cache`, and what it holds: the artifacts that `generate MODEL` compiles, by content and options;
//! pipelines; and the verdicts of trials.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use diffc_codegen::Platform;
use diffc_runtime::internal::{hex, is_pipeline_cache, is_trial_record};
use sha2::{Digest, Sha256};

use super::output;
use crate::build::Build;
use crate::error::IoContext;
use crate::files::written::LIST_FILE;
use crate::files::{Contents, Destination, SharedPacks, remove_abandoned, written};
use crate::models::Model;
use crate::{Failure, Options, Result};

const CACHE_VARIABLE: &str = "DIFFC_CACHE";
pub(super) const PIPELINES: &str = "pipelines";
pub(super) const TRIALS: &str = "trials";
const KEY_BYTES: usize = 16;

/// It gives the most that the compiled models may take together, in MiB.
const SIZE_VARIABLE: &str = "DIFFC_CACHE_SIZE";
const DEFAULT_MEBIBYTES: u64 = 20 << 10;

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
    for entry in entries(root) {
        remove_entry(&entry)?;
    }
    remove_own_files(&root.join(PIPELINES), is_pipeline_cache)?;
    remove_own_files(&root.join(TRIALS), is_trial_record)
}

/// The folders that are named as entries are. An artifact under another name is one that the user compiled, and
/// means to keep.
fn entries(root: &Path) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for entry in root.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_key = name.len() == 2 * KEY_BYTES && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_key && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            folders.push(entry.path());
        }
    }
    folders
}

fn remove_entry(folder: &Path) -> Result<()> {
    written::in_artifact(folder).map_or(Ok(()), |files| files.remove(folder))
}

fn allowed_bytes() -> Result<u64> {
    let given = std::env::var(SIZE_VARIABLE).unwrap_or_default();
    let mebibytes = match given.trim() {
        "" => DEFAULT_MEBIBYTES,
        text => text.parse().map_err(|_| {
            Failure::options(format!(
                "{SIZE_VARIABLE} is {given:?}; set it to a whole number of MiB, such as 10240"
            ))
        })?,
    };
    Ok(mebibytes.saturating_mul(1 << 20))
}

/// Removes the entries that were used longest ago, until the rest fit. The `newest` stays whatever its size, and
/// so does any that another run is painting with.
fn evict(root: &Path, newest: &Path, allowed_bytes: u64) {
    let last_use = |folder: &Path| {
        let marked = folder.join(LIST_FILE).metadata().or_else(|_| folder.metadata());
        marked.and_then(|metadata| metadata.modified()).ok()
    };
    let mut folders = entries(root);
    folders.sort_by_cached_key(|folder| std::cmp::Reverse((folder == newest, last_use(folder))));

    let mut shards = HashSet::new();
    let mut total_bytes = 0;
    for folder in folders {
        let Some(files) = written::in_artifact(&folder) else { continue };
        for file in files.paths() {
            let Ok(metadata) = folder.join(file).metadata() else { continue };
            // A shard that entries share has one name, and one time of writing.
            let is_shard = file.extension().is_some_and(|extension| extension == "bin");
            if !is_shard || shards.insert((file.to_owned(), metadata.modified().ok())) {
                total_bytes += metadata.len();
            }
        }
        let is_in_use = || {
            let outcome = File::open(folder.join(LIST_FILE)).map(|list| list.try_lock());
            matches!(outcome, Ok(Err(fs::TryLockError::WouldBlock)))
        };
        if total_bytes > allowed_bytes && folder != newest && !is_in_use() {
            // An entry that cannot be removed only takes room.
            let _ = files.remove(&folder);
        }
    }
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
    /// A hash of the weights' values, and of the compiler.
    values: String,
    allowed_bytes: u64,
}

impl<'a> Entry<'a> {
    pub(super) fn new(model: &'a Model, platform: Platform, options: &'a Options) -> Result<Self> {
        // Two builds of one version may write different kernels, so the key names the program's file.
        let program = std::env::current_exe().and_then(|path| path.metadata()).ok();
        let build = (env!("CARGO_PKG_VERSION"), program.map(|file| (file.len(), file.modified().ok())));
        let allowed_bytes = allowed_bytes()?;
        let mut hasher = Sha256::new();
        hasher.update(format!("{build:?}"));
        model.hash_values(&mut hasher)?;
        let values = hex(&hasher.clone().finalize());

        hasher.update(format!("{:?}", (&platform, options.codegen())));
        model.hash_program(&mut hasher)?;
        let folder = root()?.join(hex(&hasher.finalize()[..KEY_BYTES]));
        Ok(Self { folder, model, options, platform, values, allowed_bytes })
    }

    /// Marks the entry as the last to be used. No other run evicts it while the file is open.
    pub(super) fn take_into_use(&self) -> Option<File> {
        let list = self.folder.join(LIST_FILE);
        // A cache may be read-only.
        let _ = File::options().write(true).open(&list).and_then(|file| file.set_modified(SystemTime::now()));
        File::open(list).ok().filter(|file| file.try_lock_shared().is_ok())
    }

    pub(super) fn compile(&self) -> Result<()> {
        output::note(&format!("compiling into {}", self.folder.display()));
        let root = root()?;
        fs::create_dir_all(&root).writing(&root)?;
        let destination = Destination::new(&self.folder, Contents::CacheEntry)?;
        let program = self.model.program();
        let build = Build::start(&program, &self.model.inputs, destination, self.options.dump_ir.as_deref())?;
        let packs = SharedPacks { artifacts: entries(&root), values: self.values.clone() };
        build.sharing(packs).finish(&self.platform, self.options.codegen())?;
        evict(&root, &self.folder, self.allowed_bytes);
        Ok(())
    }
}
