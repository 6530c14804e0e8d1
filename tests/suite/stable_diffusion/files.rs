//! A pipeline's weights as a folder and as a single file. Conformance checks such spellings against
//! diffusers' own converter.

use std::collections::BTreeMap;

use diffc_ir::Tensor;
use safetensors::Dtype;
use serde_json::json;

use super::{description, sandbox};
use crate::spellings::{behind, ldm, renamed};
use crate::support::{Sandbox, Tensors, encode, stage_weights};

/// Each part's tensors, by its subfolder.
pub(super) fn parts(job: &str) -> BTreeMap<String, Tensors> {
    // With no layer skipped and the final norm on, an encoder reads all that its file has.
    let sandbox = sandbox(job);
    sandbox.edit_json("model.json", |model| {
        (model["text_encoder"]["skipped_layers"], model["text_encoder"]["context_layer_norm"]) =
            (json!(0), json!(true));
    });
    let mut parts = stage_weights(&sandbox, "");
    let vae =
        ["vae_encoder", "vae_decoder"].into_iter().flat_map(|stage| parts.remove(stage).unwrap()).collect();
    parts.insert("vae".into(), vae);
    parts
}

pub(crate) fn write_folder(sandbox: &Sandbox, folder: &str, job: &str) {
    let (model, parts) = (description(job), parts(job));
    let class = if parts.contains_key("text_encoder_2") {
        "StableDiffusionXLPipeline"
    } else {
        "StableDiffusionPipeline"
    };
    let mut index = json!({ "_class_name": class, "safety_checker": [null, null] });
    for (part, tensors) in parts {
        let (mut config, is_text) = (model[&part].clone(), part.starts_with("text"));
        if is_text {
            config["model_type"] = "clip_text_model".into();
        }
        let stem = if is_text { "model" } else { "diffusion_pytorch_model" };
        sandbox.write(&format!("{folder}/{part}/config.json"), config.to_string());
        sandbox.write(&format!("{folder}/{part}/{stem}.safetensors"), encode(&tensors, Dtype::F32));
        index[&part] = json!(["library", "Class"]);
    }
    sandbox.write(&format!("{folder}/model_index.json"), index.to_string());
    sandbox.write(&format!("{folder}/scheduler/scheduler_config.json"), model["scheduler"].to_string());
}

/// For a UNet of two levels with one layer each. Only SDXL's first up block attends.
fn ldm_unet(tensors: &Tensors, is_xl: bool) -> Tensors {
    let blocks = [
        ("down_blocks.0.resnets.0", "input_blocks.1.0"),
        ("down_blocks.0.attentions.0", "input_blocks.1.1"),
        ("down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
        ("down_blocks.1.resnets.0", "input_blocks.3.0"),
        ("down_blocks.1.attentions.0", "input_blocks.3.1"),
        ("mid_block.resnets.0", "middle_block.0"),
        ("mid_block.attentions.0", "middle_block.1"),
        ("mid_block.resnets.1", "middle_block.2"),
        ("up_blocks.0.resnets.0", "output_blocks.0.0"),
        ("up_blocks.0.attentions.0", "output_blocks.0.1"),
        ("up_blocks.0.resnets.1", "output_blocks.1.0"),
        ("up_blocks.0.attentions.1", "output_blocks.1.1"),
        ("up_blocks.0.upsamplers.0", if is_xl { "output_blocks.1.2" } else { "output_blocks.1.1" }),
        ("up_blocks.1.resnets.0", "output_blocks.2.0"),
        ("up_blocks.1.attentions.0", "output_blocks.2.1"),
        ("up_blocks.1.resnets.1", "output_blocks.3.0"),
        ("up_blocks.1.attentions.1", "output_blocks.3.1"),
        ("conv_in", "input_blocks.0.0"),
        ("conv_norm_out", "out.0"),
        ("conv_out", "out.2"),
        ("time_embedding.linear_1", "time_embed.0"),
        ("time_embedding.linear_2", "time_embed.2"),
        ("add_embedding.linear_1", "label_emb.0.0"),
        ("add_embedding.linear_2", "label_emb.0.2"),
    ];
    let resnet = [
        ("norm1", "in_layers.0"),
        ("conv1", "in_layers.2"),
        ("time_emb_proj", "emb_layers.1"),
        ("norm2", "out_layers.0"),
        ("conv2", "out_layers.3"),
        ("conv_shortcut", "skip_connection"),
    ];
    let (resnets, mut rest): (Tensors, Tensors) =
        tensors.clone().into_iter().partition(|(name, _)| name.contains("resnets"));
    rest.extend(renamed(&resnets, &resnet));
    behind("model.diffusion_model.", &renamed(&rest, &blocks))
}

fn open_clip(tensors: &Tensors) -> Tensors {
    let mut fused = tensors.clone();
    fused.retain(|name, _| !name.contains("k_proj") && !name.contains("v_proj"));
    for (name, tensor) in &mut fused {
        if name.contains("q_proj") {
            tensor.shape[0] *= 3;
            tensor.data.extend(
                ["k_proj", "v_proj"].iter().flat_map(|layer| &tensors[&name.replace("q_proj", layer)].data),
            );
        } else if name == "text_projection.weight" {
            *tensor = tensor.transpose(&[1, 0]);
        }
    }
    let words = [
        ("embeddings.position_embedding.weight", "positional_embedding"),
        ("embeddings.", ""),
        ("encoder.layers", "transformer.resblocks"),
        ("final_layer_norm", "ln_final"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("q_proj.", "in_proj_"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("text_projection.weight", "text_projection"),
    ];
    renamed(&fused, &words)
}

/// For the job `sd1`, `sd2` or `sdxl`.
pub(super) fn single_file(job: &str) -> Tensors {
    let parts = parts(job);
    let (mut file, text) = (ldm_unet(&parts["unet"], job == "sdxl"), &parts["text_encoder"]);
    file.extend(behind("first_stage_model.", &ldm(&parts["vae"], 2)));
    file.insert("betas".into(), Tensor::from_fn(&[1000], |_| 0.0));
    match job {
        "sd1" => file.extend(behind("cond_stage_model.transformer.text_model.", text)),
        "sd2" => {
            // Its file has a last layer that is not run.
            let longer =
                renamed(text, &[("layers.0.", "layers.2.")]).into_iter().chain(text.clone()).collect();
            file.extend(behind("cond_stage_model.model.", &open_clip(&longer)));
        }
        _ => {
            file.extend(behind("conditioner.embedders.0.transformer.text_model.", text));
            file.extend(behind("conditioner.embedders.1.model.", &open_clip(&parts["text_encoder_2"])));
        }
    }
    file
}
