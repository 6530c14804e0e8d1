//! The published transformers, without weights.

use serde_json::{Value, json};

use crate::support::{Sandbox, in_repository};

fn sandbox(example: &str, changes: Value) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", std::fs::read(in_repository(&format!("examples/{example}.json"))).unwrap());
    sandbox.edit_json("model.json", |model| {
        model["transformer"].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    });
    sandbox
}

fn transformer(report: &Value) -> &Value {
    report["stages"].as_array().unwrap().iter().find(|stage| stage["name"] == "transformer").unwrap()
}

/// The counts are those of diffusers' classes, with SD 3's table of positions.
#[test]
fn each_has_its_published_parameters() {
    let sd3 = json!({ "pos_embed_max_size": 192, "qk_norm": null, "dual_attention_layers": [] });
    let large = json!({
        "pos_embed_max_size": 192, "dual_attention_layers": [], "num_layers": 38, "num_attention_heads": 38,
        "caption_projection_dim": 2432,
    });
    for (example, changes, tensors, parameters) in [
        ("z-image-turbo", json!({}), 521, 6_154_908_736u64),
        ("flux1-dev", json!({ "guidance_embeds": false }), 1156, 11_891_178_560),
        ("flux1-dev", json!({}), 1160, 11_901_408_320),
        ("sd3.5-medium", sd3, 683, 2_084_951_104),
        ("sd3.5-medium", json!({}), 909, 2_469_663_936),
        ("sd3.5-medium", large, 1227, 8_146_280_768),
    ] {
        let report = sandbox(example, changes).inspect("model.json");
        let stage = transformer(&report);
        assert_eq!(
            (&stage["tensors"], &stage["parameters"]),
            (&json!(tensors), &json!(parameters)),
            "{example}"
        );
    }
}

#[test]
fn flux1_at_int4_and_1024_streams_within_4_gib() {
    let sandbox = sandbox("flux1-dev", json!({}));
    sandbox.ok("compile model.json --precision int4 --size 1024x1024 --target portable -o out");
    let report = sandbox.inspect("out");
    assert!(transformer(&report)["memory_bytes"].as_u64() > Some(6 << 30));
    for stage in report["stages"].as_array().unwrap() {
        let least = stage.get("streamed_memory_bytes").unwrap_or(&stage["memory_bytes"]);
        assert!(least.as_u64().unwrap() <= 4 << 30, "{stage}");
    }
}
