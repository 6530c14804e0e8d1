//! Files that a release wrote still paint diffusers' pictures, and `inspect` says the same of them.
//!
//! `pictures.json` lists the pictures of the frozen artifacts, and `models.json` those of a quantised
//! file and a description. Their paths are relative to the frozen folder, so commands run there.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;

use crate::support::{Sandbox, in_repository, psnr};

#[derive(Deserialize)]
struct Picture {
    /// An artifact's folder, or a file that is compiled first.
    #[serde(alias = "artifact")]
    model: String,
    /// The flags that compile the model. An artifact has none.
    #[serde(default)]
    flags: Vec<String>,
    /// The values of `generate`'s flags, by name.
    settings: BTreeMap<String, Value>,
    reference: String,
    least_psnr: f64,
}

fn frozen(path: &str) -> PathBuf {
    in_repository("tests/released/format-1").join(path)
}

fn listed(file: &str) -> Vec<Picture> {
    serde_json::from_slice(&fs::read(frozen(file)).unwrap()).unwrap()
}

/// Runs a subcommand in the frozen folder, with the sandbox's cache, and returns what it printed.
#[track_caller]
fn run(sandbox: &Sandbox, subcommand: &str, arguments: &[String]) -> Vec<u8> {
    let output = sandbox.command(subcommand).args(arguments).current_dir(frozen("")).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "diffc {subcommand} {arguments:?}\n{errors}");
    output.stdout
}

/// Paints a picture with `model`, and compares it with diffusers' picture.
fn check_picture(sandbox: &Sandbox, model: &str, picture: &Picture) {
    let painted = sandbox.path("out.png");
    let mut arguments = vec![model.to_owned(), format!("--output={}", painted.display())];
    for (name, value) in &picture.settings {
        match value {
            Value::String(text) => arguments.push(format!("--{name}={text}")),
            number => arguments.push(format!("--{name}={number}")),
        }
    }
    run(sandbox, "generate", &arguments);
    let decibels = psnr(&painted, &frozen(&picture.reference));
    assert!(decibels > picture.least_psnr, "{}: {decibels} dB", picture.reference);
}

/// Compares `inspect --json` of a model with the release's, which is stored under `name`.
fn check_inspection(sandbox: &Sandbox, model: &str, name: &str) {
    let printed = run(sandbox, "inspect --json", &[model.to_owned()]);
    let stored = fs::read(frozen(&format!("inspect/{name}.json"))).unwrap();
    let actual: Value = serde_json::from_slice(&printed).unwrap();
    let expected: Value = serde_json::from_slice(&stored).unwrap();
    assert_eq!(with_fields_of(&actual, &expected), expected, "{model}");
}

/// A document without the fields that an earlier one lacks, since a later release may add fields.
fn with_fields_of(document: &Value, earlier: &Value) -> Value {
    match (document, earlier) {
        (Value::Object(fields), Value::Object(known)) => {
            let kept = fields.iter().filter(|(key, _)| known.contains_key(*key));
            kept.map(|(key, value)| (key.clone(), with_fields_of(value, &known[key]))).collect()
        }
        (Value::Array(items), _) => {
            items.iter().enumerate().map(|(index, item)| with_fields_of(item, &earlier[index])).collect()
        }
        _ => document.clone(),
    }
}

fn check_artifact(artifact: &str) {
    let sandbox = Sandbox::new();
    let mut pictures = listed("pictures.json");
    pictures.retain(|picture| picture.model == artifact);
    assert!(!pictures.is_empty(), "pictures.json lists nothing for {artifact}");
    for picture in &pictures {
        check_picture(&sandbox, artifact, picture);
    }
    check_inspection(&sandbox, artifact, artifact);
}

fn check_model(model: &str, name: &str) {
    let sandbox = Sandbox::new();
    let pictures = listed("models.json");
    let picture = pictures.iter().find(|picture| picture.model == model).unwrap();
    let artifact = sandbox.path("out").display().to_string();
    let mut arguments = vec![model.to_owned(), format!("--output={artifact}")];
    arguments.extend_from_slice(&picture.flags);
    run(&sandbox, "compile", &arguments);
    check_picture(&sandbox, &artifact, picture);
    check_inspection(&sandbox, model, name);
}

#[test]
fn an_sd1_artifact_still_paints() {
    check_artifact("sd1");
}

#[test]
fn an_sdxl_artifact_still_paints() {
    check_artifact("sdxl");
}

#[test]
fn a_refiner_with_nine_channels_still_inpaints() {
    check_artifact("inpainting-refiner");
}

#[test]
fn an_int8_artifact_still_paints() {
    check_artifact("int8");
}

#[test]
fn an_autoencoder_still_makes_its_round_trip() {
    check_artifact("autoencoder");
}

#[test]
fn a_quantised_file_still_compiles_and_paints() {
    check_model("models/quantised.safetensors", "quantised");
}

#[test]
fn a_written_description_still_compiles_and_paints() {
    check_model("models/sdxl-description.json", "sdxl-description");
}
