//! The text form, which `docs/ir.md` describes. What [`print`] writes, [`parse`] reads back.

mod attributes;
mod lexer;
mod parser;
mod printer;

pub use lexer::ParseError;
pub use parser::{is_text_form, parse};
pub use printer::{print, value_names};

/// The first word of the text form.
const MAGIC: &str = "diffc-ir";

/// The newest version of the text form, which follows [`MAGIC`].
const VERSION: usize = 1;
