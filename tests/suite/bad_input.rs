//! Each fault gets one message with its cause and the way out, and changes no file.

use std::fs;

use diffc_ir::Tensor;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Sandbox, Tensors, description, encode, unet_config, weights};

fn filled(shape: &[usize], value: f32) -> Tensor {
    Tensor::from_fn(shape, |_| value)
}

#[test]
fn files_that_are_missing_or_not_models() {
    let sandbox = Sandbox::with_tiny_artifact();
    let whole = encode(&weights("one-level"), Dtype::F32);
    for (contents, phrase) in [
        (&b""[..], "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x80\x02\x8a\x0a", "pickle"),
        (b"PK\x03\x04\xff\xfe", "truncated"),
        (b"<!doctype html>", "HTML page"),
        (b"Dear reader", "not in a form that diffc knows"),
        (&whole[..whole.len() - 9], "truncated"),
        (&whole[..100], "truncated"),
        (b"{ \"unet\": ", "line 1"),
        (b"{}", "lists no tensors"),
        (br#"{ "format": "diffc-description", "version": 2 }"#, "upgrade"),
        (b"diffc-ir 1\nstage s { %y = silu(%x) }", "line 2, column 21"),
    ] {
        sandbox.write("model", contents);
        sandbox.refuses("compile model -o out", &["\"model\"", phrase]);
    }
    sandbox.write(
        "other.safetensors",
        encode(&[("other.down".into(), filled(&[2, 2], 1.0))].into(), Dtype::F32),
    );
    sandbox.refuses("compile other.safetensors -o out", &["no architecture that diffc knows", "--weights"]);
    sandbox.refuses("compile models/nothing.safetensors -o out", &["nothing.safetensors", "does not exist"]);
    sandbox.refuses("compile tiny.ir --weights nothing -o out", &["\"nothing\" does not exist", "--weights"]);
    sandbox.refuses("compile tiny -o out", &["already compiled"]);
    sandbox.refuses("compile tiny/unet -o out", &["has no diffusion_pytorch_model.safetensors"]);
    sandbox.refuses("bench tiny.ir --stage unet", &["not a diffc artifact", "diffc compile"]);
}

#[test]
fn weights_that_do_not_fit() {
    let (sandbox, whole) = (Sandbox::new(), weights("one-level"));
    sandbox.write("model/config.json", unet_config("one-level").to_string());
    let refuses = |dtype: Dtype, edit: &dyn Fn(&mut Tensors) -> Option<Tensor>, phrases: &[&str]| {
        let mut tensors = whole.clone();
        edit(&mut tensors);
        sandbox.write("model/diffusion_pytorch_model.safetensors", encode(&tensors, dtype));
        sandbox.refuses("compile model -o out", phrases);
    };
    refuses(
        Dtype::F32,
        &|tensors| tensors.remove("conv_out.bias"),
        &["\"conv_out.bias\" [3] is missing", "in 1 of"],
    );
    refuses(
        Dtype::F32,
        &|tensors| tensors.insert("conv_in.weight".into(), filled(&[8, 9, 3, 1], 0.0)),
        &["\"conv_in.weight\"", "[8,9,3,1]", "[8,3,3,3]"],
    );
    refuses(
        Dtype::F32,
        &|tensors| tensors.insert("class_embedding.weight".into(), filled(&[10, 32], 0.0)),
        &["class_embedding.weight", "does not run"],
    );
    refuses(
        Dtype::F32,
        &|tensors| tensors.insert("conv_out.bias".into(), filled(&[3], f32::NAN)),
        &["\"conv_out.bias\"", "NaN"],
    );
    refuses(Dtype::I64, &|_| None, &["has type I64"]);
}

#[test]
fn config_values_that_are_not_implemented() {
    let sandbox = Sandbox::new();
    for (part, key, value) in [
        ("unet", "_class_name", json!("UNet3DConditionModel")),
        ("unet", "act_fn", json!("mish")),
        ("unet", "time_embedding_type", json!("fourier")),
        ("unet", "resnet_time_scale_shift", json!("scale_shift")),
        ("unet", "downsample_type", json!("resnet")),
        ("unet", "upsample_type", json!("resnet")),
        ("unet", "class_embed_type", json!("timestep")),
        ("unet", "num_class_embeds", json!(10)),
        ("unet", "downsample_padding", json!(2)),
        ("unet", "down_block_types", json!(["SkipDownBlock2D"])),
        ("unet", "up_block_types", json!(["UpBlock2D", "UpBlock2D"])),
        ("unet", "mid_block_type", json!("UNetMidBlock2DCrossAttn")),
        ("unet", "norm_num_groups", json!(3)),
        ("unet", "norm_num_groups", json!(0)),
        ("unet", "layers_per_block", json!(1_000_000)),
        ("unet", "sample_size", json!("32")),
        ("unet", "norm_epsilon", json!(1e-6)),
        ("scheduler", "thresholding", json!(true)),
        ("scheduler", "variance_type", json!("learned_range")),
        ("scheduler", "beta_schedule", json!("laplace")),
        ("scheduler", "beta_end", json!(2.0)),
        ("scheduler", "trained_betas", json!([0.1])),
        ("scheduler", "snr", json!(0.15)),
    ] {
        sandbox.write("model.json", description("one-level", &json!({})));
        sandbox.edit_json("model.json", |model| model[part][key] = value);
        sandbox.refuses("compile model.json -o out", &[key]);
    }
    sandbox.write(
        "latent/model_index.json",
        r#"{ "_class_name": "LDMPipeline", "unet": [], "vqvae": ["diffusers", "VQModel"] }"#,
    );
    sandbox.refuses("compile latent -o out", &["vqvae", "does not implement"]);
}

#[test]
fn impossible_sizes_and_unknown_stages() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.write("model.json", description("ddpm-settings-grey", &json!({})));
    sandbox
        .refuses("compile model.json --size 30x32 -o out", &["30x32", "multiples of 4", "28x32 and 32x32"]);
    sandbox.refuses("compile model.json --size 0x8 -o out", &["4x8"]);
    sandbox.refuses("compile model.json --size 4000000000x8 -o out", &["16384x8"]);
    sandbox.refuses("compile model.json --size 4096x4096 -o out", &["too large", "smaller --size"]);
    sandbox.refuses("compile model.json --size 1024x1024 -o out", &["too large", "smaller --size"]);
    sandbox.refuses("compile model.json --size 16384x16384 -o out", &["this size"]);
    sandbox.refuses("compile tiny.ir --size 8x8 -o out", &["fixed in its text"]);
    sandbox.refuses("compile model.json --stage vae -o out", &["no stage \"vae\"", "it has: unet"]);
    sandbox.refuses("bench tiny --stage vae", &["no stage \"vae\"", "it has: unet"]);
    sandbox.refuses("generate tiny --steps 1001 -o out.png", &["1 to 1000 steps"]);
    sandbox.refuses("generate tiny --precision f32 -o out.png", &["--precision", "already compiled"]);
    sandbox.refuses("generate tiny -o nowhere/out.png", &["folder does not exist"]);
}

#[test]
fn a_wrong_command_line_exits_with_2() {
    let sandbox = Sandbox::new();
    for (arguments, phrase) in [
        ("compile model", "--output"),
        ("compile model -o out --size 32", "WIDTHxHEIGHT"),
        ("compile model -o out --no-pass channels-last", "fuse, hoist"),
        ("compile model -o out --weights w --random-weights 1", "cannot be used with"),
        ("generate model -o out.png --sampler kdpm2", "ddpm, ddim"),
        ("generate model -o out.png --steps 0", "--steps"),
    ] {
        let output = sandbox.run(arguments);
        assert!(output.code == Some(2) && output.stderr.contains(phrase), "{arguments}\n{}", output.stderr);
    }
}

#[test]
fn wrong_inputs_to_run() {
    let sandbox = Sandbox::with_tiny_artifact();
    let (sample, timestep) = (("sample", filled(&[1, 3, 4, 6], 1.0)), ("timestep", filled(&[], 5.0)));
    let write = |inputs: &[(&str, Tensor)], dtype: Dtype| {
        sandbox.write(
            "in",
            encode(&inputs.iter().map(|(name, tensor)| ((*name).into(), tensor.clone())).collect(), dtype),
        );
    };
    let run = "run tiny --stage unet --inputs in -o out";
    sandbox.refuses(run, &["cannot read \"in\""]);
    for (inputs, phrase) in [
        (
            vec![sample.clone()],
            "input \"timestep\" is missing. Stage `unet` takes sample [1, 3, 4, 6], timestep [1]",
        ),
        (vec![("sample", filled(&[1, 3, 6, 4], 1.0)), timestep.clone()], "\"sample\" has shape [1, 3, 6, 4]"),
        (vec![sample.clone(), timestep.clone(), ("mask", filled(&[1], 1.0))], "there is no input \"mask\""),
        (
            vec![sample.clone(), ("timestep", filled(&[1], f32::INFINITY))],
            "\"timestep\" holds a value that is not finite",
        ),
    ] {
        write(&inputs, Dtype::F32);
        sandbox.refuses(run, &[phrase]);
    }

    let results = [Dtype::F32, Dtype::I64].map(|dtype| {
        write(&[sample.clone(), timestep.clone()], dtype);
        sandbox.ok(run);
        fs::read(sandbox.path("out")).unwrap()
    });
    assert_eq!(results[0], results[1]);
}

#[test]
fn no_adapter() {
    let mut sandbox = Sandbox::with_tiny_artifact();
    sandbox.set("WGPU_ADAPTER_NAME", "abacus");
    sandbox.refuses("generate tiny -o out.png", &["WGPU_ADAPTER_NAME=\"abacus\"", "there are: "]);
    sandbox.set("WGPU_BACKEND", "gl");
    sandbox
        .refuses("generate tiny -o out.png", &["adapter was found", "WGPU_BACKEND", "mesa-vulkan-drivers"]);
    sandbox.refuses("compile tiny.ir --target native -o out", &["adapter was found"]);
    sandbox.ok("compile tiny.ir -o out");
}

#[test]
fn a_result_that_is_not_finite_never_becomes_a_picture() {
    let mut sandbox = Sandbox::new();
    // Infinite at the first steps only. Clipping would turn that into a finite picture.
    let graph = r#"diffc-ir 1 stage unet {
        %x = input "sample" : f32[1,1,4,4]
        %t = input "timestep" : f32[1]
        %time = reshape(%t) shape=[1,1,1,1]
        %huge = mul(%time, fill(1e36, [1,1,1,1]))
        %y = add(%x, %huge)
        output "out_sample" = %y
    }"#;
    sandbox.write("model.ir", graph);
    sandbox.ok("compile model.ir -o out");
    sandbox.refuses("generate out --sampler ddpm -o out.png", &["stage `unet`", "not finite"]);
    sandbox.refuses("bench out --stage unet", &["stage `unet`", "not finite", "DIFFC_FIND_FAULT=1"]);
    sandbox.ok("compile model.ir --no-pass fuse -o out");
    sandbox.set("DIFFC_FIND_FAULT", "1");
    sandbox.refuses("generate out -o out.png", &["comes from \"huge\""]);
}

#[test]
fn damaged_artifacts() {
    let refuses = |damage: &dyn Fn(&Sandbox, &str), phrases: &[&str]| {
        let mut sandbox = Sandbox::with_tiny_artifact();
        sandbox.set("DIFFC_VARIANT", "software");
        // Hashes would catch most of this damage first.
        sandbox.unseal("tiny");
        damage(
            &sandbox,
            &format!(
                "tiny/unet/{}",
                sandbox.json("tiny/unet/manifest.json")["shards"][0]["file"].as_str().unwrap()
            ),
        );
        sandbox.refuses("generate tiny -o out.png", phrases);
    };
    let flip = |sandbox: &Sandbox, shard: &str| {
        let mut bytes = fs::read(sandbox.path(shard)).unwrap();
        bytes[7] ^= 1;
        sandbox.write(shard, bytes);
    };
    refuses(&flip, &["stage-000-", "SHA-256"]);
    refuses(&|sandbox, shard| sandbox.write(shard, "cut"), &["stage-000-", "has 3 bytes"]);
    refuses(
        &|sandbox, shard| fs::remove_file(sandbox.path(shard)).unwrap(),
        &["stage-000-", "cannot be read"],
    );
    refuses(
        &|sandbox, _| sandbox.write("tiny/unet/sampler_update_1x3x4x6.software.wgsl", "fn"),
        &["is damaged", "sampler_update"],
    );

    let (manifest, plan) = ("tiny/unet/manifest.json", "tiny/unet/plan-6x4.software.json");
    for (file, pointer, value, phrase) in [
        ("tiny/artifact.json", "/version", json!(3), "upgrade"),
        ("tiny/artifact.json", "/stages/0/sizes", json!([]), "without a plan"),
        ("tiny/artifact.json", "/stages/0/sizes/0/picture/0", json!(0), "impossible size"),
        (
            "tiny/artifact.json",
            "/stages/0/sizes/0/inputs/0/shape/2",
            json!(1u64 << 40),
            "no place for \"sample\"",
        ),
        (manifest, "/shards/0/file", json!("../../tiny.ir"), "outside its folder"),
        (manifest, "/tensors/in.weight/data/offset", json!(1 << 30), "outside its shard"),
        (manifest, "/tensors/in.weight/encoding", json!("q4"), "unknown encoding \"q4\""),
        (plan, "/step/0/bindings/0/offset", json!(1 << 30), "outside its buffers"),
        (plan, "/step/0/pipeline", json!(99), "pipeline"),
        (plan, "/step/0/bindings", json!([]), "device failed"),
        (plan, "/step/0/workgroups/1", json!(u32::MAX), "device failed"),
        (plan, "/sampler", Value::Null, "has no sampler"),
    ] {
        refuses(
            &|sandbox, _| {
                sandbox.edit_json(file, |document| *document.pointer_mut(pointer).unwrap() = value.clone())
            },
            &[phrase],
        );
    }
}
