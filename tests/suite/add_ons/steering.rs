//! ControlNets, the second pass, and tiny autoencoders.

use std::ops::ControlFlow;

use diffc_runtime::{Hint, Hires, Model, Preview, Settings};
use serde_json::Value;

use super::{JOB, assert_paints, sandbox};
use crate::stable_diffusion::seeded;
use crate::support::{assert_within_a_level, psnr, read_png};

const NETS: &str = "--controlnet edges.json --controlnet pose.json";
const HINTS: &str =
    "--control edges.png:0.8 --control pose.png --control-range 0:0.5 --control-range 0.25:0.8";

#[test]
fn two_controlnets_a_second_pass_and_previews_paint_diffusers_pictures() {
    let sandbox = sandbox();
    let sizes = "--size 16x16 --size 24x20 --target native";
    sandbox.ok(&format!("compile {} {NETS} --preview tiny.json {sizes} -o out", seeded()));
    assert_paints(&sandbox, &format!("out {JOB} {HINTS} --hires 24x20 --hires-strength 0.75"), "hires");
    let record = read_png(&sandbox.path("out.png")).0.utf8_text[0].get_text().unwrap();
    assert!(record.contains("Size: 16x16") && record.contains("Control 2 range: 0.25:0.8"), "{record}");
    std::fs::rename(sandbox.path("out.png"), sandbox.path("like.png")).unwrap();
    assert_paints(&sandbox, "out --like like.png", "hires");
    assert_paints(&sandbox, &format!("out {JOB} --save-preview last.png"), "plain");
    assert!(psnr(&sandbox.path("last.png"), &sandbox.path("tiny.png")) > 50.0);

    let pixels = |name: &str| read_png(&sandbox.path(&format!("{name}.png"))).1;
    let plain = Settings::default().prompt("a red kite!").steps(4).guidance(5.0);
    let steered = plain.clone().control(Hint::new(16, 16, pixels("edges")).scale(0.8).range(0.0, 0.5));
    let mut model = Model::load(sandbox.path("out")).unwrap();
    let failure = model.paint(&steered, |_| ControlFlow::Continue(()), None).unwrap_err();
    assert_eq!(failure.setting.as_deref(), Some("control"));
    let steered = steered.control(Hint::new(21, 11, pixels("pose")).range(0.25, 0.8));
    let mut sizes = Vec::new();
    let mut note = |preview: Preview| sizes.push((preview.width, preview.height));
    let picture = model.paint(&steered, |_| ControlFlow::Continue(()), Some(&mut note)).unwrap();
    assert_within_a_level(&picture.pixels, &pixels("steered"));
    assert_eq!(sizes, [(16, 16); 4]);
    let idle = plain.clone().control(Hint::none()).control(Hint::none());
    assert_within_a_level(&model.generate(&idle).unwrap().pixels, &pixels("plain"));
    assert!(
        model.generate(&plain.hires(Hires::new(32, 32))).unwrap_err().to_string().contains("no size 32x32")
    );
}

#[test]
fn a_hint_is_embedded_once_and_a_resting_controlnet_is_skipped() {
    let sandbox = sandbox();
    sandbox.ok("compile model.json --size 16x16 --stage unet --target native -o plain");
    sandbox.ok(&format!("compile model.json {NETS} --size 16x16 --stage unet --target native -o out"));
    let plan = sandbox.json("out/unet/plan-16x16-guided-control.hardware.json");
    let label = |dispatch: &Value| dispatch["label"].as_str().unwrap().to_owned();
    let embeds = |dispatch: &Value| label(dispatch).contains("cond_embedding");
    assert!(plan["setup"].as_array().unwrap().iter().any(embeds));
    for dispatch in plan["step"].as_array().unwrap() {
        let label = label(dispatch);
        let owner = label.split('.').next().filter(|owner| owner.starts_with("controlnet"));
        // Only the sums with the UNet's own values are left.
        let gate = owner.filter(|_| !label.contains(".residual_")).map(|owner| format!("{owner}_scale"));
        assert_eq!(dispatch["gate"].as_str(), gate.as_deref(), "{label}");
        assert!(!embeds(dispatch), "{label}");
    }

    // A picture without a hint runs what it would without ControlNets, and no weight is stored twice.
    let file = "unet/plan-16x16-guided.hardware.json";
    assert_eq!(sandbox.json(&format!("out/{file}"))["step"], sandbox.json(&format!("plain/{file}"))["step"]);
    let tensors = |folder: &str| sandbox.json(&format!("{folder}/unet/manifest.json"))["tensors"].clone();
    for name in tensors("out").as_object().unwrap().keys() {
        assert!(name.starts_with("controlnet") || tensors("plain").get(name).is_some(), "{name}");
    }
}

#[test]
fn a_tiny_autoencoder_encodes_and_decodes() {
    let edit = "--image edges.png --mask mask.png --strength 0.75";
    assert_paints(&sandbox(), &format!("{} --vae tiny.json {JOB} {edit}", seeded()), "tiny-mask");
}

#[test]
fn refusals_name_their_cause() {
    let sandbox = sandbox();
    let generate = format!("generate {} --size 16x16 -o out.png", seeded());
    sandbox.edit_json("pose.json", |config| config["block_out_channels"][1] = 96.into());
    sandbox.write("sd2.json", sandbox.json("edges.json").to_string().replace(":24", ":128"));
    sandbox.edit_json("tiny.json", |config| config["latent_channels"] = 16.into());
    for (flags, phrases) in [
        ("--control edges.png", &["no ControlNet", "--controlnet"][..]),
        ("--controlnet pose.json", &["another family", "[32, 96]"]),
        ("--controlnet sd2.json", &["another family", "128 wide"]),
        ("--controlnet ink.safetensors", &["is not a ControlNet"]),
        (
            "--controlnet edges.json --control edges.png --control pose.png",
            &["hints is 2", "ControlNets is 1"],
        ),
        ("--controlnet edges.json --control edges.png --control-range 0.6:0.2", &["--control-range"]),
        ("--controlnet edges.json --control edges.png:nan", &["scale is NaN"]),
        ("--preview tiny.json", &["another family", "16 latent channels"]),
        ("--vae tiny.json", &["16 latent channels"]),
        ("--preview ink.safetensors", &["is not a tiny autoencoder"]),
        ("--hires 32x32 --hires-strength 2", &["strength is 2"]),
        ("--hires 32x32 --image edges.png --mask mask.png", &["what the mask keeps"]),
        ("--hires-steps 2", &["--hires"]),
    ] {
        sandbox.refuses(&format!("{generate} {flags}"), phrases);
    }
    sandbox.write("ddpm.json", crate::support::description("one-level", &serde_json::json!({})));
    sandbox.refuses(
        "compile ddpm.json --controlnet edges.json -o out",
        &["--controlnet is for the UNet of SD 1"],
    );
}
