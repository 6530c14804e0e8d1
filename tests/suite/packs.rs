//! `convert`, and `trellis-webgpu-pack` as a model.

use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::spellings::npz;
use crate::support::{Sandbox, encode, load, weights};

/// A sandbox with the FLUX.2 case in `pack`, and its shard's name.
fn packed() -> (Sandbox, String) {
    let sandbox = Sandbox::new();
    sandbox.write("model", encode(&weights("vae-like-flux2"), Dtype::F32));
    sandbox.ok("convert model --to trellis-webgpu-pack -o pack");
    let shard = sandbox.json("pack/manifest.json")["shards"][0]["file"].as_str().unwrap().into();
    (sandbox, shard)
}

#[test]
fn a_round_trip_keeps_names_types_and_bytes() {
    let bytes: Vec<u8> = (0..=255).cycle().take(65 << 20).collect();
    let tensors = [
        ("../a \"name\"\n", Dtype::BF16, vec![3, 5]),
        ("counter", Dtype::I64, vec![]),
        ("empty", Dtype::F32, vec![0, 4]),
        ("flags", Dtype::BOOL, vec![1]),
        ("fp8", Dtype::F8_E4M3, vec![7]),
        ("larger than a shard", Dtype::F16, vec![65 << 19]),
        ("wide", Dtype::F64, vec![2]),
    ];
    let views = tensors.map(|(name, dtype, shape)| {
        let length = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorView::new(dtype, shape, &bytes[..length]).unwrap())
    });
    let sandbox = Sandbox::new();
    sandbox.write("model", safetensors::serialize(views.clone(), None).unwrap());
    sandbox.ok("convert model --to trellis-webgpu-pack -o pack");
    sandbox.ok("convert pack --to safetensors -o back");

    let back = fs::read(sandbox.path("back")).unwrap();
    let back = SafeTensors::deserialize(&back).unwrap();
    assert_eq!(back.len(), views.len());
    assert!(views.iter().all(|(name, view)| back.tensor(name).unwrap() == *view));
}

#[test]
fn arrays_in_fortrans_order_become_row_major() {
    let (sandbox, tensors) = (Sandbox::new(), weights("one-level"));
    sandbox.write("model.npz", npz(&tensors, true));
    sandbox.ok("convert model.npz --to safetensors -o out");
    assert!(load(&sandbox.path("out")) == tensors);
}

#[test]
fn a_pack_compiles_as_its_source_does() {
    let (sandbox, _) = packed();
    sandbox.write("elsewhere/manifest.json", sandbox.json("pack/manifest.json").to_string());
    sandbox.ok("compile model --size 8x8 -o expected");
    for model in [
        "pack",
        "pack/manifest.json",
        "elsewhere/manifest.json --weights pack",
        "elsewhere/manifest.json --weights model",
    ] {
        sandbox.ok(&format!("compile {model} --size 8x8 -o out"));
        assert!(sandbox.tree("out") == sandbox.tree("expected"), "{model}");
    }
    assert!(
        sandbox
            .ok("compile elsewhere/manifest.json --size 8x8 -o out")
            .stderr
            .contains("missing from its folder")
    );
}

#[track_caller]
fn refuses(sandbox: &Sandbox, phrases: &[&str]) {
    sandbox.refuses("compile pack --size 8x8 -o out", phrases);
    sandbox.refuses("convert pack/manifest.json --to safetensors -o out", phrases);
    sandbox.refuses("convert pack --to trellis-webgpu-pack -o out", phrases);
}

#[test]
fn missing_and_damaged_shards_are_refused_by_name() {
    let (sandbox, shard) = packed();
    let path = format!("pack/{shard}");
    let mut bytes = fs::read(sandbox.path(&path)).unwrap();
    bytes[9] ^= 1;
    sandbox.write(&path, bytes);
    refuses(&sandbox, &[&shard, "SHA-256"]);
    sandbox.write(&path, "cut");
    refuses(&sandbox, &[&shard, "has 3 bytes"]);
    fs::remove_file(sandbox.path(&path)).unwrap();
    refuses(&sandbox, &[&shard, "missing"]);
}

#[test]
fn wrong_manifests_are_refused_by_name() {
    let (sandbox, _) = packed();
    let (whole, absolute) = (sandbox.json("pack/manifest.json"), sandbox.path("model"));
    for (pointer, value, phrase) in [
        ("/version", json!(2), "\"version\" is 2"),
        ("/shards/0/file", json!("../model"), "\"../model\" is outside"),
        ("/shards/0/file", json!(absolute), "is outside the manifest's folder"),
        ("/tensors/bn.running_var/encoding", json!("q8-block"), "unknown encoding \"q8-block\""),
        ("/tensors/bn.running_var/dtype", json!("f24"), "unknown dtype \"f24\""),
        ("/tensors/bn.running_var/shape/0", json!(25), "\"bn.running_var\" has 96 bytes"),
        ("/tensors/bn.running_var/data/offset", json!(u64::MAX), "outside its shard"),
        ("/tensors/bn.running_var/data/shard", json!(1), "outside its shard"),
    ] {
        let mut manifest = whole.clone();
        *manifest.pointer_mut(pointer).unwrap() = value;
        sandbox.write("pack/manifest.json", manifest.to_string());
        refuses(&sandbox, &[phrase]);
    }
}

#[test]
fn convert_replaces_only_a_pack() {
    let (sandbox, old_shard) = packed();
    sandbox.write("photos/cat.png", "purr");
    sandbox.write("listing", "model/W [3]\n");
    sandbox.refuses("convert model --to trellis-webgpu-pack -o photos", &["\"photos\"", "-o"]);
    sandbox.refuses("convert model --to safetensors -o model", &["\"model\""]);
    sandbox.refuses("convert listing --to safetensors -o out", &["has no values"]);

    sandbox.write("model", encode(&weights("one-level"), Dtype::F16));
    sandbox.write("pack/notes.txt", "mine");
    sandbox.ok("convert model --to trellis-webgpu-pack -o pack");
    assert!(sandbox.path("pack/notes.txt").exists() && !sandbox.path("pack").join(old_shard).exists());
}
