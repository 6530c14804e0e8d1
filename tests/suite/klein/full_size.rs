//! klein 4B at its real size, without weights.

use serde_json::Value;

use crate::support::Sandbox;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", include_str!("../../../examples/flux2-klein-4b.json"));
    sandbox
}

#[test]
fn at_int4_and_512_it_fits_its_budgets() {
    let sandbox = sandbox();
    sandbox.ok("compile model.json --precision int4 --size 512x512 --target portable -o out");
    let report = sandbox.inspect("out");
    let stages = report["stages"].as_array().unwrap();
    let number = |stage: &Value, key: &str| stage[key].as_u64().unwrap();

    let transformer = stages.iter().find(|stage| stage["name"] == "transformer").unwrap();
    assert_eq!(number(transformer, "parameters"), 3_875_544_576);
    assert!(number(transformer, "download_bytes") <= 2_300_000_000, "{transformer}");
    // The tokenizer, the plans and the scripts take a few megabytes more.
    assert!(
        stages.iter().map(|stage| number(stage, "download_bytes")).sum::<u64>() <= 4_190_000_000,
        "{report}"
    );
    for stage in stages {
        assert!(number(stage, "weight_bytes") + number(stage, "activation_bytes") <= 3 << 30, "{stage}");
    }
}

#[test]
fn large_pictures_compile_within_the_default_limits() {
    sandbox().ok("compile model.json --precision int4 --size 1536x1536 --target portable -o out");
}
