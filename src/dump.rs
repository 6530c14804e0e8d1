//! `--dump-ir`: the graph as built and after each pass, in files that compile as models.

use std::fs;
use std::path::Path;

use diffc_ir::Graph;

use crate::error::{Error, IoContext, Result};
use crate::models::Instance;

pub(crate) struct IrDump<'a> {
    folder: Option<&'a Path>,
    /// Starts the names of the current graph's files.
    stem: String,
    written: usize,
    failure: Option<Error>,
}

impl<'a> IrDump<'a> {
    /// Without a folder, nothing is written.
    pub(crate) fn new(folder: Option<&'a Path>) -> Self {
        Self { folder, stem: String::new(), written: 0, failure: None }
    }

    pub(crate) fn start(&mut self, instance: &Instance) {
        let graph = &instance.graph;
        (self.stem, self.written) = (format!("{}{}", graph.stage(), instance.suffix()), 0);
        self.record("source", graph);
    }

    pub(crate) fn record(&mut self, pass: &str, graph: &Graph) {
        let Some(folder) = self.folder else { return };
        let path = folder.join(format!("{}-{}-{pass}.ir", self.stem, self.written));
        let outcome = fs::create_dir_all(folder).and_then(|()| fs::write(&path, diffc_ir::print([graph])));
        self.failure = self.failure.take().or(outcome.writing(&path).err());
        self.written += 1;
    }

    /// Fails if a file could not be written.
    pub(crate) fn check(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}
