//! Parts that are missing, or another model's.

use serde_json::json;

use super::{sandbox, seeded};

#[test]
fn a_missing_part_is_named_with_where_to_get_it() {
    for (family, phrases) in [
        ("flux1", &["CLIP-L", "--text-encoder-2", "--tokenizer", "--vae", "FLUX.1-schnell"][..]),
        ("z_image", &["Qwen/Qwen3-4B", "--tokenizer", "--vae"]),
        ("sd3", &["CLIP-L", "bigG", "--vae", "stable-diffusion-3.5"]),
    ] {
        sandbox(family).refuses(&format!("generate stored/{family}.gguf --size 16x16 -o out.png"), phrases);
    }
}

#[test]
fn a_part_of_another_width_is_refused_by_its_cause() {
    for (family, section, key, value, phrase) in [
        (
            "flux1",
            "text_encoder_2",
            "d_model",
            json!(48),
            "`text_encoder_2` gives 48 channels, but the transformer takes 64",
        ),
        ("flux1", "text_encoder", "hidden_size", json!(32), "`text_encoder` gives 32 channels"),
        ("flux1", "text_encoder_2", "vocab_size", json!(100), "has 100 tokens"),
        ("flux1", "text_encoder_2", "feed_forward_proj", json!("relu"), "feed_forward_proj"),
        ("flux1", "transformer", "out_channels", json!(8), "out_channels"),
        ("z_image", "text_encoder", "hidden_size", json!(48), "Qwen3-4B"),
        ("z_image", "vae", "latent_channels", json!(16), "16 latent channels"),
        ("sd3", "vae", "latent_channels", json!(4), "4 latent channels"),
        ("sd3", "text_encoder_3", "d_model", json!(48), "T5-XXL"),
        ("sd3", "text_encoder", "hidden_size", json!(40), "swapped"),
        ("sd3", "text_encoder_2", "projection_dim", json!(8), "pool 32 channels"),
        ("sd3", "transformer", "pos_embed_max_size", json!(5), "at most 20 pixels"),
    ] {
        let sandbox = sandbox(family);
        sandbox.edit_json("model.json", |model| model[section][key] = value);
        sandbox.refuses(&format!("generate {} -o out.png", seeded(family)), &[phrase]);
    }
}

#[test]
fn a_transformer_is_not_calibrated() {
    sandbox("z_image")
        .refuses(&format!("quantize {} -o out", seeded("z_image")), &["--precision int8 or int4"]);
}

#[test]
fn a_part_in_the_wrong_place() {
    let sandbox = sandbox("flux1");
    for (flags, phrase) in [
        ("--text-encoder stored/t5.gguf", "takes a CLIPTextModel there"),
        ("--text-encoder-3 stored/t5.gguf", "leave out --text-encoder-3"),
        ("--tokenizer stored/qwen-tokenizer.json", "no language model"),
        ("--clip-skip 2", "--clip-skip"),
    ] {
        sandbox.refuses(&format!("compile model.json {flags} -o out"), &[phrase]);
    }
}
