//! Graphs in the text form, as a model from a picture to a picture and in a network's place.

use diffc_ir::{SeededWeights, Weights};
use safetensors::Dtype;

use super::{JOB, assert_paints, sandbox};
use crate::stable_diffusion::files::write_folder;
use crate::stable_diffusion::seeded;
use crate::support::{
    Sandbox, Tensors, assert_within_a_level, dumped_graphs, encode, read_png, seed, stage_weights,
};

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

/// Paints the stored strip, which is 131×9, in tiles of 32×16. Gives the pixels and what the command said.
fn paint_strip(sandbox: &Sandbox, body: &str) -> (Vec<u8>, String) {
    let graph = format!(
        "diffc-ir 1\nstage net {{\n%x = input \"x\" : f32[1,3,16,32]\n{body}\noutput \"y\" = %y\n}}\n"
    );
    sandbox.write("net.ir", graph);
    let notes = sandbox.ok("generate net.ir --precision f32 --image strip.png -o out.png").stderr;
    (read_png(&sandbox.path("out.png")).1, notes)
}

#[test]
fn tiles_follow_pads_and_slices_and_say_where_they_cannot() {
    let sandbox = sandbox();
    let strip = read_png(&sandbox.path("strip.png")).1;
    let level = |x: isize, y: isize, channel: isize| {
        let is_inside = (0..131).contains(&x) && (0..9).contains(&y);
        is_inside.then(|| f32::from(strip[(3 * (131 * y + x) + channel) as usize]))
    };
    let picture = |pixel: &dyn Fn(isize, isize, isize) -> f32| {
        Vec::from_iter((0..3 * 131 * 9).map(|at| pixel(at / 3 % 131, at / 3 / 131, at % 3).round() as u8))
    };

    let shift = "%p = pad(%x) before=[0,0,0,2] after=[0,0,0,0]\n%y = slice(%p) axis=3 start=0 len=32";
    let shifted = picture(&|x, y, channel| level(x - 2, y, channel).unwrap_or(0.0));
    assert_within_a_level(&paint_strip(&sandbox, shift).0, &shifted);

    let blur = "%h = add(%x, fill(0.2,[1,1,1,1]))\n%p = pad(%h) before=[0,0,1,1] after=[0,0,1,1]\n\
                %y = conv2d(%p, fill(0.03125,[3,3,3,3]))";
    let blurred = picture(&|x, y, _| {
        let taps = (0..27).filter_map(|tap| level(x + tap % 3 - 1, y + tap / 3 % 3 - 1, tap / 9));
        taps.map(|level| (level + 51.0) / 32.0).sum()
    });
    assert_within_a_level(&paint_strip(&sandbox, blur).0, &blurred);

    let across_channels = "%t = transpose(%x) perm=[0,2,3,1]\n%m = linear(%t, fill(0.25,[3,3]))\n\
                           %y = transpose(%m) perm=[0,3,1,2]";
    assert!(!paint_strip(&sandbox, across_channels).1.contains("sees the whole"));
    let across_pixels = "%f = reshape(%x) shape=[1,3,512]\n%m = linear(%f, fill(0.001,[1,512]))\n\
                         %g = reshape(%m) shape=[1,3,1,1]\n%y = mul(%x, %g)";
    assert!(paint_strip(&sandbox, across_pixels).1.contains("sees the whole"));
}

#[test]
fn a_graph_in_a_pipeline_takes_weights_of_its_own() {
    let sandbox = sandbox();
    write_folder(&sandbox, "sd", "sd1");
    let weights = stage_weights(&sandbox, "--size 16x16");
    let graphs = dumped_graphs(&sandbox, "source");
    for stage in ["vae_decoder", "text_encoder"] {
        // Under these names, neither the model's own tensors nor its config could serve the graph.
        let text = diffc_ir::print(graphs.iter().find(|graph| graph.stage() == stage));
        sandbox.write(&format!("{stage}.ir"), text.replace("@\"", "@\"own."));
        sandbox.write(stage, encode(&crate::spellings::behind("own.", &weights[stage]), Dtype::F32));
    }
    let decoder = "sd --precision f32 --vae vae_decoder.ir --weights vae_decoder";
    assert_paints(&sandbox, &format!("{decoder} {JOB}"), "plain");
    sandbox.refuses(&format!("quantize {decoder} --size 16x16 -o no"), &["graph"]);
    let encoder = "sd --text-encoder text_encoder.ir --weights text_encoder";
    sandbox.ok(&format!("inspect {encoder}"));
    sandbox.refuses(&format!("inspect {encoder} --clip-skip 2"), &["--clip-skip", "graph"]);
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
