//! What the project's own tests and fuzzers call. It is not part of the stable API.

use std::path::Path;

pub use crate::models::sharktank::Seeded;
use crate::models::{self, Model};
use crate::{Error, Failure, Options};

/// Reads a file as every command would, values included, and writes nothing.
pub fn read_through(path: &Path) -> Result<(), Error> {
    const MOST_BYTES: u64 = 1 << 20;
    let model = Model::load(path, Options::default().request());
    if let Ok(file) = models::open_tensors(path) {
        for (name, _, _, bytes) in file.stored() {
            if bytes <= MOST_BYTES {
                file.values(name).map_err(Failure::from)?;
            }
        }
    }
    model?;
    Ok(())
}
