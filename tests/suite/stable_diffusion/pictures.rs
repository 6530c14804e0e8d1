//! Samplers, guidance, prompts and edits.

use std::ops::ControlFlow;

use diffc_runtime::{Error, Model, Progress, Settings};

use super::{against, cases, decibels, sandbox, seeded};
use crate::support::read_png;

fn check_jobs(is_chosen: impl Fn(&serde_json::Value) -> bool) {
    let mut misses = Vec::new();
    for (name, _) in cases()["jobs"].as_object().unwrap().iter().filter(|(_, job)| is_chosen(job)) {
        let decibels = decibels(&sandbox(name), &seeded(), name);
        if decibels <= 45.0 {
            misses.push(format!("{name}: {decibels} dB"));
        }
    }
    assert!(misses.is_empty(), "{misses:?}");
}

#[test]
fn every_family_sampler_schedule_and_syntax_paints_diffusers_picture() {
    check_jobs(|job| job["flags"].get("image").is_none() && job["compile"].is_null());
}

#[test]
fn adapters_inversions_and_other_options_of_a_compile_paint_diffusers_picture() {
    check_jobs(|job| !job["compile"].is_null());
}

#[test]
fn edits_paint_diffusers_picture() {
    check_jobs(|job| job["flags"].get("image").is_some());
}

#[test]
fn another_prompt_or_a_planted_fault_fails_the_comparison() {
    let sandbox = sandbox("sd1");
    sandbox.ok(&format!("generate {} --prompt a␣red␣kite --negative -é␣ --steps 5 -o out.png", seeded()));
    let record = read_png(&sandbox.path("out.png")).0.utf8_text[0].get_text().unwrap();
    assert!(
        record.starts_with(
            "a red kite\nNegative prompt: -é \nSteps: 5, Sampler: euler, CFG scale: 7.5, Seed: 0"
        ),
        "{record}"
    );
    sandbox.ok(&format!("generate {} --prompt a␣blue␣kite! --steps 5 -o out.png", seeded()));
    assert!(against(&sandbox, "sd1") < 45.0);

    for (section, key, value) in
        [("text_encoder", "skipped_layers", 1), ("unet", "attention_head_dim", 4), ("unet", "freq_shift", 1)]
    {
        let sandbox = super::sandbox("sd1");
        sandbox.edit_json("model.json", |model| model[section][key] = value.into());
        let decibels = decibels(&sandbox, &seeded(), "sd1");
        assert!(decibels < 40.0, "{key}: {decibels} dB");
    }
}

#[test]
fn the_gpu_schedules_and_each_pass_left_out() {
    let mut sandbox = sandbox("sd1");
    assert!(decibels(&sandbox, &format!("{} --no-pass fuse --no-pass hoist", seeded()), "sd1") > 45.0);
    sandbox.set("DIFFC_VARIANT", "hardware");
    assert!(decibels(&sandbox, &format!("{} --target portable", seeded()), "sd1") > 45.0);
}

#[test]
fn a_picture_is_turned_upright_and_an_artifact_takes_its_size() {
    let sandbox = sandbox("image");
    sandbox.ok(&format!("compile {} --size 8x8 --size 16x16 --target native -o out", seeded()));
    let upright = image::open(sandbox.path("real-ddpm-ddim.png")).unwrap().resize_exact(
        16,
        16,
        image::imageops::Lanczos3,
    );
    let mut encoder =
        image::codecs::webp::WebPEncoder::new_lossless(std::fs::File::create(sandbox.path("in")).unwrap());
    // One TIFF field: orientation 6, which a viewer turns clockwise.
    let exif = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    image::ImageEncoder::set_exif_metadata(&mut encoder, exif.into()).unwrap();
    upright.rotate270().write_with_encoder(encoder).unwrap();
    let notes =
        sandbox.ok("generate out --prompt a␣red␣kite! --steps 5 --image in --strength 0.7 -o out.png").stderr;
    assert!(!notes.contains("resized") && against(&sandbox, "image") > 45.0, "{notes}");
    assert!(
        sandbox
            .ok("generate out --steps 2 --image mask.png --size 8x8 -o out.png")
            .stderr
            .contains("resized from 16x16 to 8x8")
    );
}

#[test]
fn stages_load_when_needed_and_make_room_for_each_other() {
    let sandbox = sandbox("sd1");
    sandbox.ok(&format!("compile {} --target native -o out", seeded()));
    let (mut model, settings) =
        (Model::load(sandbox.path("out")).unwrap(), Settings::default().prompt("a red kite!").steps(2));
    // The picture, and how many stages were loaded for it.
    let paint = |model: &mut Model| {
        let mut loads = 0;
        let picture = model.generate_with(&settings, |progress| {
            loads += usize::from(matches!(progress, Progress::Loading { done: 0, .. }));
            ControlFlow::Continue(())
        });
        picture.map(|picture| (picture, loads))
    };
    let (first, loads) = paint(&mut model).unwrap();
    assert_eq!((loads, paint(&mut model).unwrap()), (3, (first.clone(), 0)));
    model.unload("unet").unwrap();
    assert_eq!(paint(&mut model).unwrap(), (first.clone(), 1));

    let bytes = |stage: &serde_json::Value| {
        stage["weight_bytes"].as_u64().unwrap() + stage["activation_bytes"].as_u64().unwrap()
    };
    let largest = sandbox.inspect("out")["stages"].as_array().unwrap().iter().map(bytes).max().unwrap();
    let (mut model, pixels) = (Model::load(sandbox.path("out")).unwrap(), first.pixels.clone());
    model.limit_memory(largest);
    assert_eq!([paint(&mut model).unwrap(), paint(&mut model).unwrap()], [(first.clone(), 3), (first, 3)]);
    // With less room the weights stay as the pack has them. With less still they are streamed, and then nothing runs.
    model.limit_memory(largest - 1);
    assert!(paint(&mut model).unwrap().0.pixels.iter().zip(&pixels).all(|(a, b)| a.abs_diff(*b) <= 1));
    model.limit_memory(1 << 16);
    assert!(
        matches!(paint(&mut model), Err(Error::OutOfMemory { problem, .. }) if problem.contains("even with its weights streamed"))
    );
}
