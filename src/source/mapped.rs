//! A file mapped into memory, whose pages leave the resident set once they have been read.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;
use sha2::{Digest, Sha256};

use crate::error::{Error, IoContext, Result};

pub(super) struct Mapped(Mmap);

impl Mapped {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).reading(path)?;
        if !file.metadata().reading(path)?.is_file() {
            return Err(Error::Model(format!("{path:?} is not a file")));
        }
        // SAFETY: the map is only read. As with any mapped file, another program must not change or
        // shorten it meanwhile; `docs/forms.md` says so.
        Ok(Self(unsafe { Mmap::map(&file) }.reading(path)?))
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn hash_into(&self, hasher: &mut Sha256) {
        const CHUNK: usize = 4 << 20;
        for (index, chunk) in self.0.chunks(CHUNK).enumerate() {
            hasher.update(chunk);
            self.release(index * CHUNK..index * CHUNK + chunk.len());
        }
    }

    #[cfg_attr(not(unix), allow(unused_variables))]
    pub(super) fn release(&self, bytes: Range<usize>) {
        #[cfg(unix)]
        if !bytes.is_empty() && bytes.end <= self.0.len() {
            // SAFETY: the map is shared, read-only and backed by a file, so dropped pages come back
            // with the same contents. The range is inside it.
            let _ = unsafe {
                self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, bytes.start, bytes.len())
            };
        }
    }
}
