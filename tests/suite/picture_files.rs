//! Whole, cut and damaged pictures, against what Pillow reads and refuses.

use std::fs;

use serde_json::Value;

use crate::stable_diffusion;
use crate::support::{Sandbox, psnr, reference};

fn stored(name: &str) -> Vec<u8> {
    fs::read(reference("pictures").join(name)).unwrap()
}

fn verdicts() -> Value {
    serde_json::from_slice(&stored("verdicts.json")).unwrap()
}

/// A sandbox with the artifact `same`: an autoencoder that gives its picture back as it is.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let graphs = r#"diffc-ir 1
        stage vae_encoder {
          %sample = input "sample" : f32[1,3,32,32]
          %parameters = concat(%sample, %sample) axis=1
          output "latent_parameters" = %parameters
        }
        stage vae_decoder {
          %latents = input "latent_sample" : f32[1,3,32,32]
          output "sample" = %latents
        }"#;
    sandbox.write("same.ir", graphs);
    sandbox.ok("compile same.ir --precision f32 -o same");
    sandbox
}

#[test]
fn whole_files_give_pillows_pixels() {
    let sandbox = sandbox();
    for name in verdicts()["refused_lengths"].as_object().unwrap().keys() {
        sandbox.write("in", stored(name));
        sandbox.ok("generate same --image in -o out.png");
        let decibels = psnr(&sandbox.path("out.png"), &reference(&format!("pictures/{name}.read.png")));
        assert!(decibels > 45.0, "{name}: {decibels} dB");
    }
}

#[test]
fn cut_and_damaged_files_are_refused() {
    let sandbox = sandbox();
    let refuses = |name: &str, contents: &[u8]| {
        sandbox.write(name, contents);
        sandbox.refuses(&format!("generate same --image {name} -o out.png"), &[name, "cut short or damaged"]);
    };
    for (name, lengths) in verdicts()["refused_lengths"].as_object().unwrap() {
        for length in lengths.as_array().unwrap() {
            refuses(&format!("{length}-{name}"), &stored(name)[..length.as_u64().unwrap() as usize]);
        }
    }
    for name in verdicts()["damaged"].as_array().unwrap() {
        refuses(name.as_str().unwrap(), &stored(name.as_str().unwrap()));
    }
}

#[test]
fn a_cut_mask_is_refused() {
    let sandbox = stable_diffusion::sandbox("mask");
    let mask = stored("baseline.jpg");
    sandbox.write("cut.jpg", &mask[..mask.len() - 30]);
    let model = stable_diffusion::seeded();
    sandbox.refuses(
        &format!("generate {model} --image real-ddpm-ddim.png --mask cut.jpg -o out.png"),
        &["cut.jpg", "cut short or damaged"],
    );
}

#[test]
fn the_limit_leaves_room_for_200_megapixels() {
    let sandbox = sandbox();
    // A header without its pixels shows whether the size is let through, and takes no time to decode.
    for (width, height, phrase) in [(16_320, 12_240, "cut short"), (19_000, 19_000, "limit of 1 GiB")] {
        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, width, height);
        encoder.set_color(png::ColorType::Rgb);
        encoder.write_header().unwrap().write_chunk(png::chunk::IDAT, &[]).unwrap();
        sandbox.write("in", file);
        sandbox.refuses("generate same --image in -o out.png", &[phrase]);
    }
}
