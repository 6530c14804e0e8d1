//! Small seeded Stable Diffusion pipelines, against values stored from diffusers.

mod defaults;
mod field;
pub(crate) mod files;
mod forms;
mod library;
mod lora;
mod pictures;
mod prompts;
mod records;
mod refusals;

use serde_json::{Value, json};

use crate::support::{Sandbox, psnr, reference, seed};

fn cases() -> Value {
    serde_json::from_slice(&std::fs::read(reference("stable-diffusion/cases.json")).unwrap()).unwrap()
}

/// The description of a stored job's model.
fn description(job: &str) -> Value {
    let cases = cases();
    let job = &cases["jobs"][job];
    let mut model = cases["models"][job["model"].as_str().unwrap()].clone();
    (model["format"], model["version"]) = (json!("diffc-description"), json!(1));
    model["scheduler"] = cases["scheduler"].clone();
    for section in ["scheduler", "unet"] {
        for (key, value) in job[section].as_object().into_iter().flatten() {
            model[section][key] = value.clone();
        }
    }
    model["scheduler"].as_object_mut().unwrap().retain(|_, value| !value.is_null());
    if let Some(class) = job["pipeline"].as_str() {
        model["pipeline"] = json!({ "_class_name": class });
    }
    model
}

/// A sandbox with a job's `model.json`, and the pictures that edits start from.
pub(crate) fn sandbox(job: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", description(job).to_string());
    for picture in ["real-ddpm-ddim.png", "mask.png"] {
        sandbox.write(picture, std::fs::read(reference(picture)).unwrap());
    }
    sandbox
}

/// A sandbox whose `model.json` has as few layers as a pipeline can, for a test whose time goes on compiling shaders.
pub(crate) fn sandbox_with_few_layers() -> Sandbox {
    let mut model = description("sd1");
    model["text_encoder"]["num_hidden_layers"] = json!(1);
    model["unet"] = json!({
        "block_out_channels": [4], "norm_num_groups": 1, "layers_per_block": 1, "mid_block_type": null,
        "down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"],
        "cross_attention_dim": 24, "attention_head_dim": 1,
    });
    model["vae"] = json!({
        "_class_name": "AutoencoderKL", "block_out_channels": [4], "norm_num_groups": 1, "layers_per_block": 1,
        "mid_block_add_attention": false,
    });
    let sandbox = Sandbox::new();
    sandbox.write("model.json", model.to_string());
    sandbox
}

pub(crate) fn seeded() -> String {
    format!("model.json --random-weights {} --precision f32", seed())
}

/// Paints a job's picture with a model, and compares it with diffusers'.
#[track_caller]
pub(crate) fn decibels(sandbox: &Sandbox, model: &str, job: &str) -> f64 {
    let flag = |(name, value): (&String, &Value)| {
        format!(
            " --{name}={}",
            value.as_str().map_or_else(|| value.to_string(), |text| text.replace(' ', "␣"))
        )
    };
    let own = &cases()["jobs"][job];
    let mut flags: String = own["flags"].as_object().unwrap().iter().map(flag).collect();
    for (name, value) in own["compile"].as_object().into_iter().flatten() {
        let file = value.as_str().filter(|_| name == "lora" || name == "embedding");
        let path = file.map(|file| json!(reference(&format!("stable-diffusion/{file}"))));
        flags += &flag((name, path.as_ref().unwrap_or(value)));
    }
    sandbox.ok(&format!("generate {model} -o out.png{flags}"));
    against(sandbox, job)
}

fn against(sandbox: &Sandbox, job: &str) -> f64 {
    psnr(&sandbox.path("out.png"), &reference(&format!("stable-diffusion/{job}.png")))
}
