//! What `torch.save` writes: a pickle that describes views, and the storages that they are views of.
//!
//! Since PyTorch 1.6 those are the members of a zip archive. Before, they followed one another.

mod pickle;
mod tensors;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::BufReader;
use std::ops::Range;
use std::path::Path;

use zip::{CompressionMethod, ZipArchive};

use self::pickle::Pickle;
use self::tensors::Described;
use super::checkpoint::{Checkpoint, Entry, Store, Stored, Unreadable, byte_size};
use super::limits::unreadable;
use super::reading::{InputFile, read_range};
use crate::Result;

const PICKLE_MEMBER: &str = "/data.pkl";
/// The number that the older form's first pickle holds.
const OLDER_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// A view that repeats its storage's elements may have this many bytes.
const MAX_EXPANDED_BYTES: usize = 64 << 20;

/// Where each storage lies in the file, by its key.
type Storages = HashMap<String, Range<usize>>;

/// A tensor's elements, in bytes of the file.
struct View {
    /// From the first to the end of the last.
    span: Range<usize>,
    /// The extent and the stride of each axis, unless it is row-major.
    axes: Option<Vec<(usize, usize)>>,
}

struct Views(InputFile, Vec<View>);

/// Whether a file starts as either form does. The archive's first member is its pickle.
pub(super) fn is_start(start: &[u8]) -> bool {
    let holds = |wanted: &[u8]| start.windows(wanted.len()).any(|own| own == wanted);
    start.starts_with(super::npz::MAGIC) && !holds(b".npy") && holds(PICKLE_MEMBER.as_bytes())
        || start.starts_with(&[0x80]) && holds(OLDER_MAGIC)
}

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let file = InputFile::open(path)?;
    let read = if file.read(0..1)? == super::npz::MAGIC[..1] { archive } else { older };
    let (tensors, views) = file
        .with_handle(|handle| read(&handle, file.len()))?
        .map_err(|problem| unreadable(path, "a PyTorch checkpoint", &problem))?;
    Ok(Checkpoint::new(path, tensors, Some(Box::new(Views(file, views)))))
}

/// A file's tensors, and the view that each one's `part` numbers.
type Contents = (BTreeMap<String, Entry>, Vec<View>);

fn contents(pickle: &Pickle<'_>, storages: &Storages) -> Result<Contents, String> {
    let (mut tensors, mut views) = (BTreeMap::new(), Vec::new());
    for (name, tensor) in pickle.tensors()? {
        let storage =
            storages.get(tensor.storage).ok_or_else(|| format!("the storage of {name:?} is missing"))?;
        let (view, bytes) =
            locate(&tensor, storage).ok_or_else(|| format!("{name:?} is larger than its storage"))?;
        let stored = Some(Stored { dtype: tensor.dtype, part: views.len(), bytes: 0..bytes });
        // Some merges keep older tensors inside or beside their `state_dict`. As in A1111, its own count.
        tensors.entry(name).or_insert(Entry { shape: tensor.shape, stored });
        views.push(view);
    }
    if tensors.is_empty() {
        return Err("it holds no dictionary of tensors, as a `state_dict()` is".into());
    }
    Ok((tensors, views))
}

/// A view, and the size of its elements.
fn locate(
    Described { dtype, offset, shape, strides, .. }: &Described<'_>,
    storage: &Range<usize>,
) -> Option<(View, usize)> {
    let (width, bytes) = (dtype.bitsize() / 8, byte_size(shape, *dtype)?);
    if bytes == 0 {
        return Some((View { span: 0..0, axes: None }, 0));
    }
    let axes = shape
        .iter()
        .zip(strides)
        .map(|(&extent, stride)| Some((extent, stride.checked_mul(width)?)))
        .collect::<Option<Vec<_>>>()?;
    let start = offset.checked_mul(width)?.checked_add(storage.start)?;
    let end = axes.iter().try_fold(start.checked_add(width)?, |end, &(extent, stride)| {
        end.checked_add((extent - 1).checked_mul(stride)?)
    })?;
    let is_row_major = axes
        .iter()
        .zip(diffc_ir::strides(shape))
        .all(|(&(extent, own), dense)| extent == 1 || own == dense * width);
    (end <= storage.end && bytes <= storage.len().max(MAX_EXPANDED_BYTES))
        .then(|| (View { span: start..end, axes: (!is_row_major).then_some(axes) }, bytes))
}

fn archive(file: &File, length: usize) -> Result<Contents, String> {
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(|_| {
        format!("it stops after {length} bytes, before its archive's directory, so it is truncated")
    })?;
    let mut pickle = None;
    let mut byte_order = None;
    let mut storages = Storages::new();
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(|error| error.to_string())?;
        let name = String::from_utf8_lossy(member.name_raw());
        let range = member
            .data_start()
            .and_then(|start| Some(start as usize..start.checked_add(member.compressed_size())? as usize));
        let range = range
            .filter(|range| range.end <= length)
            .ok_or_else(|| format!("{name:?} lies outside the file"))?;
        match name.split_once('/').map_or("", |(_, inside)| inside) {
            "constants.pkl" => return Err("it is a TorchScript program, and not a `state_dict()`".into()),
            _ if member.compression() != CompressionMethod::Stored => {
                return Err("it has been compressed since PyTorch wrote it".into());
            }
            "byteorder" => byte_order = Some(range),
            "data.pkl" if pickle.is_some() => return Err("it has several pickles".into()),
            "data.pkl" => pickle = Some(range),
            inside => storages.extend(inside.strip_prefix("data/").map(|key| (key.into(), range))),
        }
    }
    let read = |range| read_range(file, range).map_err(|error| error.to_string());
    if let Some(range) = byte_order
        && (range.len() != b"little".len() || read(range)? != b"little")
    {
        return Err("it is big-endian".into());
    }
    let bytes = read(pickle.ok_or("it has no pickle")?)?;
    contents(&pickle::read(&mut &bytes[..])?, &storages)
}

/// Three pickles about the writer, the checkpoint's, and a list of keys. Then each key's storage
/// follows its number of elements.
fn older(file: &File, length: usize) -> Result<Contents, String> {
    // Nothing says where the pickles end, so more of the file is read until they fit.
    let mut wanted = 1 << 20;
    loop {
        let start = read_range(file, 0..length.min(wanted)).map_err(|error| error.to_string())?;
        match older_from(&start, file, length) {
            Err(problem) if problem == pickle::CUT && wanted < length => wanted *= 4,
            outcome => return outcome,
        }
    }
}

fn older_from(start: &[u8], file: &File, length: usize) -> Result<Contents, String> {
    let mut rest = start;
    for _ in 0..3 {
        pickle::read(&mut rest)?;
    }
    let pickle = pickle::read(&mut rest)?;
    let keys = pickle::read(&mut rest)?;
    let mut position = start.len() - rest.len();
    let types: HashMap<&str, _> = (0..pickle.objects.len()).filter_map(|id| pickle.storage(id)).collect();
    let mut storages = Storages::new();
    for &key in keys.sequence(keys.root).ok_or("it lists no storages")? {
        let (key, dtype) = keys
            .text(key)
            .and_then(|key| types.get_key_value(key))
            .ok_or("it has a storage of an unknown type")?;
        let first = position + size_of::<u64>();
        let count = read_range(file, position..first).ok().and_then(|count| count.try_into().ok());
        let bytes = count.and_then(|count| byte_size(&[u64::from_le_bytes(count) as usize], *dtype));
        position = first.saturating_add(bytes.unwrap_or(length));
        if position > length {
            return Err(format!(
                "it has {length} bytes, where at least {position} are expected, so it is truncated"
            ));
        }
        storages.insert((*key).into(), first..position);
    }
    contents(&pickle, &storages)
}

impl Store for Views {
    fn read(&self, tensor: &Stored) -> Result<Vec<u8>, Unreadable> {
        let (View { span, axes }, width) = (&self.1[tensor.part], tensor.dtype.bitsize() / 8);
        let bytes = self.0.read(span.clone())?;
        let Some(axes) = axes else { return Ok(bytes) };
        let place = |index: usize| {
            axes.iter()
                .rfold((index, 0), |(index, place), (extent, stride)| {
                    (index / extent, place + index % extent * stride)
                })
                .1
        };
        Ok((0..tensor.bytes.len() / width)
            .flat_map(|index| &bytes[place(index)..][..width])
            .copied()
            .collect())
    }

    fn files(&self) -> Vec<&InputFile> {
        vec![&self.0]
    }
}
