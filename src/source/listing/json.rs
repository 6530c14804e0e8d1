//! JSON from each name to its shape: `[512]`, or an object with a `"shape"`, as in a safetensors
//! header. Types and offsets say nothing about the architecture, and are skipped.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{Listed, Page};
use crate::Result;
use crate::source::Checkpoint;

/// `json` is the page's object.
pub(in crate::source) fn read(page: &Page<'_>, json: &str) -> Result<Checkpoint> {
    page.parse_json::<Listed>(json)?.into_checkpoint(page)
}

// These visitors fail while the parser is still at the fault, which gives its line and column.

impl<'de> Deserialize<'de> for Listed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Listed {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object from names to shapes")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else {
                let shape = map.next_value_seed(ShapeOf(&name))?;
                self.add(name, shape).map_err(de::Error::custom)?;
            }
        }
        Ok(self)
    }
}

/// Reads the named tensor's shape.
struct ShapeOf<'a>(&'a str);

impl<'de> de::DeserializeSeed<'de> for ShapeOf<'_> {
    type Value = Vec<usize>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Vec<usize>, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ShapeOf<'_> {
    type Value = Vec<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a shape, or an object with a \"shape\", for {:?}", self.0)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, extents: A) -> Result<Vec<usize>, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(extents))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Vec<usize>, A::Error> {
        let mut shape = None;
        while let Some(key) = fields.next_key::<String>()? {
            if key == "shape" {
                shape = Some(fields.next_value()?);
            } else {
                fields.next_value::<IgnoredAny>()?;
            }
        }
        shape.ok_or_else(|| de::Error::custom(format!("{:?} has no \"shape\"", self.0)))
    }
}
