//! A loader gives a quad in the form that it has in memory, and the schedule converts it.
//!
//! A GPU waits for a load at the first instruction that uses its value. A schedule can therefore hide that
//! wait only if it decides when the conversion happens.

use crate::kernels::access::{TO_HALF, WIDEN, unpacked};
use crate::kernels::planes::BLOCKS;
use crate::kernels::shader::Shader;

/// Bytes are divided by this before they are multiplied in f16, so that a run of products stays small.
pub(super) const BYTE_SCALE: f32 = 128.0;

/// The form of a quad in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stored {
    Floats,
    /// Four f16, in a shader that has enabled that type.
    Halves,
    /// Four f16 in two words.
    PackedHalves,
    /// Four signed bytes in a word, which stand for floats.
    Bytes,
    /// Four words of bytes, for integer sums. They are never converted.
    Words,
    /// The words of a matrix in blocks that hold four quads: terms `k` to `k + 3`, where `k` is a multiple of 4.
    /// Its loader comes with `unpack_terms`, which gives those as floats.
    Blocks,
}

impl Stored {
    /// Its type in WGSL.
    pub(crate) fn ty(self) -> &'static str {
        match self {
            Self::Floats => "vec4f",
            Self::Halves => "vec4h",
            Self::PackedHalves => "vec2u",
            Self::Bytes => "u32",
            Self::Words => "vec4u",
            Self::Blocks => BLOCKS,
        }
    }

    /// An expression for the quad `stored` as a `vec4f`. Call [`Self::define`] first.
    pub(crate) fn as_floats(self, stored: &str) -> String {
        match self {
            Self::Floats | Self::Words => stored.into(),
            Self::Blocks => unreachable!("blocks are unpacked four quads at a time"),
            Self::Halves => format!("vec4f({stored})"),
            Self::PackedHalves => format!("widen({stored})"),
            Self::Bytes => format!("vec4f({})", unpacked(stored)),
        }
    }

    /// An expression for the quad `stored` as a `vec4h`, or else as a `vec4f`. Call [`Self::define`] first.
    pub(crate) fn converted(self, stored: &str, to_halves: bool) -> String {
        match self {
            _ if !to_halves => self.as_floats(stored),
            Self::Halves => stored.into(),
            Self::Floats => format!("to_half({stored})"),
            Self::Bytes => format!("vec4h({} * {:?})", self.as_floats(stored), 1.0 / BYTE_SCALE),
            Self::PackedHalves | Self::Words | Self::Blocks => format!("vec4h({})", self.as_floats(stored)),
        }
    }

    /// Writes the functions that its conversion calls.
    pub(crate) fn define(self, shader: &mut Shader, to_halves: bool) {
        match self {
            Self::PackedHalves => shader.define(WIDEN),
            Self::Floats if to_halves => shader.define(TO_HALF),
            _ => {}
        }
    }
}

/// What a caller's `locate`, `load_left` and `load_right` give.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loaders {
    pub(crate) left: Stored,
    pub(crate) right: Stored,
    /// Whether `locate` may give `PADDING`, which stands for a row of zeros. `load_left` then gives any row.
    pub(crate) is_padded: bool,
}
