//! What serves speed and memory: variants, the profile, the tuner and the memory plan. Nothing is timed.

use serde_json::{Value, json};

use crate::support::{Sandbox, description, in_repository, seed};

const CASE: &str = "ddpm-settings-grey";

fn sandbox() -> (Sandbox, String) {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", description(CASE, &json!({})));
    (sandbox, format!("compile model.json --random-weights {} --target native", seed()))
}

fn variants(sandbox: &Sandbox, artifact: &str) -> Vec<String> {
    serde_json::from_value(sandbox.inspect(artifact)["stages"][0]["variants"].clone()).unwrap()
}

#[test]
fn every_variant_of_both_targets_is_right() {
    let (mut sandbox, compile) = sandbox();
    sandbox.ok(&format!("{compile} -o native"));
    sandbox.ok(&format!("{} -o portable", compile.replace("native", "portable")));
    let (native, portable) = (variants(&sandbox, "native"), variants(&sandbox, "portable"));
    let for_gpus =
        ["-matrices16", "-matrices8", "-half", "-subgroups", ""].map(|end| format!("hardware{end}"));
    assert_eq!(portable[..6], [&for_gpus[..], &["software".into()]].concat());
    // A native artifact has the matrices that the adapter has, and it can run no others.
    let is_other = |name: &&String| !native.contains(name) && !name.contains("matrices");
    let others = portable.iter().filter(is_other).map(|name| ("portable", name));
    for (artifact, variant) in native.iter().map(|name| ("native", name)).chain(others) {
        sandbox.set("DIFFC_VARIANT", variant);
        let error = sandbox.step_error(artifact, CASE);
        assert!(error < 3e-3, "{variant}: {error}");
    }
}

#[test]
fn a_profile_and_a_trace_cover_every_dispatch() {
    let sandbox = Sandbox::with_tiny_artifact();
    let figures: Value = serde_json::from_str(
        &sandbox.ok("bench tiny --stage unet --runs 1 --profile --trace trace.json --json").stdout,
    )
    .unwrap();
    let total = |kernels: &Value, field: &str| {
        kernels.as_array().unwrap().iter().map(|own| own[field].as_f64().unwrap()).sum::<f64>()
    };
    let stage = &sandbox.inspect("tiny --kernels")["stages"][0];
    for kernels in [&figures["kernels"], &stage["kernels"]] {
        assert_eq!(Some(total(kernels, "dispatches")), stage["dispatches"].as_f64());
        assert!((total(kernels, "share") - 1.0).abs() < 1e-9 && total(kernels, "flops") > 0.0);
    }
    assert!(
        figures["limits"]["gflop_per_s"].as_f64() > Some(0.0)
            && figures["limits"]["gb_per_s"].as_f64() > Some(0.0)
    );
    assert_eq!(
        json!(sandbox.json("trace.json")["traceEvents"].as_array().unwrap().len()),
        stage["dispatches"]
    );
}

#[test]
fn a_tuning_file_is_reproducible_and_a_bad_one_is_set_aside() {
    let sandbox = Sandbox::with_tiny_artifact();
    let compile = "compile tiny.ir --random-weights 1 --target native";
    assert!(
        sandbox
            .ok(&format!("{compile} --tune --tune-seconds 0 -o plain"))
            .stderr
            .contains("tuned 0 of 2 shapes")
    );
    let notes =
        sandbox.ok(&format!("{compile} --tune --tune-seconds 600 --tuning tuned.json -o tuned")).stderr;
    assert!(notes.contains("tuned 2 of 2 shapes") && !notes.contains("wrong"), "{notes}");
    sandbox.ok(&format!("{compile} --tuning tuned.json -o again"));
    assert!(sandbox.tree("tuned") == sandbox.tree("again"));

    let text = std::fs::read_to_string(sandbox.path("tuned.json")).unwrap();
    let device = sandbox.json("tuned.json")["devices"].as_object().unwrap().keys().next().unwrap().clone();
    for (changed, note) in [
        (text[..text.len() / 2].to_owned(), "damaged"),
        (text.replace(&device, "Another GPU"), "another device (Another GPU)"),
        (text.replace("\"version\": 1", "\"version\": 2"), "newer format"),
        (text.replace("\"rows\":", "\"rows\":7"), "no candidate"),
        (text.replace("native", "portable"), "nothing for --target native"),
    ] {
        sandbox.write("bad.json", &changed);
        let notes = sandbox.ok(&format!("{compile} --tuning bad.json -o again")).stderr;
        assert!(notes.contains("set aside") && notes.contains(note), "{notes}");
        assert!(sandbox.tree("plain") == sandbox.tree("again"), "{note}");
    }
    let native = sandbox.json("tuned.json")["devices"][&device]["native"].clone();
    sandbox.ok("compile tiny.ir --random-weights 1 --tune --tune-seconds 0 --tuning tuned.json -o again");
    assert_eq!(sandbox.json("tuned.json")["devices"][&device]["native"], native);

    sandbox.write("notes.txt", "mine");
    sandbox.ok(&format!("{compile} --tune --tune-seconds 0 --tuning notes.txt -o again"));
    assert_eq!(std::fs::read(sandbox.path("notes.txt")).unwrap(), b"mine");
}

#[test]
fn stable_diffusion_at_512_keeps_within_its_memory_and_fills_a_gpu() {
    let sandbox = Sandbox::new();
    sandbox.write("sd2.json", std::fs::read(in_repository("examples/sd2.json")).unwrap());
    sandbox.ok("compile sd2.json --size 512x512 --stage unet --stage vae_decoder -o out");
    for (stage, mebibytes) in
        sandbox.inspect("out --kernels")["stages"].as_array().unwrap().iter().zip([128, 768])
    {
        assert!(
            stage["activation_bytes"].as_u64().unwrap() <= mebibytes << 20,
            "{}",
            stage["activation_bytes"]
        );
        let is_starved = |kernel: &&Value| kernel["workgroups"].as_u64() < Some(128);
        let starved: f64 = stage["kernels"]
            .as_array()
            .unwrap()
            .iter()
            .filter(is_starved)
            .map(|kernel| kernel["share"].as_f64().unwrap())
            .sum();
        assert!(starved < 0.05, "{}: {starved}", stage["name"]);
    }
}

#[test]
fn a_gpu_holds_no_more_weights_than_the_pack_and_every_stage_fits_its_memory() {
    for (model, size, gibibytes) in [("sd1", "512x512", 2), ("sdxl", "1024x1024", 6)] {
        let sandbox = Sandbox::new();
        sandbox.write("model.json", std::fs::read(in_repository(&format!("examples/{model}.json"))).unwrap());
        sandbox.ok(&format!("compile model.json --size {size} --stage unet --stage vae_decoder -o out"));
        let summary = sandbox.inspect("out");
        for (index, stage) in
            sandbox.json("out/artifact.json")["stages"].as_array().unwrap().iter().enumerate()
        {
            let figures = &summary["stages"][index];
            let pack = figures["download_bytes"].as_u64().unwrap();
            // Two bytes for each parameter, and a little more for padding and for the vectors in f32.
            let least = 2 * figures["parameters"].as_u64().unwrap();
            assert!((least..least + least / 100).contains(&pack), "{figures}");
            assert!(figures["weight_bytes"].as_u64().unwrap() <= pack, "{figures}");

            let sizes = stage["sizes"].as_array().unwrap();
            for variant in sizes[sizes.len() - 1]["variants"].as_array().unwrap() {
                if variant["tuned_for"] == "hardware" {
                    let plan = sandbox.json(&format!("out/{}", variant["plan"].as_str().unwrap()));
                    let buffers: u64 =
                        plan["buffers"].as_array().unwrap().iter().filter_map(Value::as_u64).sum();
                    assert!(plan["derived"].is_null() && pack + buffers < gibibytes << 30, "{variant}");
                }
            }
        }
    }
}

#[test]
fn a_damaged_pipeline_cache_changes_nothing() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.ok("generate tiny --steps 2 -o first.png");
    // The name that wgpu gives Mesa's software driver, which itself saves nothing.
    let saved = sandbox.tree("cache/pipelines").into_iter().filter(|(_, bytes)| !bytes.is_empty());
    for file in saved.map(|(file, _)| file).chain(["wgpu_pipeline_cache_vulkan_65541_0".into()]) {
        sandbox.write(&format!("cache/pipelines/{}", file.display()), [7; 200]);
    }
    sandbox.ok("generate tiny --steps 2 -o second.png");
    assert_eq!(sandbox.tree("first.png"), sandbox.tree("second.png"));
}
