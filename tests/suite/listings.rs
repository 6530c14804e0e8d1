//! Names and shapes in every form, and the values that a second file gives them.

use std::fs;

use diffc_ir::Tensor;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::spellings::{ldm, listed, npz, tensorflow};
use crate::support::{Sandbox, Tensors, encode, unet_config, weights};

fn variables(tensors: &Tensors) -> String {
    listed(tensors, |name, shape| format!("{name} {shape:?}"))
}

fn mlir_type(shape: &[usize]) -> String {
    format!("tensor<{}f16>", shape.iter().map(|extent| format!("{extent}x")).collect::<String>())
}

fn as_json(tensors: &Tensors, entry: impl Fn(&[usize]) -> Value) -> String {
    format!(
        "{:#}",
        tensors.iter().map(|(name, tensor)| (name.clone(), entry(&tensor.shape))).collect::<Value>()
    )
}

/// The text as it is, and as people come to hold it.
fn as_saved(text: &str) -> Vec<String> {
    let rows = |row: &dyn Fn(usize, &str) -> String| {
        text.lines().enumerate().map(|(index, line)| row(index + 1, line)).collect::<String>()
    };
    let page = |body: String| {
        format!(
            "Created\nJune 12, 2024 21:06\n499 lines (450 loc) · 16.8 KB\n1\n2\n{body}\nSign in to comment\n"
        )
    };
    vec![
        text.into(),
        format!("\u{feff}{}", text.replace('\n', "\r\n\r\n")),
        page(text.replace(' ', "\t")),
        page(rows(&|_, line| format!("| {line} | |\r\n"))),
        rows(&|number, line| format!("| {number} | {line} |\n")),
    ]
}

#[test]
fn every_form_reads_as_the_checkpoint_does() {
    let (sandbox, tensors) = (Sandbox::new(), ldm(&weights("vae-like-sd"), 2));
    let file = encode(&tensors, Dtype::F16);
    sandbox.write("model", &file);
    let expected = sandbox.inspect("model");
    let parameters: u64 = expected["stages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|stage| stage["parameters"].as_u64().unwrap())
        .sum();
    assert_eq!(parameters as usize, tensors.values().map(|tensor| tensor.data.len()).sum::<usize>());

    sandbox.ok("convert model --to trellis-webgpu-pack -o pack");
    let header = &file[8..][..usize::from_le_bytes(file[..8].try_into().unwrap())];
    let module = |line: &dyn Fn(&str, String) -> String| {
        format!("module {{\n{}}}\n", listed(&tensors, |name, shape| line(name, mlir_type(shape))))
    };
    for form in [
        variables(&tensors),
        as_json(&tensors, |shape| json!(shape)),
        as_json(&tensors, |shape| json!({ "shape": shape, "dtype": "torch.float32" })),
        str::from_utf8(header).unwrap().replacen('{', r#"{"__metadata__":{"format":"pt"},"#, 1),
        fs::read_to_string(sandbox.path("pack/manifest.json")).unwrap(),
        module(&|name, ty| {
            format!(
                r#"  util.global private @_params.vae_{name} {{noinline}} = #stream.parameter.named<"model"::"{name}"> : {ty}"#
            )
        }),
        module(&|name, ty| {
            format!(
                r#"util.global private @"g:{name}" = #flow.parameter.named<"{name}", {{a = "b"}}> : {ty}"#
            )
        }),
        module(&|name, ty| {
            format!("%0 = util.global.load @__auto.{name} : {ty}\n%1 = arith.addf %0, %0 : tensor<?xf16>")
        }),
        module(&|name, ty| {
            format!("%0 = util.global.load immutable @\"_params.{}\" : {ty}", name.replace('.', "\\2E"))
        }),
    ] {
        for text in as_saved(&form) {
            sandbox.write("listing", &text);
            assert_eq!(
                sandbox.inspect("listing"),
                expected,
                "{}",
                text.chars().take(400).collect::<String>()
            );
        }
    }
}

#[test]
fn an_exported_module_is_compiled_at_its_entry_functions_size() {
    let (sandbox, mut tensors) = (Sandbox::new(), weights("vae-like-sd"));
    sandbox.write("values", encode(&tensors, Dtype::F32));
    tensors.retain(|name, _| name.contains("decoder") || name.starts_with("post"));
    let globals = listed(&tensors, |name, shape| {
        format!(
            r#"util.global private @_params.vae.{name} = #stream.parameter.named<"model"::"vae.{name}"> : {}"#,
            mlir_type(shape)
        )
    });
    for entry in [
        "func.func @decode(%arg0: tensor<1x4x4x6xf16>) -> tensor<1x3x8x12xf16> {",
        "func.func @decode(\n%arg0: !torch.vtensor<[1,4,4,6],f16>\n) -> !torch.vtensor<[1,3,8,12],f16> {",
        "util.func private @helper(%arg0: tensor<1x4x9x9xf16>) {\n}\nutil.func public @main(%arg0: !hal.buffer_view) -> !hal.buffer_view {
            %0 = hal.tensor.import %arg0 \"input0\" : !hal.buffer_view -> tensor<1x4x4x6xf16>",
    ] {
        sandbox.write("module.mlir", format!("module @vae {{\n{globals}{entry}\n}}\n}}\n"));
        let stages = &sandbox.inspect("module.mlir")["stages"];
        assert_eq!((&stages[0]["name"], &stages[0]["sizes"], &stages[1]), (&json!("vae_decoder"), &json!(["12x8"]), &Value::Null));
    }
    sandbox.ok("compile module.mlir --weights values --precision f32 -o out");
    assert!(sandbox.stage_error("out", "vae_decoder", "vae-like-sd.vae_decoder") < 1e-4);
}

#[test]
fn a_line_that_cannot_be_read_is_reported_with_its_place() {
    let sandbox = Sandbox::new();
    let load = "%0 = util.global.load @a.b : tensor<2xf16>";
    for (text, phrases) in [
        ("title\nmodel/a/W [3, 3]\nmodel/b/W [3, x]\n".into(), ["line 3, column 11", "\"model/b/W\""]),
        ("model/a/W [3, 3]\r\nmodel/b/W\r\n".into(), ["line 2, column 10", "\"model/b/W\""]),
        ("| model/a/W [3, 3] |\n| model/b/W [3, 3 |\n".into(), ["line 2, column 13", "\"model/b/W\""]),
        ("model/a/W [3, 3]\nmodel/a/W [4]\n".into(), ["line 2, column 11", "both [3,3] and [4]"]),
        (
            "title\n{\n \"a\": [1],\n \"b\": {\"dtype\": \"F32\"}\n}".into(),
            ["line 4", "\"b\" has no \"shape\""],
        ),
        ("| { | |\n| \"a\": [1, -2] | |\n| } | |".into(), ["line 2 column 13", "-2"]),
        (
            format!("{load}\n%1 = util.global.load @c : tensor<?x2xf16>\n"),
            ["line 2, column 28", "fixed shape"],
        ),
        (format!("%1 = util.global.load @c : tensor<2x\n{load}\n"), ["line 1, column 37", "tensor<"]),
    ] {
        sandbox.write("listing", text);
        sandbox.refuses("inspect listing", &phrases);
    }
}

#[test]
fn a_listing_of_no_known_architecture_says_what_is_closest() {
    let (sandbox, mut tensors) = (Sandbox::new(), tensorflow(&weights("class-defaults"), 2));
    tensors.remove("model/mid/block_2/conv1/W");
    sandbox.write("listing", variables(&tensors));
    sandbox.refuses(
        "compile listing -o out",
        &[
            "closest to UNet2DModel under TensorFlow's names",
            "\"model/mid/block_2/conv1/W\" [3,3,64,64] is missing",
        ],
    );
    sandbox.write("listing", "bert/pooler/kernel [8, 8]\n");
    sandbox.refuses("inspect listing", &["no architecture that diffc knows", "conv_in.weight"]);
}

#[test]
fn tensorflows_variables_take_their_values_from_safetensors_or_npz() {
    let case = "ddpm-settings-grey";
    let (sandbox, trained) = (Sandbox::new(), tensorflow(&weights(case), 3));
    let mut with_slots = Tensors::from([("global_step".into(), Tensor { shape: vec![], data: vec![9.0] })]);
    for (name, tensor) in &trained {
        let zeros = Tensor::from_fn(&tensor.shape, |_| 0.0);
        with_slots.extend(["", "/Adam", "/Adam_1"].map(|slot| (format!("{name}{slot}"), zeros.clone())));
        with_slots.insert(format!("{name}/ExponentialMovingAverage"), tensor.clone());
    }
    sandbox.write("config.json", unet_config(case).to_string());
    for (tensors, values) in [
        (&trained, encode(&trained, Dtype::F32)),
        (&trained, npz(&trained, true)),
        (&with_slots, npz(&with_slots, false)),
    ] {
        sandbox.write("listing", variables(tensors));
        sandbox.write("values", values);
        let notes =
            sandbox.ok("compile listing --weights values --precision f32 --target native -o out").stderr;
        assert!(sandbox.step_error("out", case) < 1e-4);
        assert_eq!(
            notes.contains("ExponentialMovingAverage copies"),
            tensors.len() > trained.len(),
            "{notes}"
        );
        assert_eq!(sandbox.inspect("listing")["stages"][0]["tensors"], trained.len());
    }
}

#[test]
fn values_that_do_not_fit_their_listing() {
    let (sandbox, mut tensors) = (Sandbox::new(), tensorflow(&weights("class-defaults"), 2));
    sandbox.write("listing", variables(&tensors));
    let (whole, compile) = (npz(&tensors, false), "compile listing --weights values -o out");
    sandbox.refuses("compile listing --weights listing -o out", &["has no values"]);
    sandbox.write("values", &whole[..whole.len() / 2]);
    sandbox.refuses(compile, &["damaged .npz", "truncated"]);

    let mut nested = whole.clone();
    let header = whole.windows(8).position(|window| window == b"{'descr'").unwrap();
    nested[header..][..100].copy_from_slice(&[[b'['; 50], [b']'; 50]].concat());
    sandbox.write("values", nested);
    sandbox.refuses(compile, &["damaged .npz", "plain numbers"]);

    let (mut flipped, values) =
        (whole.clone(), bytemuck::cast_slice::<f32, u8>(&tensors["model/conv_in/b"].data));
    flipped[whole.windows(values.len()).position(|window| window == values).unwrap()] ^= 1;
    sandbox.write("values", flipped);
    sandbox.refuses(compile, &["\"model/conv_in/b\"", "damaged"]);

    tensors.retain(|name, _| !name.starts_with("model/mid/attn_1/"));
    tensors.insert("model/conv_in/W".into(), Tensor::from_fn(&[32, 3, 3, 3], |_| 0.0));
    sandbox.write("values", npz(&tensors, false));
    sandbox.refuses(
        compile,
        &["in 11 of", "\"model/conv_in/W\" has shape [32,3,3,3], but [3,3,3,32] is needed", "7 more"],
    );
}

#[test]
fn without_values_all_but_the_shards_is_written() {
    let sandbox = Sandbox::new();
    sandbox.write("listing", variables(&tensorflow(&weights("class-defaults"), 2)));
    assert!(sandbox.ok("compile listing -o bare").stderr.contains("no shards"));
    sandbox.ok("compile listing --random-weights 1 -o whole");
    let [bare, mut whole] = ["bare/unet", "whole/unet"].map(|folder| sandbox.tree(folder));
    whole.retain(|path, contents| path.extension().is_none_or(|end| end != "bin") && bare[path] == *contents);
    assert_eq!(whole.len(), bare.len() - 1, "only the manifests differ");
    sandbox.refuses("generate bare -o out.png", &["--weights"]);
    sandbox.refuses("generate listing -o out.png", &["has no weights", "--random-weights"]);
}

#[test]
fn a_written_description_compiles_as_its_model_does() {
    for tensors in [tensorflow(&weights("class-defaults"), 2), ldm(&weights("vae-like-flux2"), 2)] {
        let sandbox = Sandbox::new();
        sandbox.write("model", encode(&tensors, Dtype::F32));
        sandbox.ok("inspect model --size 8x4 --write-description written.json");
        sandbox.ok("compile model --size 8x4 -o first");
        assert_eq!(sandbox.ok("compile written.json --weights model -o second").stderr, "");
        sandbox.edit_json("first/artifact.json", |index| index["assumptions"] = json!([]));
        sandbox.edit_json("second/artifact.json", |_| {});
        assert!(sandbox.tree("first") == sandbox.tree("second"));
        sandbox.refuses("inspect model --write-description model", &["\"model\""]);
    }
}
