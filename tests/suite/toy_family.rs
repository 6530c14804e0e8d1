//! The made-up family of `src/models/families/toy/`, against pictures from PyTorch. Nothing outside that folder
//! knows its parts, its stages or its ports.

use serde_json::{Value, json};

use crate::support::{Sandbox, psnr, reference, seed};

fn cases() -> Value {
    serde_json::from_slice(&std::fs::read(reference("toy/cases.json")).unwrap()).unwrap()
}

fn assert_paints(sandbox: &Sandbox, model: &str) {
    for (name, settings) in cases()["pictures"].as_object().unwrap() {
        let mut command = format!("generate {model} -o out.png");
        for (flag, value) in settings.as_object().unwrap() {
            let value = value.as_str().map_or_else(|| value.to_string(), |text| text.replace(' ', "␣"));
            command += &format!(" --{flag} {value}");
        }
        sandbox.ok(&command);
        let decibels = psnr(&sandbox.path("out.png"), &reference(&format!("toy/{name}.png")));
        assert!(decibels > 45.0, "{name}: {decibels} dB");
    }
}

#[test]
fn it_paints_from_a_description_and_hides_its_internal_stages() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", cases()["model"].to_string());
    sandbox.ok(&format!("compile model.json --random-weights {} --precision f32 -o site", seed()));
    assert_paints(&sandbox, "site");

    for model in ["model.json", "site"] {
        let summary = sandbox.inspect(model);
        let names: Vec<&Value> =
            summary["stages"].as_array().unwrap().iter().map(|stage| &stage["name"]).collect();
        assert_eq!(json!(names), json!(["text_encoder", "text_encoder_2", "text_encoder_3", "transformer"]));
    }
    sandbox.refuses("bench site --stage unpatch", &["no stage \"unpatch\""]);
    sandbox.refuses("generate site --sampler ddim -o out.png", &["ddim"]);
    sandbox
        .refuses("generate model.json --stage transformer -o out.png", &["--stage left out `text_encoder`"]);
}

#[test]
fn it_paints_from_a_pipelines_folder() {
    let sandbox = Sandbox::new();
    let model = &cases()["model"];
    sandbox.write("model.json", model.to_string());
    let mut index = json!({ "_class_name": "ToyPipeline" });
    for (part, tensors) in
        crate::support::stage_weights(&sandbox, "").iter().filter(|(_, tensors)| !tensors.is_empty())
    {
        let stem = if part == "transformer" { "diffusion_pytorch_model" } else { "model" };
        sandbox.write(&format!("toy/{part}/config.json"), model[part].to_string());
        sandbox.write(
            &format!("toy/{part}/{stem}.safetensors"),
            crate::support::encode(tensors, safetensors::Dtype::F32),
        );
        index[part] = json!(["library", "Class"]);
    }
    sandbox.write("toy/model_index.json", index.to_string());
    sandbox.write("toy/scheduler/scheduler_config.json", model["scheduler"].to_string());
    assert_paints(&sandbox, "toy --precision f32");
}
