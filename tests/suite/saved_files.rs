//! Files as people really save them, beside their clean twins. Conformance has those that need Python to write.

use std::fs;

use diffc_ir::Tensor;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{Sandbox, Tensors, description, encode, reference, unet_config, weights};

const CASE: &str = "one-level";
const WEIGHTS: &str = "model/diffusion_pytorch_model.safetensors";

/// A sandbox with the folder `model`, compiled into `clean`.
fn with_clean(tensors: &Tensors) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model/config.json", unet_config(CASE).to_string());
    sandbox.write(WEIGHTS, encode(tensors, Dtype::F32));
    sandbox.ok("compile model --precision f32 -o clean");
    sandbox
}

#[track_caller]
fn is_twin(sandbox: &Sandbox, arguments: &str) -> bool {
    sandbox.ok(&format!("compile {arguments} --precision f32 -o out"));
    sandbox.tree("out/unet") == sandbox.tree("clean/unet")
}

/// A safetensors file from a header, which is not padded and so leaves the data unaligned.
fn raw(header: &Value, data: &[u8]) -> Vec<u8> {
    let text = header.to_string();
    [&(text.len() as u64).to_le_bytes(), text.as_bytes(), data].concat()
}

#[test]
fn pickles_give_their_tensors_and_run_nothing() {
    let sandbox = Sandbox::new();
    let converted = |name: &str| {
        sandbox.write("in", fs::read(reference(&format!("files/{name}"))).unwrap());
        sandbox.ok("convert in --to safetensors -o out");
        fs::read(sandbox.path("out")).unwrap()
    };
    let expected = converted("expected");
    for name in ["older.ckpt", "archive.ckpt", "protocol-5.ckpt"] {
        assert!(converted(name) == expected && !sandbox.path("executed").exists(), "{name}");
        let whole = fs::read(sandbox.path("in")).unwrap();
        sandbox.write("in", &whole[..whole.len() - 30]);
        sandbox.refuses("convert in --to safetensors -o cut", &["truncated"]);
    }
}

#[test]
fn fp8_with_its_scale_in_an_unaligned_file() {
    let (mut tensors, name) = (weights(CASE), "conv_out.weight");
    // E4M3's 1, −1.5 and 448.
    let codes = [(0x38, 1.0), (0xbc, -1.5), (0x7e, 448.0)];
    tensors
        .get_mut(name)
        .unwrap()
        .data
        .iter_mut()
        .enumerate()
        .for_each(|(at, value)| *value = codes[at % 3].1 / 1024.0);
    let sandbox = with_clean(&tensors);
    tensors.insert("conv_out.scale_weight".into(), Tensor { shape: vec![], data: vec![1.0 / 1024.0] });
    sandbox.write(WEIGHTS, encode(&tensors, Dtype::F32));
    sandbox.refuses("compile model -o out", &["conv_out.scale_weight", "does not apply"]);

    let (mut header, mut data) = (json!({}), Vec::new());
    for (own, tensor) in &tensors {
        let start = data.len();
        match own == name {
            true => data.extend((0..tensor.data.len()).map(|at| codes[at % 3].0)),
            false => data.extend(tensor.data.iter().flat_map(|value| value.to_le_bytes())),
        }
        header[own] = json!({ "dtype": if own == name { "F8_E4M3" } else { "F32" }, "shape": tensor.shape, "data_offsets": [start, data.len()] });
    }
    sandbox.write(WEIGHTS, raw(&header, &data));
    assert!(is_twin(&sandbox, "model"));
    assert_eq!(sandbox.inspect("out")["unused"], json!([]));
}

#[test]
fn moving_averages_and_an_optimisers_state() {
    let tensors = weights(CASE);
    let sandbox = with_clean(&tensors);
    sandbox.refuses("compile model --ema -o out", &["no moving averages"]);
    let negated = |tensor: &Tensor| Tensor {
        shape: tensor.shape.clone(),
        data: tensor.data.iter().map(|value| -value).collect(),
    };
    for (average, is_clean) in [("model_ema.", true), ("ema.", false)] {
        let mut all =
            Tensors::from([("model.conv_in.unused".into(), Tensor { shape: vec![0], data: vec![] })]);
        for (name, tensor) in &tensors {
            let (plain, averaged) =
                if is_clean { (tensor.clone(), negated(tensor)) } else { (negated(tensor), tensor.clone()) };
            let spelled = if is_clean { name.replace('.', "") } else { name.clone() };
            all.extend([(format!("model.{name}"), plain), (format!("{average}{spelled}"), averaged)]);
            all.extend(
                ["exp_avg", "exp_avg_sq"].map(|slot| (format!("optimizer.{name}.{slot}"), negated(tensor))),
            );
        }
        sandbox.write(WEIGHTS, encode(&all, Dtype::F32));
        assert_eq!([is_twin(&sandbox, "model --ema"), is_twin(&sandbox, "model")], [!is_clean, is_clean]);
        assert!(sandbox.inspect("out")["assumptions"].to_string().contains("--ema"));
    }
}

#[test]
fn a_sharded_variant_and_its_faults() {
    let tensors = weights(CASE);
    let (sandbox, index) =
        (with_clean(&tensors), "model/diffusion_pytorch_model.safetensors.index.fp16.json");
    fs::remove_file(sandbox.path(WEIGHTS)).unwrap();
    let shard = |name: &str| if name.ends_with("bias") { "a.safetensors" } else { "b.safetensors" };
    sandbox.write(
        index,
        json!({ "weight_map": tensors.keys().map(|name| (name, shard(name))).collect::<Value>() })
            .to_string(),
    );
    for file in ["a.safetensors", "b.safetensors"] {
        sandbox.refuses("compile model -o out", &[file, "missing"]);
        sandbox.write(
            &format!("model/{file}"),
            encode(
                &tensors.clone().into_iter().filter(|(name, _)| shard(name) == file).collect(),
                Dtype::F32,
            ),
        );
    }
    sandbox.write("model/diffusion_pytorch_model.fp16.safetensors", "an older save");
    assert!(is_twin(&sandbox, "model") && is_twin(&sandbox, index));
    for (shard, phrase) in [("../model/a.safetensors", "outside"), ("b.safetensors", "is not in the shard")] {
        sandbox.edit_json(index, |index| index["weight_map"]["conv_in.bias"] = shard.into());
        sandbox.refuses("compile model -o out", &[phrase]);
    }
}

#[test]
fn text_as_editors_and_shells_save_it() {
    let sandbox = Sandbox::new();
    let text = format!("{:#}", serde_json::from_str::<Value>(&description(CASE, &json!({}))).unwrap());
    let compile = "a␣modèl.json --random-weights 1 --size 7×5";
    sandbox.write("a modèl.json", &text);
    sandbox.ok(&format!("compile {compile} --precision f32 -o clean"));
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n\r\n").replace("  ", "\t"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.into_bytes(), utf16, [b"Mod\xe8le\n\n", text.as_bytes()].concat()] {
        sandbox.write("a modèl.json", saved);
        assert!(is_twin(&sandbox, compile));
    }
    for (typed, name) in [
        ("Euler a", "euler-a"),
        ("DPM++ 2M Karras", "dpm++2m-karras"),
        ("k_euler_ancestral", "euler-a"),
        ("dpmpp_2m", "dpm++2m"),
        ("PLMS", "pndm"),
    ] {
        assert_eq!(typed.parse::<diffc_runtime::Sampler>().unwrap().to_string(), name);
    }
}

#[test]
fn what_is_no_model_is_named() {
    let sandbox = Sandbox::new();
    let named = |name: &str| encode(&[(name.into(), Tensor::from_fn(&[2], |_| 1.0))].into(), Dtype::F32);
    let entry = |offsets: [usize; 2]| json!({ "dtype": "F32", "shape": [2], "data_offsets": offsets });
    let whole = named("a");
    let empty = TensorView::new(Dtype::F32, vec![0], &[]).unwrap();
    for (contents, phrase) in [
        (named("lora_unet_down_blocks_0_resnets_0_conv1.lora_down.weight"), "is a LoRA".into()),
        (named("control_model.input_hint_block.0.weight"), "is a ControlNet".into()),
        (named("controlnet_blocks.0.weight"), "is a ControlNet".into()),
        (b"GGUF\x03\0\0\0".into(), "cannot be read as GGUF".into()),
        (b"\xef\xbb\xbf\n<!DOCTYPE html>\n{\"a\": [1]}".into(), "is an HTML page".into()),
        (
            whole[..whole.len() - 3].into(),
            format!("it has {} bytes, where its header describes {}", whole.len() - 3, whole.len()),
        ),
        ([&[0xff; 8], &whole[8..]].concat(), "its header claims 18446744073709551615 bytes".into()),
        (raw(&json!({ "a": entry([0, 8]), "b": entry([4, 12]) }), &[0; 12]), "overlap".into()),
        (
            raw(&json!({ "a": { "dtype": "U8", "shape": vec![1; 17], "data_offsets": [0, 1] } }), &[0]),
            "17 axes".into(),
        ),
        (named(&"a".repeat(1025)), "a name has 1025 bytes".into()),
        (
            safetensors::serialize((0..100_001).map(|number| (number.to_string(), &empty)), None).unwrap(),
            "100000 tensors".into(),
        ),
    ] {
        sandbox.write("model", contents);
        sandbox.refuses("compile model -o out", &[&phrase]);
    }
}

#[test]
fn names_and_prompts_stay_text() {
    let sandbox = Sandbox::new();
    let mut tensors = weights(CASE);
    tensors.insert("\u{1b}[2J\u{202e}*/</script>".into(), Tensor::from_fn(&[1], |_| 0.0));
    sandbox.write("model", encode(&tensors, Dtype::F32));
    sandbox.write("config.json", unet_config(CASE).to_string());
    let said = sandbox.ok("compile model -o out").stderr + &sandbox.ok("inspect out").stdout;
    assert!(said.contains("</script>") && !said.contains(['\u{1b}', '\u{202e}']), "{said}");
    let holders = sandbox
        .tree("out")
        .into_iter()
        .filter(|(_, bytes)| String::from_utf8_lossy(bytes).contains("*/</script>"));
    assert_eq!(Vec::from_iter(holders.map(|(file, _)| file.display().to_string())), ["artifact.json"]);
}

#[test]
fn two_compiles_share_one_cache_which_can_be_cleared() {
    let sandbox = Sandbox::with_tiny_artifact();
    let generate =
        |name: &str| sandbox.ok(&format!("generate tiny.ir --random-weights 1 --steps 2 -o {name}"));
    std::thread::scope(|scope| {
        _ = ["a.png", "b.png", "c.png"].map(|name| scope.spawn(move || generate(name)))
    });
    assert_eq!(sandbox.tree("a.png"), sandbox.tree("b.png"));
    sandbox.write("cache/mine.txt", "mine");
    assert_eq!(sandbox.ok("cache --clear").stdout.trim(), sandbox.path("cache").to_str().unwrap());
    assert_eq!(sandbox.tree("cache").len(), 2);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_named() {
    Sandbox::with_tiny_artifact().refuses("generate tiny --steps 1 -o /dev/full", &["No space left"]);
}
