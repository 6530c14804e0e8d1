//! An artifact on any host: files of a bounded size, none of which can be stale without that being seen.

use std::fs;

use crate::support::{Sandbox, in_repository, read_png};

#[test]
fn small_shards_hold_the_same_weights() {
    let sandbox = Sandbox::new();
    let graph = r#"diffc-ir 1 stage unet {
        %x = input "x" : f32[2,700]
        %wide = linear(%x, @"wide"[900,700], @"bias"[900])
        %y = linear(%wide, @"narrow"[5,900])
        output "out_sample" = %y
    }"#;
    sandbox.write("model.ir", graph);
    sandbox.ok("compile model.ir --random-weights 1 --precision f32 -o whole");
    sandbox.ok("compile model.ir --random-weights 1 --precision f32 --shard-size 1 -o small");
    let largest = |artifact| sandbox.tree(artifact).values().map(Vec::len).max().unwrap();
    assert!(largest("whole") > 2 << 20 && largest("small") <= 1 << 20);
    let inputs = diffc_ir::testing::seeded_inputs(&diffc_ir::parse(graph).unwrap()[0]);
    assert_eq!(sandbox.step("small", &inputs).data, sandbox.step("whole", &inputs).data);
}

#[test]
fn sdxl_fits_a_host_that_takes_files_of_25_mib() {
    let sandbox = Sandbox::new();
    sandbox.write("sdxl.json", fs::read(in_repository("examples/sdxl.json")).unwrap());
    sandbox.ok("compile sdxl.json --size 1024x1024 --shard-size 24 -o out");
    let files = sandbox.tree("out");
    assert!(files.values().all(|bytes| bytes.len() <= 24 << 20));
    for stage in sandbox.json("out/artifact.json")["stages"].as_array().unwrap() {
        let manifest = sandbox.json(&format!("out/{}", stage["pack"].as_str().unwrap()));
        let shards = manifest["shards"].as_array().unwrap();
        assert!(shards.iter().all(|shard| shard["bytes"].as_u64().unwrap() <= 24 << 20));
    }
}

#[test]
fn a_site_paints_without_the_files_that_are_for_tools() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.ok("generate tiny --steps 2 -o whole.png");
    for file in sandbox.tree("tiny").into_keys() {
        if file.extension().is_some_and(|end| end == "wgsl") || file.ends_with("diffc-files.json") {
            fs::remove_file(sandbox.path("tiny").join(file)).unwrap();
        }
    }
    sandbox.ok("generate tiny --steps 2 -o bare.png");
    assert_eq!(read_png(&sandbox.path("bare.png")).1, read_png(&sandbox.path("whole.png")).1);
}

#[test]
fn a_stale_file_never_paints() {
    let mut sandbox = Sandbox::with_tiny_artifact();
    sandbox.set("DIFFC_VARIANT", "hardware");
    let plan = sandbox.json("tiny/unet/plan.hardware.json");
    // Each change leaves a file that would still load.
    for (file, old, new) in [
        ("unet/plan.hardware.json", "\"workgroups\"", " \"workgroups\""),
        ("unet/manifest.json", "\"offset\"", " \"offset\""),
        (plan["bundles"][0]["file"].as_str().unwrap(), " + ", " - "),
    ] {
        let path = format!("tiny/{file}");
        let current = fs::read_to_string(sandbox.path(&path)).unwrap();
        sandbox.write(&path, current.replacen(old, new, 1));
        sandbox.refuses("generate tiny --steps 1 -o out.png", &[file, "does not match its SHA-256"]);
        sandbox.write(&path, current);
    }
}
