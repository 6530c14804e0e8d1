//! Listings as their authors published them. They are not ours to distribute, so only
//! `tests/published/run` runs these tests, which read them from `DIFFC_LISTINGS` and fail without it.

#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/support.rs"]
mod support;

use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::Sandbox;

/// A sandbox that holds the file as `listing`, and with other line ends as `crlf` and `cr`.
fn holding(name: &str) -> Sandbox {
    let Some(folder) = std::env::var_os("DIFFC_LISTINGS") else {
        panic!("set DIFFC_LISTINGS to a folder with {name}");
    };
    let path = Path::new(&folder).join(name);
    let text = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"));
    let sandbox = Sandbox::new();
    sandbox.write("crlf", text.replace('\n', "\r\n"));
    sandbox.write("cr", text.replace('\n', "\r"));
    sandbox.write("listing", text);
    sandbox
}

fn total(summary: &Value, key: &str) -> usize {
    summary["stages"].as_array().unwrap().iter().map(|stage| stage[key].as_u64().unwrap() as usize).sum()
}

#[test]
fn three_models_are_counted_and_compile_at_their_own_size() {
    for (name, class, size, tensors, parameters) in [
        ("ddpm-256.tf-variables.txt", "UNet2DModel", "256x256", 450, 113_673_219),
        ("flux1-autoencoder.metadata.txt", "AutoencoderKL", "1024x1024", 244, 83_819_683),
        ("flux2-vae-encoder.pack-manifest.txt", "AutoencoderKLFlux2", "1024x1024", 110, 34_426_112),
    ] {
        let sandbox = holding(name);
        let summary = sandbox.inspect("listing");
        assert_eq!(
            (total(&summary, "tensors"), total(&summary, "parameters")),
            (tensors, parameters),
            "{name}"
        );
        assert_eq!(
            [&summary["architecture"], &summary["stages"][0]["sizes"], &summary["unused"]],
            [&json!(class), &json!([size]), &json!([])]
        );
        assert_eq!(summary, sandbox.inspect("crlf"));
        assert_eq!(summary, sandbox.inspect("cr"));
        sandbox.ok("compile listing -o out");
    }
}

#[test]
fn every_tensor_of_the_other_listings_is_read() {
    for (name, tensors) in [("sd2.safetensors-header.txt", 1242), ("sdxl-text-encoders-f16.head.mlir", 713)] {
        let sandbox = holding(name);
        let summary = sandbox.inspect("listing");
        assert_eq!(
            total(&summary, "tensors") + summary["unused"].as_array().unwrap().len(),
            tensors,
            "{name}"
        );
        assert_eq!(summary, sandbox.inspect("crlf"));
        assert_eq!(summary, sandbox.inspect("cr"));
    }
}

#[test]
fn the_int8_listing_is_completed_wherever_it_is_cut_or_refused() {
    let sandbox = holding("sdxl-unet-int8.mlir.txt");
    let summary = sandbox.inspect("listing");
    assert_eq!((total(&summary, "tensors"), total(&summary, "inferred")), (5965, 1134));
    assert_eq!(summary, sandbox.inspect("crlf"));
    assert_eq!(summary, sandbox.inspect("cr"));
    sandbox.ok("compile listing -o out");

    let text = std::fs::read_to_string(sandbox.path("listing")).unwrap();
    let middle_ends = text.find("mid_block.resnets.1.norm1.bias").unwrap();
    for cut in (20_000..text.len()).step_by(37_001) {
        sandbox.write("cut", &text[..cut]);
        if cut < middle_ends {
            sandbox.refuses("inspect cut", &["stops after", "unknown"]);
        } else {
            assert_eq!(sandbox.inspect("cut")["stages"][0]["parameters"], summary["stages"][0]["parameters"]);
        }
    }
}

#[test]
fn convert_lays_the_flux2_encoder_out_as_its_manifest_does() {
    let sandbox = holding("flux2-vae-encoder.pack-manifest.txt");
    let published: Value =
        serde_json::from_str(&std::fs::read_to_string(sandbox.path("listing")).unwrap().replace('|', ""))
            .unwrap();
    let zeros = vec![0; 16 << 20];
    let views = published["tensors"].as_object().unwrap().iter().map(|(name, tensor)| {
        let dtype: Dtype =
            serde_json::from_value(tensor["dtype"].as_str().unwrap().to_uppercase().into()).unwrap();
        let bytes = &zeros[..tensor["data"]["bytes"].as_u64().unwrap() as usize];
        (
            name,
            TensorView::new(dtype, serde_json::from_value(tensor["shape"].clone()).unwrap(), bytes).unwrap(),
        )
    });
    sandbox.write("values", safetensors::serialize(views, None).unwrap());
    sandbox.ok("convert values --to trellis-webgpu-pack -o pack");

    let written = sandbox.json("pack/manifest.json");
    assert_eq!(written["tensors"], published["tensors"]);
    let sizes = |manifest: &Value| {
        manifest["shards"].as_array().unwrap().iter().map(|shard| shard["bytes"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(sizes(&written), sizes(&published));
}
