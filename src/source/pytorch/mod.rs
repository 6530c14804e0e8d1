//! What `torch.save` writes: a pickle that describes views, and the storages that they are views of.
//!
//! Since PyTorch 1.6 those are the members of a zip archive. Before, they followed one another.

mod pickle;
mod tensors;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io::Cursor;
use std::ops::Range;
use std::path::Path;

use zip::{CompressionMethod, ZipArchive};

use self::pickle::Pickle;
use self::tensors::Described;
use super::checkpoint::{Checkpoint, Entry, Store, Stored, byte_size};
use super::mapped::Mapped;
use crate::error::{Error, Result};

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

struct Views(Mapped, Vec<View>);

/// Whether a file starts as either form does. The archive's first member is its pickle.
pub(super) fn is_start(start: &[u8]) -> bool {
    let holds = |wanted: &[u8]| start.windows(wanted.len()).any(|own| own == wanted);
    start.starts_with(super::npz::MAGIC) && !holds(b".npy") && holds(PICKLE_MEMBER.as_bytes())
        || start.starts_with(&[0x80]) && holds(OLDER_MAGIC)
}

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let file = Mapped::open(path)?;
    let (tensors, views) = read(file.bytes()).map_err(|problem| {
        Error::Model(format!(
            "{path:?} cannot be read as a PyTorch checkpoint: {problem}. Download or save it again"
        ))
    })?;
    Ok(Checkpoint::new(path, tensors, Some(Box::new(Views(file, views)))))
}

fn read(file: &[u8]) -> Result<(BTreeMap<String, Entry>, Vec<View>), String> {
    let (pickle, storages) = if file.starts_with(super::npz::MAGIC) { archive(file) } else { older(file) }?;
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

fn archive(file: &[u8]) -> Result<(Pickle<'_>, Storages), String> {
    let mut archive = ZipArchive::new(Cursor::new(file)).map_err(|_| {
        format!("it stops after {} bytes, before its archive's directory, so it is truncated", file.len())
    })?;
    let (mut pickle, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(|error| error.to_string())?;
        let name = String::from_utf8_lossy(member.name_raw());
        let range = member
            .data_start()
            .and_then(|start| Some(start as usize..start.checked_add(member.compressed_size())? as usize));
        let range = range
            .filter(|range| range.end <= file.len())
            .ok_or_else(|| format!("{name:?} lies outside the file"))?;
        match name.split_once('/').map_or("", |(_, inside)| inside) {
            "constants.pkl" => return Err("it is a TorchScript program, and not a `state_dict()`".into()),
            _ if member.compression() != CompressionMethod::Stored => {
                return Err("it has been compressed since PyTorch wrote it".into());
            }
            "byteorder" if &file[range.clone()] != b"little" => return Err("it is big-endian".into()),
            "data.pkl" if pickle.is_some() => return Err("it has several pickles".into()),
            "data.pkl" => pickle = Some(pickle::read(&mut &file[range])?),
            inside => storages.extend(inside.strip_prefix("data/").map(|key| (key.into(), range))),
        }
    }
    Ok((pickle.ok_or("it has no pickle")?, storages))
}

/// Three pickles about the writer, the checkpoint's, and a list of keys. Then each key's storage
/// follows its number of elements.
fn older(file: &[u8]) -> Result<(Pickle<'_>, Storages), String> {
    let mut rest = file;
    (0..3).try_for_each(|_| pickle::read(&mut rest).map(drop))?;
    let (pickle, keys) = (pickle::read(&mut rest)?, pickle::read(&mut rest)?);
    let types: HashMap<&str, _> = (0..pickle.objects.len()).filter_map(|id| pickle.storage(id)).collect();
    let mut storages = Storages::new();
    for &key in keys.sequence(keys.root).ok_or("it lists no storages")? {
        let (key, dtype) = keys
            .text(key)
            .and_then(|key| types.get_key_value(key))
            .ok_or("it has a storage of an unknown type")?;
        let count =
            rest.split_off(..8).and_then(|count| Some(u64::from_le_bytes(count.try_into().ok()?) as usize));
        let (start, bytes) =
            (file.len() - rest.len(), count.and_then(|count| byte_size(&[count], *dtype)).unwrap_or(8));
        if rest.split_off(..bytes).is_none() {
            return Err(format!(
                "it has {} bytes, where at least {} are expected, so it is truncated",
                file.len(),
                start.saturating_add(bytes)
            ));
        }
        storages.insert((*key).into(), start..start + bytes);
    }
    Ok((pickle, storages))
}

impl Store for Views {
    fn read(&self, tensor: &Stored) -> Result<Cow<'_, [u8]>, String> {
        let (View { span, axes }, width) = (&self.1[tensor.part], tensor.dtype.bitsize() / 8);
        let bytes = &self.0.bytes()[span.clone()];
        let Some(axes) = axes else { return Ok(Cow::Borrowed(bytes)) };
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

    fn release(&self, tensor: &Stored) {
        self.0.release(self.1[tensor.part].span.clone());
    }

    fn files(&self) -> Vec<&Mapped> {
        vec![&self.0]
    }
}
