//! A small seeded FLUX.2-klein, against pictures stored from diffusers.

pub(crate) mod files;
mod full_size;
mod pictures;
mod refusals;

use std::fs;

use serde_json::{Value, json};

use crate::support::{Sandbox, psnr, reference, seed};

fn cases() -> Value {
    serde_json::from_slice(&fs::read(reference("klein/cases.json")).unwrap()).unwrap()
}

/// A sandbox with the description `model.json`, and a copy of the stored files in `stored`.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let mut model = cases()["model"].clone();
    (model["format"], model["version"]) = (json!("diffc-description"), json!(1));
    sandbox.write("model.json", model.to_string());
    for file in reference("klein").read_dir().unwrap().flatten() {
        sandbox.write(&format!("stored/{}", file.file_name().display()), fs::read(file.path()).unwrap());
    }
    sandbox
}

fn seeded() -> String {
    format!("model.json --random-weights {} --tokenizer stored/tokenizer.json --precision f32", seed())
}

/// Paints a job with a model, into `out.png`. Gives the notes.
#[track_caller]
fn paint(sandbox: &Sandbox, model: &str, job: &str) -> String {
    let mut command = format!("generate {model} -o out.png");
    for (name, value) in cases()["jobs"][job].as_object().unwrap() {
        match value {
            Value::Array(files) => files
                .iter()
                .for_each(|file| command += &format!(" --reference stored/{}", file.as_str().unwrap())),
            Value::String(text) => command += &format!(" --{name}={}", text.replace(' ', "␣")),
            number => command += &format!(" --{name}={number}"),
        }
    }
    sandbox.ok(&command).stderr
}

/// How near `out.png` is to a stored picture.
fn against(sandbox: &Sandbox, picture: &str) -> f64 {
    psnr(&sandbox.path("out.png"), &reference(&format!("klein/{picture}.png")))
}

#[track_caller]
fn assert_paints(sandbox: &Sandbox, model: &str, job: &str, picture: &str) {
    paint(sandbox, model, job);
    let decibels = against(sandbox, picture);
    assert!(decibels > 45.0, "{picture} from {model}: {decibels} dB");
}
