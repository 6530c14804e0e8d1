//! The file of winners, by adapter and driver, and then by target. It holds choices alone, so a compile with it is reproducible.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use diffc_codegen::Winners;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::IoContext;

const FORMAT: &str = "diffc-tuning";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct TuningFile {
    format: String,
    version: u32,
    pub(crate) devices: BTreeMap<String, BTreeMap<String, Winners>>,
}

impl Default for TuningFile {
    fn default() -> Self {
        Self { format: FORMAT.into(), version: VERSION, devices: BTreeMap::new() }
    }
}

impl TuningFile {
    /// The inner error is why a file that is there cannot be used.
    pub(crate) fn read(path: &Path) -> Result<Result<Self, String>> {
        Ok(match serde_json::from_reader::<_, Self>(BufReader::new(File::open(path).reading(path)?)) {
            Ok(file) if file.format != FORMAT => Err("it is not one of diffc's".into()),
            Ok(file) if file.version > VERSION => {
                Err(format!("it has the newer format version {}", file.version))
            }
            Ok(file) => Ok(file),
            Err(error) => Err(format!("it is damaged ({error})")),
        })
    }
}
