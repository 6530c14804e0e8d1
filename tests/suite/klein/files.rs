//! Each form of the model and of its parts, and LoRAs in each spelling.

use safetensors::Dtype;
use serde_json::json;

use super::{against, assert_paints, cases, paint, sandbox, seeded};
use crate::spellings::behind;
use crate::support::{Sandbox, Tensors, encode, psnr, seed, stage_weights};

/// A sandbox that also has the model as the diffusers folder `folder`.
pub(crate) fn sandbox_with_folder() -> Sandbox {
    let sandbox = sandbox();
    // So that the stages read every tensor, the encoder goes to its last state, and references are encoded.
    let whole = super::sandbox();
    whole.edit_json("model.json", |model| model["text_encoder"]["output_layers"] = json!([9, 18, 28]));
    let mut stages = stage_weights(&whole, "--size 64x64 --max-references 1");
    let mut take = |stage: &str| stages.remove(stage).unwrap();
    let vae: Tensors = ["vae_encoder", "vae_decoder", "unpatch"].into_iter().flat_map(&mut take).collect();

    let model = &cases()["model"];
    let mut index = model["pipeline"].clone();
    for (part, stem, tensors) in [
        ("text_encoder", "model", behind("model.", &take("text_encoder"))),
        ("transformer", "diffusion_pytorch_model", take("transformer")),
        ("vae", "diffusion_pytorch_model", vae),
    ] {
        sandbox.write(&format!("folder/{part}/config.json"), model[part].to_string());
        sandbox.write(&format!("folder/{part}/{stem}.safetensors"), encode(&tensors, Dtype::F32));
        index[part] = json!(["library", "Class"]);
    }
    index["tokenizer"] = json!(["transformers", "Qwen2Tokenizer"]);
    sandbox.write("folder/model_index.json", index.to_string());
    sandbox.write("folder/scheduler/scheduler_config.json", model["scheduler"].to_string());
    sandbox.write("folder/tokenizer/tokenizer.json", sandbox.json("stored/tokenizer.json").to_string());
    sandbox
}

#[test]
fn a_folder_and_its_parts_one_by_one() {
    let sandbox = sandbox_with_folder();
    assert_paints(&sandbox, "folder --precision f32", "distilled", "distilled");
    let parts = "--text-encoder folder --vae folder --tokenizer folder --precision f32";
    assert_paints(&sandbox, &format!("folder/transformer {parts}"), "distilled", "distilled");
}

#[test]
fn single_files_in_scaled_fp8_without_configs() {
    let sandbox = sandbox_with_folder();
    for (from, to) in [("text_encoder/model", "qwen"), ("vae/diffusion_pytorch_model", "vae")] {
        let file = std::fs::read(sandbox.path(&format!("folder/{from}.safetensors"))).unwrap();
        sandbox.write(&format!("{to}.safetensors"), file);
    }
    let parts = "--text-encoder qwen.safetensors --vae vae.safetensors --tokenizer stored/tokenizer.json";
    let model = format!("stored/fp8.safetensors {parts} --precision f32");
    assert_paints(&sandbox, &model, "distilled", "fp8");
    assert!(paint(&sandbox, &model, "distilled").contains("distilled, which its shapes cannot tell"));
}

#[test]
fn ggufs_of_every_type_paint_their_own_unpacked_values_and_keep_their_bits() {
    let sandbox = sandbox();
    // The encoder's file carries the tokenizer.
    let model = "stored/transformer.gguf --text-encoder stored/qwen3.gguf --vae stored/decoder.safetensors";
    let adapters = "--adapter a=stored/lora-kohya.safetensors --adapter b=stored/lora-original.safetensors";
    assert_paints(&sandbox, &format!("{model} --precision f32 {adapters}"), "distilled", "gguf");
    // Side branches beside the blocks give what merging into their unpacked values does.
    let loras = "--lora stored/lora-kohya.safetensors:0.5 --lora stored/lora-original.safetensors";
    paint(&sandbox, &format!("{model} --precision f32 {loras}"), "distilled");
    std::fs::rename(sandbox.path("out.png"), sandbox.path("merged.png")).unwrap();
    paint(&sandbox, &format!("{model} --precision f32 {adapters} --with a:0.5 --with b"), "distilled");
    assert!(
        psnr(&sandbox.path("out.png"), &sandbox.path("merged.png")) > 50.0
            && against(&sandbox, "gguf") < 35.0
    );

    sandbox.ok(&format!("compile {model} --size 24x16 --target portable -o out"));
    let report = sandbox.inspect("out");
    let stage = report["stages"].as_array().unwrap().iter().find(|stage| stage["name"] == "transformer");
    let file_bytes = sandbox.path("stored/transformer.gguf").metadata().unwrap().len();
    for key in ["download_bytes", "weight_bytes"] {
        let bytes = stage.unwrap()[key].as_u64().unwrap();
        assert!(bytes < file_bytes * 5 / 4, "{key} is {bytes} for a file of {file_bytes}");
    }
}

#[test]
fn a_listing_of_the_original_names() {
    let sandbox = sandbox_with_folder();
    let file = std::fs::read(sandbox.path("stored/fp8.safetensors")).unwrap();
    sandbox.write("header.txt", &file[8..][..usize::from_le_bytes(file[..8].try_into().unwrap())]);
    let parts = "--text-encoder folder --vae folder --tokenizer folder --precision f32";
    assert_paints(
        &sandbox,
        &format!("header.txt --random-weights {} {parts}", seed()),
        "distilled",
        "distilled",
    );
}

#[test]
fn adapters_in_each_spelling() {
    let sandbox = sandbox();
    let names = ["lora-diffusers", "lora-original", "lora-kohya"];
    let adapters = names.map(|name| format!("--adapter {name}=stored/{name}.safetensors")).join(" ");
    for name in names {
        assert_paints(&sandbox, &format!("{} {adapters} --with {name}", seeded()), "distilled", name);
    }
}

#[test]
fn loras_in_each_spelling() {
    let sandbox = sandbox();
    for name in ["lora-diffusers", "lora-original", "lora-kohya"] {
        assert_paints(&sandbox, &format!("{} --lora stored/{name}.safetensors", seeded()), "distilled", name);
    }
}
