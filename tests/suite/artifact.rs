//! What an artifact promises: the same bytes, hashed shards, portable shaders, and a long life.

use std::fs;

use diffc_ir::testing::seeded_inputs;
use diffc_ir::{SeededWeights, interpret, parse};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{Sandbox, description, in_repository, seed};

/// The error of an artifact's `unet` against the interpreter, with weights of seed 1.
fn error_against(sandbox: &Sandbox, artifact: &str, graph: &str) -> f64 {
    let graph = parse(graph).unwrap().remove(0);
    let inputs = seeded_inputs(&graph);
    sandbox
        .step(artifact, &inputs)
        .relative_error(&interpret(&graph, &SeededWeights(1), &inputs).unwrap()["out_sample"])
}

#[test]
fn two_compiles_give_the_same_bytes_and_run_when_moved() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", description("one-level", &json!({})));
    sandbox.write("elsewhere/copy.json", description("one-level", &json!({})));
    for target in ["portable", "native"] {
        let flags = format!("--random-weights {} --precision f32 --target {target}", seed());
        sandbox.ok(&format!("compile model.json {flags} -o first"));
        sandbox.ok(&format!("compile elsewhere/copy.json {flags} -o a/b/second"));
        assert!(sandbox.tree("first") == sandbox.tree("a/b/second"));
    }
    fs::rename(sandbox.path("first"), sandbox.path("elsewhere/moved")).unwrap();
    fs::remove_file(sandbox.path("model.json")).unwrap();
    assert!(sandbox.step_error("elsewhere/moved", "one-level") < 1e-4);
}

#[test]
fn a_weight_larger_than_a_shard_is_stored_in_ranges_of_rows() {
    let graph = r#"diffc-ir 1 stage unet {
        %x = input "x" : f32[2,4100]
        %wide = linear(%x, @"wide"[4200,4100], @"bias"[4200])
        %y = linear(%wide, @"narrow"[5,4200])
        output "out_sample" = %y
    }"#;
    let sandbox = Sandbox::new();
    sandbox.write("model.ir", graph);
    sandbox.ok("compile model.ir --random-weights 1 --precision f32 -o out");

    let manifest = sandbox.json("out/unet/manifest.json");
    let shards = manifest["shards"].as_array().unwrap();
    assert_eq!(shards.len(), 2);
    for (number, shard) in shards.iter().enumerate() {
        let bytes = fs::read(sandbox.path("out/unet").join(shard["file"].as_str().unwrap())).unwrap();
        let sha256: String = Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        assert!(bytes.len() <= 64 << 20);
        assert_eq!(
            *shard,
            json!({ "file": format!("stage-00{number}-{sha256}.bin"), "bytes": bytes.len(), "sha256": sha256 })
        );
    }
    assert_eq!(manifest["tensors"]["wide#1"]["part_of"]["weight"], "wide");
    assert!(error_against(&sandbox, "out", graph) < 1e-5);
}

#[test]
fn sizes_and_targets_share_one_pack() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", description("one-level", &json!({})));
    let flags = format!("--random-weights {} --precision f32", seed());
    sandbox.ok(&format!("compile model.json {flags} --size 4x2 --size 7X5 --size 4×2 -o two"));
    sandbox.ok(&format!("compile model.json {flags} --target native -o one"));
    assert_eq!(sandbox.json("two/unet/manifest.json"), sandbox.json("one/unet/manifest.json"));
    assert_eq!(sandbox.inspect("two")["stages"][0]["sizes"], json!(["4x2", "7x5"]));
    assert!(sandbox.step_error("two", "one-level") < 1e-4);
    sandbox.refuses("generate two --size 8x8 -o out.png", &["no size 8x8", "4x2, 7x5"]);
}

#[test]
fn without_weights_everything_but_the_shards_is_written() {
    let sandbox = Sandbox::with_tiny_artifact();
    assert!(sandbox.ok("compile tiny.ir -o bare").stderr.contains("no shards"));
    let (bare, mut full) = (sandbox.tree("bare"), sandbox.tree("tiny"));
    full.retain(|path, _| path.extension().is_none_or(|end| end != "bin"));
    assert!(bare.keys().eq(full.keys()));
    assert_eq!(sandbox.inspect("bare"), sandbox.inspect("tiny"));
    sandbox.refuses("generate bare -o out.png", &["without weights", "--weights"]);
    sandbox.refuses("generate tiny.ir -o out.png", &["no weights", "--random-weights"]);
}

#[test]
fn a_large_portable_model_keeps_webgpus_default_limits_and_reuses_memory() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", fs::read(in_repository("examples/ddpm-cifar10.json")).unwrap());
    sandbox.ok("compile model.json --size 128x128 -o out");
    for variant in sandbox.json("out/artifact.json")["stages"][0]["sizes"][0]["variants"].as_array().unwrap()
    {
        let plan = sandbox.json(&format!("out/{}", variant["plan"].as_str().unwrap()));
        let needs = json!([variant["needs"]["features"], variant["needs"]["subgroup_size"], plan["enable"]]);
        let name = variant["name"].as_str().unwrap();
        assert!(variant["needs"]["limits"]["maxComputeWorkgroupStorageSize"].as_u64().unwrap() <= 16 << 10);
        if let Some(side) = name.strip_prefix("hardware-matrices") {
            let matrices = format!("wgpu-cooperative-matrix-{side}");
            assert_eq!(needs, json!([["subgroups", "shader-f16", matrices], null, ["subgroups"]]));
        } else if name == "hardware-half" {
            assert_eq!(needs, json!([["shader-f16"], null, null]));
        } else if name == "hardware-subgroups" {
            assert_eq!(needs, json!([["subgroups"], null, ["subgroups"]]));
        } else {
            assert_eq!(needs, json!([[], null, null]));
            for file in plan["pipelines"].as_array().unwrap() {
                let text = fs::read_to_string(sandbox.path("out").join(file.as_str().unwrap())).unwrap();
                assert!(!text.contains("subgroup") && !text.contains("enable"), "{text}");
            }
        }
        for dispatch in plan["step"].as_array().unwrap() {
            let bindings = dispatch["bindings"].as_array().unwrap();
            assert!(
                bindings.len() <= 8
                    && dispatch["workgroups"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .all(|count| count.as_u64().unwrap() <= 65_535)
            );
            assert!(bindings.iter().all(|binding| binding["offset"].as_u64().unwrap() % 256 == 0
                && binding["bytes"].as_u64().unwrap() <= 128 << 20));
        }
    }
    // The widest activation is 24 MiB, and one attention's scores, held whole, would be 64 MiB.
    assert!(sandbox.inspect("out")["stages"][0]["activation_bytes"].as_u64().unwrap() < 4 * (24 << 20));
}

#[test]
fn the_loader_falls_back_or_refuses_by_what_a_variant_needs() {
    let sandbox = Sandbox::with_tiny_artifact();
    let need = |prefix: &str, edit: fn(&mut Value)| {
        sandbox.edit_json("tiny/artifact.json", |index| {
            for variant in index["stages"][0]["sizes"][0]["variants"].as_array_mut().unwrap() {
                if variant["name"].as_str().unwrap().starts_with(prefix) {
                    edit(&mut variant["needs"]);
                }
            }
        });
    };
    need("hardware-", |needs| needs["limits"]["maxBufferSize"] = u64::MAX.into());
    need("software", |needs| needs["subgroup_size"] = 3.into());
    let figures: Value = serde_json::from_str(&sandbox.ok("bench tiny --stage unet --json").stdout).unwrap();
    assert_eq!(figures["variant"], "hardware");
    assert!(
        figures["adapter"].is_string() && ["load_ms", "median_ms"].iter().all(|key| figures[key].is_f64())
    );
    need("", |needs| needs["features"] = json!(["telepathy"]));
    sandbox.refuses("generate tiny -o out.png", &["cannot run this artifact", "--target portable"]);
}

#[test]
fn hoisted_work_is_in_the_setup() {
    let graph = r#"diffc-ir 1 stage unet {
        %x = input "x" : f32[3,4]
        %context = input "context" fixed=true : f32[1,6]
        %embedded = linear(%context, @"w"[4,6])
        %y = mul(%x, %embedded)
        output "out_sample" = %y
    }"#;
    let sandbox = Sandbox::new();
    sandbox.write("model.ir", graph);
    for (flags, in_setup) in [("", 1), (" --no-pass hoist", 0)] {
        sandbox.ok(&format!("compile model.ir --random-weights 1 --precision f32 -o out{flags}"));
        assert_eq!(sandbox.json("out/unet/plan.hardware.json")["setup"].as_array().unwrap().len(), in_setup);
        assert!(error_against(&sandbox, "out", graph) < 1e-5);
    }
}

/// The folder holds files as a release wrote them. They are never regenerated.
#[test]
fn an_artifact_of_format_1_still_runs() {
    let (mut sandbox, released) = (Sandbox::new(), in_repository("tests/released/format-1"));
    let artifact = released.join("artifact").to_str().unwrap().replace(' ', "␣");
    for variant in ["hardware", "software"] {
        sandbox.set("DIFFC_VARIANT", variant);
        assert!(
            error_against(&sandbox, &artifact, &fs::read_to_string(released.join("model.ir")).unwrap())
                < 1e-5
        );
        sandbox.ok(&format!("generate {artifact} --sampler ddpm -o old.png"));
        fs::copy(released.join("model.ir"), sandbox.path("model.ir")).unwrap();
        sandbox.ok("generate model.ir --random-weights 1 --precision f32 --target portable --sampler ddpm -o new.png");
        assert!(crate::support::psnr(&sandbox.path("old.png"), &sandbox.path("new.png")) > 45.0);
    }
}
