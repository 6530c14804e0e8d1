//! What the project's own tests and fuzzers call. It is not part of the stable API.

use std::path::Path;

use crate::cli::record::Record;
pub use crate::models::sharktank::Seeded;
use crate::models::{self, Model};
use crate::{Error, Failure, Options};

/// Whether a text is the record of a picture's settings. One that is must still be one when it is written again.
pub fn is_record(text: &str) -> bool {
    let Some(record) = Record::parse(text) else { return false };
    assert!(Record::parse(&record.to_string()).is_some(), "{record:?}");
    true
}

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
