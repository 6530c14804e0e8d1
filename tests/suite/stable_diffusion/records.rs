//! The files that `generate` writes, the settings that are stored in them, and painting from those again.

use std::fs;

use diffc_runtime::internal::hex;
use image::ImageFormat;
use safetensors::Dtype;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::files::single_file;
use super::{sandbox, seeded};
use crate::support::{Sandbox, encode, reference};

fn pixels(sandbox: &Sandbox, name: &str) -> Vec<u8> {
    image::load_from_memory(&fs::read(sandbox.path(name)).unwrap()).unwrap().into_bytes()
}

fn settings(sandbox: &Sandbox, picture: &str) -> Value {
    sandbox.inspect(picture)["settings"].clone()
}

#[test]
fn the_extension_chooses_the_format_and_each_holds_the_settings() {
    let sandbox = Sandbox::with_tiny_artifact();
    for (name, format) in [
        ("a.png", ImageFormat::Png),
        ("a.JPG", ImageFormat::Jpeg),
        ("a.webp", ImageFormat::WebP),
        ("a.gif", ImageFormat::Png),
        ("a.v2", ImageFormat::Png),
    ] {
        let notes =
            sandbox.ok(&format!("generate tiny --steps 2 --spacing trailing --seed 9 -o {name}")).stderr;
        assert_eq!(image::guess_format(&fs::read(sandbox.path(name)).unwrap()).unwrap(), format);
        assert_eq!(notes.contains("written as a PNG"), name == "a.gif", "{notes}");
        assert!(notes.lines().last().unwrap().starts_with("painted 1 picture in "), "{notes}");
        sandbox.ok(&format!("generate tiny --like {name} -o again.png"));
        assert_eq!(pixels(&sandbox, "again.png"), pixels(&sandbox, "a.png"), "{name}");
    }
    assert_eq!(pixels(&sandbox, "a.webp"), pixels(&sandbox, "a.png"));
}

#[test]
fn a_picture_paints_itself_again_from_its_files_and_their_hashes() {
    let sandbox = sandbox("sd1");
    sandbox.write("models/model.safetensors", encode(&single_file("sd1"), Dtype::F32));
    let stored = |name: &str| fs::read(reference(&format!("stable-diffusion/{name}"))).unwrap();
    sandbox.write("loras/a, \"b\".safetensors", stored("lokr-whole.safetensors"));
    sandbox.write("Wispy.pt", stored("Wispy.pt"));
    fs::create_dir(sandbox.path("out")).unwrap();
    let lora = sandbox.path("loras/a,␣\"b\".safetensors");
    sandbox.ok(&format!(
        "generate models/model.safetensors -o out/first.png --prompt (wispy:1.3)\nNegative␣prompt:␣é --negative dull \
         --prompt-syntax a1111 --sampler unipc --sigmas karras --spacing linspace --steps 3 --guidance 2.3 --seed 5 \
         --size 16x16 --image real-ddpm-ddim.png --mask mask.png --strength 0.7 --precision f32 --lora {}:0.6 \
         --embedding Wispy.pt --clip-skip 2 --prediction v",
        lora.display()
    ));
    let recorded = settings(&sandbox, "out/first.png");
    let hash = |name: &str| hex(&Sha256::digest(fs::read(sandbox.path(name)).unwrap()))[..10].to_owned();
    assert_eq!(recorded["Model hash"], hash("models/model.safetensors"));
    assert_eq!(recorded["LoRA 1 hash"], hash("loras/a, \"b\".safetensors"));
    assert_eq!(recorded["LoRA 1"], "../loras/a, \"b\".safetensors");

    let again = "generate models/model.safetensors --like out/first.png -o out/again.png";
    sandbox.ok(again);
    assert_eq!(
        fs::read(sandbox.path("out/again.png")).unwrap(),
        fs::read(sandbox.path("out/first.png")).unwrap()
    );
    sandbox.ok(&format!("{again} --seed 6"));
    assert_ne!(pixels(&sandbox, "out/again.png"), pixels(&sandbox, "out/first.png"));
    assert_eq!(settings(&sandbox, "out/again.png")["Sampler"], "unipc");

    sandbox.write("loras/a, \"b\".safetensors", stored("lokr-tucker.safetensors"));
    sandbox.refuses(again, &["another hash", "--lora"]);
    fs::remove_dir_all(sandbox.path("loras")).unwrap();
    sandbox.refuses(again, &["was painted with", "--lora"]);
    sandbox.refuses("generate model.json --like mask.png -o b.png", &["mask.png", "no settings"]);
    sandbox.refuses("inspect mask.png", &["no settings"]);
}

#[test]
fn each_line_of_a_file_is_a_prompt_and_a_random_seed_is_told() {
    let sandbox = sandbox("sd1");
    sandbox.ok(&format!("compile {} --steps 2 --target native -o site", seeded()));
    sandbox.write("prompts.txt", "\u{feff}a red kite\r\n\r\n  \r\nun café\r\n");
    let output = sandbox.ok("generate site --prompts prompts.txt --count 2 --seed random -o out.png");
    assert_eq!(output.stdout, "out-0.png\nout-1.png\nout-2.png\nout-3.png\n");
    let seed: u64 =
        output.stderr.lines().find_map(|line| line.strip_prefix("seed: ")).unwrap().parse().unwrap();
    for (index, prompt) in [(1, "a␣red␣kite"), (2, "un␣café")] {
        sandbox.ok(&format!("generate site --prompt {prompt} --seed {} -o one.png", seed + index));
        assert_eq!(pixels(&sandbox, "one.png"), pixels(&sandbox, &format!("out-{index}.png")));
    }

    let generate = "generate site --prompts prompts.txt -o other.png";
    for (contents, phrase) in [(&b"\n"[..], "no prompts"), (b"caf\xe9", "UTF-8")] {
        sandbox.write("prompts.txt", contents);
        sandbox.refuses(generate, &[phrase]);
    }
    sandbox.write("prompts.txt", format!("a\n{}", "a ".repeat(300)));
    sandbox.refuses(generate, &["prompt 2 of", "300 tokens"]);
}

#[test]
fn an_edit_keeps_its_photographs_shape_at_about_the_models_area() {
    let sandbox = super::sandbox_with_few_layers();
    sandbox.edit_json("model.json", |model| model["unet"]["sample_size"] = 12.into());
    image::RgbImage::new(90, 40).save(sandbox.path("wide.png")).unwrap();
    sandbox.ok(&format!("generate {} --image wide.png --steps 2 -o out.png", seeded()));
    assert_eq!(image::image_dimensions(sandbox.path("out.png")).unwrap(), (18, 8));
}
