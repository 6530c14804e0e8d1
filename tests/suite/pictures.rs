//! `generate`: samplers against pictures stored from `DDPMPipeline`, its files, and its cache.

use serde_json::json;

use crate::support::{Sandbox, cases, description, psnr, read_png, reference, seed};

fn generate(sandbox: &Sandbox, sampler: &str, noise_seed: u32) {
    let (weights, steps) = (seed(), &cases()["steps"]);
    sandbox.ok(&format!(
        "generate model.json --random-weights {weights} --precision f32 --sampler {sampler} --steps {steps} --seed {noise_seed} -o out.png"
    ));
}

#[test]
fn both_samplers_follow_every_scheduler_setting() {
    let sandbox = Sandbox::new();
    for (name, scheduler) in cases()["schedulers"].as_object().unwrap() {
        sandbox.write("model.json", description("one-level", scheduler));
        for sampler in ["ddpm", "ddim"] {
            let expected = reference(&format!("{name}-{sampler}.png"));
            generate(&sandbox, sampler, 3);
            let decibels = psnr(&sandbox.path("out.png"), &expected);
            assert!(decibels > 45.0, "{name} with {sampler}: {decibels} dB");
            generate(&sandbox, sampler, 4);
            assert!(
                psnr(&sandbox.path("out.png"), &expected) < 30.0,
                "{name} with {sampler} ignores the seed"
            );
        }
    }
}

#[test]
fn a_grey_model_paints_a_grey_picture_of_its_own_shape() {
    let sandbox = Sandbox::new();
    sandbox.write("model.json", description("ddpm-settings-grey", &json!({})));
    generate(&sandbox, "ddpm", 3);
    assert!(psnr(&sandbox.path("out.png"), &reference("grey.png")) > 45.0);
}

#[test]
fn the_prediction_flag_overrides_the_config() {
    let (sandbox, mut scheduler) = (Sandbox::new(), cases()["schedulers"]["zero-snr-trailing-v"].clone());
    scheduler["prediction_type"] = "epsilon".into();
    sandbox.write("model.json", description("one-level", &scheduler));
    generate(&sandbox, "ddim --prediction v", 3);
    assert!(psnr(&sandbox.path("out.png"), &reference("zero-snr-trailing-v-ddim.png")) > 45.0);
}

#[test]
fn each_of_several_pictures_has_the_next_seed_and_records_it() {
    let sandbox = Sandbox::with_tiny_artifact();
    let output = sandbox.ok("generate tiny --seed 5 --count 2 --sampler DDPM --steps 3 -o é␣.png");
    assert_eq!(output.stdout, "é -0.png\né -1.png\n");
    assert!(output.stderr.starts_with("adapter: "), "{}", output.stderr);
    sandbox.ok("generate tiny --seed 6 --sampler ddpm --steps 3 -o alone.png");

    let [first, second, alone] =
        ["é -0.png", "é -1.png", "alone.png"].map(|name| read_png(&sandbox.path(name)));
    assert_ne!(first.1, second.1);
    assert_eq!(second.1, alone.1);
    let settings = &second.0.utf8_text[0];
    assert_eq!(settings.keyword, "parameters");
    let text = settings.get_text().unwrap();
    assert!(
        text.starts_with("Steps: 3, Sampler: ddpm, Seed: 6, Size: 6x4, Precision: f16, Artifact hash: "),
        "{text}"
    );
}

#[test]
fn the_cache_goes_by_content_and_options() {
    let sandbox = Sandbox::with_tiny_artifact();
    let compiles = |arguments: &str| {
        sandbox.ok(&format!("generate {arguments} --steps 2 -o out.png")).stderr.contains("compiling")
    };
    let weights = |value: f32| {
        let graph = diffc_ir::parse(include_str!("../../examples/tiny-denoiser.ir")).unwrap().remove(0);
        let tensor =
            |(name, shape): (&str, _)| (name.to_owned(), diffc_ir::Tensor::from_fn(shape, |_| value));
        crate::support::encode(&graph.source_tensors().map(tensor).collect(), safetensors::Dtype::F32)
    };
    sandbox.write("a.safetensors", weights(0.5));
    sandbox.write("b.safetensors", weights(0.5));
    assert!(compiles("tiny.ir --weights a.safetensors"));
    assert!(!compiles("tiny.ir --weights b.safetensors --seed 1"));
    assert!(compiles("tiny.ir --weights a.safetensors --precision f32"));
    sandbox.write("a.safetensors", weights(0.25));
    assert!(compiles("tiny.ir --weights a.safetensors"));

    let picture = read_png(&sandbox.path("out.png")).1;
    for shard in sandbox.tree("cache").keys().filter(|path| path.extension().is_some_and(|end| end == "bin"))
    {
        std::fs::write(sandbox.path("cache").join(shard), "damaged").unwrap();
    }
    assert!(compiles("tiny.ir --weights a.safetensors"));
    assert_eq!(read_png(&sandbox.path("out.png")).1, picture);
}
