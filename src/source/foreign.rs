//! Files that people give as a model and are not one, so that a message can say what they are.

use super::Checkpoint;
use crate::{Error, Result};

pub(super) fn is_pointer(start: &[u8]) -> bool {
    start.starts_with(b"version https://git-lfs")
}

/// What a file is, if its first bytes tell.
pub(super) fn by_start(start: &[u8]) -> Option<&'static str> {
    let text = String::from_utf8_lossy(start)
        .trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
        .to_lowercase();
    Some(match start {
        [] => "is empty; download it again",
        [0x80, 2..=5, ..] => {
            "is a pickle that `torch.save` did not write; save the model's `state_dict()` with that"
        }
        [b'G', b'G', b'U', b'F', ..] => {
            "is a GGUF file, which diffc does not read; get the model as safetensors"
        }
        [0x1f, 0x8b, ..] | [b'7', b'z', 0xbc, ..] | [b'R', b'a', b'r', b'!', ..] => {
            "is a compressed archive; unpack it"
        }
        _ if is_pointer(start) => "is a Git LFS pointer; fetch the file with `git lfs pull`",
        _ if ["<!doctype html", "<html", "<head"]
            .iter()
            .any(|tag| text.starts_with('<') && text.contains(tag)) =>
        {
            "is an HTML page, saved in place of the file that it links to; download that file itself"
        }
        _ => return None,
    })
}

/// Parts of names, and what a file with one is.
const OTHER_MODELS: [(&[&str], &str); 5] = [
    (
        &["lora_down.", "lora_A.", "lora.down.", "lora_linear_layer.", ".hada_w1", ".lokr_w1"],
        "a LoRA, which changes a model; give that model, and this as --lora",
    ),
    (
        &["controlnet_cond_embedding.", "controlnet_down_blocks.", "input_hint_block.", "zero_convs."],
        "a ControlNet, which diffc does not implement; give the model that it steers",
    ),
    (
        &["double_blocks.", "single_transformer_blocks."],
        "a FLUX transformer. Of FLUX, diffc implements only the autoencoder",
    ),
    (&["joint_blocks.", ".norm1_context."], "an SD 3 transformer, which diffc does not implement"),
    (&["string_to_param.", "emb_params"], "a textual inversion, which diffc does not implement"),
];

impl Checkpoint {
    /// Fails if it is of a kind that is often taken for a model. A UNet beside any of these is still one,
    /// except that ControlNet's first files hold the model that they steer.
    pub(crate) fn check_is_a_model(&self) -> Result<()> {
        let has = |parts: &[&str]| self.names().any(|name| parts.iter().any(|part| name.contains(part)));
        let has_unet = !has(&["control_model."])
            && has(&["output_blocks.0.0.in_layers.0.weight", "up_blocks.0.resnets.0.time_emb_proj.weight"]);
        match OTHER_MODELS.iter().find(|(parts, _)| !has_unet && has(parts)) {
            Some((_, what)) => Err(Error::Model(format!("{:?} is {what}", self.path))),
            None => Ok(()),
        }
    }
}
