//! The names of T5's encoder. The network is written in transformers' names.

use crate::Result;
use crate::models::naming::{Naming, Respellings, Scheme, respell};
use crate::source::Checkpoint;

const LLAMA_CPP_NAMES: Respellings = &[
    ("shared", "token_embd"),
    ("encoder.final_layer_norm", "enc.output_norm"),
    ("encoder.block", "enc.blk"),
    ("layer.0.layer_norm", "attn_norm"),
    ("layer.0.SelfAttention.q", "attn_q"),
    ("layer.0.SelfAttention.k", "attn_k"),
    ("layer.0.SelfAttention.v", "attn_v"),
    ("layer.0.SelfAttention.o", "attn_o"),
    ("layer.0.SelfAttention.relative_attention_bias", "attn_rel_b"),
    ("layer.1.layer_norm", "ffn_norm"),
    ("layer.1.DenseReluDense.wi_0", "ffn_gate"),
    ("layer.1.DenseReluDense.wi_1", "ffn_up"),
    ("layer.1.DenseReluDense.wo", "ffn_down"),
];
/// The table has two names in transformers, and a file may have either.
const OWN_TABLE: Respellings = &[("shared", "encoder.embed_tokens")];

pub(super) fn find(file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
    let names = |scheme, prefix: &str, respellings| -> Box<dyn Naming> {
        Box::new(Names { scheme: Scheme(scheme), prefix: prefix.into(), respellings })
    };
    for name in file.live_names() {
        if let Some(prefix) = name.strip_suffix("enc.blk.0.attn_norm.weight") {
            return Ok(Some(names("llama.cpp's", prefix, LLAMA_CPP_NAMES)));
        }
        if let Some(prefix) = name.strip_suffix("encoder.block.0.layer.0.layer_norm.weight") {
            let respellings = if file.has(&format!("{prefix}shared.weight")) { &[] } else { OWN_TABLE };
            return Ok(Some(names("transformers'", prefix, respellings)));
        }
    }
    Ok(None)
}

#[derive(Debug)]
struct Names {
    scheme: Scheme,
    prefix: String,
    respellings: Respellings,
}

impl Naming for Names {
    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn prefix(&self) -> &str {
        &self.prefix
    }

    fn module(&self, module: &str) -> String {
        format!("{}{}", self.prefix, respell(&format!("{module}."), self.respellings))
    }
}
