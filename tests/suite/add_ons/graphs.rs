//! Graphs in the text form, as a model from a picture to a picture and in a network's place.

use diffc_ir::{SeededWeights, Weights};
use safetensors::Dtype;

use super::{JOB, assert_paints, sandbox};
use crate::stable_diffusion::seeded;
use crate::support::{Tensors, dumped_graphs, encode, read_png, seed};

#[test]
fn a_graph_takes_a_picture_of_any_size() {
    let sandbox = sandbox();
    sandbox.write(
        "double.ir",
        "diffc-ir 1\nstage double {\n%x = input \"x\" : f32[1,3,8,8]\n%y = upsample(%x) factors=[1,1,2,2]\noutput \"y\" = %y\n}\n",
    );
    sandbox.ok("generate double.ir --image pose.png -o out.png");
    let ((info, doubled), (_, pixels)) =
        (read_png(&sandbox.path("out.png")), read_png(&sandbox.path("pose.png")));
    assert_eq!(info.size(), (42, 22));
    for (place, pixel) in doubled.chunks(3).enumerate() {
        assert_eq!(pixel, &pixels[3 * (place / 42 / 2 * 21 + place % 42 / 2)..][..3]);
    }
}

#[test]
fn a_dumped_unet_takes_its_own_place() {
    let sandbox = sandbox();
    sandbox.ok("compile model.json --size 16x16 --stage unet --target native --dump-ir ir -o dumped");
    let graphs = dumped_graphs(&sandbox, "source");
    let graph = graphs.iter().find(|graph| graph.shape(graph.inputs().next().unwrap().1)[0] == 1).unwrap();
    let text = diffc_ir::print([graph]);
    sandbox.write("unet.ir", &text);
    // Guidance runs the graph twice, since it has a batch of one.
    assert_paints(&sandbox, &format!("{} --unet unet.ir {JOB}", seeded()), "plain");
    sandbox.refuses(
        &format!("compile {} --unet unet.ir --size 32x32 -o no", seeded()),
        &["\"sample\"", "--size"],
    );

    // A graph alone reads its part of a pipeline's folder.
    let tensor = |(name, shape): (&str, &[usize])| {
        let data = SeededWeights(seed()).read(name, shape).unwrap();
        (name.to_owned(), diffc_ir::Tensor { shape: shape.into(), data })
    };
    let tensors: Tensors = graph.source_tensors().map(tensor).collect();
    sandbox.write("sd/unet/diffusion_pytorch_model.safetensors", encode(&tensors, Dtype::F32));
    sandbox.write("sd/unet/config.json", sandbox.json("model.json")["unet"].to_string());
    sandbox.write(
        "sd/model_index.json",
        r#"{"_class_name": "StableDiffusionPipeline", "unet": ["diffusers", "UNet2DConditionModel"]}"#,
    );
    sandbox.ok("compile unet.ir --weights sd --target native -o alone");
    assert!(sandbox.json("alone/unet/manifest.json")["shards"][0]["sha256"].is_string());
}
