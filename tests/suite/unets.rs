//! Seeded `UNet2DModel`s of many shapes, against steps stored from diffusers.

use diffc_ir::{SeededWeights, interpret};
use serde_json::json;

use crate::support::{Sandbox, cases, description, dumped_graphs, load, reference, seed};

fn compiled(case: &str, flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", description(case, &json!({})));
    sandbox.ok(&format!("compile model.json --random-weights {} -o out {flags}", seed()));
    sandbox
}

fn case_names() -> Vec<String> {
    cases()["unets"].as_object().unwrap().keys().cloned().collect()
}

#[test]
fn the_interpreter_gives_diffusers_step_after_every_pass() {
    for case in case_names() {
        let (sandbox, tensors) =
            (compiled(&case, "--dump-ir ir"), load(&reference(&format!("{case}.safetensors"))));
        for pass in ["source", "channels-last", "hoist", "fuse", "narrow", "split"] {
            let outputs =
                interpret(&dumped_graphs(&sandbox, pass)[0], &SeededWeights(seed()), &tensors).unwrap();
            let error = outputs["out_sample"].relative_error(&tensors["out_sample"]);
            assert!(
                error < if ["narrow", "split"].contains(&pass) { 5e-3 } else { 1e-5 },
                "{case} after {pass}: {error}"
            );
        }
    }
}

#[test]
fn native_steps_are_diffusers() {
    for case in case_names() {
        let error = compiled(&case, "--precision f32 --target native").step_error("out", &case);
        assert!(error < 1e-4, "{case}: {error}");
    }
}

#[test]
fn both_portable_variants_give_diffusers_step() {
    for case in ["class-defaults", "odd-everything"] {
        let mut sandbox = compiled(case, "--precision f32");
        for variant in ["hardware", "software"] {
            sandbox.set("DIFFC_VARIANT", variant);
            let error = sandbox.step_error("out", case);
            assert!(error < 1e-4, "{case} on {variant}: {error}");
        }
    }
}

#[test]
fn a_step_without_the_optional_passes_is_diffusers() {
    let sandbox = compiled("odd-everything", "--precision f32 --no-pass fuse --no-pass hoist");
    assert!(sandbox.step_error("out", "odd-everything") < 1e-4);
    let dispatches = |sandbox: &Sandbox| sandbox.inspect("out")["stages"][0]["dispatches"].as_u64().unwrap();
    assert!(dispatches(&sandbox) > dispatches(&compiled("odd-everything", "--precision f32")) * 3 / 2);
}

/// Shows that the seeded weights are lively enough for these comparisons to mean something.
#[test]
fn each_setting_that_shapes_cannot_tell_moves_the_step() {
    let tensors = load(&reference("class-defaults.safetensors"));
    for (key, value) in [
        ("freq_shift", json!(1)),
        ("flip_sin_to_cos", json!(false)),
        ("downsample_padding", json!(0)),
        ("attention_head_dim", json!(null)),
        ("norm_num_groups", json!(16)),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("model.json", description("class-defaults", &json!({})));
        sandbox.edit_json("model.json", |model| model["unet"][key] = value);
        sandbox.ok("compile model.json -o out --dump-ir ir");
        let outputs =
            interpret(&dumped_graphs(&sandbox, "source")[0], &SeededWeights(seed()), &tensors).unwrap();
        assert!(outputs["out_sample"].relative_error(&tensors["out_sample"]) > 1e-2, "{key}");
    }
}
