//! What only the Rust API gives: previews, and the fields of a failure.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use diffc_runtime::{Error, Failure, Model, Preview, Sampler, Settings, Tensor};
use serde_json::json;

use super::{sandbox, seeded};
use crate::support::Sandbox;

/// These are the `latent_rgb_factors` of ComfyUI's `SD15` and `SDXL`.
const SD_COLOURS: [[f64; 3]; 4] =
    [[0.3512, 0.2297, 0.3227], [0.325, 0.4974, 0.235], [-0.2829, 0.1762, 0.2721], [-0.212, -0.2616, -0.7177]];
const SDXL_COLOURS: [[f64; 3]; 4] = [
    [0.3651, 0.4232, 0.4341],
    [-0.2533, -0.0042, 0.1068],
    [0.1076, 0.1111, -0.0362],
    [-0.3165, -0.2492, -0.2188],
];

/// The latents of the one step below stay within this bound.
const LATENT_BOUND: f64 = 5.0;

fn compile(sandbox: &Sandbox, flags: &str) -> Model {
    sandbox.ok(&format!("compile {} --size 16x24 --target native{flags} -o out", seeded()));
    Model::load(sandbox.path("out")).unwrap()
}

/// Euler's last step ends at its guess, so the last preview must be the final latents in the family's colours.
/// Those latents come from a recipe that ends with them, and so from the sampler's kernel.
#[track_caller]
fn check_last_preview(sandbox: &Sandbox, colours: [[f64; 3]; 4]) {
    let settings = Settings::default().prompt("a red kite!").sampler(Sampler::Euler).steps(1);
    let mut previews: Vec<Preview> = Vec::new();
    let mut keep = |preview| previews.push(preview);
    compile(sandbox, "").paint(&settings, |_| ControlFlow::Continue(()), Some(&mut keep)).unwrap();
    let [Preview { step: 1, steps: 1, width: 8, height: 12, channels: 3, pixels, .. }] = &previews[..] else {
        panic!("{previews:?}");
    };

    sandbox.edit_json("out/artifact.json", |index| {
        let actions = index["recipe"]["actions"].as_array_mut().unwrap();
        let last_sample = actions.iter().rposition(|action| action["do"] == "sample").unwrap();
        let state = actions[last_sample]["into"].clone();
        actions.truncate(last_sample + 1);
        actions.push(
            json!({ "do": "affine", "of": state, "divisor": [LATENT_BOUND], "shift": [0], "into": "x" }),
        );
        index["recipe"]["picture"] = json!("x");
    });
    let latents = Model::load(sandbox.path("out")).unwrap().generate(&settings).unwrap().pixels;
    assert_eq!(latents.len(), 4 * 8 * 12);
    for (latent, pixel) in latents.chunks(4).zip(pixels.chunks(3)) {
        for (component, &actual) in pixel.iter().enumerate() {
            let mut expected = 127.5;
            // Both pictures are rounded to whole levels.
            let mut tolerance = 0.51;
            for (&level, colour) in latent.iter().zip(colours) {
                expected += colour[component] * LATENT_BOUND * (f64::from(level) - 127.5);
                tolerance += colour[component].abs() * LATENT_BOUND * 0.5;
            }
            assert!(
                (f64::from(actual) - expected.clamp(0.0, 255.0)).abs() < tolerance,
                "{actual} {expected}"
            );
        }
    }
}

#[test]
fn previews_are_the_guess_in_the_familys_colours() {
    check_last_preview(&sandbox("sd1"), SD_COLOURS);
    // This one predicts v.
    check_last_preview(&sandbox("sd2"), SD_COLOURS);
    check_last_preview(&sandbox("sdxl"), SDXL_COLOURS);
}

#[test]
fn the_refiners_previews_have_sdxls_colours() {
    let sandbox = sandbox("sdxl");
    sandbox.edit_json("model.json", |model| {
        model.as_object_mut().unwrap().remove("text_encoder");
        model["unet"]["cross_attention_dim"] = model["text_encoder_2"]["hidden_size"].clone();
    });
    check_last_preview(&sandbox, SDXL_COLOURS);
}

/// A failure's setting, stage, tensor, limit and need.
type Fields<'a> = (Option<&'a str>, Option<&'a str>, Option<&'a str>, Option<u64>, Option<u64>);

fn fields(failure: &Failure) -> Fields<'_> {
    let message = failure.to_string();
    assert!(message == failure.error.to_string() && !message.contains("--"), "{message}");
    let Failure { setting, stage, tensor, limit, needed, .. } = failure;
    (setting.as_deref(), stage.as_deref(), tensor.as_deref(), *limit, *needed)
}

#[test]
fn a_failure_says_what_to_change() {
    let sandbox = sandbox("sd1");
    let mut model = compile(&sandbox, " --max-tokens 4");
    let plain = Settings::default;
    let edit = || plain().image(vec![0; 16 * 24 * 3]);
    for (settings, setting, limit, needed) in [
        (plain().prompt("a b c d e"), "prompt", Some(4), Some(5)),
        (plain().negative("a b c d e f").guidance(1.0), "negative", Some(4), Some(6)),
        (plain().steps(1001), "steps", Some(1000), Some(1001)),
        (plain().sampler(Sampler::Lcm).steps(51), "steps", Some(50), Some(51)),
        (plain().guidance(f32::NAN), "guidance", None, None),
        (plain().size(8, 8), "size", None, None),
        (plain().strength(0.5), "image", None, None),
        (plain().image(vec![0; 3]), "image", None, Some(16 * 24 * 3)),
        (edit().mask(vec![0; 3]), "mask", None, Some(16 * 24)),
        (edit().strength(2.0), "strength", None, None),
    ] {
        let failure = model.paint(&settings, |_| ControlFlow::Continue(()), None).unwrap_err();
        assert_eq!(fields(&failure), (Some(setting), None, None, limit, needed));
        assert!(matches!(failure.error, Error::Request(_)));
    }

    let ids = |count: usize, id: f32| {
        BTreeMap::from([("input_ids".to_owned(), Tensor::new([1, count], vec![id; count]).unwrap())])
    };
    let failure = model.run_stage("other", &ids(77, 0.0)).unwrap_err();
    assert_eq!(fields(&failure), (None, Some("other"), None, None, None));
    for (inputs, limit, needed) in [
        (BTreeMap::new(), None, None),
        (ids(76, 0.0), None, None),
        (ids(77, f32::NAN), None, None),
        (ids(77, 50_000.0), Some(49_407), Some(50_000)),
    ] {
        let failure = model.run_stage("text_encoder", &inputs).unwrap_err();
        assert_eq!(fields(&failure), (None, Some("text_encoder"), Some("input_ids"), limit, needed));
    }

    model.limit_memory(1000);
    let failure = model.paint(&plain(), |_| ControlFlow::Continue(()), None).unwrap_err();
    assert!(matches!(failure.error, Error::OutOfMemory { .. }));
    assert!(matches!(fields(&failure), (None, Some("unet"), None, Some(1000), Some(1001..))), "{failure:?}");

    sandbox.edit_json("out/artifact.json", |index| {
        for stage in index["stages"].as_array_mut().unwrap() {
            for variant in stage["sizes"][0]["variants"].as_array_mut().unwrap() {
                variant["needs"]["limits"]["maxBufferSize"] = u64::MAX.into();
            }
        }
    });
    let failure =
        Model::load(sandbox.path("out")).unwrap().run_stage("text_encoder", &ids(77, 0.0)).unwrap_err();
    assert!(matches!(failure.error, Error::Unsupported(_)));
    assert!(matches!(fields(&failure), (None, Some("text_encoder"), None, Some(1..), Some(u64::MAX))));
}
