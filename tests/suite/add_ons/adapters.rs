//! LoRAs that are chosen when painting.

use std::collections::BTreeMap;
use std::path::PathBuf;

use diffc_runtime::{Model, Settings};

use super::{JOB, assert_paints, sandbox};
use crate::stable_diffusion::seeded;
use crate::support::{Sandbox, assert_within_a_level, psnr, read_png, reference, seed};

const BOTH: &str = "--adapter ink=ink.safetensors --adapter oil=oil.safetensors";

fn shards(sandbox: &Sandbox, folder: &str) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = sandbox.tree(folder);
    files.retain(|path, _| path.to_str().unwrap().contains("stage-"));
    files
}

#[test]
fn any_mix_paints_diffusers_picture_and_none_paints_the_first_again() {
    let sandbox = sandbox();
    let mut flags = format!("{BOTH} --size 16x16 --target native");
    let kin = [
        ("peft-loha", "", 1.0),
        ("peft-lokr", "", 0.7),
        ("lokr-tucker", ".safetensors", 0.7),
        ("lokr-whole", ".safetensors", 1.0),
    ];
    for (name, extension, _) in kin {
        flags += &format!(
            " --adapter {name}={}{extension}",
            reference(&format!("stable-diffusion/{name}")).display()
        );
    }
    sandbox.ok(&format!("compile {} {flags} -o out", seeded()));
    assert_paints(&sandbox, &format!("out {JOB} --with oil:-0.75 --with ink:1.5"), "mix");

    let mut model = Model::load(sandbox.path("out")).unwrap();
    let plain = Settings::default().prompt("a red kite!").steps(4).guidance(5.0);
    let first = model.generate(&plain).unwrap().pixels;
    for (name, _, weight) in kin {
        let settings = Settings::default().prompt("a red kite!").steps(2).adapter(name, weight);
        let expected = read_png(&reference(&format!("stable-diffusion/{name}.png"))).1;
        assert_within_a_level(&model.generate(&settings).unwrap().pixels, &expected);
    }
    let mix = plain.clone().adapter("ink", 1.5).adapter("oil", -0.75);
    assert_within_a_level(&model.generate(&mix).unwrap().pixels, &read_png(&sandbox.path("mix.png")).1);
    assert_eq!(model.generate(&plain).unwrap().pixels, first);
}

#[test]
fn an_adapter_leaves_the_shards_as_they_are() {
    let sandbox = sandbox();
    for precision in ["f16", "int8", "int4"] {
        let model =
            format!("model.json --random-weights 1 --size 16x16 --precision {precision} --target native");
        let model = format!("{model} --stage text_encoder --stage unet");
        sandbox.ok(&format!("compile {model} -o without"));
        sandbox.ok(&format!("compile {model} {BOTH} -o with"));
        assert!(shards(&sandbox, "with") == shards(&sandbox, "without"), "{precision}");
    }
}

/// Rounding hides the adapter's own error, so the picture is held to that of the same rounded model without it.
/// It must also be nearer to the adapted picture than to the plain one, by `gain` decibels.
#[track_caller]
fn assert_as_near_as_the_weights(sandbox: &Sandbox, model: &str, gain: f64) {
    sandbox.ok(&format!("generate {model} {BOTH} {JOB} -o none.png"));
    sandbox.ok(&format!("generate {model} {BOTH} {JOB} --with oil:-0.75 --with ink:1.5 -o both.png"));
    let decibels = |picture: &str, expected: &str| psnr(&sandbox.path(picture), &sandbox.path(expected));
    let (without, with) = (decibels("none.png", "plain.png"), decibels("both.png", "mix.png"));
    assert!(
        with > without - 3.0 && with > decibels("both.png", "plain.png") + gain,
        "{without} and {with} dB"
    );
}

#[test]
fn side_branches_of_int8_weights_are_as_near_to_diffusers_as_the_weights_are() {
    let model = format!("model.json --random-weights {} --precision int8", seed());
    assert_as_near_as_the_weights(&sandbox(), &model, 10.0);
}

#[test]
fn a_quantised_pipeline_takes_them_too() {
    let sandbox = sandbox();
    sandbox.ok(&format!("quantize {} --size 16x16 --count 1 --steps 4 -o int8", seeded()));
    assert_as_near_as_the_weights(&sandbox, "int8", 5.0);
}

#[test]
fn refusals_name_their_cause() {
    let sandbox = sandbox();
    let generate = format!("generate {} --size 16x16 -o out.png", seeded());
    let stored = |file: &str| format!("--adapter a={}", reference(file).display());
    for (flags, phrases) in [
        ("--with ink".to_owned(), &["no adapter \"ink\"", "--adapter"][..]),
        (format!("{BOTH} --with inc"), &["no adapter \"inc\"", "\"ink\", \"oil\""]),
        (format!("{BOTH} --with ink:inf"), &["finite"]),
        (format!("{BOTH} --with ink --with ink:2"), &["twice"]),
        (format!("{BOTH} --adapter ink=oil.safetensors"), &["a name of its own"]),
        (stored("klein/lora-kohya.safetensors"), &["another family"]),
        (stored("stable-diffusion/peft-dora"), &["DoRA", "--lora"]),
    ] {
        sandbox.refuses(&format!("{generate} {flags}"), phrases);
    }
}
