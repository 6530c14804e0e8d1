//! A size past a limit is refused before any pass runs, so `--dump-ir` writes nothing.

use crate::support::Sandbox;

#[track_caller]
fn refuses_at_once(example: &str, side: u32, limit: &str) {
    let sandbox = Sandbox::new();
    sandbox.write("model", example);
    let compile = format!("compile model --size {side}x{side} --target portable --dump-ir ir -o out");
    sandbox.refuses(&compile, &["too large", limit, "Use a smaller --size"]);
}

#[test]
fn an_activation_of_too_many_elements() {
    let autoencoder = include_str!("../../examples/sd-autoencoder.json");
    refuses_at_once(autoencoder, 4096, "more than 4294967295 elements");

    let sandbox = Sandbox::new();
    sandbox.write("model", autoencoder);
    let mut options = diffc::Options::default();
    options.sizes = vec![diffc::Size { width: 4096, height: 4096 }];
    let result = diffc::compile(sandbox.path("model"), sandbox.path("out"), &options);
    assert!(matches!(result, Err(diffc::Error::TooLarge(_))));
}

#[test]
fn a_sample_too_large_for_the_samplers_history() {
    // Five samples of 3 · 1496² floats are the first to pass 128 MiB.
    let denoiser = |side: u32| {
        include_str!("../../examples/tiny-denoiser.ir").replace("[1,3,4,6]", &format!("[1,3,{side},{side}]"))
    };
    refuses_at_once(&denoiser(1496), 1496, "5 samples that samplers keep take 134280960 bytes");

    let sandbox = Sandbox::new();
    sandbox.write("largest", denoiser(1495));
    sandbox.ok("compile largest --target portable -o out");
    // A stage that does not paint keeps no samples.
    sandbox.write("other", denoiser(1496).replace("stage unet", "stage other"));
    sandbox.ok("compile other --target portable -o out");
}
