//! A pack's tensors are stored in files of a limited size, which are called shards. [`append`] gives each
//! tensor its place, and a [`ShardWriter`] then writes the files and hashes them as they grow.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use diffc_runtime::internal::{ALIGNMENT, Shard, ShardRange, hex};
use sha2::{Digest, Sha256};

use crate::error::{Error, IoContext, Result};

/// Places a tensor after the one before it. It starts a new shard if the last shard has no room for it.
pub fn append(shards: &mut Vec<Shard>, bytes: u64, shard_bytes: u64) -> ShardRange {
    if let Some(last) = shards.last_mut() {
        let offset = last.bytes.next_multiple_of(ALIGNMENT);
        if offset + bytes <= shard_bytes {
            last.bytes = offset + bytes;
            return ShardRange { shard: shards.len() - 1, offset, bytes };
        }
    }
    shards.push(Shard { file: None, bytes, sha256: None });
    ShardRange { shard: shards.len() - 1, offset: 0, bytes }
}

/// Writes a stream of bytes into the tensors' ranges, and names each shard by its hash once the shard is
/// full.
pub struct ShardWriter<'a> {
    folder: PathBuf,
    shards: &'a mut [Shard],
    ranges: std::vec::IntoIter<ShardRange>,
    /// How many bytes the current range still lacks.
    left: u64,
    open: Option<OpenShard>,
    /// The number in the first shard's name.
    first_number: usize,
}

struct OpenShard {
    number: usize,
    path: PathBuf,
    file: BufWriter<File>,
    hasher: Sha256,
    written: u64,
}

impl OpenShard {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.written += bytes.len() as u64;
        self.file.write_all(bytes).writing(&self.path)
    }
}

impl<'a> ShardWriter<'a> {
    /// Writes into `folder`. `ranges` are those that [`append`] gave, in order.
    pub fn new(folder: PathBuf, shards: &'a mut [Shard], ranges: Vec<ShardRange>) -> Self {
        Self { folder, shards, ranges: ranges.into_iter(), left: 0, open: None, first_number: 0 }
    }

    /// Has the shards' names follow those of so many others.
    pub(super) fn numbered_from(self, first_number: usize) -> Self {
        Self { first_number, ..self }
    }

    /// Writes the next bytes of the tensors.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() {
            let mut shard = match self.open.take() {
                Some(shard) if self.left > 0 => shard,
                open => self.start_range(open)?,
            };
            let (now, later) = bytes.split_at(bytes.len().min(self.left as usize));
            shard.append(now)?;
            self.left -= now.len() as u64;
            bytes = later;
            if shard.written == self.shards[shard.number].bytes {
                self.close(shard)?;
            } else {
                self.open = Some(shard);
            }
        }
        Ok(())
    }

    /// Moves on to the next range, and pads the shard up to its start. If no shard is `open`, it opens one.
    fn start_range(&mut self, open: Option<OpenShard>) -> Result<OpenShard> {
        let Some(range) = self.ranges.next() else {
            return Err(Error::Internal("a weight is larger than its place in the pack".into()));
        };
        let mut shard = match open {
            Some(shard) => shard,
            None => {
                let path = self.folder.join("unfinished.bin");
                let file = BufWriter::new(File::create(&path).writing(&path)?);
                OpenShard { number: range.shard, path, file, hasher: Sha256::new(), written: 0 }
            }
        };
        let padding = (range.offset - shard.written) as usize;
        shard.append(&[0; ALIGNMENT as usize][..padding])?;
        self.left = range.bytes;
        Ok(shard)
    }

    fn close(&mut self, shard: OpenShard) -> Result<()> {
        let OpenShard { number, path, mut file, hasher, .. } = shard;
        file.flush().writing(&path)?;
        drop(file);
        let sha256 = hex(&hasher.finalize());
        let name = format!("stage-{:03}-{sha256}.bin", self.first_number + number);
        fs::rename(&path, self.folder.join(&name)).writing(&path)?;
        self.shards[number].file = Some(name);
        self.shards[number].sha256 = Some(sha256);
        Ok(())
    }
}
