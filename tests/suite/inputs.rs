//! No output replaces an input, and nothing is made from an input that changes.

use std::fs::{self, File};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use safetensors::Dtype;
use serde_json::json;

use crate::stable_diffusion::files::write_folder;
use crate::support::{Sandbox, encode, reference, unet_config, weights};

const LOST: &[&str] = &["is also an input"];

#[test]
fn no_file_of_a_models_folder_is_replaced() {
    let sandbox = crate::stable_diffusion::sandbox("sd1");
    write_folder(&sandbox, "sd1", "sd1");
    sandbox.write("sd1/unet/diffusion_pytorch_model.fp16.safetensors", "a variant that is not read");
    sandbox.write(
        "sd1/unet/diffusion_pytorch_model.bin.index.json",
        json!({ "weight_map": { "a": "first" } }).to_string(),
    );
    sandbox.write("sd1/unet/first", "a shard that is not read");
    for (file, bytes) in sandbox.tree("sd1") {
        if !bytes.is_empty() {
            sandbox.refuses(&format!("inspect sd1 --write-description sd1/{}", file.display()), LOST);
        }
    }
    let unet = "sd1/unet/diffusion_pytorch_model.safetensors";
    for command in [
        format!("quantize sd1 --count 1 --steps 1 -o {unet}"),
        format!("generate sd1 -o {unet}"),
        format!("inspect sd1/unet/config.json --write-description {unet}"),
        "inspect sd1 --text-encoder model.json --write-description sd1/text_encoder/model.safetensors".into(),
        format!("generate model.json --weights sd1 -o {unet}"),
        format!("generate model.json --random-weights 1 --vae sd1 -o {unet}"),
        format!("convert {unet} --to safetensors -o sd1/unet/config.json"),
        "convert sd1/unet --to safetensors -o sd1/unet/config.json".into(),
        "generate sd1 --image real-ddpm-ddim.png --mask mask.png -o sd1/../mask.png".into(),
    ] {
        sandbox.refuses(&command, LOST);
    }

    fs::copy(sandbox.path("mask.png"), sandbox.path("p-1.png")).unwrap();
    sandbox.refuses("generate sd1 --image p-1.png --count 3 -o p.png", LOST);
    // What diffc never reads may lie in the folder, and be written again.
    for _ in 0..2 {
        sandbox.ok("inspect sd1 --write-description sd1/my-config.json");
        for output in ["sd1/vae/model.safetensors", "sd1/model.vae.safetensors"] {
            sandbox.ok(&format!("convert sd1/vae --to safetensors -o {output}"));
        }
    }
}

#[test]
#[cfg(unix)]
fn an_input_is_known_behind_an_index_or_a_link() {
    let sandbox = Sandbox::new();
    let tensors = weights("one-level");
    let map: serde_json::Map<_, _> = tensors.keys().map(|name| (name.clone(), json!("shard"))).collect();
    sandbox.write("index.json", json!({ "weight_map": map }).to_string());
    sandbox.write("store/blob", encode(&tensors, Dtype::F32));
    std::os::unix::fs::symlink("store/blob", sandbox.path("shard")).unwrap();
    std::os::unix::fs::symlink("store", sandbox.path("other")).unwrap();
    for output in ["index.json", "shard", "store/blob", "other/blob"] {
        sandbox.refuses(&format!("convert index.json --to safetensors -o {output}"), LOST);
    }
}

#[test]
fn no_file_of_an_artifact_or_a_dump_is_replaced() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.write("in", fs::read(reference("one-level.safetensors")).unwrap());
    for (file, bytes) in sandbox.tree("tiny") {
        if !bytes.is_empty() {
            sandbox.refuses(&format!("generate tiny -o tiny/{}", file.display()), LOST);
        }
    }
    sandbox.refuses("run tiny --stage unet --inputs in -o tiny/artifact.json", LOST);
    sandbox.refuses("bench tiny --stage unet --trace tiny/unet/manifest.json", LOST);
    for _ in 0..2 {
        sandbox.ok("generate tiny --steps 1 -o tiny/out.png");
        sandbox.ok("compile tiny.ir -o other --dump-ir ir");
    }
    sandbox.refuses("compile ir/unet-6x4-0-source.ir -o other --dump-ir ir", LOST);
}

#[test]
fn a_model_that_changes_while_it_is_read_is_refused() {
    let touch = |file: &File| file.set_modified(SystemTime::now() + Duration::from_secs(9)).unwrap();
    let cut = |file: &File| file.set_len(100).unwrap();
    for change in [touch, cut] {
        let sandbox = Sandbox::new();
        sandbox.write("config.json", unet_config("odd-everything").to_string());
        sandbox.write("model", encode(&weights("odd-everything"), Dtype::F32));
        // The dump starts once the header has been read. The pack is written after every size's plans.
        let sizes: String = (1..=12).map(|side| format!(" --size {0}x{0}", 16 * side)).collect();
        let mut command = sandbox.command(&format!("compile model --dump-ir ir -o out{sizes}"));
        let mut compile = command.stderr(Stdio::piped()).spawn().unwrap();
        while !sandbox.path("ir").exists() {
            assert!(compile.try_wait().unwrap().is_none(), "the compile ended before it read any weight");
            std::thread::yield_now();
        }
        change(&File::options().write(true).open(sandbox.path("model")).unwrap());

        let output = compile.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8(output.stderr).unwrap().contains("changed while it was being read"));
        assert_eq!(sandbox.path("").read_dir().unwrap().count(), 3);
    }
}

#[test]
fn a_tensors_name_cannot_start_a_line_and_too_many_tensors_are_no_damage() {
    let sandbox = Sandbox::new();
    sandbox.write("config.json", unet_config("one-level").to_string());
    let mut tensors = weights("one-level");
    let one = diffc_ir::Tensor::from_fn(&[1], |_| 0.0);
    tensors.insert("spare\nstage forged".into(), one.clone());
    sandbox.write("model", encode(&tensors, Dtype::F32));
    assert!(sandbox.ok("inspect model").stdout.contains("spare\u{fffd}stage forged"));

    sandbox.write(
        "many",
        encode(&(0..100_001).map(|name| (name.to_string(), one.clone())).collect(), Dtype::F32),
    );
    let message = sandbox.run("inspect many").stderr;
    assert!(message.contains("limit of 100000 tensors") && !message.contains("again"), "{message}");
}
