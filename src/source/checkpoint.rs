//! Named tensors in a mapped file. Values are read one tensor at a time, and only when asked for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use diffc_ir::{List, WeightError, Weights};
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::Dtype;
use sha2::{Digest, Sha256};

pub(crate) struct Checkpoint {
    pub(crate) path: PathBuf,
    pub(super) tensors: BTreeMap<String, Entry>,
    pub(super) file: Mmap,
}

pub(super) struct Entry {
    pub(super) shape: Vec<usize>,
    pub(super) dtype: Dtype,
    /// Inside the file, and as long as the shape and type say.
    pub(super) bytes: Range<usize>,
}

impl Checkpoint {
    /// The tensors' names, sorted.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(name)?.shape)
    }

    /// A tensor of any number type, as f32.
    pub(crate) fn values(&self, name: &str) -> Result<Vec<f32>, WeightError> {
        fn convert<const N: usize>(bytes: &[u8], element: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().map(|&chunk| element(chunk)).collect()
        }
        let entry = self.entry(name)?;
        let bytes = &self.file[entry.bytes.clone()];
        let values = match entry.dtype {
            Dtype::F32 => convert(bytes, f32::from_le_bytes),
            Dtype::F16 => convert(bytes, |x| f16::from_le_bytes(x).to_f32()),
            Dtype::BF16 => convert(bytes, |x| bf16::from_le_bytes(x).to_f32()),
            Dtype::F64 => convert(bytes, |x| f64::from_le_bytes(x) as f32),
            Dtype::I8 => convert(bytes, |x| i8::from_le_bytes(x).into()),
            Dtype::U8 => convert(bytes, |x| u8::from_le_bytes(x).into()),
            Dtype::I16 => convert(bytes, |x| i16::from_le_bytes(x).into()),
            Dtype::U16 => convert(bytes, |x| u16::from_le_bytes(x).into()),
            Dtype::I32 => convert(bytes, |x| i32::from_le_bytes(x) as f32),
            Dtype::U32 => convert(bytes, |x| u32::from_le_bytes(x) as f32),
            Dtype::I64 => convert(bytes, |x| i64::from_le_bytes(x) as f32),
            Dtype::U64 => convert(bytes, |x| u64::from_le_bytes(x) as f32),
            other => {
                return Err(
                    self.fault(name, &format!("has type {other}, which diffc does not read; save it as f32"))
                );
            }
        };
        self.release(entry.bytes.clone());
        Ok(values)
    }

    /// Feeds the whole file to a hash.
    pub(crate) fn hash_into(&self, hasher: &mut Sha256) {
        const CHUNK: usize = 4 << 20;
        for (index, chunk) in self.file.chunks(CHUNK).enumerate() {
            hasher.update(chunk);
            self.release(index * CHUNK..index * CHUNK + chunk.len());
        }
    }

    /// Takes pages that have been read out of the process's resident set.
    #[cfg_attr(not(unix), allow(unused_variables))]
    fn release(&self, bytes: Range<usize>) {
        #[cfg(unix)]
        // SAFETY: the map is shared, read-only and backed by a file, so dropped pages come back with
        // the same contents. The range is inside it.
        let _ = unsafe {
            self.file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, bytes.start, bytes.len())
        };
    }

    fn entry(&self, name: &str) -> Result<&Entry, WeightError> {
        self.tensors.get(name).ok_or_else(|| self.fault(name, "is missing"))
    }

    fn fault(&self, name: &str, problem: &str) -> WeightError {
        WeightError(format!("tensor {name:?} of {:?} {problem}", self.path))
    }
}

impl Weights for Checkpoint {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, WeightError> {
        let entry = self.entry(name)?;
        if entry.shape != shape {
            return Err(self.fault(name, &format!("is {}, not {}", List(&entry.shape), List(shape))));
        }
        // Integers would be a quantised weight, whose scale nothing here applies.
        if !matches!(entry.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16 | Dtype::F64) {
            return Err(
                self.fault(name, &format!("has type {}; weights must be f16, bf16, f32 or f64", entry.dtype))
            );
        }
        let values = self.values(name)?;
        if values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            Ok(values)
        } else {
            Err(self.fault(
                name,
                "holds a NaN or an infinity, so it is not finite; the file is damaged, so get it again",
            ))
        }
    }
}
