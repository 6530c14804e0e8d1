//! ControlNets, the second pass, and tiny autoencoders.

use std::ops::ControlFlow;

use diffc_ir::{Graph, SeededWeights, Tensor, Weights};
use diffc_runtime::{Hint, Hires, Model, Preview, Settings};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::{JOB, assert_paints, sandbox};
use crate::stable_diffusion::files::write_folder;
use crate::stable_diffusion::seeded;
use crate::support::{Tensors, assert_within_a_level, dumped_graphs, encode, psnr, read_png, seed};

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
    sandbox.refuses(
        "generate out --like like.png --hires-steps 1 -o no.png",
        &["--hires-strength", "--hires-steps"],
    );
    sandbox.refuses("generate out --like like.png --control-range 1:0 -o no.png", &["range", "start"]);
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
    // The ControlNets have shards of their own, after the UNet's.
    let shards = |folder: &str| sandbox.json(&format!("{folder}/unet/manifest.json"))["shards"].clone();
    assert_eq!(sandbox.json("out/artifact.json")["stages"][0]["first_shards"], 1);
    assert_eq!(shards("plain"), json!([shards("out")[0]]));
    assert!(sandbox.ok("inspect out").stdout.contains("with its ControlNets"));
}

#[test]
fn a_quantised_pipeline_leaves_its_controlnets_out_and_takes_them_back() {
    let sandbox = sandbox();
    write_folder(&sandbox, "sd", "sd1");
    sandbox.ok(&format!(
        "compile model.json {NETS} --size 16x16 --stage unet --target native --dump-ir ir -o out"
    ));
    let graphs = dumped_graphs(&sandbox, "source");
    for (key, folder, config) in
        [("controlnet.", "controlnet", "edges"), ("controlnet_2.", "controlnet_1", "pose")]
    {
        let mut tensors = Tensors::new();
        for (name, shape) in graphs.iter().flat_map(Graph::source_tensors) {
            let Some(name) = name.strip_prefix(key) else { continue };
            let data = SeededWeights(seed()).read(name, shape).unwrap();
            tensors.insert(name.into(), Tensor { shape: shape.into(), data });
        }
        sandbox
            .write(&format!("sd/{folder}/diffusion_pytorch_model.safetensors"), encode(&tensors, Dtype::F32));
        sandbox
            .write(&format!("sd/{folder}/config.json"), sandbox.json(&format!("{config}.json")).to_string());
    }
    sandbox.edit_json("sd/model_index.json", |index| {
        index["controlnet"] = json!(["diffusers", "ControlNetModel"])
    });
    sandbox.refuses("inspect sd/controlnet", &["a ControlNet", "--controlnet"]);

    let notes = sandbox.ok("quantize sd --size 16x16 --count 2 --steps 4 -o int8").stderr;
    assert!(notes.contains("ControlNet is left out"), "{notes}");
    sandbox.ok(&format!(
        "generate int8 --controlnet sd/controlnet --controlnet sd/controlnet_1 {HINTS} {JOB} -o out.png"
    ));
    let [steered, plain] =
        ["steered.png", "plain.png"].map(|name| psnr(&sandbox.path("out.png"), &sandbox.path(name)));
    assert!(
        steered > 28.0 && steered > plain + 6.0,
        "{steered} dB, and {plain} dB from the picture without hints"
    );
}

#[test]
fn a_tiny_autoencoder_encodes_and_decodes_from_a_quantised_file_too() {
    let sandbox = sandbox();
    let edit = "--image edges.png --mask mask.png --strength 0.75";
    assert_paints(&sandbox, &format!("{} --vae tiny.json {JOB} {edit}", seeded()), "tiny-mask");
    // With every layer float, only the file's own making could change the picture.
    sandbox.ok(&format!(
        "quantize {} --vae tiny.json --size 16x16 --count 1 --steps 1 --keep-float . -o one",
        seeded()
    ));
    assert_paints(&sandbox, &format!("one --precision f32 {JOB} {edit}"), "tiny-mask");
}

#[test]
fn a_tiny_autoencoder_scales_the_latents_for_a_preview_as_for_the_picture() {
    let sandbox = sandbox();
    sandbox.edit_json("tiny.json", |config| config["scaling_factor"] = 0.5.into());
    let tiny = "--vae tiny.json --preview tiny.json --save-preview last.png";
    sandbox.ok(&format!("generate {} {tiny} {JOB} -o out.png", seeded()));
    assert!(psnr(&sandbox.path("last.png"), &sandbox.path("out.png")) > 50.0);
    assert!(psnr(&sandbox.path("last.png"), &sandbox.path("tiny.png")) < 40.0);
}
