//! What an application can tell from a compile that fails.

use diffc::{Error, Failure, Options, Size};
use safetensors::Dtype;
use serde_json::json;

use crate::stable_diffusion::files::write_folder;
use crate::support::{Sandbox, encode, in_repository, unet_config, weights};

fn failure(sandbox: &Sandbox, model: &str, options: &Options) -> Failure {
    let failure = diffc::compile_with_details(sandbox.path(model), sandbox.path("out"), options).unwrap_err();
    assert!(!failure.to_string().contains("--"), "{failure}");
    failure
}

#[test]
fn a_failure_names_its_tensor_and_its_setting() {
    let sandbox = Sandbox::new();
    let mut config = unet_config("one-level");
    sandbox.write("config.json", config.to_string());
    let mut tensors = weights("one-level");

    tensors.get_mut("conv_in.weight").unwrap().data[0] = f32::NAN;
    sandbox.write("model", encode(&tensors, Dtype::F32));
    assert_eq!(failure(&sandbox, "model", &Options::default()).tensor.as_deref(), Some("conv_in.weight"));

    tensors.remove("conv_out.bias");
    sandbox.write("model", encode(&tensors, Dtype::F32));
    let missing = failure(&sandbox, "model", &Options::default());
    assert!(matches!(missing.error, Error::Weights(_)));
    assert_eq!((missing.tensor.as_deref(), missing.part.as_deref()), (Some("conv_out.bias"), Some("unet")));

    for (key, value, limit) in [("layers_per_block", json!(999), Some(256)), ("act_fn", json!("mish"), None)]
    {
        config[key] = value;
        sandbox.write("config.json", config.to_string());
        let refused = failure(&sandbox, "model", &Options::default());
        assert_eq!((refused.setting.as_deref(), refused.limit), (Some(key), limit));
    }
}

#[test]
fn a_failure_names_its_part_and_its_limit() {
    let sandbox = crate::stable_diffusion::sandbox("sd1");
    write_folder(&sandbox, "sd1", "sd1");
    let mut options = Options::default();
    options.vae = Some(in_repository("examples/flux1-autoencoder.json"));
    assert_eq!(failure(&sandbox, "sd1", &options).part.as_deref(), Some("vae"));

    sandbox.write("sd2.json", std::fs::read(in_repository("examples/sd2.json")).unwrap());
    let mut options = Options::default();
    options.sizes = vec![Size { width: 2560, height: 2560 }];
    let large = failure(&sandbox, "sd2.json", &options);
    assert!(matches!(large.error, Error::TooLarge(_)));
    assert_eq!(
        (large.setting.as_deref(), large.part.as_deref(), large.limit),
        (Some("size"), Some("unet"), Some(1 << 38))
    );
}

#[test]
fn an_artifact_names_no_flag_and_the_command_line_does() {
    let sandbox = Sandbox::new();
    for part in ["unet", "text_encoder"] {
        let mut model: serde_json::Value = serde_json::from_slice(
            &std::fs::read(crate::support::reference("stable-diffusion/cases.json")).unwrap(),
        )
        .unwrap();
        let config = model["models"]["sd1"][part].take();
        sandbox.write(
            "model.json",
            json!({ "format": "diffc-description", "version": 1, part: config }).to_string(),
        );
        assert!(sandbox.ok("compile model.json -o out").stderr.contains("supply one with --"));
        assert!(!sandbox.json("out/artifact.json").to_string().contains("--"));
    }
}
