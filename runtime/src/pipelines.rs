//! Creates a plan's pipelines. Drivers take long over each shader, so that runs on every core, beside
//! the upload of the weights.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use sha2::{Digest, Sha256};

use crate::Error;
use crate::artifact::Artifact;
use crate::format::Plan;
use crate::gpu::Gpu;

/// A larger cache is started anew.
const MAX_CACHE_BYTES: usize = 256 << 20;

/// Starts a cache's file, and shows that diffc wrote it however it ends.
const MARK: &[u8] = b"diffc pipeline cache\n";

/// The data in a cache's file, if it matches the hash before it. The first release wrote no mark.
fn whole_data(saved: &[u8]) -> Option<&[u8]> {
    let (hash, data) = saved.strip_prefix(MARK).unwrap_or(saved).split_first_chunk::<32>()?;
    (Sha256::digest(data)[..] == hash[..]).then_some(data)
}

/// Whether diffc wrote a file as a cache of pipelines.
pub fn is_pipeline_cache(path: &Path) -> bool {
    let mut saved = Vec::new();
    let read = |file: fs::File| file.take(2 * MAX_CACHE_BYTES as u64).read_to_end(&mut saved);
    path.is_file()
        && fs::File::open(path).and_then(read).is_ok()
        && (saved.starts_with(MARK) || whole_data(&saved).is_some())
}

/// wgpu's pipeline cache, in a file: the mark, the data's SHA-256, and the data. One that cannot be
/// read or written costs only time.
pub(crate) struct Cache {
    file: PathBuf,
    cache: wgpu::PipelineCache,
    /// The size of its data when it was opened. Some drivers never add any.
    opened_bytes: usize,
}

impl Cache {
    /// # Safety
    ///
    /// Only [`Self::save`] may have written to the folder.
    pub(crate) unsafe fn open(gpu: &Gpu, folder: &Path) -> Option<Self> {
        let key = wgpu::util::pipeline_cache_key(&gpu.device.adapter_info());
        let file =
            folder.join(key.filter(|_| gpu.device.features().contains(wgpu::Features::PIPELINE_CACHE))?);
        let saved = fs::read(&file).unwrap_or_default();
        let data = whole_data(&saved).filter(|data| data.len() <= MAX_CACHE_BYTES);
        let descriptor = wgpu::PipelineCacheDescriptor { label: None, data, fallback: true };
        // SAFETY: the data is what `get_data` gave under the same key, and its hash shows that it is whole.
        let cache = gpu.guarded(|device| unsafe { device.create_pipeline_cache(&descriptor) });
        Some(Self { opened_bytes: cache.get_data()?.len(), cache, file })
    }

    /// The same cache on a device that replaces a lost one.
    pub(crate) fn reopen(&self, gpu: &Gpu) -> Option<Self> {
        // SAFETY: whoever opened this cache vouched for its folder.
        unsafe { Self::open(gpu, self.file.parent()?) }
    }

    pub(crate) fn inner(&self) -> &wgpu::PipelineCache {
        &self.cache
    }

    fn save(&self) {
        let data = self.cache.get_data().filter(|data| data.len() > self.opened_bytes);
        let (Some(data), Some(folder)) = (data, self.file.parent()) else { return };
        // The file is written in place, since a draft would outlast a kill. Its hash shows a torn write.
        if fs::create_dir_all(folder).is_ok() {
            let _ = fs::write(&self.file, [MARK, &Sha256::digest(&data), &data].concat());
        }
    }
}

/// Pipelines, by the names of their shaders' files.
pub(crate) type Pipelines = HashMap<String, wgpu::ComputePipeline>;

/// Adds those of a plan's pipelines that are lacking, while `meanwhile` runs. If that fails, no more are started.
/// If the driver refuses one, none is added.
pub(crate) fn complete(
    gpu: &Gpu,
    artifact: &Artifact,
    plan: &Plan,
    pipelines: &mut Pipelines,
    meanwhile: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let mut files: Vec<&str> = plan.pipelines.iter().map(String::as_str).collect();
    files.retain(|file| !pipelines.contains_key(*file));
    if files.is_empty() {
        return meanwhile();
    }
    let sources = artifact.shaders(&files, &plan.bundles)?;

    let next = AtomicUsize::new(0);
    let slots: Vec<OnceLock<_>> = files.iter().map(|_| OnceLock::new()).collect();
    let work = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= files.len() || gpu.queue.is_cancelled() {
                return;
            }
            if slots[index].get_or_init(|| gpu.pipeline(files[index], &sources[index])).is_err() {
                next.store(files.len(), Ordering::Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
        meanwhile().inspect_err(|_| next.store(files.len(), Ordering::Relaxed))
    })?;
    gpu.cache.iter().for_each(Cache::save);

    // The slots are filled in order, so one is empty only after a failure or a cancel.
    let mut made = Pipelines::new();
    for (file, slot) in files.into_iter().zip(slots) {
        made.insert(file.into(), slot.into_inner().ok_or(Error::Cancelled)??);
    }
    pipelines.extend(made);
    Ok(())
}
