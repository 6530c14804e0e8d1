//! The files of an artifact, as `docs/artifact.md` specifies them.
//!
//! Released artifacts must keep opening: add fields with defaults, and change the meaning of none
//! without a new version and a migration.

#![allow(missing_docs, reason = "`docs/artifact.md` describes every field")]

mod index;
mod needs;
mod pack;
mod plan;
pub mod recipe;
mod sampling;

pub use index::*;
pub use needs::*;
pub use pack::*;
pub use plan::*;
pub use sampling::*;

/// Bytes as lower-case hexadecimal, which is how hashes are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
