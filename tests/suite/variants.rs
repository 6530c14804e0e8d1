//! Which variant runs: by its name, by a trial, after a driver's refusal, and after an overflow.

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;

use diffc_ir::Tensor;
use diffc_runtime::internal::Tools;
use diffc_runtime::{Model, Preview, Progress, Sampler, Settings};
use serde_json::{Value, json};

use crate::stable_diffusion;
use crate::support::{Sandbox, psnr, seed};

const QUICK: &str = include_str!("../web/trial.wgsl");
/// The driver rejects it, since it lacks the bindings. naga does not.
const REJECTED: &str = "@compute @workgroup_size(1) fn main() {}";

fn slow() -> String {
    QUICK.replace("TURNS = 1u", "TURNS = 60000u")
}

fn wrong() -> String {
    QUICK.replace("LAST = 2.0", "LAST = 3.0")
}

fn edit_variants(sandbox: &Sandbox, artifact: &str, edit: impl FnOnce(&mut Vec<Value>)) {
    sandbox.edit_json(&format!("{artifact}/artifact.json"), |index| {
        edit(index["stages"][0]["sizes"][0]["variants"].as_array_mut().unwrap())
    });
}

/// The tiny artifact with three copies of `hardware` as its variants: `fancy`, `middle` and `plain`. The
/// first two need a feature that every adapter has.
fn with_three_variants() -> Sandbox {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.unseal("tiny");
    edit_variants(&sandbox, "tiny", |variants| {
        let hardware = variants.iter().find(|variant| variant["name"] == "hardware").unwrap().clone();
        let plan = sandbox.json(&format!("tiny/{}", hardware["plan"].as_str().unwrap()));
        variants.clear();
        for name in ["fancy", "middle", "plain"] {
            let mut variant = hardware.clone();
            variant["name"] = name.into();
            variant["former_names"] = json!([]);
            variant["plan"] = format!("{name}.json").into();
            variant["trial"] = json!({
                "shader": format!("{name}.wgsl"), "workgroups": [16, 1, 1], "expected": 2.0,
                "buffers": [{ "bytes": 4096, "fill": 1f32.to_bits() }, { "bytes": 4096, "fill": 0 }],
            });
            if name != "plain" {
                variant["needs"]["features"] = json!(["packed_4x8_integer_dot_product"]);
            }
            sandbox.write(&format!("tiny/{name}.json"), plan.to_string());
            variants.push(variant);
        }
    });
    sandbox
}

fn write_trials(sandbox: &Sandbox, shaders: [&str; 3]) {
    for (name, shader) in ["fancy", "middle", "plain"].iter().zip(shaders) {
        sandbox.write(&format!("tiny/{name}.wgsl"), shader);
    }
}

/// The variant that `bench` runs.
#[track_caller]
fn chosen(sandbox: &Sandbox, artifact: &str, stage: &str) -> String {
    let output = sandbox.ok(&format!("bench {artifact} --stage {stage} --runs 1 --json"));
    serde_json::from_str::<Value>(&output.stdout).unwrap()["variant"].as_str().unwrap().into()
}

fn trial_records(sandbox: &Sandbox) -> Vec<String> {
    let files = sandbox.tree("cache/trials").into_iter().filter(|(_, bytes)| !bytes.is_empty());
    files.map(|(file, _)| format!("cache/trials/{}", file.display())).collect()
}

#[test]
fn a_stage_that_lacks_the_named_variant_runs_its_best_of_that_kind() {
    let mut sandbox = stable_diffusion::sandbox("sd1");
    sandbox.ok(&format!("compile model.json --random-weights {} --size 16x16 -o out", seed()));
    sandbox.set("DIFFC_VARIANT", "hardware-half");
    assert!(chosen(&sandbox, "out", "vae_decoder").starts_with("hardware"));
    let decibels = stable_diffusion::decibels(&sandbox, "out", "sd1");
    assert!(decibels > 45.0, "{decibels} dB");

    sandbox.set("DIFFC_VARIANT", "hardware-quarter");
    sandbox.refuses("generate out -o other.png", &["DIFFC_VARIANT", "hardware-half", "software"]);
}

#[test]
fn the_names_of_released_variants_still_work() {
    let mut sandbox = Sandbox::with_tiny_artifact();
    for (former, current) in [("hardware-subgroups-f16", "hardware-subgroups"), ("hardware-lean", "hardware")]
    {
        sandbox.set("DIFFC_VARIANT", former);
        assert_eq!(chosen(&sandbox, "tiny", "unet"), current);
    }
}

#[test]
fn a_name_comes_before_a_former_name_and_needs_no_trial() {
    let mut sandbox = with_three_variants();
    edit_variants(&sandbox, "tiny", |variants| variants[0]["former_names"] = json!(["middle", "old"]));
    for (asked, expected) in [("middle", "middle"), ("old", "fancy")] {
        sandbox.set("DIFFC_VARIANT", asked);
        assert_eq!(chosen(&sandbox, "tiny", "unet"), expected);
    }
}

#[test]
fn a_trial_takes_the_variant_that_is_right_and_clearly_fastest() {
    let sandbox = with_three_variants();
    let (slow, wrong) = (&*slow(), &*wrong());
    for (shaders, expected) in [
        ([QUICK, slow, slow], "fancy"),
        ([slow, QUICK, slow], "middle"),
        ([slow, slow, QUICK], "plain"),
        ([wrong, QUICK, slow], "middle"),
        ([REJECTED, "fn", slow], "plain"),
        ([wrong, slow, wrong], "middle"),
        ([wrong, wrong, wrong], "plain"),
    ] {
        write_trials(&sandbox, shaders);
        assert_eq!(chosen(&sandbox, "tiny", "unet"), expected);
    }

    write_trials(&sandbox, [slow, QUICK, QUICK]);
    edit_variants(&sandbox, "tiny", |variants| variants[1]["trial"] = variants[2]["trial"].clone());
    assert_eq!(chosen(&sandbox, "tiny", "unet"), "middle");
}

#[test]
fn the_compilers_own_trials_give_what_they_expect() {
    let sandbox = Sandbox::with_tiny_artifact();
    edit_variants(&sandbox, "tiny", |variants| variants.retain(|variant| variant["tuned_for"] == "hardware"));
    assert!(chosen(&sandbox, "tiny", "unet").starts_with("hardware"));
    let record = fs::read_to_string(sandbox.path(&trial_records(&sandbox)[0])).unwrap();
    assert!(record.lines().count() >= 3 && !record.contains("broken"), "{record}");
}

#[test]
fn verdicts_are_remembered_and_a_damaged_memory_costs_a_trial() {
    let sandbox = with_three_variants();
    write_trials(&sandbox, [&wrong(), QUICK, &wrong()]);
    assert_eq!(chosen(&sandbox, "tiny", "unet"), "middle");
    let [record] = &trial_records(&sandbox)[..] else { panic!("one record is expected") };
    let whole = fs::read(sandbox.path(record)).unwrap();

    // No trial would give these verdicts.
    sandbox.write(record, "diffc trial\nslow\nslow\nfast\n");
    assert_eq!(chosen(&sandbox, "tiny", "unet"), "plain");
    for damaged in [&b""[..], b"diffc trial\nfast\n", b"diffc trial\nfast\nfast\nfa", &[0xff; 9000]] {
        sandbox.write(record, damaged);
        assert_eq!(chosen(&sandbox, "tiny", "unet"), "middle");
        assert_eq!(fs::read(sandbox.path(record)).unwrap(), whole);
    }

    sandbox.write("cache/trials/notes.txt", "mine");
    sandbox.ok("cache --clear");
    assert_eq!(trial_records(&sandbox), ["cache/trials/notes.txt"]);
    fs::remove_dir_all(sandbox.path("cache/trials")).unwrap();
    sandbox.write("cache/trials", "a file in the folder's way");
    assert_eq!(chosen(&sandbox, "tiny", "unet"), "middle");
}

#[test]
fn a_damaged_trial_is_an_error() {
    let sandbox = with_three_variants();
    write_trials(&sandbox, [QUICK; 3]);
    let whole = sandbox.json("tiny/artifact.json");
    for (field, value, phrase) in [
        ("buffers", json!([{ "bytes": u64::MAX - 3, "fill": 0 }]), "impossible size"),
        ("buffers", json!([{ "bytes": 6, "fill": 0 }]), "impossible size"),
        ("buffers", json!([]), "impossible size"),
        ("workgroups", json!([65_535, 65_535, 65_535]), "impossible size"),
        ("shader", json!("missing.wgsl"), "missing.wgsl"),
        ("shader", json!("../tiny.ir"), "outside its folder"),
    ] {
        sandbox.write("tiny/artifact.json", whole.to_string());
        edit_variants(&sandbox, "tiny", |variants| variants[0]["trial"][field] = value);
        sandbox.refuses("generate tiny -o out.png", &["is damaged", phrase]);
    }
}

#[test]
fn a_variant_that_the_driver_rejects_gives_way_to_the_next() {
    let sandbox = with_three_variants();
    edit_variants(&sandbox, "tiny", |variants| {
        variants.iter_mut().for_each(|variant| variant["trial"] = Value::Null)
    });
    sandbox.write("tiny/rejected.wgsl", REJECTED);
    let reject = |name: &str| {
        sandbox.edit_json(&format!("tiny/{name}.json"), |plan| {
            plan["pipelines"].as_array_mut().unwrap().fill("rejected.wgsl".into())
        })
    };
    for (name, next) in [("fancy", "middle"), ("middle", "plain")] {
        reject(name);
        assert_eq!(chosen(&sandbox, "tiny", "unet"), next);
    }
    reject("plain");
    sandbox.refuses("generate tiny -o out.png", &["the device failed"]);
}

/// A sandbox with a model that overflows f16, compiled into `half` and, at f32, into `exact`.
fn with_overflowing_model() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.ir", include_str!("../web/overflowing.ir"));
    sandbox.ok("compile model.ir --random-weights 1 -o half");
    sandbox.ok("compile model.ir --random-weights 1 --precision f32 -o exact");
    sandbox
}

#[test]
fn after_an_overflow_every_command_runs_the_stage_wider_and_says_so() {
    let mut sandbox = with_overflowing_model();
    let notes = |stderr: &str| {
        let parts = ["note: ", "`unet`", "f16", "\"hardware-half\"", "again in \""];
        stderr.lines().filter(|line| parts.iter().all(|part| line.contains(part))).count()
    };
    // This sampler draws noise at every step.
    let flags = "--sampler ddpm --steps 4 --count 2";
    sandbox.ok(&format!("generate exact {flags} -o exact.png"));
    let sample = Tensor { shape: vec![1, 3, 8, 8], data: (0..192).map(|at| (at as f32).sin()).collect() };
    let timestep = Tensor { shape: vec![1], data: vec![500.0] };
    let inputs = BTreeMap::from([("sample".into(), sample), ("timestep".into(), timestep)]);
    let exact_step = sandbox.step("exact", &inputs);

    sandbox.set("DIFFC_VARIANT", "hardware-half");
    assert_eq!(notes(&sandbox.ok(&format!("generate half {flags} -o repeated.png")).stderr), 1);
    assert!(sandbox.step("half", &inputs).relative_error(&exact_step) < 3e-3);
    assert_eq!(
        notes(&sandbox.ok("run half --stage unet --inputs in.safetensors -o out.safetensors").stderr),
        1
    );
    assert_eq!(notes(&sandbox.ok("bench half --stage unet").stderr), 1);
    let wide = chosen(&sandbox, "half", "unet");

    sandbox.set("DIFFC_VARIANT", &wide);
    assert_eq!(notes(&sandbox.ok(&format!("generate half {flags} -o wide.png")).stderr), 0);
    for index in 0..2 {
        let picture = |name: &str| sandbox.path(&format!("{name}-{index}.png"));
        assert_eq!(psnr(&picture("repeated"), &picture("wide")), f64::INFINITY);
        assert!(psnr(&picture("repeated"), &picture("exact")) > 45.0);
    }

    sandbox.set("DIFFC_VARIANT", "hardware-half");
    sandbox.set("DIFFC_FIND_FAULT", "1");
    sandbox.refuses("generate half -o fault.png", &["not finite"]);
}

#[test]
fn an_app_hears_of_the_repeat_and_previews_only_the_wide_run() {
    let sandbox = with_overflowing_model();
    let settings = Settings::default().sampler(Sampler::Ddpm).steps(3);
    let mut model = Model::load(sandbox.path("half")).unwrap();
    Tools(&mut model).choose_variant("hardware-half").unwrap();

    let mut pictures = Vec::new();
    // The stage stays wide, even if it is unloaded.
    for expected_repeats in [1, 0] {
        let (mut repeats, mut steps) = (0, Vec::new());
        let count = |progress| {
            repeats += u32::from(matches!(progress, Progress::Repeating { .. }));
            ControlFlow::Continue(())
        };
        let mut record = |preview: Preview| steps.push(preview.step);
        pictures.push(model.paint(&settings, count, Some(&mut record)).unwrap());
        assert_eq!((repeats, steps), (expected_repeats, vec![1, 2, 3]));
        model.unload("unet").unwrap();
    }
    assert_eq!(pictures[0], pictures[1]);
}

#[test]
fn a_value_that_no_variant_holds_is_an_error() {
    let mut sandbox = Sandbox::new();
    let graph = include_str!("../web/overflowing.ir").replace("silu(%timed)", "exp(%mixed)");
    sandbox.write("model.ir", graph);
    sandbox.ok("compile model.ir --random-weights 1 -o half");
    sandbox.set("DIFFC_VARIANT", "hardware-half");
    sandbox.refuses("generate half --steps 2 -o out.png", &["runs again", "so there is no result"]);
}
