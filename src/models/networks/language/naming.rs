//! The names of a language model. The network is written in transformers' names, without `model.`

use crate::Result;
use crate::models::Stage;
use crate::models::lora::{Finder, Layers, Target};
use crate::models::naming::{Naming, Respellings, Scheme, respell};
use crate::source::Checkpoint;

pub(super) const LLAMA_CPP: Scheme = Scheme("llama.cpp's");

const LLAMA_CPP_NAMES: Respellings = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub(super) fn find(file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
    for name in file.live_names() {
        for (is_llama_cpp, table) in [(false, "embed_tokens.weight"), (true, "token_embd.weight")] {
            let Some(prefix) = name.strip_suffix(table) else { continue };
            let names = Names { prefix: prefix.into(), is_llama_cpp };
            if file.has_name_starting(&names.module("layers.0.mlp.gate_proj")) {
                return Ok(Some(Box::new(names)));
            }
        }
    }
    Ok(None)
}

#[derive(Debug)]
struct Names {
    prefix: String,
    is_llama_cpp: bool,
}

impl Naming for Names {
    fn scheme(&self) -> Scheme {
        if self.is_llama_cpp { LLAMA_CPP } else { Scheme("transformers'") }
    }

    fn prefix(&self) -> &str {
        &self.prefix
    }

    fn module(&self, module: &str) -> String {
        let respellings = if self.is_llama_cpp { LLAMA_CPP_NAMES } else { &[] };
        format!("{}{}", self.prefix, respell(&format!("{module}."), respellings))
    }
}

/// LoRAs name the layers as transformers does. They may also change layers that the stage does not run.
pub(super) fn lora_layers(stage: &Stage) -> Finder<'_> {
    let layers = Layers::of(stage, str::to_owned);
    Box::new(move |name| {
        let name = name.strip_prefix("model_").unwrap_or(name);
        let inside_layer = name.strip_prefix("layers_").and_then(|numbered| numbered.split_once('_'));
        let twin = inside_layer.map(|(_, inside)| layers.find(&format!("layers_0_{inside}")));
        match layers.find(name) {
            Target::Unknown if matches!(twin, Some(Target::Layer(..))) => Target::NotRun,
            target => target,
        }
    })
}
