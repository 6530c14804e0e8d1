//! A stage's shader files. Equal text is one file, named for the first variant that has it, and naga
//! validates each.

use std::collections::HashMap;

use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::sharing::Text;
use crate::kernels::Tuning;
use crate::{Error, Result};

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
    /// By their text.
    shaders: HashMap<String, Shader>,
    name_uses: HashMap<String, usize>,
}

impl Shaders {
    pub(super) fn new(stage: &str) -> Self {
        Self { stage: stage.into(), shaders: HashMap::new(), name_uses: HashMap::new() }
    }

    pub(super) fn add(&mut self, text: &Text, tuning: &Tuning) -> Result<Shader> {
        if let Some(shader) = self.shaders.get(&text.source) {
            return Ok(shader.clone());
        }
        let name = format!("{}.{}", &text.name[..text.name.len().min(MAX_NAME_BYTES)], tuning.name());
        let uses = self.name_uses.entry(name.clone()).or_default();
        *uses += 1;
        let number = if *uses == 1 { String::new() } else { format!(".{uses}") };
        let file = format!("{}/{name}{number}.wgsl", self.stage);

        let module = validate(&text.source, tuning)
            .map_err(|problem| Error::Internal(format!("naga rejects {file}:\n{problem}")))?;
        let in_workgroup = module
            .global_variables
            .iter()
            .filter(|(_, variable)| variable.space == naga::AddressSpace::WorkGroup);
        // WebGPU counts each variable as a multiple of 16 bytes.
        let sizes = in_workgroup
            .map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16));
        let invocations =
            module.entry_points.iter().flat_map(|entry| entry.workgroup_size).map(u64::from).product();
        let shader = Shader { file, invocations, workgroup_bytes: sizes.map(u64::from).sum() };
        self.shaders.insert(text.source.clone(), shader.clone());
        Ok(shader)
    }

    /// Each file's path in the artifact, and its text.
    pub(super) fn files(&self) -> impl Iterator<Item = (&str, &str)> {
        self.shaders.iter().map(|(source, shader)| (shader.file.as_str(), source.as_str()))
    }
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
