//! Checkpoints that people give as a model and that diffc cannot compile, so that a message can say what they are.

use crate::source::Checkpoint;
use crate::{Failure, Result};

/// Parts of names, and what a file with one is.
const OTHER_MODELS: [(&[&str], &str); 3] = [
    (
        &["lora_down.", "lora_A.", "lora.down.", "lora_linear_layer.", ".hada_w1", ".lokr_w1"],
        "a LoRA, which changes a model; give that model, and this as the option `lora`",
    ),
    (
        &[
            "controlnet_cond_embedding.",
            "controlnet_down_blocks.",
            "input_hint_block.",
            "zero_convs.",
            "controlnet_blocks.",
        ],
        "a ControlNet, which steers a model; give that model, and this as the option `controlnet`",
    ),
    (
        &["string_to_param.", "emb_params"],
        "a textual inversion, which adds a word to a model; give that model, and this as the option `embedding`",
    ),
];

/// Says that a file's ControlNet is left out. Merges leave parts of one, and ControlNet's first files hold it beside
/// the whole model that it steers.
pub(crate) fn note_on_spares(file: &Checkpoint) -> Option<String> {
    let note = "the ControlNet in the file, behind \"control_model.\", is not run unless the file is given as the option `controlnet` too";
    file.has_name_starting("control_model.").then(|| note.into())
}

/// Fails if a file is of one of those kinds. A UNet beside any of them is still a model.
pub(crate) fn refuse_foreign(file: &Checkpoint) -> Result<()> {
    let has = |fragments: &[&str]| {
        file.names().any(|name| fragments.iter().any(|fragment| name.contains(fragment)))
    };
    let has_denoiser =
        has(&["output_blocks.0.0.in_layers.0.weight", "up_blocks.0.resnets.0.time_emb_proj.weight"]);
    if has_denoiser {
        return Ok(());
    }
    for (fragments, what) in OTHER_MODELS {
        if has(fragments) {
            return Err(Failure::model(format!("{:?} is {what}", file.path)));
        }
    }
    Ok(())
}
