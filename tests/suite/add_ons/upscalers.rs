//! Upscalers, whose tiles are held to PyTorch's picture of the whole.

use diffc_ir::Tensor;
use diffc_runtime::{Model, Settings};
use safetensors::Dtype;

use super::{assert_paints, sandbox};
use crate::spellings::behind;
use crate::stable_diffusion::seeded;
use crate::support::{assert_within_a_level, encode, read_png, stage_weights};

#[test]
fn a_file_with_moving_averages_paints_with_those() {
    let sandbox = sandbox();
    sandbox.write("model.json", sandbox.json("compact.json").to_string());
    let averages = stage_weights(&sandbox, "--size 16x12").remove("upscaler").unwrap();
    let mut file = behind("params_ema.", &averages);
    let stale =
        |(name, own): (&String, &Tensor)| (format!("params.{name}"), Tensor::from_fn(&own.shape, |_| 0.1));
    file.extend(averages.iter().map(stale));
    sandbox.write("both", encode(&file, Dtype::F32));
    assert_paints(&sandbox, "both --precision f32 --size 16x12 --image strip.png", "compact");
}

#[test]
fn tiles_that_overlap_or_overhang_show_no_seam() {
    let sandbox = sandbox();
    // The strip is wider than either tile, and lower. Its odd sides are mirrored for the first network.
    let model = |name: &str| seeded().replace("model.json", &format!("{name}.json"));
    assert_paints(&sandbox, &format!("{} --size 120x12 --image strip.png", model("dense")), "dense");
    sandbox.ok(&format!("compile {} --size 16x12 --target native -o out", model("compact")));
    assert_paints(&sandbox, "out --image strip.png", "compact");

    let mut model = Model::load(sandbox.path("out")).unwrap();
    let strip = Settings::default().image(read_png(&sandbox.path("strip.png")).1);
    let picture = model.generate(&strip.clone().size(131, 9)).unwrap();
    assert_within_a_level(&picture.pixels, &read_png(&sandbox.path("compact.png")).1);
    let memory = model.memory_in_use();
    model.generate(&Settings::default().image(vec![7; 3 * 60 * 50]).size(60, 50)).unwrap();
    assert_eq!(model.memory_in_use(), memory);
    assert!(model.generate(&strip.size(6000, 9)).unwrap_err().to_string().contains("16384"));

    sandbox.refuses("generate out -o no.png", &["--image"]);
    sandbox.refuses("generate out --image strip.png --prompt cat -o no.png", &["no prompt"]);
}
