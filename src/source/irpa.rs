//! IREE's parameter archive, version 0: a chain of headers, each with a table of named entries.
//!
//! Numbers are little-endian and packed. A range is an offset and a length, of 8 bytes each. The
//! format has no shapes or types; IREE's Python writers keep them in each entry's metadata.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;
use serde::Deserialize;

use super::checkpoint::{Checkpoint, Entry, Store, Stored, Unreadable, byte_size};
use super::limits::unreadable;
use super::reading::{InputFile, read_range};
use crate::Result;

pub(super) const MAGIC: &[u8] = b"IRPA";

const HEADER_BYTES: usize = 88;
/// What all types of entry start with.
const ENTRY_BYTES: usize = 60;
const ENTRY_ALIGNMENT: usize = 16;

/// Tables and names may overlap, so the file's size bounds neither.
const MAX_ENTRIES: usize = 1 << 18;
const MAX_NAME_BYTES: usize = 1 << 10;
const MAX_METADATA_BYTES: usize = 1 << 12;
/// A splat takes no room in the file, but does once it is read.
const MAX_SPLAT_BYTES: usize = u32::MAX as usize;

struct Archive {
    file: InputFile,
    /// Part n of a tensor is pattern n − 1, and part 0 is the file.
    patterns: Vec<Vec<u8>>,
}

/// A range of the file, and reads that stay inside it.
#[derive(Clone)]
struct Segment<'a> {
    file: &'a File,
    range: Range<usize>,
}

impl Segment<'_> {
    /// Its first bytes, up to `most` of them.
    fn bytes(&self, most: usize) -> Option<Vec<u8>> {
        read_range(self.file, self.range.start..self.range.start + self.range.len().min(most)).ok()
    }

    fn part(&self, offset: usize, length: usize) -> Option<Self> {
        let start = self.range.start.checked_add(offset)?;
        let end = start.checked_add(length).filter(|&end| end <= self.range.end)?;
        Some(Self { file: self.file, range: start..end })
    }

    fn from(&self, offset: usize) -> Option<Self> {
        self.part(offset, self.range.len().checked_sub(offset)?)
    }

    fn number(&self, offset: usize, width: usize) -> Option<usize> {
        let bytes = self.part(offset, width)?.bytes(width)?;
        let value = bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
        value.try_into().ok()
    }

    /// The part of `target` that the range at `offset` names.
    fn range_in(&self, offset: usize, target: &Self) -> Option<Self> {
        target.part(self.number(offset, 8)?, self.number(offset + 8, 8)?)
    }
}

#[derive(Default)]
struct Index {
    tensors: BTreeMap<String, Entry>,
    shapeless: BTreeSet<String>,
    patterns: Vec<Vec<u8>>,
    entries: usize,
}

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let file = InputFile::open(path)?;
    let mut index = Index::default();
    file.with_handle(|handle| index.read(&Segment { file: &handle, range: 0..file.len() }))?
        .map_err(|problem| unreadable(path, "an IRPA archive", &problem))?;
    let mut checkpoint =
        Checkpoint::new(path, index.tensors, Some(Box::new(Archive { file, patterns: index.patterns })));
    checkpoint.shapeless.names = index.shapeless;
    Ok(checkpoint)
}

impl Index {
    fn read(&mut self, whole: &Segment<'_>) -> Result<(), String> {
        let mut seen = BTreeSet::new();
        let mut start = 0usize;
        while seen.insert(start) {
            let outside = |what: &str| {
                format!("{what} at byte {start} is outside the file, which has {} bytes", whole.range.len())
            };
            let header = whole
                .from(start)
                .filter(|rest| rest.range.len() >= HEADER_BYTES)
                .ok_or_else(|| outside("the header"))?;
            let field = |offset, width| header.number(offset, width).unwrap_or(usize::MAX);
            if header.bytes(MAGIC.len()).as_deref() != Some(MAGIC) {
                return Err(format!("there is no header at byte {start}, where the one before it points"));
            }
            if field(4, 2) != 0 {
                return Err(format!("its version is {}, and diffc reads only 0", field(4, 2)));
            }
            let segment = |offset, name: &str| {
                header
                    .range_in(offset, &header)
                    .ok_or_else(|| outside(&format!("the range of {name} of the header")))
            };
            let (table, metadata, storage) =
                (segment(40, "entries")?, segment(56, "metadata")?, segment(72, "storage")?);

            self.entries = self.entries.saturating_add(field(32, 8).max(1));
            if self.entries > MAX_ENTRIES {
                return Err(format!("it has more than the limit of {MAX_ENTRIES} entries"));
            }
            let mut offset = 0;
            for number in 0..field(32, 8) {
                let size = table.number(offset, 8).filter(|&size| size >= ENTRY_BYTES);
                let entry = size.and_then(|size| table.part(offset, size));
                let entry = entry.ok_or_else(|| format!("entry {number} is outside its table"))?;
                self.add(&entry, &metadata, &storage)
                    .map_err(|problem| format!("entry {number}{problem}"))?;
                offset += entry.range.len().next_multiple_of(ENTRY_ALIGNMENT);
            }
            match field(16, 8) {
                0 => return Ok(()),
                // IREE's own sum wraps, so a header can point back.
                next => start = start.wrapping_add(next),
            }
        }
        Err(format!("its headers form a loop, back to the one at byte {start}"))
    }

    /// A problem continues "entry 3".
    fn add(
        &mut self,
        entry: &Segment<'_>,
        metadata: &Segment<'_>,
        storage: &Segment<'_>,
    ) -> Result<(), String> {
        let kind = entry.number(8, 4);
        if kind == Some(0) {
            return Ok(());
        }
        let name = entry.range_in(20, metadata).filter(|name| name.range.len() <= MAX_NAME_BYTES);
        let name = name.and_then(|name| name.bytes(MAX_NAME_BYTES));
        let name = name.ok_or(" has a name whose range is outside the metadata, or too long")?;
        let name = String::from_utf8_lossy(&name).into_owned();
        let fault = |problem: &str| format!(", {name:?}, {problem}");

        let (part, bytes) = match kind {
            Some(1) => {
                let pattern = entry
                    .number(84, 1)
                    .filter(|width| (1..=16).contains(width))
                    .and_then(|width| entry.part(68, width)?.bytes(width));
                let (pattern, length) =
                    pattern.zip(entry.number(60, 8)).ok_or_else(|| fault("has no pattern"))?;
                if length > MAX_SPLAT_BYTES || !length.is_multiple_of(pattern.len()) {
                    return Err(fault(&format!("cannot fill {length} bytes with its pattern")));
                }
                self.patterns.push(pattern);
                (self.patterns.len(), 0..length)
            }
            Some(2) => (
                0,
                entry
                    .range_in(60, storage)
                    .ok_or_else(|| fault("has a range outside the file's storage"))?
                    .range,
            ),
            Some(3) => return Err(fault("is in an external file, which diffc does not follow")),
            _ => return Err(fault("is of an unknown type")),
        };
        let text = entry.range_in(36, metadata).and_then(|text| text.bytes(MAX_METADATA_BYTES));
        let text = text.ok_or_else(|| fault("has metadata outside the file"))?;
        let described = describe(&text, bytes.len()).map_err(|problem| fault(&problem))?;
        self.shapeless.extend(described.is_none().then(|| name.clone()));
        let (shape, dtype) = described.unwrap_or((vec![bytes.len()], Dtype::U8));
        match self.tensors.insert(name.clone(), Entry { shape, stored: Some(Stored { dtype, part, bytes }) })
        {
            Some(_) => Err(fault("has the name of an earlier one")),
            None => Ok(()),
        }
    }
}

/// The shape and type in an entry's metadata, if it is of a kind that has them.
fn describe(metadata: &[u8], bytes: usize) -> Result<Option<(Vec<usize>, Dtype)>, String> {
    #[derive(Deserialize)]
    struct Tensor {
        dtype: String,
        shape: Vec<usize>,
    }
    let Some(json) = metadata.strip_prefix(b"TENSORv0:").or(metadata.strip_prefix(b"PYTORCH:")) else {
        return Ok(None);
    };
    let Tensor { dtype: name, shape } = serde_json::from_slice(json)
        .map_err(|error| format!("has metadata that cannot be read ({error})"))?;
    // NumPy's and PyTorch's names, as safetensors abbreviates them.
    let short = [("torch.", ""), ("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i")];
    let short = short.into_iter().fold(name.clone(), |name, (long, short)| name.replace(long, short));
    let dtype = serde_json::from_value(short.trim_end_matches("fn").to_uppercase().into())
        .map_err(|_| format!("has the unknown type {name:?}"))?;
    if byte_size(&shape, dtype) != Some(bytes) {
        return Err(format!("has {bytes} bytes, which is not {name} {shape:?}"));
    }
    Ok(Some((shape, dtype)))
}

impl Store for Archive {
    fn read(&self, tensor: &Stored) -> Result<Vec<u8>, Unreadable> {
        match tensor.part.checked_sub(1).map(|index| &self.patterns[index]) {
            Some(pattern) => Ok(pattern.repeat(tensor.bytes.len() / pattern.len())),
            None => Ok(self.file.read(tensor.bytes.clone())?),
        }
    }

    fn files(&self) -> Vec<&InputFile> {
        vec![&self.file]
    }
}
