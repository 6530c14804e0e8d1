//! This module collects a stage's shader files, and has naga validate each. Shaders with equal text share one
//! file, which is named after the first variant that has it.
//!
//! Those files are for people and tools. A runtime reads a plan's shaders from a *bundle*, which has them all and is
//! named by its hash. A browser then makes one request where it would make hundreds, and cannot get a stale one.

use std::collections::HashMap;

use diffc_runtime::internal::{Bundle, text_sha256};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use serde_json::Value;

use super::sharing::Text;
use crate::kernels::Tuning;
use crate::{Error, Folder, Result};

/// Leaves room in a file name for the variant, a number and the extension.
const MAX_NAME_BYTES: usize = 120;

/// A validated shader, and what it asks of a device.
#[derive(Clone)]
pub(super) struct Shader {
    pub(super) file: String,
    pub(super) invocations: u64,
    pub(super) workgroup_bytes: u64,
}

pub(super) struct Shaders {
    stage: String,
    /// Every shader so far, by its text.
    shaders: HashMap<String, Shader>,
    /// Their texts, by their files.
    sources: HashMap<String, String>,
    /// The most bytes in a bundle.
    bundle_bytes: usize,
    /// How many different shaders have asked for each name.
    name_uses: HashMap<String, usize>,
}

impl Shaders {
    pub(super) fn new(stage: &str, bundle_bytes: u64) -> Self {
        Self {
            stage: stage.into(),
            shaders: HashMap::new(),
            sources: HashMap::new(),
            bundle_bytes: bundle_bytes as usize,
            name_uses: HashMap::new(),
        }
    }

    /// Validates a shader and gives it a file, unless one with the same text is there already.
    pub(super) fn add(&mut self, text: &Text, tuning: &Tuning) -> Result<Shader> {
        if let Some(shader) = self.shaders.get(&text.source) {
            return Ok(shader.clone());
        }
        let file = self.new_file(&text.name, tuning);
        let module = validate(&text.source, tuning)
            .map_err(|problem| Error::Internal(format!("naga rejects {file}:\n{problem}")))?;
        let shader =
            Shader { file, invocations: invocations(&module), workgroup_bytes: workgroup_bytes(&module) };
        self.shaders.insert(text.source.clone(), shader.clone());
        self.sources.insert(shader.file.clone(), text.source.clone());
        Ok(shader)
    }

    /// A path that no other shader has. The second shader with one name gets `.2` before its extension.
    fn new_file(&mut self, name: &str, tuning: &Tuning) -> String {
        let name = format!("{}.{}", &name[..name.len().min(MAX_NAME_BYTES)], tuning.name());
        let uses = self.name_uses.entry(name.clone()).or_default();
        *uses += 1;
        let number = if *uses == 1 { String::new() } else { format!(".{uses}") };
        format!("{}/{name}{number}.wgsl", self.stage)
    }

    /// Writes some of the shaders as bundles: one, unless that would be too large.
    pub(super) fn write_bundles(&self, folder: &dyn Folder, files: &[String]) -> Result<Vec<Bundle>> {
        const END: &str = "\n}\n";
        let mut texts: Vec<String> = Vec::new();
        for file in files {
            let field =
                format!("{}: {}", Value::from(file.as_str()), Value::from(self.sources[file].as_str()));
            match texts.last_mut() {
                Some(text) if text.len() + 2 + field.len() + END.len() <= self.bundle_bytes => {
                    *text += &format!(",\n{field}");
                }
                _ => texts.push(format!("{{\n{field}")),
            }
        }

        let mut bundles = Vec::new();
        for text in texts {
            let text = text + END;
            let sha256 = text_sha256(text.as_bytes());
            let file = format!("{}/shaders-{sha256}.json", self.stage);
            folder.write_file(&file, text.as_bytes())?;
            bundles.push(Bundle { file, sha256 });
        }
        Ok(bundles)
    }

    /// Writes each shader as a file of its own.
    pub(super) fn write_files(&self, folder: &dyn Folder) -> Result<()> {
        for (file, source) in &self.sources {
            folder.write_file(file, source.as_bytes())?;
        }
        Ok(())
    }
}

/// The threads in a workgroup of a shader, which has one entry point.
fn invocations(module: &naga::Module) -> u64 {
    let mut threads = 1;
    for entry in &module.entry_points {
        for extent in entry.workgroup_size {
            threads *= u64::from(extent);
        }
    }
    threads
}

fn workgroup_bytes(module: &naga::Module) -> u64 {
    let mut total = 0;
    for (_, variable) in module.global_variables.iter() {
        if variable.space == naga::AddressSpace::WorkGroup {
            let bytes = module.types[variable.ty].inner.size(module.to_ctx());
            // WebGPU counts each variable as a multiple of 16 bytes.
            total += u64::from(bytes.next_multiple_of(16));
        }
    }
    total
}

/// Allows only what the tuning declares, so a portable shader cannot use a feature by accident.
fn validate(source: &str, tuning: &Tuning) -> Result<naga::Module, String> {
    let mut allowed = Capabilities::empty();
    allowed.set(Capabilities::SUBGROUP, tuning.uses.subgroups);
    allowed.set(Capabilities::SHADER_FLOAT16, tuning.uses.f16);
    allowed.set(Capabilities::COOPERATIVE_MATRIX, tuning.uses.matrices.is_some());
    let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    Validator::new(ValidationFlags::all(), allowed)
        .validate(&module)
        .map_err(|error| error.emit_to_string(source))?;
    Ok(module)
}
