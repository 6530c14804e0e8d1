//! Prompts, guidance, references and precisions.

use diffc_runtime::{Model, Settings};
use serde_json::json;

use super::{against, assert_paints, paint, sandbox, seeded};
use crate::support::{assert_within_a_level, read_png, reference};

#[test]
fn the_distilled_model_paints_diffusers_picture() {
    let sandbox = sandbox();
    for job in ["distilled", "accents", "reference"] {
        assert_paints(&sandbox, &seeded(), job, job);
    }
    // The record has the reference's name, so the picture can be painted again.
    sandbox.ok(&format!("generate {} --like out.png -o again.png", seeded()));
    assert_eq!(read_png(&sandbox.path("again.png")).1, read_png(&sandbox.path("out.png")).1);

    let notes = paint(&sandbox, &format!("{} --guidance 4", seeded()), "distilled");
    assert!(notes.contains("guidance") && against(&sandbox, "distilled") > 45.0, "{notes}");
}

#[test]
fn the_base_model_is_guided_with_and_without_references() {
    let sandbox = sandbox();
    sandbox.edit_json("model.json", |model| model["pipeline"]["is_distilled"] = json!(false));
    for job in ["base", "references"] {
        assert_paints(&sandbox, &seeded(), job, job);
    }
}

#[test]
fn another_prompt_fails_the_comparison() {
    let sandbox = sandbox();
    sandbox.ok(&format!("generate {} --prompt a␣blue␣kite --size 24x16 -o out.png", seeded()));
    assert!(against(&sandbox, "distilled") < 45.0);
}

/// Among 512 tokens of text, a small picture hides a slight fault in its own positions. A stage's numbers do not.
#[test]
fn each_network_gives_its_librarys_numbers_but_not_with_a_planted_fault() {
    for (stage, key, fault) in
        [("text_encoder", "output_layers", json!([9, 18, 26])), ("transformer", "rope_theta", json!(1000))]
    {
        let sandbox = sandbox();
        let error = || {
            let flags = format!("--stage {stage} --size 24x16 --max-tokens 24 --target native");
            sandbox.ok(&format!("compile {} {flags} -o out", seeded()));
            sandbox.stage_error("out", stage, &format!("klein/{stage}"))
        };
        assert!(error() < 1e-4, "{stage}");
        sandbox.edit_json("model.json", |model| model[stage][key] = fault);
        assert!(error() > 1e-4, "{stage}");
    }
}

#[test]
fn an_artifact_with_spare_room_for_references_paints_the_same_from_rust() {
    let sandbox = sandbox();
    let sizes = "--size 24x16 --size 72x64 --size 80x64";
    sandbox.ok(&format!("compile {} {sizes} --max-references 1 --target native -o out", seeded()));
    assert_paints(&sandbox, "out", "distilled", "distilled");

    let (info, pixels) = read_png(&reference("klein/wide.png"));
    let settings =
        Settings::default().prompt("a red kite").steps(2).reference(info.width, info.height, pixels);
    let mut model = Model::load(sandbox.path("out")).unwrap();
    let picture = model.generate(&settings).unwrap();
    assert_within_a_level(&picture.pixels, &read_png(&reference("klein/reference.png")).1);

    let twice = settings.reference(72, 64, vec![0; 72 * 64 * 3]);
    assert!(model.generate(&twice).unwrap_err().to_string().contains("takes 1 reference pictures, not 2"));
}

#[test]
fn the_gpu_schedules_and_narrower_weights() {
    let mut sandbox = sandbox();
    sandbox.set("DIFFC_VARIANT", "hardware");
    // Rounding leaves about 6 dB for each bit of a weight, and the small model has no redundancy to absorb it.
    for (precision, least) in [("f16", 45.0), ("int4", 15.0)] {
        paint(&sandbox, &format!("{} --target portable", seeded().replace("f32", precision)), "distilled");
        let decibels = against(&sandbox, "distilled");
        assert!(decibels > least, "{precision}: {decibels} dB");
    }
}
