//! NumPy's `.npz`: a zip archive, stored or deflated, with one `.npy` member for each array.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use safetensors::Dtype;
use zip::ZipArchive;

use super::checkpoint::{Checkpoint, Entry, Store, Stored, Unreadable, byte_size};
use super::reading::InputFile;
use crate::error::{Failure, Result};

pub(super) const MAGIC: &[u8] = b"PK\x03\x04";
const MAX_HEADER_BYTES: u64 = 4096;

type Archive = ZipArchive<BufReader<File>>;

struct Npz {
    file: InputFile,
    archive: RefCell<Archive>,
}

struct Array {
    shape: Vec<usize>,
    dtype: Dtype,
    is_big_endian: bool,
    order: Order,
}

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let file = InputFile::open(path)?;
    let (tensors, archive) = file.with_handle(|handle| read_directory(path, handle))??;
    Ok(Checkpoint::new(path, tensors, Some(Box::new(Npz { file, archive: archive.into() }))))
}

fn read_directory(path: &Path, file: File) -> Result<(BTreeMap<String, Entry>, Archive)> {
    let damaged = |problem: String| {
        Failure::model(format!("{path:?} is a damaged .npz file: {problem}. Download or save it again"))
    };
    let mut archive = ZipArchive::new(BufReader::new(file))
        .map_err(|error| damaged(format!("{error}; it may be truncated")))?;

    let mut tensors = BTreeMap::new();
    for part in 0..archive.len() {
        let mut member = archive.by_index(part).map_err(|error| damaged(error.to_string()))?;
        let member_name = String::from_utf8_lossy(member.name_raw()).into_owned();
        let Some(name) = member_name.strip_suffix(".npy") else {
            return Err(Failure::model(format!(
                "{path:?} is a zip archive, but not NumPy's or PyTorch's; unpack it"
            )));
        };
        let array = read_header(&mut member).map_err(|error| damaged(format!("{name:?}: {error}")))?;
        let bytes = byte_size(&array.shape, array.dtype).filter(|&bytes| bytes as u64 <= member.size());
        let bytes = bytes.ok_or_else(|| damaged(format!("{name:?} is shorter than its shape")))?;
        tensors.insert(
            name.to_owned(),
            Entry { shape: array.shape, stored: Some(Stored { dtype: array.dtype, part, bytes: 0..bytes }) },
        );
    }
    Ok((tensors, archive))
}

/// The header's bytes, if they can be a plain array's. npyz takes any length, and twice the time for each level of brackets.
fn plain_header(mut member: impl Read) -> io::Result<Vec<u8>> {
    let (mut bytes, mut length) = (vec![0; 8], [0; 4]);
    member.read_exact(&mut bytes)?;
    let width = if bytes[6] == 1 { 2 } else { 4 };
    member.read_exact(&mut length[..width])?;
    bytes.extend(&length[..width]);
    let (start, length) = (bytes.len(), u64::from(u32::from_le_bytes(length)));
    member.take(length.min(MAX_HEADER_BYTES)).read_to_end(&mut bytes)?;
    if length > MAX_HEADER_BYTES || bytes[start..].iter().filter(|byte| b"{[(".contains(byte)).count() > 2 {
        return Err(io::Error::other("its header is not that of an array of plain numbers"));
    }
    Ok(bytes)
}

fn read_header(member: impl Read) -> io::Result<Array> {
    let header = NpyHeader::from_reader(&plain_header(member)?[..])?;
    let unknown =
        || io::Error::other(format!("its type is {}, which is not a plain number", header.dtype().descr()));
    let DType::Plain(ty) = header.dtype() else { return Err(unknown()) };
    let dtype = match (ty.type_char(), ty.size_field()) {
        (TypeChar::Float, 2) => Dtype::F16,
        (TypeChar::Float, 4) => Dtype::F32,
        (TypeChar::Float, 8) => Dtype::F64,
        (TypeChar::Int, 1) => Dtype::I8,
        (TypeChar::Int, 2) => Dtype::I16,
        (TypeChar::Int, 4) => Dtype::I32,
        (TypeChar::Int, 8) => Dtype::I64,
        (TypeChar::Uint, 1) => Dtype::U8,
        (TypeChar::Uint, 2) => Dtype::U16,
        (TypeChar::Uint, 4) => Dtype::U32,
        (TypeChar::Uint, 8) => Dtype::U64,
        (TypeChar::Bool, 1) => Dtype::BOOL,
        _ => return Err(unknown()),
    };
    let shape = header.shape().iter().map(|&extent| extent as usize).collect();
    Ok(Array { shape, dtype, is_big_endian: ty.endianness() == Endianness::Big, order: header.order() })
}

impl Npz {
    fn elements(&self, tensor: &Stored) -> io::Result<Vec<u8>> {
        let mut archive = self.archive.borrow_mut();
        let mut member = archive.by_index(tensor.part)?;
        let array = read_header(&mut member)?;
        // Asking for one byte more reaches the member's end, where its checksum is checked.
        let mut bytes = Vec::new();
        member.take(tensor.bytes.len() as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() != tensor.bytes.len() {
            return Err(io::Error::other("its length does not match its shape"));
        }
        let width = array.dtype.bitsize() / 8;
        if array.is_big_endian {
            bytes.chunks_mut(width).for_each(<[u8]>::reverse);
        }
        Ok(if array.order == Order::Fortran { to_row_major(&bytes, &array.shape, width) } else { bytes })
    }
}

/// Elements of `width` bytes whose first axis varies fastest, with the last varying fastest instead.
fn to_row_major(bytes: &[u8], shape: &[usize], width: usize) -> Vec<u8> {
    let strides = diffc_ir::strides(shape);
    let mut reordered = vec![0; bytes.len()];
    for (mut index, element) in bytes.chunks(width).enumerate() {
        let mut place = 0;
        for (extent, stride) in shape.iter().zip(&strides) {
            place += index % extent * stride;
            index /= extent;
        }
        reordered[place * width..][..width].copy_from_slice(element);
    }
    reordered
}

impl Store for Npz {
    fn read(&self, tensor: &Stored) -> Result<Vec<u8>, Unreadable> {
        let elements = self.elements(tensor);
        self.file.check_unchanged()?;
        elements.map_err(|error| {
            Unreadable::Tensor(format!("is damaged ({error}); download or save the file again"))
        })
    }

    fn files(&self) -> Vec<&InputFile> {
        vec![&self.file]
    }
}
