//! Small seeded models of FLUX.1, Z-Image and SD 3, against pictures and values stored from diffusers.

mod files;
mod full_size;
mod pictures;
mod refusals;
mod streaming;

use std::fs;

use serde_json::{Value, json};

use crate::support::{Sandbox, psnr, reference, seed};

const FAMILIES: [&str; 3] = ["flux1", "z_image", "sd3"];

fn cases() -> Value {
    serde_json::from_slice(&fs::read(reference("flows/cases.json")).unwrap()).unwrap()
}

/// A sandbox with a family's description as `model.json`, and a copy of the stored files in `stored`.
fn sandbox(family: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let mut model = cases()["models"][family].clone();
    (model["format"], model["version"]) = (json!("diffc-description"), json!(1));
    sandbox.write("model.json", model.to_string());
    for file in reference("flows").read_dir().unwrap().flatten() {
        sandbox.write(&format!("stored/{}", file.file_name().display()), fs::read(file.path()).unwrap());
    }
    sandbox.write("stored/qwen-tokenizer.json", fs::read(reference("klein/tokenizer.json")).unwrap());
    sandbox
}

/// `model.json` with seeded weights, at the size and the length of the stored pictures.
fn seeded(family: &str) -> String {
    let tokenizer = match family {
        "flux1" => "spiece.model",
        "z_image" => "qwen-tokenizer.json",
        _ => "t5-tokenizer.json",
    };
    format!("{} --tokenizer stored/{tokenizer}", without_tokenizer())
}

fn without_tokenizer() -> String {
    format!("model.json --random-weights {} --size 24x16 --max-tokens {}", seed(), cases()["max_tokens"])
}

/// How near the picture of a job is to a stored one.
#[track_caller]
fn decibels(sandbox: &Sandbox, model: &str, job: &str, picture: &str) -> f64 {
    let mut command = format!("generate {model} -o out.png");
    for (name, value) in cases()["jobs"][job].as_object().unwrap() {
        command += &match value {
            Value::String(file) if file.ends_with(".png") => format!(" --{name}=stored/{file}"),
            Value::String(text) => format!(" --{name}={}", text.replace(' ', "␣")),
            number => format!(" --{name}={number}"),
        };
    }
    sandbox.ok(&command);
    psnr(&sandbox.path("out.png"), &reference(&format!("flows/{picture}.png")))
}
