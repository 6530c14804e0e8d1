//! The tensors that a pickle describes, under the keys that lead to them.

use safetensors::Dtype;

use super::pickle::{Id, Object, Pickle};
use crate::source::limits::{MAX_NAME_BYTES, MAX_RANK, MAX_TENSORS};

const MAX_NESTING: usize = 32;
/// A dictionary may be reached by many ways, so this bounds the entries that are looked at.
const MAX_ENTRIES: usize = 10 * MAX_TENSORS;

/// Each type's storage class, and its own name.
const TYPES: [(&str, &str, Dtype); 13] = [
    ("FloatStorage", "float32", Dtype::F32),
    ("HalfStorage", "float16", Dtype::F16),
    ("BFloat16Storage", "bfloat16", Dtype::BF16),
    ("DoubleStorage", "float64", Dtype::F64),
    ("LongStorage", "int64", Dtype::I64),
    ("IntStorage", "int32", Dtype::I32),
    ("ShortStorage", "int16", Dtype::I16),
    ("CharStorage", "int8", Dtype::I8),
    ("ByteStorage", "uint8", Dtype::U8),
    ("UntypedStorage", "uint8", Dtype::U8),
    ("BoolStorage", "bool", Dtype::BOOL),
    ("Float8_e4m3fnStorage", "float8_e4m3fn", Dtype::F8_E4M3),
    ("Float8_e5m2Storage", "float8_e5m2", Dtype::F8_E5M2),
];

/// A strided view of a storage, in elements.
pub(super) struct Described<'a> {
    pub(super) storage: &'a str,
    pub(super) dtype: Dtype,
    pub(super) offset: usize,
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<usize>,
}

impl<'a> Pickle<'a> {
    pub(super) fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Object::Sequence(items) = &self.objects[id] { Some(items) } else { None }
    }

    pub(super) fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) | Object::Global(text) = self.objects[id] { Some(text) } else { None }
    }

    fn size(&self, id: Id) -> Option<usize> {
        if let Object::Int(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    fn dtype(&self, id: Id) -> Option<Dtype> {
        let name = self.text(id)?;
        TYPES.iter().find(|&&(storage, own, _)| name == storage || name == own).map(|&(.., dtype)| dtype)
    }

    /// A storage's key and type.
    pub(super) fn storage(&self, id: Id) -> Option<(&'a str, Dtype)> {
        let Object::Persistent(fields) = self.objects[id] else { return None };
        let &[_, class, key, ..] = self.sequence(fields)? else { return None };
        Some((self.text(key).filter(|key| key.len() <= MAX_NAME_BYTES)?, self.dtype(class)?))
    }

    fn call(&self, id: Id) -> Option<[Id; 2]> {
        if let Object::Mapping { call, .. } = self.objects[id] { call } else { None }
    }

    /// What `torch._utils` would rebuild, through a parameter's and a subclass's wrappers.
    fn tensor(&self, id: Id) -> Option<Described<'a>> {
        let mut call = self.call(id)?;
        for _ in 0..MAX_NESTING {
            call = match (self.text(call[0])?, self.sequence(call[1])?) {
                ("_rebuild_parameter" | "_rebuild_parameter_with_state", &[inner, ..]) => self.call(inner)?,
                ("_rebuild_from_type_v2", &[function, _, arguments, ..]) => [function, arguments],
                (
                    name @ ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3"),
                    arguments @ &[storage, offset, shape, strides, ..],
                ) => {
                    let (storage, dtype) = self.storage(storage)?;
                    let dtype = if name.ends_with('3') { self.dtype(*arguments.get(6)?)? } else { dtype };
                    let sizes = |id| {
                        self.sequence(id)
                            .filter(|axes| axes.len() <= MAX_RANK)?
                            .iter()
                            .map(|&own| self.size(own))
                            .collect::<Option<Vec<_>>>()
                    };
                    let (shape, strides) = sizes(shape)
                        .zip(sizes(strides))
                        .filter(|(shape, strides)| shape.len() == strides.len())?;
                    return Some(Described { storage, dtype, offset: self.size(offset)?, shape, strides });
                }
                _ => return None,
            };
        }
        None
    }

    /// Those in dictionaries at any depth, with dots between the keys. `state_dict` is no part of a name.
    /// Outer ones come first, except that those which lie loose in the root come last.
    pub(super) fn tensors(&self) -> Result<Vec<(String, Described<'a>)>, String> {
        let (mut found, mut pending, mut entries) = (Vec::new(), vec![(String::new(), vec![self.root])], 0);
        let mut loose = 0;
        while let Some((prefix, way)) = pending.pop() {
            let Object::Mapping { items, .. } = &self.objects[way[way.len() - 1]] else { continue };
            for &[key, value] in items.as_chunks().0 {
                entries += 1;
                if entries > MAX_ENTRIES || found.len() > MAX_TENSORS || way.len() > MAX_NESTING {
                    return Err(format!(
                        "it is past the limit of {MAX_TENSORS} tensors, in dictionaries nested {MAX_NESTING} deep"
                    ));
                }
                let Some(key) = self.text(key).filter(|key| prefix.len() + key.len() <= MAX_NAME_BYTES)
                else {
                    continue;
                };
                match (self.tensor(value), &self.objects[value]) {
                    (Some(tensor), _) => found.push((format!("{prefix}{key}"), tensor)),
                    (_, Object::Mapping { items, .. }) if !items.is_empty() && !way.contains(&value) => {
                        let prefix =
                            if key == "state_dict" { prefix.clone() } else { format!("{prefix}{key}.") };
                        pending.push((prefix, [&way[..], &[value]].concat()));
                    }
                    _ => {}
                }
            }
            if way.len() == 1 {
                loose = found.len();
            }
        }
        found.rotate_left(loose);
        Ok(found)
    }
}
