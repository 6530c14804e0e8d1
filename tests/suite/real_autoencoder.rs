//! `stabilityai/sd-vae-ft-mse`, with its real weights, against a round trip stored from diffusers.

use safetensors::Dtype;

use crate::spellings::{behind, ldm};
use crate::support::{Sandbox, encode, load, psnr, reference};

const MODEL: &str = "stabilityai/sd-vae-ft-mse";

#[test]
fn from_its_hub_name_and_under_ldms_names() {
    let sandbox = Sandbox::new();
    sandbox.write("in.png", std::fs::read(reference("real-ddpm-ddim.png")).unwrap());
    sandbox.ok(&format!("convert {MODEL} --to safetensors -o values"));
    sandbox.write(
        "values",
        encode(&behind("first_stage_model.", &ldm(&load(&sandbox.path("values")), 4)), Dtype::F32),
    );
    for model in [MODEL, "values"] {
        sandbox.ok(&format!("generate {model} --image in.png -o out.png"));
        let decibels = psnr(&sandbox.path("out.png"), &reference("real-vae-round-trip.png"));
        assert!(decibels > 45.0, "{model}: {decibels} dB");
    }
}
