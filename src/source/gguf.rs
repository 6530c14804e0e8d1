//! GGUF: a header of settings and of tensors' records, and then the tensors, as floats or in blocks.

use std::collections::BTreeMap;
use std::io::{BufReader, Read};
use std::path::Path;

use diffc_ir::BlockFormat;
use safetensors::Dtype;

use super::checkpoint::{Checkpoint, Entry, Stored, byte_size};
use super::limits::{MAX_HEADER_BYTES, MAX_RANK, MAX_TENSORS, too_many_tensors, unreadable};
use super::reading::InputFile;
use crate::{Failure, Result};

pub(super) const MAGIC: &[u8] = b"GGUF";

const MAX_SETTINGS: u64 = 100_000;
/// A list of texts or of numbers takes several times its size in the file, and the longest are vocabularies.
const MAX_LIST_ITEMS: u64 = 1 << 21;
const DEFAULT_ALIGNMENT: usize = 32;

/// city96's converter stores a convolution as rows of 256, and its true shape under this key and its name.
const TRUE_SHAPE: &str = "comfy.gguf.orig_shape.";

/// The types that diffc does not read, by their numbers, so that a refusal can name them.
const OTHER_TYPES: [(u32, &str); 22] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (20, "IQ4_NL"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (23, "IQ4_XS"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
];

/// The tokenizer that a language model's file carries.
pub(crate) struct Tokens {
    /// By id.
    pub(crate) texts: Vec<String>,
    /// Whether each is matched whole, before any text is split.
    pub(crate) is_added: Vec<bool>,
    /// Those of a byte-pair encoding.
    pub(crate) merges: Vec<String>,
    /// Those of a unigram model's pieces, and its compiled normaliser.
    pub(crate) scores: Vec<f64>,
    pub(crate) charsmap: Vec<u8>,
}

enum Setting {
    Number(f64),
    Text(String),
    Numbers(Vec<f64>),
    Texts(Vec<String>),
}

struct Record {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: u64,
}

struct Header {
    settings: BTreeMap<String, Setting>,
    records: Vec<Record>,
    bytes: usize,
}

/// A problem continues "the file cannot be read as GGUF: ".
type Parsed<T> = std::result::Result<T, String>;

struct Reader<R> {
    source: R,
    /// How many bytes have been read, and how many the file has.
    position: u64,
    length: u64,
}

impl<R: Read> Reader<R> {
    /// Fails unless so many more bytes can be part of the header. It comes before any allocation.
    fn expect(&self, bytes: u64) -> Parsed<()> {
        let end = self.position.saturating_add(bytes);
        if end > self.length {
            return Err(format!(
                "its header runs past its {} bytes, so it is truncated or damaged",
                self.length
            ));
        }
        if end > MAX_HEADER_BYTES {
            return Err(format!("its header has more than the limit of {MAX_HEADER_BYTES} bytes"));
        }
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Parsed<()> {
        self.expect(bytes.len() as u64)?;
        self.position += bytes.len() as u64;
        self.source.read_exact(bytes).map_err(|error| error.to_string())
    }

    fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Parsed<String> {
        let length = self.u64()?;
        self.expect(length)?;
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    fn number(&mut self, kind: u32) -> Parsed<f64> {
        Ok(match kind {
            0 | 7 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            10 => self.u64()? as f64,
            11 => i64::from_le_bytes(self.array()?) as f64,
            12 => f64::from_le_bytes(self.array()?),
            9 => return Err("a setting has lists inside a list, which ggml does not read either".into()),
            _ => return Err(format!("a setting has the unknown type {kind}")),
        })
    }

    /// `room` is how many more items all the lists may have.
    fn setting(&mut self, room: &mut u64) -> Parsed<Setting> {
        const TEXT: u32 = 8;
        const LIST: u32 = 9;
        match self.u32()? {
            TEXT => self.text().map(Setting::Text),
            LIST => {
                let kind = self.u32()?;
                let count = self.u64()?;
                self.expect(count)?;
                let too_long = || format!("its lists have more than the limit of {MAX_LIST_ITEMS} items");
                *room = room.checked_sub(count).ok_or_else(too_long)?;
                match kind {
                    TEXT => (0..count).map(|_| self.text()).collect::<Parsed<_>>().map(Setting::Texts),
                    _ => (0..count).map(|_| self.number(kind)).collect::<Parsed<_>>().map(Setting::Numbers),
                }
            }
            kind => self.number(kind).map(Setting::Number),
        }
    }

    fn record(&mut self) -> Parsed<Record> {
        let name = self.text()?;
        let rank = self.u32()?;
        if rank as usize > MAX_RANK {
            return Err(format!("a tensor has more than the limit of {MAX_RANK} axes"));
        }
        // GGUF lists the innermost axis first.
        let mut shape = Vec::new();
        for _ in 0..rank {
            shape.insert(0, usize::try_from(self.u64()?).unwrap_or(usize::MAX));
        }
        Ok(Record { name, shape, kind: self.u32()?, offset: self.u64()? })
    }

    fn header(mut self) -> Parsed<Header> {
        self.array::<4>()?;
        match self.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 && version > 0 => return Err("it is big-endian".into()),
            version => return Err(format!("it has version {version}, and diffc reads 2 and 3")),
        }
        let tensor_count = self.u64()?;
        let setting_count = self.u64()?;
        if tensor_count > MAX_TENSORS as u64 {
            return Err(too_many_tensors());
        }
        if setting_count > MAX_SETTINGS {
            return Err(format!("it has more than the limit of {MAX_SETTINGS} settings"));
        }
        let mut settings = BTreeMap::new();
        let mut room = MAX_LIST_ITEMS;
        for _ in 0..setting_count {
            settings.insert(self.text()?, self.setting(&mut room)?);
        }
        let records = (0..tensor_count).map(|_| self.record()).collect::<Parsed<_>>()?;
        Ok(Header { settings, records, bytes: self.position as usize })
    }
}

/// The type of a tensor's bytes, and their format if they are blocks.
fn type_of(path: &Path, Record { name, kind, .. }: &Record) -> Result<(Dtype, Option<BlockFormat>)> {
    let format = match kind {
        0 => return Ok((Dtype::F32, None)),
        1 => return Ok((Dtype::F16, None)),
        30 => return Ok((Dtype::BF16, None)),
        2 => BlockFormat::Q4_0,
        3 => BlockFormat::Q4_1,
        6 => BlockFormat::Q5_0,
        7 => BlockFormat::Q5_1,
        8 => BlockFormat::Q8_0,
        10 => BlockFormat::Q2_K,
        11 => BlockFormat::Q3_K,
        12 => BlockFormat::Q4_K,
        13 => BlockFormat::Q5_K,
        14 => BlockFormat::Q6_K,
        _ => {
            let known = OTHER_TYPES.iter().find(|(number, _)| number == kind);
            let kind = known.map_or_else(|| format!("number {kind}"), |(_, name)| name.to_string());
            return Err(Failure::model(format!(
                "tensor {name:?} of {path:?} has the GGUF type {kind}, which diffc does not read. It reads F32, F16, BF16, \
                 Q8_0, Q4_0, Q4_1, Q5_0, Q5_1 and Q2_K to Q6_K; get a file of those, such as a Q4_K_M"
            ))
            .with_tensor(name));
        }
    };
    Ok((Dtype::U8, Some(format)))
}

fn elements(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent))
}

impl Header {
    /// A tensor's shape and place, in a file of this length.
    fn entry(
        &self,
        record: &Record,
        dtype: Dtype,
        format: Option<BlockFormat>,
        length: usize,
    ) -> Parsed<Entry> {
        let Record { name, shape, offset, .. } = record;
        let alignment = match self.settings.get("general.alignment") {
            Some(&Setting::Number(alignment)) if (alignment as u32).is_power_of_two() => {
                alignment as u32 as usize
            }
            Some(_) => return Err("its alignment is not a power of two".into()),
            None => DEFAULT_ALIGNMENT,
        };
        let bytes = match format {
            Some(format) if !shape.last().is_some_and(|row| row.is_multiple_of(format.length())) => {
                return Err(format!("the rows of {name:?} are not whole blocks of {}", format.length()));
            }
            Some(format) => {
                elements(shape).and_then(|count| (count / format.length()).checked_mul(format.block_bytes()))
            }
            None => byte_size(shape, dtype),
        };
        let start = self.bytes.next_multiple_of(alignment).saturating_add(*offset as usize);
        let end = start.saturating_add(bytes.unwrap_or(usize::MAX));
        if end > length {
            return Err(format!("it has {length} bytes, where {name:?} ends at {end}, so it is truncated"));
        }

        let mut true_shape = shape.clone();
        if let Some(Setting::Numbers(extents)) = self.settings.get(&format!("{TRUE_SHAPE}{name}")) {
            true_shape = extents.iter().map(|&extent| extent as usize).collect();
            if elements(&true_shape) != elements(shape) {
                return Err(format!("the shape that its settings give {name:?} does not fit that tensor"));
            }
        }
        Ok(Entry { shape: true_shape, stored: Some(Stored { dtype, part: 0, bytes: start..end }) })
    }

    fn tokens(&mut self) -> Option<Tokens> {
        const CONTROL: f64 = 3.0;
        const USER_DEFINED: f64 = 4.0;
        let mut take = |key: &str| self.settings.remove(&format!("tokenizer.ggml.{key}"));
        let Setting::Texts(texts) = take("tokens")? else { return None };
        let merges = if let Some(Setting::Texts(merges)) = take("merges") { merges } else { Vec::new() };
        let mut numbers =
            |key| if let Some(Setting::Numbers(numbers)) = take(key) { numbers } else { Vec::new() };
        let kinds = numbers("token_type");
        let charsmap = numbers("precompiled_charsmap").into_iter().map(|byte| byte as i16 as u8).collect();
        let is_added =
            (0..texts.len()).map(|id| matches!(kinds.get(id), Some(&(CONTROL | USER_DEFINED)))).collect();
        Some(Tokens { texts, is_added, merges, scores: numbers("scores"), charsmap })
    }
}

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let file = InputFile::open(path)?;
    let length = file.len();
    let damaged = |problem: String| unreadable(path, "GGUF", &problem);
    let read =
        |handle| Reader { source: BufReader::new(handle), position: 0, length: length as u64 }.header();
    let mut header = file.with_handle(read)?.map_err(damaged)?;

    let mut checkpoint = Checkpoint::new(path, BTreeMap::new(), Some(Box::new(file)));
    let mut places = Vec::new();
    for record in &header.records {
        let (dtype, format) = type_of(path, record)?;
        let entry = header.entry(record, dtype, format, length).map_err(damaged)?;
        places.extend(entry.stored.iter().map(|stored| (stored.bytes.start, stored.bytes.end)));
        if checkpoint.tensors.insert(record.name.clone(), entry).is_some() {
            return Err(damaged(format!("it has two tensors named {:?}", record.name)));
        }
        checkpoint.blocks.extend(format.map(|format| (record.name.clone(), format)));
    }
    places.sort_unstable();
    if places.windows(2).any(|pair| pair[0].1 > pair[1].0) {
        return Err(damaged("its tensors overlap".into()));
    }

    checkpoint.tokens = header.tokens();
    for (key, setting) in header.settings {
        match setting {
            Setting::Number(number) => checkpoint.metadata.insert(key, number.to_string()),
            Setting::Text(text) => checkpoint.metadata.insert(key, text),
            Setting::Numbers(_) | Setting::Texts(_) => None,
        };
    }
    if let Some(count) =
        checkpoint.metadata.get("split.count").filter(|count| !["0", "1"].contains(&count.as_str()))
    {
        return Err(Failure::model(format!(
            "{path:?} is one of {count:?} parts of a GGUF; join them with `llama-gguf-split --merge`"
        )));
    }
    Ok(checkpoint)
}
