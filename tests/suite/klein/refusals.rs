//! Parts that are missing or wrong, and GGUFs that cannot be read.

use serde_json::json;

use super::files::sandbox_with_folder;
use super::{sandbox, seeded};

#[test]
fn a_missing_part_is_named_with_where_to_get_it() {
    let sandbox = sandbox();
    let generate = "generate stored/transformer.gguf --prompt kite --size 16x16 -o out.png";
    sandbox
        .refuses(generate, &["--text-encoder", "Qwen/Qwen3-4B", "--tokenizer", "--vae", "FLUX.2-klein-4B"]);
    let message = sandbox.run(&format!("{generate} --text-encoder stored/qwen3.gguf")).stderr;
    assert!(message.contains("--vae") && !message.contains("Qwen/Qwen3"), "{message}");
}

#[test]
fn another_models_part_is_refused_by_its_cause() {
    for (section, key, value, phrase) in [
        ("text_encoder", "hidden_size", json!(48), "3 states of 48 channels, but the transformer takes 96"),
        ("text_encoder", "num_hidden_layers", json!(20), "the state after 27 layers is read"),
        ("text_encoder", "vocab_size", json!(300), "has 300 tokens"),
        ("vae", "latent_channels", json!(8), "8 latent channels"),
        ("transformer", "axes_dims_rope", json!([4, 4, 4, 6]), "add up to a head's 16"),
    ] {
        let sandbox = sandbox();
        sandbox.edit_json("model.json", |model| model[section][key] = value);
        sandbox.refuses(&format!("generate {} --size 16x16 -o out.png", seeded()), &[phrase]);
    }
}

#[test]
fn settings_that_klein_does_not_have() {
    let sandbox = sandbox_with_folder();
    sandbox.ok("compile folder --size 64x64 --target native -o out");
    for (flags, phrase) in [
        ("folder --size 18x16", "multiple"),
        ("folder --clip-skip 2", "--clip-skip"),
        ("out --reference stored/wide.png", "--max-references 1"),
        ("out --prompt-syntax a1111", "sentences"),
        ("out --image stored/wide.png", "image"),
    ] {
        sandbox.refuses(&format!("generate {flags} -o out.png"), &[phrase]);
    }
}

/// A GGUF with these settings, as their bytes, and one tensor of 256 elements of this type.
fn gguf(counts: [u64; 2], settings: &[u8], kind: u32) -> Vec<u8> {
    let mut file =
        [&b"GGUF"[..], &3u32.to_le_bytes(), &counts[0].to_le_bytes(), &counts[1].to_le_bytes()].concat();
    file.extend(settings);
    file.extend([&1u64.to_le_bytes()[..], b"w", &1u32.to_le_bytes(), &256u64.to_le_bytes()].concat());
    file.extend(kind.to_le_bytes());
    file.resize(file.len() + 2048, 0);
    file
}

#[test]
fn a_gguf_that_is_damaged_too_large_or_of_another_type() {
    let sandbox = sandbox();
    let whole = std::fs::read(sandbox.path("stored/transformer.gguf")).unwrap();
    let list =
        |count: u64| [&0u64.to_le_bytes()[..], &[9, 0, 0, 0, 0, 0, 0, 0], &count.to_le_bytes()].concat();
    let mut long_list = gguf([1, 1], &list(3 << 20), 0);
    long_list.resize(4 << 20, 0);
    for (file, phrase) in [
        (gguf([1, 0], &[], 23), "IQ4_XS"),
        (gguf([1, 0], &[], 77), "number 77"),
        (gguf([1 << 40, 0], &[], 0), "limit"),
        (gguf([1, 1 << 40], &[], 0), "limit of 100000 settings"),
        (gguf([1, 1], &u64::MAX.to_le_bytes(), 0), "truncated or damaged"),
        (long_list, "limit of 2097152 items"),
        (whole[..100].to_vec(), "truncated"),
        (whole[..whole.len() - 100].to_vec(), "truncated"),
    ] {
        sandbox.write("bad.gguf", file);
        sandbox.refuses("compile bad.gguf -o out", &["bad.gguf", phrase]);
    }
}
