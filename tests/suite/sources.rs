//! Every form of one model gives diffusers' step.

use diffc_ir::Tensor;
use safetensors::Dtype;
use serde_json::json;

use crate::spellings::old_diffusers;
use crate::support::{Sandbox, description, encode, in_repository, unet_config, weights};

const CASE: &str = "class-defaults";
const WEIGHTS_FILE: &str = "diffusion_pytorch_model.safetensors";

#[track_caller]
fn check(sandbox: &Sandbox, model: &str, tolerance: f64) -> String {
    let notes = sandbox.ok(&format!("compile {model} --precision f32 --target native -o out")).stderr;
    let error = sandbox.step_error("out", CASE);
    assert!(error < tolerance, "{model}: {error}");
    notes
}

#[test]
fn folders_flat_and_nested_under_old_and_new_names() {
    let (sandbox, tensors) = (Sandbox::new(), weights(CASE));
    let scheduler =
        json!({ "_class_name": "PNDMScheduler", "skip_prk_steps": true, "steps_offset": 1 }).to_string();
    sandbox.write("flat/config.json", unet_config(CASE).to_string());
    sandbox.write("flat/scheduler_config.json", &scheduler);
    sandbox.write(&format!("flat/{WEIGHTS_FILE}"), encode(&old_diffusers(&tensors), Dtype::F32));
    sandbox.write(
        "my pipeline/unet/config.json",
        format!("\u{feff}{:#}", unet_config(CASE)).replace('\n', "\r\n"),
    );
    sandbox.write("flat/artifact.json", r#"{ "run": 7 }"#);
    assert_eq!(sandbox.inspect("flat")["stages"][0]["name"], "unet");
    sandbox.write("my pipeline/scheduler/scheduler_config.json", &scheduler);
    sandbox.write(&format!("my pipeline/unet/{WEIGHTS_FILE}"), encode(&tensors, Dtype::F32));

    let file = format!("my␣pipeline/unet/{WEIGHTS_FILE}");
    for model in ["flat", "my␣pipeline/", "my␣pipeline/unet", &file, "flat/config.json --weights my␣pipeline"]
    {
        assert_eq!(check(&sandbox, model, 1e-4), "", "{model} needs no assumption");
        assert_eq!(
            sandbox.json("out/artifact.json")["recipe"]["sampling"]["process"]["samplers"]["ddim"]["steps_offset"],
            1,
            "{model}"
        );
    }
}

#[test]
fn a_lone_file_is_read_by_content_and_its_assumptions_are_said() {
    let (sandbox, mut tensors) = (Sandbox::new(), weights(CASE));
    let (count, parameters) =
        (tensors.len(), tensors.values().map(|tensor| tensor.data.len()).sum::<usize>());
    tensors = tensors.into_iter().map(|(name, tensor)| (format!("module.{name}"), tensor)).collect();
    tensors.insert("global_step\u{1b}[2J".into(), Tensor { shape: vec![], data: vec![9.0] });
    sandbox.write("model.txt", encode(&tensors, Dtype::F32));

    let notes = check(&sandbox, "model.txt --size 8x8", 1e-4);
    for phrase in [
        "assuming: norm_eps is",
        "assuming: attention_head_dim is 8",
        "--prediction",
        "unused tensors: \"global_step",
    ] {
        assert!(notes.contains(phrase), "{notes}");
    }
    assert!(!sandbox.ok("inspect model.txt").stdout.contains('\u{1b}'));
    let summary = sandbox.inspect("model.txt");
    assert_eq!(
        summary["stages"],
        json!([{ "name": "unet", "tensors": count, "parameters": parameters, "inferred": 0, "sizes": ["32x32"] }])
    );
    assert_eq!(summary["unused"], json!(["global_step\u{1b}[2J"]));
}

#[test]
fn a_lone_file_with_the_old_names_takes_ddpms_settings() {
    let sandbox = Sandbox::new();
    sandbox.write("model.safetensors", encode(&old_diffusers(&weights(CASE)), Dtype::F32));
    let assumptions = sandbox.inspect("model.safetensors")["assumptions"].to_string();
    for phrase in [
        "norm_eps is 1e-6",
        "freq_shift is 1",
        "flip_sin_to_cos is false",
        "downsample_padding is 0",
        "attention_head_dim is null",
    ] {
        assert!(assumptions.contains(phrase), "{assumptions}");
    }
}

#[test]
fn weights_of_every_float_type() {
    let (sandbox, tensors) = (Sandbox::new(), weights(CASE));
    sandbox.write("model.json", description(CASE, &json!({})));
    // The tolerances are the files' own rounding: 11 and 8 bits.
    for (dtype, tolerance) in [(Dtype::F64, 1e-4), (Dtype::F16, 5e-3), (Dtype::BF16, 4e-2)] {
        sandbox.write("weights.safetensors", encode(&tensors, dtype));
        check(&sandbox, "model.json --weights weights.safetensors", tolerance);
    }
}

#[test]
fn a_dumped_graph_is_a_model() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", description(CASE, &json!({})));
    sandbox.write("weights.safetensors", encode(&weights(CASE), Dtype::F32));
    sandbox.ok("compile model.json --precision f32 --dump-ir ir -o first");
    for dump in ["0-source", "3-fuse"] {
        check(&sandbox, &format!("ir/unet-8x8-{dump}.ir --weights weights.safetensors"), 1e-4);
    }
}

#[test]
fn a_scheduler_config_as_python_writes_it() {
    let sandbox = Sandbox::new();
    sandbox.write("config.json", unet_config(CASE).to_string());
    let write = |class: &str| {
        sandbox.write(
            "scheduler_config.json",
            format!(r#"{{"_class_name": "{class}", "lambda_min_clipped": -Infinity, "steps_offset": 1}}"#),
        );
    };
    write("DPMSolverMultistepScheduler");
    sandbox.ok("compile config.json -o out");
    assert_eq!(
        sandbox.json("out/artifact.json")["recipe"]["sampling"]["process"]["samplers"]["ddim"]["steps_offset"],
        1
    );
    write("ScoreSdeVeScheduler");
    sandbox.refuses("compile config.json -o out", &["ScoreSdeVeScheduler"]);
}

#[test]
fn the_denoiser_of_a_latent_pipeline_does_not_paint() {
    let sandbox = Sandbox::new();
    sandbox.write("model_index.json", r#"{ "_class_name": "LDMPipeline", "unet": [], "vqvae": [] }"#);
    sandbox.write("unet/config.json", unet_config("one-level").to_string());
    sandbox.ok("compile unet --random-weights 1 -o out");
    sandbox.refuses("generate out -o out.png", &["paint"]);
}

#[test]
fn the_example_descriptions_have_their_models_sizes() {
    // As PyTorch counts the classes' parameters. FLUX.2's include its batch norm's statistics.
    for (file, parameters) in [
        ("sd-autoencoder.json", 83_653_863),
        ("flux1-autoencoder.json", 83_819_683),
        ("flux2-autoencoder.json", 84_046_371),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write(file, std::fs::read(in_repository("examples").join(file)).unwrap());
        sandbox.ok(&format!("compile {file} -o out"));
        let summary = sandbox.inspect("out");
        let count = |stage: usize| summary["stages"][stage]["parameters"].as_u64().unwrap();
        assert_eq!((count(0) + count(1), &summary["assumptions"]), (parameters, &json!([])), "{file}");
    }
}
