//! Seeded autoencoders under every naming, against values stored from diffusers.

use diffc_ir::Tensor;
use safetensors::Dtype;
use serde_json::json;

use crate::spellings::{behind, ldm, old_diffusers, renamed};
use crate::support::{
    Sandbox, Tensors, autoencoder_description, cases, encode, load, psnr, read_png, reference, seed, weights,
};

const STAGES: [&str; 2] = ["vae_encoder", "vae_decoder"];

#[track_caller]
fn check(sandbox: &Sandbox, model: &str, case: &str, stages: &[&str]) {
    sandbox.ok(&format!("compile {model} --precision f32 -o out"));
    let summary = sandbox.inspect("out");
    assert_eq!(
        summary["stages"].as_array().unwrap().iter().map(|stage| &stage["name"]).collect::<Vec<_>>(),
        stages
    );
    for stage in stages {
        let error = sandbox.stage_error("out", stage, &format!("{case}.{stage}"));
        assert!(error < 1e-4, "{stage} of {model} as {case}: {error}");
    }
}

/// A file without a config must compile to the very artifact that `clean` does.
#[track_caller]
fn check_same(clean: &Sandbox, flags: &str, tensors: &Tensors, why: &str) {
    let sandbox = Sandbox::new();
    sandbox.write("model", encode(tensors, Dtype::F32));
    sandbox.ok(&format!("compile model {flags} --precision f32 -o out"));
    assert!(sandbox.inspect("model")["reason"].as_str().unwrap().ends_with(why), "{why}");
    let stages = sandbox.inspect("out");
    for stage in stages["stages"].as_array().unwrap() {
        let folder = format!("out/{}", stage["name"].as_str().unwrap());
        assert!(sandbox.tree(&folder) == clean.tree(&folder), "{folder} under {why}");
    }
}

fn from_file(case: &str, flags: &str) -> (Sandbox, Tensors) {
    let (sandbox, tensors) = (Sandbox::new(), weights(case));
    sandbox.write("model", encode(&tensors, Dtype::F32));
    check(&sandbox, &format!("model {flags}"), case, &STAGES);
    (sandbox, tensors)
}

#[test]
fn descriptions_give_diffusers_latents_and_pictures() {
    for (index, case) in cases()["autoencoders"].as_object().unwrap().keys().enumerate() {
        let mut sandbox = Sandbox::new();
        sandbox.set("DIFFC_VARIANT", if index % 2 == 0 { "hardware" } else { "" });
        sandbox.write("model.json", autoencoder_description(case));
        check(&sandbox, &format!("model.json --random-weights {} --target native", seed()), case, &STAGES);
    }
}

#[test]
fn every_naming_and_prefix_gives_the_same_artifact() {
    let (clean, tensors) = from_file("vae-like-sd", "--size 12x8");
    let mut single_file = behind("first_stage_model.", &ldm(&tensors, 2));
    single_file.insert("model.diffusion_model.out.0.bias".into(), Tensor { shape: vec![1], data: vec![0.0] });
    for (tensors, why) in [
        (old_diffusers(&tensors), "diffusers' older names"),
        (behind("vae.", &tensors), "diffusers' names, behind \"vae.\""),
        (ldm(&tensors, 2), "LDM's names"),
        (single_file, "LDM's names, behind \"first_stage_model.\""),
    ] {
        check_same(&clean, "--size 12x8", &tensors, why);
    }
}

#[test]
fn sixteen_latent_channels_take_flux1s_scale_and_say_so() {
    let (clean, tensors) = from_file("vae-like-flux1", "--size 8x12");
    check_same(&clean, "--size 8x12", &ldm(&tensors, 3), "LDM's names");
    assert!(
        clean.inspect("model")["assumptions"]
            .to_string()
            .contains("scaling_factor is 0.3611, FLUX.1's (SD3's is")
    );
}

#[test]
fn a_batch_norm_means_flux2() {
    let (clean, tensors) = from_file("vae-like-flux2", "--size 12x8");
    assert_eq!(clean.inspect("model")["architecture"], "AutoencoderKLFlux2");
    let nested = renamed(
        &ldm(&tensors, 2),
        &[("quant_conv", "encoder.quant_conv"), ("post_encoder.", "decoder.post_")],
    );
    check_same(&clean, "--size 12x8", &nested, "Black Forest Labs' names");
    clean.refuses("compile model --size 6x8 -o out", &["multiples of 4"]);
}

#[test]
fn either_half_compiles_alone() {
    let (case, sandbox) = ("vae-like-sd", Sandbox::new());
    sandbox.write("in.png", std::fs::read(reference("real-ddpm-ddim.png")).unwrap());
    for (stage, other, parts) in
        [(0, 1, ["encoder.", "quant_conv."]), (1, 0, ["decoder.", "post_quant_conv."])]
    {
        let mut half = ldm(&weights(case), 2);
        half.retain(|name, _| parts.iter().any(|part| name.starts_with(part)));
        sandbox.write("half", encode(&half, Dtype::F32));
        check(&sandbox, "half --size 12x8 --target native", case, &[STAGES[stage]]);
        sandbox
            .refuses("generate half --image in.png -o out.png", &[&format!("no `{}` stage", STAGES[other])]);
    }

    // As `vae.decoder.state_dict()` saves it.
    let (clean, mut tensors) = (Sandbox::new(), weights("vae-like-flux1"));
    tensors.retain(|name, _| name.starts_with("decoder."));
    clean.write("model", encode(&tensors, Dtype::F32));
    check(&clean, "model --size 8x12", "vae-like-flux1", &STAGES[1..]);
    check_same(&clean, "--size 8x12", &renamed(&tensors, &[("decoder.", "")]), "diffusers' names");
}

#[test]
fn without_noise_the_latents_are_the_scaled_mean() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", autoencoder_description("vae-like-sd"));
    sandbox.ok(&format!(
        "compile model.json --random-weights {} --stage vae_encoder --precision f32 -o out",
        seed()
    ));
    let mut stored = load(&reference("vae-like-sd.vae_encoder.safetensors"));
    let actual = sandbox.run_stage("out", "vae_encoder", &[stored.remove_entry("sample").unwrap()].into());
    let expected = Tensor {
        shape: stored["latents"].shape.clone(),
        data: stored["latent_parameters"].data[..stored["latents"].data.len()]
            .iter()
            .map(|mean| mean * 0.18215)
            .collect(),
    };
    assert!(actual["latents"].relative_error(&expected) < 1e-4);
}

#[test]
fn generate_writes_a_pictures_round_trip() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", autoencoder_description("vae-like-sd"));
    let picture = image::open(reference("real-ddpm-ddim.png")).unwrap();
    let generate = format!("generate model.json --random-weights {} --precision f32", seed());
    for twin in [picture.clone(), picture.to_rgba8().into(), picture.to_rgb16().into()] {
        // The content tells the format.
        twin.save_with_format(sandbox.path("in.jpg"), image::ImageFormat::Png).unwrap();
        sandbox.ok(&format!("{generate} --image in.jpg -o out.png"));
        assert!(psnr(&sandbox.path("out.png"), &reference("vae-like-sd-round-trip.png")) > 45.0);
    }

    picture.crop_imm(0, 0, 9, 7).save(sandbox.path("odd.jpg")).unwrap();
    assert!(
        sandbox
            .ok(&format!("{generate} --image odd.jpg -o out.png"))
            .stderr
            .contains("resized from 9x7 to 8x6")
    );
    assert_eq!(read_png(&sandbox.path("out.png")).0.size(), (8, 6));

    sandbox.refuses(&format!("{generate} -o out.png"), &["is an autoencoder", "--image"]);
    sandbox.refuses(&format!("{generate} --image model.json -o out.png"), &["cannot be read as a picture"]);
    sandbox.refuses(&format!("{generate} --image out.png -o out.png"), &["\"out.png\" is also an input"]);
}

#[test]
fn files_that_are_not_one_whole_autoencoder() {
    let (sandbox, whole) = (Sandbox::new(), ldm(&weights("vae-like-sd"), 2));
    let refuses = |edit: &dyn Fn(&mut Tensors), phrases: &[&str]| {
        let mut tensors = whole.clone();
        edit(&mut tensors);
        sandbox.write("model", encode(&tensors, Dtype::F32));
        sandbox.refuses("compile model -o out", phrases);
    };
    refuses(
        &|tensors| tensors.retain(|name, _| !name.starts_with("decoder.mid.attn_1.k")),
        &[
            "closest to AutoencoderKL under LDM's names",
            "in 2 of",
            "\"decoder.mid.attn_1.k.bias\" [64] is missing",
        ],
    );
    refuses(
        &|tensors| tensors.extend([("quantize.embedding.weight".into(), Tensor::from_fn(&[8, 4], |_| 0.0))]),
        &["quantize.embedding.weight", "does not run"],
    );
    refuses(
        &|tensors| *tensors = behind("a.", &whole).into_iter().chain(behind("b.", &whole)).collect(),
        &["two models", "\"a.\" and \"b.\""],
    );

    for (key, value) in [
        ("act_fn", json!("relu")),
        ("down_block_types", json!(["DownBlock2D", "DownBlock2D"])),
        ("norm_num_groups", json!(5)),
        ("latents_mean", json!([0.0])),
        ("halves", json!([])),
        ("_class_name", json!("VQModel")),
    ] {
        sandbox.write("model.json", autoencoder_description("vae-like-sd"));
        sandbox.edit_json("model.json", |model| model["vae"][key] = value);
        sandbox.refuses("compile model.json -o out", &[key]);
    }
}
