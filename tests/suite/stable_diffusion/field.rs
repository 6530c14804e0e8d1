//! Models and masks as people really have them: with spare parts, stray keys and outdated settings.

use diffc_ir::Tensor;
use image::Rgba;
use safetensors::Dtype;
use serde_json::json;

use super::files::{single_file, write_folder};
use super::{against, decibels, sandbox, seeded};
use crate::spellings::renamed;
use crate::support::{Sandbox, Tensors, encode};

const JOB: &str = "--precision f32 --prompt a␣red␣kite! --size 16x16 --steps 5 -o out.png";

/// Paints the job `sd1` from a single file, and gives the notes.
#[track_caller]
fn paints(tensors: &Tensors) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("model", encode(tensors, Dtype::F32));
    let notes = sandbox.ok(&format!("generate model {JOB}")).stderr;
    assert!(against(&sandbox, "sd1") > 45.0);
    notes
}

#[test]
fn the_standard_parts_of_a_single_file_win_over_spares() {
    let mut file = single_file("sd1");
    for (name, tensor) in file.clone() {
        let halved = Tensor { data: tensor.data.iter().map(|value| value / 2.0).collect(), ..tensor };
        for (standard, spare) in [
            ("cond_stage_model.", "embedding_manager.embedder."),
            ("cond_stage_model.", "conditioner.embedders.0."),
            ("model.diffusion_model.", "control_model."),
            ("first_stage_model.", "another_vae."),
        ] {
            file.extend(name.strip_prefix(standard).map(|rest| (format!("{spare}{rest}"), halved.clone())));
        }
    }
    file.insert("control_model.zero_convs.0.0.weight".into(), Tensor::from_fn(&[32, 32, 1, 1], |_| 0.0));
    let notes = paints(&file);
    assert!(
        notes.contains("ControlNet") && notes.contains("is not run") && notes.contains("unused tensors"),
        "{notes}"
    );
}

#[test]
fn blocks_may_be_numbered_as_if_each_level_had_two_layers() {
    let export_scripts = [
        ("input_blocks.3.", "input_blocks.4."),
        ("input_blocks.2.", "input_blocks.3."),
        ("output_blocks.3.", "output_blocks.4."),
        ("output_blocks.2.", "output_blocks.3."),
        ("output_blocks.1.1.", "output_blocks.2.1."),
    ];
    let file = export_scripts.into_iter().fold(single_file("sd1"), |file, pair| renamed(&file, &[pair]));
    assert!(file.keys().any(|name| name.contains("output_blocks.2.1.conv")));
    paints(&file);
}

#[test]
fn keys_that_diffusers_ignores_are_noted_unless_a_later_diffusers_wrote_them() {
    let sandbox = Sandbox::new();
    write_folder(&sandbox, "model", "sd1");
    for (file, key) in [
        ("unet/config.json", "decay"),
        ("vae/config.json", "trained_by"),
        ("scheduler/scheduler_config.json", "timestep_values"),
        ("model_index.json", "dreamt_of"),
    ] {
        sandbox.edit_json(&format!("model/{file}"), |config| config[key] = json!(0.9999));
    }
    let notes = sandbox.ok(&format!("generate model {JOB}")).stderr;
    assert!(against(&sandbox, "sd1") > 45.0);
    assert!(
        ["decay", "trained_by", "timestep_values", "dreamt_of"].iter().all(|key| notes.contains(key)),
        "{notes}"
    );

    sandbox.ok("inspect model --write-description described.json");
    sandbox.ok("inspect described.json");

    sandbox.edit_json("model/unet/config.json", |config| config["_diffusers_version"] = json!("9.0.0"));
    sandbox.ok("inspect model");
    sandbox.edit_json("model/vae/config.json", |config| config["_diffusers_version"] = json!("9.0.0"));
    sandbox.refuses("inspect model", &["trained_by"]);
}

#[test]
fn an_early_configs_sample_size_is_mended_for_sd_1_alone() {
    for (job, version, side) in
        [("sd1", "0.7.2", "128x128"), ("sd1", "0.9.0.dev0", "16x16"), ("sdxl", "0.7.2", "16x16")]
    {
        let sandbox = sandbox(job);
        sandbox.edit_json("model.json", |model| model["unet"]["_diffusers_version"] = json!(version));
        let summary = sandbox.inspect("model.json");
        let unet =
            summary["stages"].as_array().unwrap().iter().find(|stage| stage["name"] == "unet").unwrap();
        assert_eq!(unet["sizes"], json!([side]), "{job} {version}");
    }
}

#[test]
fn a_mask_may_be_an_erased_photograph_or_strokes_on_nothing() {
    let sandbox = sandbox("mask");
    let plain = image::open(sandbox.path("mask.png")).unwrap().to_luma8();
    type Pixel = fn(bool, u8) -> [u8; 4];
    let erased: Pixel = |is_set, level| [level, 255 - level, 90, if is_set { 0 } else { 255 }];
    let strokes: Pixel = |is_set, _| if is_set { [255; 4] } else { [255, 255, 255, 0] };
    let black_with_a_hole: Pixel = |is_set, _| [0, 0, 0, if is_set { 0 } else { 255 }];
    for pixel in [erased, strokes, black_with_a_hole] {
        let mask = image::RgbaImage::from_fn(16, 16, |x, y| {
            Rgba(pixel(plain.get_pixel(x, y)[0] > 127, (16 * x + y) as u8))
        });
        mask.save(sandbox.path("mask.png")).unwrap();
        assert!(decibels(&sandbox, &seeded(), "mask") > 45.0);
    }
}

/// Each has the settings that set a published model apart, on a small one of its family.
#[test]
fn published_pipelines_paint_with_no_flag_but_their_pictures() {
    let averaged = json!({
        "in_channels": 9, "decay": 0.9999, "inv_gamma": 1.0, "min_decay": 0.0, "optimization_step": 37000,
        "power": 0.66, "update_after_step": 0, "use_ema_warmup": false, "upcast_attention": null,
    });
    let turbo = json!({
        "_class_name": "EulerAncestralDiscreteScheduler", "timestep_spacing": "trailing",
        "interpolation_type": "linear", "sample_max_value": 1.0,
    });
    let deis = json!({
        "_class_name": "DEISMultistepScheduler", "algorithm_type": "deis", "solver_type": "logrho", "solver_order": 2,
        "lower_order_final": true, "thresholding": false, "use_karras_sigmas": false, "trained_betas": null,
    });
    let lcm =
        json!({ "_class_name": "LCMScheduler", "original_inference_steps": 50, "clip_sample_range": 1.0 });
    for (job, class, unet, scheduler, expected) in [
        ("sdxl", "StableDiffusionXLInpaintPipeline", averaged, json!({}), ["20", "euler", "7.5"]),
        ("sdxl", "StableDiffusionXLPipeline", json!({}), turbo, ["20", "euler-a", "5"]),
        ("sd1", "StableDiffusionPipeline", json!({}), deis, ["20", "deis", "7.5"]),
        (
            "sd1",
            "LatentConsistencyModelPipeline",
            json!({ "time_cond_proj_dim": 16 }),
            lcm,
            ["4", "lcm", "8.5"],
        ),
    ] {
        let sandbox = sandbox(job);
        write_folder(&sandbox, "model", job);
        let index = json!({ "_class_name": class });
        for (file, settings) in [
            ("model_index.json", index),
            ("unet/config.json", unet),
            ("scheduler/scheduler_config.json", scheduler),
        ] {
            let settings = settings.as_object().unwrap().clone();
            sandbox.edit_json(&format!("model/{file}"), |config| {
                config.as_object_mut().unwrap().extend(settings)
            });
        }
        let pictures = if class.contains("Inpaint") { " --image mask.png --mask mask.png" } else { "" };
        sandbox.ok(&format!("generate model --random-weights 1 --precision f32 -o out.png{pictures}"));
        let settings = &sandbox.inspect("out.png")["settings"];
        assert_eq!(["Steps", "Sampler", "CFG scale"].map(|key| &settings[key]), expected, "{class}");
    }
}
