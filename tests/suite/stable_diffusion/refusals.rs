//! What cannot be painted says why, and leaves nothing behind.

use diffc_ir::Tensor;
use safetensors::Dtype;
use serde_json::json;

use super::files::single_file;
use super::{sandbox, seeded};
use crate::support::encode;

#[test]
fn settings_that_a_model_or_its_artifact_cannot_paint() {
    let sandbox = sandbox("sd1");
    sandbox.ok(&format!("compile {} --size 16x16 --size 8x16 --max-tokens 4 -o out", seeded()));
    for (flags, phrases) in [
        ("--mask mask.png", &["--mask", "--image"][..]),
        ("--strength 0.5", &["--strength", "--image"]),
        ("--image mask.png --strength 1.5", &["--strength", "at most 1"]),
        ("--image mask.png --strength 0.1 --steps 4", &["none of 4 steps"]),
        ("--prompt a␣b␣c␣d␣e", &["5 tokens", "--max-tokens"]),
        ("--negative a␣b␣c␣d␣e", &["negative prompt is 5 tokens"]),
        ("--guidance nan", &["--guidance"]),
        ("--sampler lcm --steps 51", &["1 to 50 steps"]),
    ] {
        for model in ["out".into(), format!("{} --max-tokens 4", seeded())] {
            sandbox.refuses(&format!("generate {model} {flags} -o out.png"), phrases);
        }
    }
    sandbox.refuses("generate out --size 24x24 -o out.png", &["24x24", "it has 16x16, 8x16."]);
    sandbox.refuses("generate out --max-memory 0 -o out.png", &["`unet` needs", "MiB"]);
    sandbox.refuses("generate out --vae model.json -o out.png", &["--vae", "already compiled"]);
    sandbox.refuses(&format!("compile {} --size 15x16 -o new", seeded()), &["14x16 and 16x16"]);

    sandbox.write(
        "ids",
        encode(&[("input_ids".into(), Tensor::from_fn(&[1, 77], |_| 49_408.0))].into(), Dtype::I64),
    );
    sandbox.refuses("run out --stage text_encoder --inputs ids -o states", &["49408", "below 49408"]);
    sandbox.write("out/text_encoder/tokenizer.bin", [0; 4096]);
    sandbox.refuses("generate out -o out.png", &["tokenizer.bin", "SHA-256"]);
}

#[test]
fn an_inpainting_model_needs_a_mask() {
    let sandbox = sandbox("nine-channels");
    for flags in ["", " --image mask.png"] {
        sandbox.refuses(
            &format!("generate {}{flags} -o out.png", seeded()),
            &["inpainting", "--image and --mask"],
        );
    }
}

#[test]
fn a_missing_part_names_its_option() {
    let (sandbox, whole) = (sandbox("sd1"), single_file("sd1"));
    for (prefix, flag) in
        [("first_stage_model.", "--vae"), ("cond_stage_model.", "--text-encoder"), ("model.", "--unet")]
    {
        let mut tensors = whole.clone();
        tensors.retain(|name, _| !name.starts_with(prefix));
        sandbox.write("file", encode(&tensors, Dtype::F32));
        sandbox.refuses("generate file --prompt kite -o out.png", &[flag]);
        assert!(sandbox.ok("compile file --size 16x16 -o out").stderr.contains(flag));
        sandbox.refuses("generate out --prompt kite -o out.png", &[flag]);
    }
    sandbox.refuses("compile model.json --unet file -o new", &["has no unet"]);

    let mut tensors = whole;
    tensors.remove("model.diffusion_model.output_blocks.2.0.in_layers.2.bias");
    sandbox.write("file", encode(&tensors, Dtype::F32));
    sandbox.refuses(
        "compile file -o new",
        &[
            "UNet2DConditionModel",
            "\"model.diffusion_model.output_blocks.2.0.in_layers.2.bias\" [32] is missing",
        ],
    );
}

#[test]
fn parts_that_do_not_fit_and_settings_that_are_not_implemented() {
    for (job, section, key, value, phrase) in [
        ("sd1", "vae", "latent_channels", json!(16), "16 latent channels, but the UNet denoises 4"),
        ("sd1", "text_encoder", "hidden_size", json!(32), "context 32 wide, but the UNet takes 24"),
        ("sdxl", "text_encoder_2", "projection_dim", json!(21), "pooled text is 21 wide"),
        ("sd1", "text_encoder", "hidden_act", json!("relu"), "hidden_act"),
        ("sd1", "text_encoder", "num_attention_heads", json!(0), "num_attention_heads"),
        ("sd1", "unet", "class_embed_type", json!("timestep"), "class_embed_type"),
        ("sd1", "unet", "only_cross_attention", json!([true, false]), "only_cross_attention"),
        ("sd1", "unet", "attention_head_dim", json!([8]), "attention_head_dim"),
        ("sd1", "unet", "transformer_layers_per_block", json!(1000), "transformer_layers_per_block"),
        ("sd1", "unet", "made_up", json!(1), "made_up"),
        ("sd1", "scheduler", "timestep_type", json!("continuous"), "timestep_type"),
    ] {
        let sandbox = sandbox(job);
        sandbox.edit_json("model.json", |model| model[section][key] = value);
        sandbox.refuses("compile model.json -o out", &[phrase]);
    }
}

#[test]
fn a_sampler_that_cannot_follow_the_config_is_refused_when_it_is_asked_for() {
    let sandbox = sandbox("sd1");
    sandbox.edit_json("model.json", |model| {
        (model["scheduler"]["_class_name"], model["scheduler"]["solver_order"]) =
            (json!("KDPM2DiscreteScheduler"), json!(3));
    });
    sandbox.refuses(&format!("generate {} -o out.png", seeded()), &["KDPM2DiscreteScheduler", "--sampler"]);
    sandbox.refuses(&format!("generate {} --sampler DPM++␣2M -o out.png", seeded()), &["solver_order"]);
    assert!(super::decibels(&sandbox, &seeded(), "ddim") > 45.0);
}
