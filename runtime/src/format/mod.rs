//! The files of an artifact, as `docs/artifact.md` specifies them.
//!
//! Released artifacts must keep opening: add fields with defaults, and change the meaning of none
//! without a new version and a migration.

#![allow(missing_docs, reason = "`docs/artifact.md` describes every field")]

mod adapter;
mod index;
mod needs;
mod pack;
mod plan;
pub mod recipe;
mod runs;
mod sampling;

pub use adapter::*;
pub use index::*;
pub use needs::*;
pub use pack::*;
pub use plan::*;
pub use runs::*;
pub use sampling::*;
use sha2::{Digest, Sha256};

/// The SHA-256 of a text file. Carriage returns do not count, since git may add them on Windows.
pub fn text_sha256(text: &[u8]) -> String {
    let mut hasher = Sha256::new();
    for piece in text.split(|&byte| byte == b'\r') {
        hasher.update(piece);
    }
    hex(&hasher.finalize())
}

/// Bytes as lower-case hexadecimal, which is how hashes are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
