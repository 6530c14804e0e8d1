//! Folders, single files, listings, descriptions and lone parts.

use diffc_ir::Tensor;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::files::{parts, single_file, write_folder};
use super::{decibels, sandbox, seeded};
use crate::support::{Sandbox, Tensors, encode, in_repository};

fn stage_names(summary: &Value) -> Vec<&str> {
    summary["stages"].as_array().unwrap().iter().map(|stage| stage["name"].as_str().unwrap()).collect()
}

#[test]
fn folders_and_single_files_of_each_family() {
    for (job, family, flags) in
        [("sd1", "SD 1", ""), ("sd2", "SD 2", " --prediction v"), ("sdxl", "SDXL", "")]
    {
        let sandbox = sandbox(job);
        write_folder(&sandbox, "folder", job);
        sandbox.write("file", encode(&single_file(job), Dtype::F32));
        assert!(decibels(&sandbox, "folder --precision f32", job) > 45.0, "{job}");
        assert!(decibels(&sandbox, &format!("file --precision f32{flags}"), job) > 45.0, "{job}");

        let summary = sandbox.inspect("file");
        assert!(summary["reason"].as_str().unwrap().contains(family), "{job}");
        assert!(summary["assumptions"].to_string().contains("predicts epsilon, as"), "{job}");
        assert!(summary["assumptions"].to_string().contains("--prediction"), "{job}");
        assert_eq!(sandbox.inspect("folder")["assumptions"], json!([]), "{job}");
    }
}

#[test]
fn a_listing_and_a_written_description_take_the_files_values() {
    let (sandbox, tensors) = (sandbox("sd2"), single_file("sd2"));
    sandbox.write("file", encode(&tensors, Dtype::F32));
    sandbox.write(
        "listing",
        tensors
            .iter()
            .map(|(name, tensor)| (name.clone(), json!(tensor.shape)))
            .collect::<Value>()
            .to_string(),
    );
    sandbox.ok("inspect file --size 16x24 --prediction v --write-description written.json");
    sandbox.ok("compile file --size 16x24 --prediction v -o clean");
    for model in ["listing --size 16x24 --prediction v", "written.json"] {
        sandbox.ok(&format!("compile {model} --weights file -o out"));
        for stage in ["text_encoder", "unet", "vae_decoder"] {
            assert!(
                sandbox.tree(&format!("out/{stage}")) == sandbox.tree(&format!("clean/{stage}")),
                "{stage} of {model}"
            );
        }
        assert_eq!(
            sandbox.json("out/artifact.json")["recipe"],
            sandbox.json("clean/artifact.json")["recipe"]
        );
    }
}

#[test]
fn markers_in_a_file_set_the_prediction_and_the_schedule() {
    let (sandbox, mut tensors) = (sandbox("sd1"), single_file("sd1"));
    tensors.extend(["v_pred", "ztsnr"].map(|name| (name.into(), Tensor { shape: vec![0], data: vec![] })));
    sandbox.write("file", encode(&tensors, Dtype::F32));
    sandbox.ok("inspect file --write-description written.json");
    let scheduler = &sandbox.json("written.json")["scheduler"];
    assert_eq!(
        [&scheduler["prediction_type"], &scheduler["rescale_betas_zero_snr"]],
        [&json!("v_prediction"), &json!(true)]
    );
}

#[test]
fn parts_come_from_other_files() {
    let (sandbox, mut tensors) = (sandbox("sdxl"), single_file("sdxl"));
    write_folder(&sandbox, "folder", "sdxl");
    let vae: Tensors = tensors.extract_if(.., |name, _| name.starts_with("first_stage")).collect();
    sandbox.write("vae", encode(&vae, Dtype::F32));
    tensors.retain(|name, _| !name.starts_with("conditioner.embedders.1"));
    tensors.get_mut("model.diffusion_model.out.2.bias").unwrap().data.fill(9.0);
    sandbox.write("file", encode(&tensors, Dtype::F32));

    sandbox.refuses("generate file --unet folder/unet -o out.png", &["no VAE", "--vae", "--text-encoder-2"]);
    let whole = "file --precision f32 --vae vae --text-encoder-2 folder --unet folder/unet";
    assert!(decibels(&sandbox, whole, "sdxl") > 45.0);
}

#[test]
fn each_part_compiles_alone_and_gives_its_references_tensors() {
    let sandbox = sandbox("sdxl");
    write_folder(&sandbox, "folder", "sdxl");
    let mut second = parts("sdxl").remove("text_encoder_2").unwrap();
    second.insert("embeddings.position_ids".into(), Tensor::from_fn(&[1, 77], |_| 0.0));
    sandbox.write("second", encode(&second, Dtype::F32));
    for (model, stage) in [
        ("folder/text_encoder", "text_encoder"),
        ("second", "text_encoder_2"),
        ("folder/unet --size 56x40", "unet"),
    ] {
        sandbox.ok(&format!("compile {model} --precision f32 --target native -o out"));
        assert_eq!(stage_names(&sandbox.inspect("out")), [stage]);
        let error = sandbox.stage_error("out", stage, &format!("stable-diffusion/{stage}"));
        assert!(error < 1e-4, "{stage}: {error}");
        sandbox.ok(&format!("bench out --stage {stage} --runs 1"));
    }
}

#[test]
fn a_folders_own_tokenizer_is_used() {
    // It knows only the prompt's words, under CLIP's ids for them.
    let words = [
        ("a</w>", 320),
        ("red</w>", 736),
        ("kite</w>", 19867),
        ("!</w>", 256),
        ("<|startoftext|>", 49406),
        ("<|endoftext|>", 49407),
    ];
    let pieces = ["r", "e", "d</w>", "re", "k", "i", "t", "e</w>", "ki", "te</w>"].into_iter().zip(1..);
    let vocab: Value = words.into_iter().chain(pieces).collect();
    let merges = [["r", "e"], ["re", "d</w>"], ["k", "i"], ["t", "e</w>"], ["ki", "te</w>"]];
    let sandbox = sandbox("sd1");
    write_folder(&sandbox, "folder", "sd1");
    sandbox.edit_json("folder/model_index.json", |index| {
        index["tokenizer"] = json!(["transformers", "CLIPTokenizer"])
    });
    sandbox.write("folder/tokenizer/vocab.json", vocab.to_string());
    sandbox.refuses("compile folder -o out", &["merges.txt"]);
    sandbox.write(
        "folder/tokenizer/merges.txt",
        format!("#version: 0.2\r\n{}\r\n", merges.map(|pair| pair.join(" ")).join("\r\n")),
    );
    assert!(decibels(&sandbox, "folder --precision f32", "sd1") > 45.0);

    sandbox.write(
        "folder/tokenizer/tokenizer.json",
        json!({ "model": { "vocab": vocab, "merges": merges } }).to_string(),
    );
    std::fs::remove_file(sandbox.path("folder/tokenizer/vocab.json")).unwrap();
    assert!(decibels(&sandbox, "folder --precision f32", "sd1") > 45.0);
    sandbox.write("folder/tokenizer/tokenizer_config.json", r#"{ "pad_token": "r" }"#);
    assert!(decibels(&sandbox, "folder --precision f32", "sd1") < 40.0);
}

#[test]
fn sizes_share_a_pack_and_the_context_is_projected_once() {
    let sandbox = sandbox("sdxl");
    sandbox.ok(&format!("compile {} --size 16x16 -o one", seeded()));
    sandbox.ok(&format!("compile {} --size 16x16 --size 10x22 -o two", seeded()));
    assert_eq!(sandbox.json("one/unet/manifest.json"), sandbox.json("two/unet/manifest.json"));
    let plan = sandbox.json("two/unet/plan-10x22-guided.hardware.json");
    for label in ["attn2.to_k", "add_embedding"] {
        assert!(
            plan["setup"].to_string().contains(label) && !plan["step"].to_string().contains(label),
            "{label}"
        );
    }
}

#[test]
fn the_examples_have_the_published_counts_and_compile_under_default_limits() {
    for (file, size, parameters) in [
        ("sd1.json", "512x512", 859_520_964u64),
        ("sd2.json", "768x768", 865_910_724),
        ("sdxl.json", "1024x1024", 2_567_463_684),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write(file, std::fs::read(in_repository("examples").join(file)).unwrap());
        sandbox.ok(&format!("compile {file} -o out"));
        let summary = sandbox.inspect("out");
        let unet =
            summary["stages"].as_array().unwrap().iter().find(|stage| stage["name"] == "unet").unwrap();
        assert_eq!(
            [&unet["parameters"], &unet["sizes"], &summary["assumptions"]],
            [&json!(parameters), &json!([size]), &json!([])]
        );
    }
}

#[test]
fn a_unets_own_files_outweigh_its_pipelines_scheduler() {
    let sandbox = sandbox("sd1");
    let mut tensors = single_file("sd1");
    sandbox.write("yaml.ckpt", encode(&tensors, Dtype::F32));
    sandbox.write("yaml.yaml", "model:\r\n  params:\r\n    parameterization: \"v\" # note\r\n");
    sandbox.write("sgm.ckpt", encode(&tensors, Dtype::F32));
    sandbox.write(
        "sgm.yaml",
        "scaling_config:\n  target: sgm.modules.diffusionmodules.denoiser_scaling.VScaling\n",
    );
    tensors.extend(["v_pred", "ztsnr"].map(|name| (name.into(), Tensor { shape: vec![0], data: vec![] })));
    sandbox.write("marked", encode(&tensors, Dtype::F32));
    let mut description = sandbox.json("model.json");
    description["scheduler"]["prediction_type"] = "v_prediction".into();
    sandbox.write("v.json", description.to_string());
    for (model, prediction, zero_snr) in [
        ("yaml.ckpt", "v_prediction", false),
        ("sgm.ckpt", "v_prediction", false),
        ("marked", "v_prediction", true),
        ("model.json --unet marked", "v_prediction", true),
        ("model.json --unet v.json", "v_prediction", false),
        ("model.json --unet v.json --prediction epsilon", "epsilon", false),
    ] {
        sandbox.ok(&format!("inspect {model} --write-description written.json"));
        let scheduler = &sandbox.json("written.json")["scheduler"];
        assert_eq!(
            (scheduler["prediction_type"].as_str(), scheduler["rescale_betas_zero_snr"] == true),
            (Some(prediction), zero_snr),
            "{model}"
        );
    }
}
