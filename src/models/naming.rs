//! Architectures are written once, in diffusers' current names. This finds a file's own spelling.

use crate::source::Checkpoint;

/// Attention's layers, and what diffusers called them before version 0.17.
const OLD_ATTENTION: [(&str, &str); 4] =
    [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")];

#[derive(Default)]
pub(super) struct Naming {
    /// What precedes every name, as `module.` does in a file saved during training.
    prefix: String,
    pub(super) has_old_attention: bool,
}

impl Naming {
    pub(super) fn of(checkpoint: Option<&Checkpoint>) -> Self {
        let Some(checkpoint) = checkpoint else { return Self::default() };
        let prefixes =
            checkpoint.names().filter_map(|name| name.strip_suffix("time_embedding.linear_1.weight"));
        let prefixes: Vec<&str> =
            prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.')).collect();
        // With several models in the file, only bare names say which is meant.
        let prefix = if let [only] = prefixes[..] { only } else { "" };
        let is_old = |name: &str| name.starts_with(prefix) && name.ends_with(".query.weight");
        Self { prefix: prefix.into(), has_old_attention: checkpoint.names().any(is_old) }
    }

    /// The file's name for a layer's `weight` or `bias`.
    pub(super) fn tensor(&self, layer: &str, parameter: &str) -> String {
        let renamed = OLD_ATTENTION
            .iter()
            .filter(|_| self.has_old_attention)
            .find_map(|(new, old)| Some(format!("{}.{old}", layer.strip_suffix(new)?.strip_suffix('.')?)));
        format!("{}{}.{parameter}", self.prefix, renamed.as_deref().unwrap_or(layer))
    }

    /// A name of the file without its prefix, if it has the prefix.
    pub(super) fn bare<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(&self.prefix)
    }
}
