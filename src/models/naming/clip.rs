//! The names of CLIP's text encoders. The architecture is written in transformers' names, without
//! `text_model.`

use super::{Respellings, respell};
use crate::source::Checkpoint;

const TOKEN_TABLE: &str = "token_embedding.weight";
const PROJECTION: &str = "text_projection.weight";
const NEST: &str = "text_model.";

const OPEN_CLIP: Respellings = &[
    ("embeddings.token_embedding", "token_embedding"),
    ("embeddings.position_embedding.weight", "positional_embedding"),
    ("encoder.layers", "transformer.resblocks"),
    ("layer_norm1", "ln_1"),
    ("layer_norm2", "ln_2"),
    ("self_attn", "attn"),
    ("fc1", "c_fc"),
    ("fc2", "c_proj"),
    ("final_layer_norm", "ln_final"),
];

/// What OpenCLIP stores as the rows of one `in_proj`, in their order.
const FUSED: [&str; 3] = ["q_proj.", "k_proj.", "v_proj."];

#[derive(Clone, Copy, Debug)]
pub(super) enum Spelling {
    /// Where it is `nested`, all but the projection is behind `text_model.`
    Transformers { nested: bool },
    /// The projection is a bare matrix `[in, out]`, unless it is a `linear` layer.
    OpenClip { linear: bool },
}

/// The prefix and spelling of each text encoder in a file.
pub(super) fn find(file: &Checkpoint) -> impl Iterator<Item = (String, Spelling)> {
    file.live_names().filter_map(|name| name.strip_suffix(TOKEN_TABLE)).filter_map(|before| {
        let has = |prefix: &str, start: &str| file.has_name_starting(&format!("{prefix}{start}"));
        match before.strip_suffix("embeddings.") {
            Some(model) if has(model, "encoder.layers.") => {
                let prefix = model.strip_suffix(NEST);
                Some((prefix.unwrap_or(model).into(), Spelling::Transformers { nested: prefix.is_some() }))
            }
            _ => has(before, "transformer.resblocks.")
                .then(|| (before.into(), Spelling::OpenClip { linear: has(before, PROJECTION) })),
        }
    })
}

impl Spelling {
    /// A tensor's name, or a module's path with its last dot.
    pub(super) fn path(self, path: &str) -> String {
        match self {
            Self::Transformers { nested: true } if !path.starts_with("text_projection.") => {
                format!("{NEST}{path}")
            }
            Self::Transformers { .. } => path.into(),
            Self::OpenClip { .. } if self.transposes(path) => "text_projection".into(),
            Self::OpenClip { .. } => {
                let mut path = respell(&format!("{path}."), OPEN_CLIP);
                path.pop();
                FUSED.iter().fold(path, |path, layer| path.replace(layer, "in_proj_"))
            }
        }
    }

    pub(super) fn transposes(self, name: &str) -> bool {
        matches!(self, Self::OpenClip { linear: false }) && name == PROJECTION
    }
}

pub(super) fn third(name: &str) -> Option<usize> {
    FUSED.iter().position(|layer| name.contains(layer))
}
