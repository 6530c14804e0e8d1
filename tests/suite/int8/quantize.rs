//! `diffc quantize` on small seeded models. Conformance has the real DDPM.

use serde_json::json;

use crate::stable_diffusion::{decibels, sandbox, seeded};
use crate::support::{Sandbox, autoencoder_description, description, seed};

#[test]
fn a_quantised_pipeline_paints_from_its_file_alone() {
    let sandbox = sandbox("sdxl");
    let report = sandbox
        .ok(&format!("quantize {} --count 3 --steps 4 --keep-float down_blocks.0 -o int8", seeded()))
        .stdout;
    let line = |layer: &str| report.lines().find(|line| line.starts_with(layer)).unwrap();
    assert!(
        line("conv_in ").ends_with("float: first or last")
            && line("down_blocks.0.resnets.0.conv1").ends_with("as asked")
    );
    assert!(line("mid_block.resnets.0.conv1").ends_with("int8"), "{report}");

    sandbox.ok(&format!("quantize {} --count 1 --steps 1 --keep-float . -o float", seeded()));
    std::fs::remove_file(sandbox.path("model.json")).unwrap();
    let summary = sandbox.inspect("int8");
    assert_eq!((&summary["assumptions"], &summary["unused"]), (&json!([]), &json!([])));
    sandbox.ok("compile int8 --stage unet --size 14x10 --target native -o out");
    let error = sandbox.step_error("out", "stable-diffusion/unet");
    assert!((1e-3..0.1).contains(&error), "{error}");
    // With every layer float, only the file's own making could change the picture.
    assert!(decibels(&sandbox, "float --precision f32", "sdxl") > 45.0);
    sandbox.refuses("quantize int8 -o again", &["quantised already"]);
}

#[test]
fn a_quantised_step_is_close_to_diffusers() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", description("ddpm-settings-grey", &json!({})));
    sandbox.ok(&format!("quantize model.json --random-weights {} --steps 5 -o int8", seed()));
    sandbox.ok("compile int8 --target native -o out");
    let error = sandbox.step_error("out", "ddpm-settings-grey");
    assert!((1e-3..6e-2).contains(&error), "{error}");
}

#[test]
fn what_cannot_be_calibrated_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("unet.json", description("one-level", &json!({})));
    sandbox.write("vae.json", autoencoder_description("vae-like-sd"));
    sandbox.refuses("quantize unet.json -o out", &["no weights"]);
    sandbox.refuses("quantize vae.json --random-weights 1 -o out", &["no denoiser"]);
    sandbox.refuses("quantize unet.json --random-weights 1 --prompt a -o out", &["takes no text"]);
    sandbox.refuses("quantize unet.json --random-weights 1 --keep-float nothing -o out", &["\"nothing\""]);
}
