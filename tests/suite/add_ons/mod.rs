//! ControlNets, adapters, tiny autoencoders, upscalers and second passes, against pictures stored from diffusers and
//! from PyTorch.

mod adapters;
mod graphs;
mod steering;
mod upscalers;

use std::fs;

use serde_json::Value;

use crate::support::{Sandbox, psnr, reference};

/// The flags of the stored pictures of Stable Diffusion.
const JOB: &str = "--prompt a␣red␣kite! --size 16x16 --steps 4 --guidance 5";

/// A sandbox with the small SD 1 as `model.json`, each add-on's config as `NAME.json`, and the stored files.
fn sandbox() -> Sandbox {
    let sandbox = crate::stable_diffusion::sandbox("sd1");
    for file in reference("add-ons").read_dir().unwrap().flatten() {
        sandbox.write(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
    }
    let Value::Object(configs) = sandbox.json("cases.json") else { panic!() };
    for (name, config) in configs {
        sandbox.write(&format!("{name}.json"), config.to_string());
    }
    sandbox
}

#[track_caller]
fn assert_paints(sandbox: &Sandbox, arguments: &str, picture: &str) {
    sandbox.ok(&format!("generate {arguments} -o out.png"));
    let decibels = psnr(&sandbox.path("out.png"), &sandbox.path(&format!("{picture}.png")));
    assert!(decibels > 50.0, "{picture} from {arguments}: {decibels} dB");
}
