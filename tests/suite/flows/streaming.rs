//! A transformer that is larger than the budget of memory.

use std::collections::BTreeMap;

use diffc_ir::{SeededWeights, Tensor, Weights};
use diffc_runtime::{Files, Model, Settings};
use safetensors::Dtype;
use serde_json::json;

use super::{sandbox, seeded};
use crate::support::{Sandbox, Tensors, encode, read_png};

const MIB: u64 = 1 << 20;

/// A sandbox with the artifact `out`, and the bytes of its transformer's weights.
fn wide_model() -> (Sandbox, u64) {
    let sandbox = sandbox("z_image");
    sandbox.edit_json("model.json", |model| {
        for (key, value) in [("dim", 256), ("n_heads", 16), ("n_layers", 5)] {
            model["transformer"][key] = json!(value);
        }
    });
    let mut lora = Tensors::new();
    for layer in 0..5 {
        for (side, shape) in [("A", vec![2, 256]), ("B", vec![256, 2])] {
            let name = format!("transformer.layers.{layer}.attention.to_v.lora_{side}.weight");
            let data = SeededWeights(1).read(&name, &shape).unwrap();
            lora.insert(name, Tensor { shape, data });
        }
    }
    sandbox.write("lora", encode(&lora, Dtype::F32));
    let flags = "--adapter a=lora --precision f32 --target native --shard-size 2";
    sandbox.ok(&format!("compile {} {flags} -o out", seeded("z_image")));
    let bytes = sandbox.inspect("out")["stages"][1]["weight_bytes"].as_u64().unwrap();
    assert!(bytes > 20 * MIB);
    (sandbox, bytes)
}

#[test]
fn a_third_of_the_weights_paints_the_same_picture() {
    let (sandbox, weight_bytes) = wide_model();
    let generate = "generate out --prompt kite --steps 2";
    sandbox.ok(&format!("{generate} -o whole.png"));
    let (_, whole) = read_png(&sandbox.path("whole.png"));
    sandbox.ok(&format!("{generate} --max-memory {} -o third.png", weight_bytes / 3 / MIB));
    assert_eq!(read_png(&sandbox.path("third.png")).1, whole);

    // An app's files cannot be read by ranges. The least budget has one slot, and keeps no weight.
    let variants = sandbox.json("out/artifact.json")["stages"][1]["sizes"][0]["variants"].clone();
    let least =
        variants.as_array().unwrap().iter().filter_map(|own| own["streamed_memory"].as_u64()).min().unwrap();
    let files: BTreeMap<String, Vec<u8>> =
        sandbox.tree("out").into_iter().map(|(path, bytes)| (path.to_str().unwrap().into(), bytes)).collect();
    let settings = Settings::default().prompt("kite").steps(2);
    let mut model = Model::from_files(Files::in_memory(files)).unwrap();
    model.limit_memory(least - 1);
    assert!(model.generate(&settings).unwrap_err().to_string().contains("even with its weights streamed"));
    model.limit_memory(least);
    assert_eq!(model.generate(&settings).unwrap().pixels, whole);

    // Weights that are streamed get their adapters at every step.
    let adapted = settings.clone().adapter("a", 4.0);
    let streamed = model.generate(&adapted).unwrap().pixels;
    assert_ne!(streamed, whole);
    assert_eq!(Model::load(sandbox.path("out")).unwrap().generate(&adapted).unwrap().pixels, streamed);

    // No shard goes unchecked, whether its weights are kept or streamed.
    let manifest = sandbox.json("out/transformer/manifest.json");
    for shard in manifest["shards"].as_array().unwrap().iter().step_by(5) {
        let file = format!("out/transformer/{}", shard["file"].as_str().unwrap());
        let mut bytes = std::fs::read(sandbox.path(&file)).unwrap();
        bytes[9] ^= 1;
        sandbox.write(&file, &bytes);
        sandbox
            .refuses(&format!("{generate} --max-memory {} -o no.png", weight_bytes / 3 / MIB), &["SHA-256"]);
        bytes[9] ^= 1;
        sandbox.write(&file, &bytes);
    }
}
