//! The form of an artifact's files, for review. Other tests say whether they are right.

use crate::support::Sandbox;

fn text(sandbox: &Sandbox, file: &str) -> String {
    std::fs::read_to_string(sandbox.path(file)).unwrap()
}

/// Every shader of a plan, under its file's name.
fn shaders(sandbox: &Sandbox, artifact: &str, plan: &str) -> String {
    let shader = |file: &serde_json::Value| {
        let file = file.as_str().unwrap();
        format!("//// {file}\n{}\n", text(sandbox, &format!("{artifact}/{file}")))
    };
    sandbox.json(&format!("{artifact}/{plan}"))["pipelines"].as_array().unwrap().iter().map(shader).collect()
}

#[test]
fn a_tiny_denoiser() {
    let sandbox = Sandbox::with_tiny_artifact();
    insta::assert_snapshot!("plan", text(&sandbox, "tiny/unet/plan-6x4.hardware.json"));
    insta::assert_snapshot!("manifest", text(&sandbox, "tiny/unet/manifest.json"));
    insta::assert_snapshot!("hardware_shaders", shaders(&sandbox, "tiny", "unet/plan-6x4.hardware.json"));
    insta::assert_snapshot!("inspect", sandbox.ok("inspect tiny").stdout);
}

#[test]
fn attention_on_a_software_adapter() {
    let sandbox = Sandbox::new();
    let graph = r#"diffc-ir 1 stage s { %x = input "x" : f32[1,32,16] %y = attention(%x, %x, %x) heads=2 scale=0.5 output "y" = %y }"#;
    sandbox.write("model.ir", graph);
    sandbox.ok("compile model.ir -o out");
    insta::assert_snapshot!("software_attention", shaders(&sandbox, "out", "s/plan.software.json"));
}
