//! The interpreter of recipes, on recipes that are written here by hand, and on damaged ones.

use std::ops::ControlFlow;

use diffc_runtime::{Error, Failure, Model, Picture, Preview, Progress, Sampler, Settings, Tensor, wgpu};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{Sandbox, autoencoder_description, in_repository, read_png, reference, seed};

/// The denoiser predicts its state times a thousandth of its time. The other stages turn a picture of 2×2
/// pixels into four tokens and back, and show four ids as such a picture.
const GRAPHS: &str = r#"diffc-ir 1
    stage unet {
      %state = input "sample" : f32[1,3,2,2]
      %time = input "timestep" : f32[1]
      %times = reshape(%time) shape=[1,1,1,1]
      %share = mul(%times, fill(0.001, [1,1,1,1]))
      %slope = mul(%state, %share)
      output "out_sample" = %slope
    }
    stage to_tokens {
      %picture = input "x" : f32[1,3,2,2]
      %planes = reshape(%picture) shape=[1,3,4]
      %tokens = transpose(%planes) perm=[0,2,1]
      output "y" = %tokens
    }
    stage to_picture {
      %tokens = input "x" : f32[1,4,3]
      %planes = transpose(%tokens) perm=[0,2,1]
      %picture = reshape(%planes) shape=[1,3,2,2]
      output "y" = %picture
    }
    stage show {
      %ids = input "x" : f32[1,4]
      %picture = reshape(%ids) shape=[1,1,2,2]
      output "y" = %picture
    }"#;

const PIXELS: [u8; 12] = [0, 20, 40, 60, 80, 100, 150, 170, 190, 210, 230, 255];

/// A tokenizer's table without merges, in which a byte is its own id, also at a word's end.
fn byte_table() -> Vec<u8> {
    (0..512u32).flat_map(|symbol| (symbol % 256).to_le_bytes()).collect()
}

/// A sandbox with the artifact `out`, in which the denoiser is called `net` and has a state of three axes,
/// and the other stages are internal.
fn sandbox(recipe: &Value) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.ir", GRAPHS);
    sandbox.ok("compile model.ir --precision f32 -o out");
    sandbox.edit_json("out/artifact.json", |index| {
        for stage in index["stages"].as_array_mut().unwrap() {
            if stage["name"] == "unet" {
                stage["name"] = json!("net");
                stage["sizes"][0]["inputs"][0]["shape"] = json!([1, 4, 3]);
                stage["sizes"][0]["outputs"][0]["shape"] = json!([1, 4, 3]);
            } else {
                stage["internal"] = json!(true);
            }
        }
        index["recipe"] = recipe.clone();
    });
    sandbox.write("out/bytes.bin", byte_table());
    sandbox
}

/// It follows a flow from the given picture, so that the result needs no noise to be known.
fn flow_recipe() -> Value {
    json!({
        "sizes": [[2, 2]],
        "controls": {
            "image": { "kind": "picture", "channels": 3, "required": true },
            "strength": { "kind": "number", "default": 1.0, "needs": "image" },
        },
        "tokenizers": {},
        "sampling": {
            "default_sampler": "euler", "default_steps": 4, "guides": false,
            "process": { "kind": "flow", "training_steps": 1000, "shift": 3.0 },
        },
        "actions": [
            { "do": "pixels", "control": "image", "into": "image" },
            { "do": "run", "stage": "to_tokens", "inputs": { "x": "image" }, "outputs": { "y": "tokens" } },
            { "do": "noise", "like": { "stage": "net", "port": "out_sample" }, "into": "noise" },
            { "do": "zeros", "like": "noise", "into": "zeros" },
            { "do": "start", "when": ["full_strength"], "noise": "tokens", "into": "first" },
            { "do": "start", "unless": ["full_strength"], "noise": "zeros", "original": "tokens", "into": "first" },
            {
                "do": "sample", "stage": "net", "inputs": {}, "state": "first", "into": "last",
                "ports": { "state": "sample", "time": "timestep", "prediction": "out_sample" },
                "preview": { "pixels_per_element": 1, "channels_last": true },
            },
            { "do": "run", "stage": "to_picture", "inputs": { "x": "last" }, "outputs": { "y": "picture" } },
        ],
        "picture": "picture",
    })
}

/// It shows a prompt's ids as the grey levels of a picture.
fn text_recipe(overflow: Value) -> Value {
    let sha256 = diffc_runtime::internal::hex(&Sha256::digest(byte_table()));
    json!({
        "sizes": [[2, 2]],
        "controls": { "prompt": { "kind": "text" } },
        "tokenizers": { "bytes": { "kind": "word_bpe", "file": "bytes.bin", "sha256": sha256, "added": [] } },
        "sampling": null,
        "actions": [
            {
                "do": "tokenize", "control": "prompt", "tokenizer": "bytes", "into": "ids",
                "frame": { "before": [1], "after": [2], "pad": 3, "length": 4, "overflow": overflow },
            },
            { "do": "run", "stage": "show", "inputs": { "x": "ids" }, "outputs": { "y": "rows" }, "each_row": true },
            { "do": "chain", "of": "rows", "into": "planes" },
            { "do": "join", "parts": ["planes", "planes"], "axis": 3, "into": "twice" },
            { "do": "slice", "of": "twice", "axis": 3, "start": 2, "length": 2, "into": "once" },
            { "do": "affine", "of": "once", "divisor": [127.5], "shift": [-1.0], "into": "picture" },
        ],
        "picture": "picture",
    })
}

fn load(sandbox: &Sandbox) -> Model {
    Model::load(sandbox.path("out")).unwrap()
}

#[allow(clippy::result_large_err, reason = "it passes on what the runtime gives")]
fn paint(model: &mut Model, settings: &Settings) -> Result<Picture, Failure> {
    model.paint(settings, |_| ControlFlow::Continue(()), None)
}

/// Asserts that the pixels are [`PIXELS`], scaled about grey.
#[track_caller]
fn assert_scaled(pixels: &[u8], factor: f64) {
    assert_eq!(pixels.len(), PIXELS.len());
    for (&actual, original) in pixels.iter().zip(PIXELS) {
        let expected = 127.5 + factor * (f64::from(original) - 127.5);
        assert!((f64::from(actual) - expected).abs() < 0.51, "{pixels:?} at {factor}");
    }
}

#[test]
fn a_flow_of_tokens_and_its_previews_follow_the_formula() {
    let sandbox = sandbox(&flow_recipe());
    let mut model = load(&sandbox);
    // These are 3t / (1 + 2t) at t = 1, ¾, ½, ¼ and 0.
    let sigmas = [1.0, 0.9, 0.75, 0.5, 0.0];
    // A strength of 0.6 leaves out ⌊4 − 2.4⌋ steps, where a diffusion would leave out two.
    for (strength, skipped, first_factor) in [(1.0, 0, 1.0), (0.6, 1, 0.1)] {
        let mut previews: Vec<Preview> = Vec::new();
        let settings = Settings::default().image(PIXELS.into()).strength(strength);
        let mut keep = |preview| previews.push(preview);
        let picture = model.paint(&settings, |_| ControlFlow::Continue(()), Some(&mut keep)).unwrap();

        assert_eq!(previews.len(), 4 - skipped);
        let mut factor = first_factor;
        for (index, (preview, pair)) in previews.iter().zip(sigmas[skipped..].windows(2)).enumerate() {
            let Preview { step, steps, width, height, channels, .. } = *preview;
            assert_eq!(
                (step, steps, width, height, channels),
                (index as u32 + 1, 4 - skipped as u32, 2, 2, 3)
            );
            assert_scaled(&preview.pixels, factor * (1.0 - pair[0] * pair[0]));
            factor *= 1.0 + (pair[1] - pair[0]) * pair[0];
        }
        assert_scaled(&picture.pixels, factor);
        assert_eq!(paint(&mut model, &settings).unwrap(), picture);
    }
    let failure = paint(&mut model, &Settings::default().image(PIXELS.into()).sampler(Sampler::Ddim));
    assert_eq!(failure.unwrap_err().setting.as_deref(), Some("sampler"));
}

#[test]
fn ids_that_do_not_fit_are_cut_or_go_on_in_further_rows() {
    let rows = json!({ "kind": "rows", "max_tokens": 4 });
    for (overflow, expected) in
        [(json!({ "kind": "cut" }), &[1, b'a', b'b', 2][..]), (rows, &[1, 1, b'a', b'c', b'b', 2, 2, 3])]
    {
        let picture = paint(&mut load(&sandbox(&text_recipe(overflow))), &Settings::default().prompt("abc"));
        assert_eq!(picture.unwrap().pixels, expected);
    }
}

#[test]
fn internal_stages_are_hidden() {
    let sandbox = sandbox(&flow_recipe());
    let stages = &sandbox.inspect("out")["stages"];
    assert_eq!((stages.as_array().unwrap().len(), &stages[0]["name"]), (1, &json!("net")));
    sandbox.refuses("bench out --stage show", &["no stage \"show\"; it has: net\n"]);
    let mut model = load(&sandbox);
    let inputs = [("x".into(), Tensor::new([1, 4], vec![0.0; 4]).unwrap())].into();
    assert!(matches!(model.run("show", &inputs), Err(Error::Request(_))));
    assert!(matches!(model.unload("show"), Err(Error::Request(_))));
}

/// Paints with edited copies of recipes, all on one device.
struct Editor {
    sandbox: Sandbox,
    device: wgpu::Device,
    queue: wgpu::Queue,
}

impl Editor {
    fn new() -> Self {
        let sandbox = sandbox(&flow_recipe());
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
        let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
        Self { sandbox, device, queue }
    }

    fn paint(&self, recipe: &Value, pointer: &str, value: &Value) -> Result<Picture, Error> {
        let settings = match recipe["controls"].get("prompt") {
            Some(_) => Settings::default().prompt("abc"),
            None => Settings::default().image(PIXELS.into()),
        };
        let mut recipe = recipe.clone();
        *recipe.pointer_mut(pointer).unwrap() = value.clone();
        self.sandbox.edit_json("out/artifact.json", |index| index["recipe"] = recipe);
        let mut model = Model::with_device(self.sandbox.path("out"), &self.device, &self.queue)?;
        Ok(model.paint(&settings, |_| ControlFlow::Continue(()), Some(&mut |_| {}))?)
    }
}

#[test]
fn an_inconsistent_recipe_is_damage() {
    let editor = Editor::new();
    let flow = flow_recipe();
    let text = text_recipe(json!({ "kind": "rows", "max_tokens": 4 }));
    let huge = json!(1u64 << 40);
    let mut doubling = text["actions"].as_array().unwrap().clone();
    doubling.extend(vec![json!({ "do": "join", "parts": ["ids", "ids"], "axis": 0, "into": "ids" }); 100]);

    for (recipe, pointer, value, phrase) in [
        (&flow, "/actions/0/do", json!("dance"), "dance"),
        (&flow, "/actions/0/control", json!("mask"), "not a given picture"),
        (&flow, "/actions/1/stage", json!("other"), "unknown stage \"other\""),
        (&flow, "/actions/1/inputs/x", json!("other"), "unknown value \"other\""),
        (&flow, "/actions/1/outputs", json!({ "z": "tokens" }), "no output \"z\""),
        (&flow, "/actions/2/like/port", json!("other"), "no port \"other\""),
        (&flow, "/actions/4/when/0", json!("rain"), "unknown fact \"rain\""),
        (&flow, "/actions/6/state", json!("image"), "the state has shape [1, 3, 2, 2]"),
        (&flow, "/actions/6/preview/pixels_per_element", json!(0), "preview"),
        (&flow, "/controls/image/channels", huge.clone(), "wrong kind"),
        (&flow, "/picture", json!("last"), "not a picture"),
        (&flow, "/sampling", Value::Null, "does not say how"),
        (&flow, "/sampling/process/training_steps", json!(u32::MAX), "impossible flow"),
        (&flow, "/sampling/process/shift", json!(0), "impossible flow"),
        (&flow, "/sizes", json!([]), "without a size"),
        (&flow, "/sizes/0/0", json!(1 << 30), "impossible size"),
        (&text, "/actions/0/frame/length", json!(2), "no room"),
        (&text, "/actions/0/frame/length", huge.clone(), "has shape [1, 1099511627776]"),
        (&text, "/actions/0/tokenizer", json!("other"), "unknown tokenizer"),
        (&text, "/actions/3/parts/1", json!("ids"), "do not meet"),
        (&text, "/actions/3/axis", json!(4), "do not meet"),
        (&text, "/actions/4/start", json!(u64::MAX), "slices outside"),
        (&text, "/actions/4/length", json!(0), "empty value"),
        (&text, "/actions/5/divisor", json!([1, 2, 3]), "do not fit"),
        (&text, "/actions", json!(doubling), "far larger"),
    ] {
        let error = editor.paint(recipe, pointer, &value).unwrap_err();
        let is_damage = matches!(error, Error::Damaged { .. });
        assert!(is_damage && error.to_string().contains(phrase), "{pointer}: {error}");
    }
}

/// The JSON pointer and the value of everything inside a document.
fn places<'a>(pointer: String, value: &'a Value, found: &mut Vec<(String, &'a Value)>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        places(format!("{pointer}/{key}"), inner, found);
    }
    for (index, inner) in value.as_array().into_iter().flatten().enumerate() {
        places(format!("{pointer}/{index}"), inner, found);
    }
    found.push((pointer, value));
}

#[test]
fn no_change_to_one_field_of_a_recipe_panics() {
    let editor = Editor::new();
    for recipe in [flow_recipe(), text_recipe(json!({ "kind": "rows", "max_tokens": 4 }))] {
        let mut found = Vec::new();
        places(String::new(), &recipe, &mut found);
        for (pointer, value) in found {
            let replacements = match value {
                Value::Number(_) => vec![json!(0), json!(u32::MAX), json!(u64::MAX)],
                Value::String(_) => vec![json!("image"), json!("ids")],
                Value::Bool(flag) => vec![json!(!flag)],
                Value::Array(_) => vec![json!([])],
                _ => vec![json!({})],
            };
            for replacement in replacements {
                let _ = editor.paint(&recipe, &pointer, &replacement);
            }
        }
    }
}

#[test]
fn an_autoencoders_round_trip_is_a_picture_without_steps() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", autoencoder_description("vae-like-sd"));
    let image = image::open(reference("real-ddpm-ddim.png")).unwrap().to_rgb8();
    let size = format!("{}x{}", image.width(), image.height());
    sandbox.ok(&format!(
        "compile model.json --random-weights {} --size {size} --precision f32 --target native -o out",
        seed()
    ));

    let mut model = load(&sandbox);
    let mut reports = Vec::new();
    let record = |progress| {
        match progress {
            Progress::Encoding { .. } => reports.push("encoding"),
            Progress::Decoding { .. } => reports.push("decoding"),
            _ => {}
        }
        ControlFlow::Continue(())
    };
    let picture = model.generate_with(&Settings::default().image(image.to_vec()), record).unwrap();
    let expected = read_png(&reference("vae-like-sd-round-trip.png")).1;
    assert_eq!((picture.steps, picture.channels, picture.pixels.len()), (0, 3, expected.len()));
    assert!(picture.pixels.iter().zip(expected).all(|(actual, expected)| actual.abs_diff(expected) <= 1));
    assert_eq!(reports, ["encoding", "decoding"]);

    let failure = paint(&mut model, &Settings::default()).unwrap_err();
    assert!(matches!(failure.error, Error::Request(_)) && failure.setting.as_deref() == Some("image"));
}

#[test]
fn the_runtime_names_no_flag_and_only_its_legacy_module_names_a_model() {
    let sandbox = Sandbox::new();
    // An absolute path replaces the sandbox's own.
    for (path, bytes) in sandbox.tree(in_repository("runtime/src").to_str().unwrap()) {
        let source = String::from_utf8(bytes).unwrap();
        let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for (at, _) in source.match_indices("--") {
            let is_flag = source[at + 2..].starts_with(|c: char| c.is_ascii_lowercase());
            assert!(!is_flag, "{path:?} names a flag");
        }
        assert!(!source.contains("`diffc "), "{path:?} names a command");
        if !path.ends_with("legacy.rs") {
            assert!(!source.contains("CLIP"), "{path:?}");
            for name in
                ["unet", "vae", "sdxl", "flux", "text_encoder", "latent_sample", "out_sample", "_embeds"]
            {
                assert!(!source.to_lowercase().contains(name), "{path:?} names {name}");
            }
        }
    }
}
