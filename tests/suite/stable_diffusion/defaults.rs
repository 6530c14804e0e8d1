//! A pipeline's own defaults, and those that `compile` gives an artifact.

use diffc_runtime::{Model, Settings, Spacing};
use serde_json::json;

use super::{against, sandbox, seeded};
use crate::support::{assert_within_a_level, read_png, reference};

#[test]
fn a_site_paints_with_its_defaults_and_a_request_overrides_them() {
    let sandbox = sandbox("sd1");
    let defaults = "--prompt a␣red␣kite! --steps 5 --sampler deis --sigmas exponential --spacing linspace";
    sandbox.ok(&format!("compile {} --target native -o site {defaults}", seeded()));
    let notes = sandbox.ok("generate site -o out.png").stderr;
    assert!(against(&sandbox, "deis-exponential") > 45.0 && !notes.contains("note:"), "{notes}");
    assert!(sandbox.ok("inspect out.png").stdout.contains("a red kite!"));

    sandbox.ok("generate site --sampler euler --sigmas trained --spacing leading -o out.png");
    assert!(against(&sandbox, "sd1") > 45.0);
}

#[test]
fn a_default_negative_prompt_counts_as_given() {
    let sandbox = sandbox("sdxl");
    let defaults =
        "--prompt a␣(red␣(kite:2.5)) --negative (dull) --prompt-syntax comfy --guidance 5 --steps 5";
    sandbox.ok(&format!("compile {} --size 24x16 --target native -o site {defaults}", seeded()));
    sandbox.ok("generate site -o out.png");
    assert!(against(&sandbox, "sdxl-comfy") > 45.0);
}

#[test]
fn defaults_that_could_not_paint_are_refused() {
    let sandbox = sandbox("sd1");
    sandbox.refuses("compile model.json -o site --sampler lcm --steps 51", &["1 to 50 steps"]);
    sandbox.refuses("compile model.json -o site --max-tokens 2 --prompt a␣red␣kite", &["3 tokens"]);
    sandbox.refuses("compile model.json -o site --stage unet --steps 4", &["cannot paint"]);
}

#[test]
fn guidance_is_the_pipelines_own() {
    let guidance = |job: &str| {
        let sandbox = sandbox(job);
        sandbox.ok("compile model.json --target native -o site");
        sandbox.json("site/artifact.json")["recipe"]["controls"]["guidance"].clone()
    };
    assert_eq!(guidance("sd1"), json!({ "kind": "number", "default": 7.5 }));
    assert_eq!(
        guidance("sdxl"),
        json!({ "kind": "number", "default": 5.0, "default_with": { "mask": 7.5 } })
    );
}

#[test]
fn a_late_start_is_noted_and_trailing_mends_it() {
    let sandbox = sandbox("sd1");
    sandbox.ok(&format!("compile {} --target native -o site", seeded()));
    let notes = |flags: &str| sandbox.ok(&format!("generate site --prompt a -o out.png {flags}")).stderr;
    let late = notes("--steps 1");
    assert!(late.contains("timestep 1,") && late.contains("--spacing trailing"), "{late}");
    assert!(!notes("--steps 1 --spacing trailing").contains("note:"));
    assert!(notes("--steps 1 --sampler ddim --sigmas karras").contains("--sigmas has no effect on ddim"));

    let mut model = Model::load(sandbox.path("site")).unwrap();
    let settings = Settings::default().prompt("a red kite!").steps(2);
    assert!(model.generate(&settings).unwrap().notes[0].contains("trailing"));
    let picture = model.generate(&settings.spacing(Spacing::Trailing)).unwrap();
    assert_within_a_level(&picture.pixels, &read_png(&reference("stable-diffusion/trailing.png")).1);
    assert!(picture.notes.is_empty());
}
