//! A template is a shader's text with typed holes where its whole numbers go. Kernels that differ only in
//! those numbers can share a pipeline.
//!
//! A kernel declares a hole where it writes the number, with [`size`], [`offset`] or [`loop_bound`]:
//!
//! ```text
//! wgsl!(shader, "for (var k = 0u; k < {}; k++) {{", loop_bound(depth));
//! wgsl!(shader, "sum += input[row * {} + k + {}];", size(stride), offset(start));
//! ```
//!
//! Kernels build their expressions as strings, so a hole is displayed as a marker, which
//! [`Template::push`] turns back into a [`Hole`] as the line is appended. Every number that depends on a
//! shape should be a hole. One that is written as a plain literal is still right, but it is never shared.

use std::fmt;

/// Stands on both sides of a displayed hole. It is not a character of WGSL.
const MARKER: char = '§';

/// What a number does in a shader, which decides whether it may be read from a uniform.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum HoleKind {
    /// It is only added to an index, so a constant would make the code no faster.
    Offset,
    /// A loop runs while its counter is below it.
    LoopBound,
    /// Any other number that comes from a shape: an extent, a stride, a divisor or a limit.
    Size,
}

/// A `u32` of a shader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Hole {
    pub(crate) kind: HoleKind,
    pub(crate) value: usize,
}

/// A hole of the kind [`HoleKind::Offset`].
pub(crate) fn offset(value: usize) -> Hole {
    Hole { kind: HoleKind::Offset, value }
}

/// A hole of the kind [`HoleKind::LoopBound`].
pub(crate) fn loop_bound(value: usize) -> Hole {
    Hole { kind: HoleKind::LoopBound, value }
}

/// A hole of the kind [`HoleKind::Size`].
pub(crate) fn size(value: usize) -> Hole {
    Hole { kind: HoleKind::Size, value }
}

impl fmt::Display for Hole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = match self.kind {
            HoleKind::Offset => 'o',
            HoleKind::LoopBound => 'b',
            HoleKind::Size => 's',
        };
        write!(f, "{MARKER}{letter}{}{MARKER}", self.value)
    }
}

impl Hole {
    /// Reads what `Display` wrote between two markers.
    fn from_marked(marked: &str) -> Self {
        let (letter, digits) = marked.split_at(1);
        let value = digits.parse().expect("only a displayed hole has markers");
        match letter {
            "o" => offset(value),
            "b" => loop_bound(value),
            _ => size(value),
        }
    }
}

/// A place in a template where something is filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Gap {
    Number(Hole),
    /// The start of the entry point's body, where whole statements may go.
    Prologue,
}

/// WGSL with gaps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Template {
    /// Everything but the gaps.
    pub(crate) text: String,
    /// Each gap with its byte position in `text`, in order.
    pub(crate) gaps: Vec<(usize, Gap)>,
}

impl Template {
    /// Appends code, and records the holes that were displayed into it.
    pub(crate) fn push(&mut self, code: &str) {
        for (index, part) in code.split(MARKER).enumerate() {
            if index % 2 == 0 {
                self.text += part;
            } else {
                self.push_gap(Gap::Number(Hole::from_marked(part)));
            }
        }
    }

    pub(crate) fn push_gap(&mut self, gap: Gap) {
        self.gaps.push((self.text.len(), gap));
    }

    /// The finished code. `fill` is given each gap with its index, and says what goes there.
    pub(crate) fn render(&self, mut fill: impl FnMut(usize, Gap) -> String) -> String {
        let mut code = String::new();
        let mut copied = 0;
        for (index, &(position, gap)) in self.gaps.iter().enumerate() {
            code += &self.text[copied..position];
            code += &fill(index, gap);
            copied = position;
        }
        code + &self.text[copied..]
    }
}
