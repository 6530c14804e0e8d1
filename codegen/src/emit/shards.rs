//! Places tensors in shards, and writes the shards' files, hashing them as they grow.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use diffc_runtime::internal::{ALIGNMENT, MAX_SHARD_BYTES, Shard, ShardRange, hex};
use sha2::{Digest, Sha256};

use crate::error::{Error, IoContext, Result};

/// Places a tensor after the last, in a new shard if it would take that one past its limit.
pub fn append(shards: &mut Vec<Shard>, bytes: u64) -> ShardRange {
    let end = shards.last().map(|shard| shard.bytes.next_multiple_of(ALIGNMENT));
    let offset = end.filter(|offset| offset + bytes <= MAX_SHARD_BYTES).unwrap_or_else(|| {
        shards.push(Shard { file: None, bytes: 0, sha256: None });
        0
    });
    let shard = shards.len() - 1;
    shards[shard].bytes = offset + bytes;
    ShardRange { shard, offset, bytes }
}

/// Deals a stream of bytes into the arranged ranges, and names each shard once it is full.
pub struct ShardWriter<'a> {
    folder: PathBuf,
    shards: &'a mut [Shard],
    ranges: std::vec::IntoIter<ShardRange>,
    /// What the current range still lacks.
    left: u64,
    open: Option<OpenShard>,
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
        Self { folder, shards, ranges: ranges.into_iter(), left: 0, open: None }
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
            (bytes, self.left) = (later, self.left - now.len() as u64);
            if shard.written == self.shards[shard.number].bytes {
                self.close(shard)?;
            } else {
                self.open = Some(shard);
            }
        }
        Ok(())
    }

    fn start_range(&mut self, open: Option<OpenShard>) -> Result<OpenShard> {
        let range = self
            .ranges
            .next()
            .ok_or_else(|| Error::Internal("a weight is larger than its place in the pack".into()))?;
        let mut shard = match open {
            Some(shard) => shard,
            None => {
                let path = self.folder.join("unfinished.bin");
                let file = BufWriter::new(File::create(&path).writing(&path)?);
                OpenShard { number: range.shard, path, file, hasher: Sha256::new(), written: 0 }
            }
        };
        shard.append(&[0; ALIGNMENT as usize][..(range.offset - shard.written) as usize])?;
        self.left = range.bytes;
        Ok(shard)
    }

    fn close(&mut self, shard: OpenShard) -> Result<()> {
        let OpenShard { number, path, mut file, hasher, .. } = shard;
        file.flush().writing(&path)?;
        drop(file);
        let sha256 = hex(&hasher.finalize());
        let name = format!("stage-{number:03}-{sha256}.bin");
        fs::rename(&path, self.folder.join(&name)).writing(&path)?;
        (self.shards[number].file, self.shards[number].sha256) = (Some(name), Some(sha256));
        Ok(())
    }
}
