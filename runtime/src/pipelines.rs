//! Creates a plan's pipelines. Drivers take long over each shader, so that runs on every core, beside
//! the upload of the weights.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use sha2::{Digest, Sha256};

use crate::Error;
use crate::artifact::Artifact;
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

/// The pipelines of some shader files, and what `meanwhile` gives. If that fails, no more are started.
pub(crate) fn create<T>(
    gpu: &Gpu,
    artifact: &Artifact,
    files: &[String],
    meanwhile: impl FnOnce() -> Result<T, Error>,
) -> Result<(Vec<wgpu::ComputePipeline>, T), Error> {
    let (next, slots) = (AtomicUsize::new(0), Vec::from_iter(files.iter().map(|_| OnceLock::new())));
    let work = || {
        while let Some((file, slot)) = files.iter().zip(&slots).nth(next.fetch_add(1, Ordering::Relaxed)) {
            slot.get_or_init(|| artifact.shader(file).map(|source| gpu.pipeline(file, &source)));
        }
    };
    let result = thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
        meanwhile().inspect_err(|_| next.store(files.len(), Ordering::Relaxed))
    })?;
    gpu.cache.iter().for_each(Cache::save);
    Ok((slots.into_iter().filter_map(OnceLock::into_inner).collect::<Result<_, _>>()?, result))
}
