//! Small UNets in sharktank's spelling, against their formula's values stored from PyTorch.

mod archives;
mod cut;
mod quantize;

use std::collections::BTreeMap;

use diffc::internal::Seeded;
use diffc_ir::Weights;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::support::{Sandbox, load, reference, seed};

const EXACT: &str = "--precision f32 --target native -o out";
const LAYER: &str = "up_blocks.0.upsamplers.0.conv";

/// Each tensor's type, shape and bytes.
type Stored = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// A sandbox with a stored listing as `listing`.
fn sandbox(case: &str) -> (Sandbox, String) {
    let (sandbox, text) =
        (Sandbox::new(), std::fs::read_to_string(reference(&format!("int8/{case}.mlir"))).unwrap());
    sandbox.write("listing", &text);
    (sandbox, text)
}

/// The seeded values of a listing's tensors, with its bytes as `bytes`.
fn values(listing: &str, bytes: Dtype) -> Stored {
    let tensor = |line: &str| {
        let (name, ty) = line.split_once("__auto.")?.1.split_once("\" : tensor<")?;
        let shape: Vec<usize> = ty.split('x').map_while(|extent| extent.parse().ok()).collect();
        let data =
            Seeded(seed()).read(name, if shape.is_empty() { &[1] } else { &shape }).unwrap().into_iter();
        let offset = if bytes == Dtype::U8 { 128.0 } else { 0.0 };
        let (dtype, data) = match ty.rsplit('x').next()? {
            "i8>" => (bytes, data.map(|value| (value + offset) as i32 as u8).collect()),
            "i32>" => (Dtype::I32, data.flat_map(|value| (value as i32).to_le_bytes()).collect()),
            _ => (Dtype::F32, data.flat_map(f32::to_le_bytes).collect()),
        };
        Some((name.to_owned(), (dtype, shape, data)))
    };
    listing.lines().filter_map(tensor).collect()
}

fn safetensors(tensors: &Stored) -> Vec<u8> {
    let views = tensors
        .iter()
        .map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

#[test]
fn a_few_int8_layers_match_the_formula_with_and_without_the_fold() {
    let (mut sandbox, listing) = sandbox("mixed");
    sandbox.write("values", safetensors(&values(&listing, Dtype::I8)));
    for flags in ["", " --no-pass fold-int8", " --no-pass fuse"] {
        let notes = sandbox.ok(&format!("compile listing --weights values {EXACT}{flags}")).stderr;
        assert!(notes.contains("159") && notes.contains("--timestep-divisor 160"), "{notes}");
        let error = sandbox.step_error("out", "int8/mixed");
        assert!(error < 1e-2, "{flags}: {error}");
    }
    sandbox.ok(&format!("compile listing --weights values --timestep-divisor 160 {EXACT}"));
    assert!(sandbox.step_error("out", "int8/mixed") > 5e-2);

    sandbox.ok("inspect listing --write-description model.json");
    sandbox.ok("compile model.json --weights values --precision f32 -o out");
    for variant in ["hardware-dot", "software"] {
        sandbox.set("DIFFC_VARIANT", variant);
        assert!(sandbox.step_error("out", "int8/mixed") < 1e-2, "{variant}");
    }
}

/// The LoRA adds a whole number to each stored value, so the file with those sums is the model that it should give.
/// The two still differ by the rounding of each layer's input, which a side branch does without.
#[test]
fn an_adapter_changes_quantised_and_smoothed_layers_as_their_sums_would() {
    let (sandbox, listing) = sandbox("mixed");
    let floats =
        |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)));
    let as_stored = |shape, values: Vec<f32>| {
        (Dtype::F32, shape, values.into_iter().flat_map(f32::to_le_bytes).collect())
    };
    let mut plain = values(&listing, Dtype::U8);
    // The seeded scale clips some inputs, and a side branch reads them unclipped.
    for (kind, scale) in [(":scale", 8.0f32), (":rscale", 0.125)] {
        for (_, tensor) in plain.iter_mut().filter(|(name, _)| name.ends_with(kind)) {
            tensor.2 = scale.to_le_bytes().into();
        }
    }
    let (mut summed, mut lora) = (plain.clone(), Stored::new());
    for (name, (dtype, shape, data)) in plain.iter_mut().filter(|(_, tensor)| tensor.1.len() > 1) {
        let Some(layer) = name.strip_suffix(".weight:qs").or(name.strip_suffix(".weight")) else { continue };
        let vector = |name: String| summed.get(&name).map(|tensor| floats(&tensor.2));
        let premul =
            vector(format!("{}.premul_input", layer.replace("_kv.to_k", "_kv").replace("_kv.to_v", "_kv")));
        let steps = vector(format!("{layer}.weight:d"));
        if premul.is_none() && steps.is_none() {
            continue;
        }
        let (columns, taps) = (shape[1..].iter().product::<usize>(), shape[2..].iter().product::<usize>());
        let unit = if steps.is_some() { 12.0 } else { 0.02 };
        let (u, v) =
            (|row: usize| unit * ((row % 3) as f32 - 1.0), |column: usize| (column * 7 % 5 / 2) as f32 - 1.0);
        let up = (0..shape[0]).map(|row| u(row) * steps.as_ref().map_or(1.0, |steps| steps[row]));
        let down = (0..columns)
            .map(|column| v(column) * premul.as_ref().map_or(1.0, |premul| premul[column / taps]));
        let key = format!("unet.{}", layer.replace(".to_kv.", "."));
        lora.insert(format!("{key}.lora_A.weight"), as_stored([&[1], &shape[1..]].concat(), down.collect()));
        lora.insert(
            format!("{key}.lora_B.weight"),
            as_stored([&shape[..1], &vec![1; shape.len() - 1]].concat(), up.collect()),
        );

        let change = |index: usize| u(index / columns) * v(index % columns);
        summed.get_mut(name).unwrap().2 = if *dtype == Dtype::U8 {
            data.iter_mut().for_each(|byte| *byte = (*byte).clamp(12, 243));
            data.iter().enumerate().map(|(index, &byte)| (f32::from(byte) + change(index)) as u8).collect()
        } else {
            floats(data)
                .iter()
                .enumerate()
                .flat_map(|(index, own)| (own + change(index)).to_le_bytes())
                .collect()
        };
    }
    for (file, tensors) in [("plain", &plain), ("summed", &summed), ("lora", &lora)] {
        sandbox.write(file, safetensors(tensors));
    }
    let mut inputs = load(&reference("int8/mixed.safetensors"));
    inputs.remove("out_sample");
    sandbox.ok(&format!("compile listing --weights summed {EXACT}"));
    let expected = sandbox.step("out", &inputs);
    sandbox.ok(&format!("compile listing --weights plain --adapter a=lora {EXACT}"));
    let without = sandbox.step("out", &inputs).relative_error(&expected);
    let with = sandbox.step("out --with a", &inputs).relative_error(&expected);
    assert!(with < without / 8.0, "{with} with it, and {without} without");
    sandbox.refuses("compile listing --weights plain --lora lora -o new", &["int8 tensor", "--adapter"]);
}

#[test]
fn a_wholly_int8_unet_has_no_dispatch_that_only_scales() {
    let (sandbox, _) = sandbox("whole");
    sandbox.ok(&format!("compile listing --random-weights {} {EXACT}", seed()));
    let error = sandbox.step_error("out", "int8/whole");
    assert!(error < 0.1, "{error}");
    let plan = sandbox.json("out/unet/plan-64x64.hardware.json");
    for dispatch in [&plan["setup"], &plan["step"]].into_iter().flat_map(|list| list.as_array().unwrap()) {
        let (label, shader) = (
            dispatch["label"].as_str().unwrap(),
            plan["pipelines"][dispatch["pipeline"].as_u64().unwrap() as usize].as_str().unwrap(),
        );
        let only_scales =
            shader.contains("/pointwise") && shader.contains("_factor") && !shader.contains("_quantize");
        assert!(!only_scales || label.starts_with("unconditional"), "{label}: {shader}");
    }
}

#[test]
fn broken_quantisers_are_refused_by_name() {
    let (sandbox, listing) = sandbox("mixed");
    sandbox.ok("inspect listing --write-description model.json");
    let whole = values(&listing, Dtype::I8);
    let refuses = |name: &str, edit: &dyn Fn(&mut Stored), phrase: &str| {
        let mut tensors = whole.clone();
        edit(&mut tensors);
        sandbox.write("values", safetensors(&tensors));
        for model in ["listing", "model.json"] {
            sandbox.refuses(&format!("compile {model} --weights values -o out"), &[name, phrase]);
        }
    };
    for kind in ["q_input:scale", "q_input:rscale", "weight:d", "weight:qs"] {
        let name = format!("{LAYER}.{kind}");
        refuses(&name, &|tensors| drop(tensors.remove(&name)), "whole");
    }
    for (kind, value, phrase) in [
        ("weight:d", 0.0, "zero"),
        ("q_input:scale", f32::INFINITY, "not finite"),
        ("premul_input", f32::NAN, "not finite"),
    ] {
        let name = format!("{LAYER}.{kind}");
        refuses(
            &name,
            &|tensors| tensors.get_mut(&name).unwrap().2[..4].copy_from_slice(&value.to_le_bytes()),
            phrase,
        );
    }
    let name = format!("{LAYER}.weight:qs");
    refuses(&name, &|tensors| tensors.get_mut(&name).unwrap().0 = Dtype::F8_E4M3, "i8 or u8");
    let name = "mid_block.attentions.0.transformer_blocks.0.attn1.out_q:scale";
    refuses(
        name,
        &|tensors| drop(tensors.insert(name.into(), (Dtype::F32, vec![], vec![0; 4]))),
        "fp8 attention",
    );
}
