//! Prompts, guidance and edits.

use super::{decibels, sandbox, seeded, without_tokenizer};

fn assert_paints_every_job(family: &str) {
    let sandbox = sandbox(family);
    sandbox.ok(&format!("compile {} --precision f32 --target native -o out", seeded(family)));
    for job in ["text", "plain", "image", "mask"] {
        let decibels = decibels(&sandbox, "out", job, &format!("{family}-{job}"));
        assert!(decibels > 45.0, "{job}: {decibels} dB");
    }
}

#[test]
fn flux1() {
    assert_paints_every_job("flux1");
}

#[test]
fn z_image() {
    assert_paints_every_job("z_image");
}

#[test]
fn sd3() {
    assert_paints_every_job("sd3");
}

#[test]
fn sd3_without_t5_paints_another_picture() {
    let sandbox = sandbox("sd3");
    sandbox.edit_json("model.json", |model| drop(model.as_object_mut().unwrap().remove("text_encoder_3")));
    let model = format!("{} --precision f32", without_tokenizer());
    assert!(decibels(&sandbox, &model, "text", "sd3-without-t5") > 45.0);
    assert!(decibels(&sandbox, &model, "text", "sd3-text") < 45.0);
}
