//! GGUFs in the makers' names, and LoRAs in kohya's. Each is held to a stage's numbers, which show a fault in the order
//! of any rows.

use super::{FAMILIES, sandbox};
use crate::support::seed;

#[test]
fn ggufs_of_the_transformers() {
    for family in FAMILIES {
        let sandbox = sandbox(family);
        let flags = "--size 96x64 --max-tokens 3 --precision f32 --target native";
        sandbox.ok(&format!("compile stored/{family}.gguf {flags} -o out"));
        let error = sandbox.stage_error("out", "transformer", &format!("flows/{family}-gguf"));
        assert!(error < 1e-4, "{family}: {error}");
    }
}

#[test]
fn loras_of_every_layer() {
    for family in FAMILIES {
        let sandbox = sandbox(family);
        let model = format!("model.json --random-weights {} --lora stored/{family}.lora", seed());
        let flags = "--stage transformer --size 24x16 --max-tokens 3 --precision f32 --target native";
        sandbox.ok(&format!("compile {model} {flags} -o out"));
        let error = sandbox.stage_error("out", "transformer", &format!("flows/{family}-lora"));
        assert!(error < 1e-4, "{family}: {error}");
    }
}

#[test]
fn a_gguf_of_t5_has_its_states_and_its_tokenizer() {
    let sandbox = sandbox("flux1");
    sandbox.ok("compile stored/t5.gguf --max-tokens 100 --precision f32 --target native -o out");
    assert!(sandbox.stage_error("out", "text_encoder", "flows/t5") < 1e-4);

    let table = |flags: &str| {
        sandbox.ok(&format!("compile model.json {flags} --size 16x16 --target native -o whole"));
        sandbox.json("whole/artifact.json")["recipe"]["tokenizers"]["text_encoder_2"]["sha256"].clone()
    };
    let carried = table("--text-encoder-2 stored/t5.gguf");
    assert!(carried.is_string());
    assert_eq!(carried, table("--tokenizer stored/t5-tokenizer.json"));
}
