//! LoRAs, against checkpoints that the test has merged them into. Conformance has PEFT's own.

use diffc_ir::{SeededWeights, Tensor};
use safetensors::Dtype;

use super::files::single_file;
use super::sandbox;
use crate::support::{Sandbox, Tensors, encode};

/// A layer of the SDXL file, and its name in kohya's, PEFT's and diffusers' older files.
const LAYERS: [(&str, [&str; 3]); 4] = [
    (
        "model.diffusion_model.middle_block.1.transformer_blocks.0.attn2.to_out.0",
        [
            "lora_unet_middle_block_1_transformer_blocks_0_attn2_to_out_0",
            "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0",
            "mid_block.attentions.0.transformer_blocks.0.attn2.processor.to_out",
        ],
    ),
    (
        "model.diffusion_model.input_blocks.2.0.op",
        [
            "lora_unet_input_blocks_2_0_op",
            "base_model.model.down_blocks.0.downsamplers.0.conv",
            "unet.down_blocks.0.downsamplers.0.conv",
        ],
    ),
    (
        "conditioner.embedders.0.transformer.text_model.encoder.layers.0.self_attn.v_proj",
        [
            "lora_te1_text_model_encoder_layers_0_self_attn_v_proj",
            "text_encoder.encoder.layers.0.self_attn.v_proj",
            "text_encoder.text_model.encoder.layers.0.self_attn.to_v",
        ],
    ),
    (
        "conditioner.embedders.1.model.transformer.resblocks.0.mlp.c_fc",
        [
            "lora_te2_text_model_encoder_layers_0_mlp_fc1",
            "text_encoder_2.text_model.encoder.layers.0.mlp.fc1",
            "text_encoder_2.encoder.layers.0.mlp.fc1",
        ],
    ),
];
const ENDS: [[&str; 2]; 3] = [
    [".lora_down.weight", ".lora_up.weight"],
    [".lora_A.weight", ".lora_B.weight"],
    ["_lora.down.weight", "_lora.up.weight"],
];
const RANK: usize = 2;

/// Eighths, so that every product is exact.
fn factors(layer: &str, shape: &[usize]) -> [Tensor; 2] {
    [[&[RANK], &shape[1..]].concat(), [&[shape[0], RANK], &[1, 1][..shape.len() - 2]].concat()].map(|shape| {
        let data = SeededWeights(3)
            .uniform(layer, shape.iter().product())
            .map(|value| (8.0 * value).round() / 8.0)
            .collect();
        Tensor { shape, data }
    })
}

fn lora(model: &Tensors, spelling: usize) -> Tensors {
    let pair = |(layer, names): &(&str, [&str; 3])| {
        ENDS[spelling]
            .map(|end| format!("{}{end}", names[spelling]))
            .into_iter()
            .zip(factors(layer, &model[&format!("{layer}.weight")].shape))
    };
    LAYERS.iter().flat_map(pair).collect()
}

/// Every weight of the stages that a LoRA changes.
fn packed(sandbox: &Sandbox, arguments: &str) -> Tensor {
    sandbox.ok(&format!("compile {arguments} --size 16x16 --precision f32 --stage unet --stage text_encoder --stage text_encoder_2 -o out"));
    let shards =
        sandbox.tree("out").into_iter().filter(|(file, _)| file.to_str().unwrap().contains("stage-"));
    let bytes: Vec<u8> = shards.flat_map(|(_, bytes)| bytes).collect();
    Tensor {
        shape: vec![bytes.len() / 4],
        data: bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
    }
}

#[test]
fn each_spelling_adds_its_weight_times_alpha_over_rank() {
    let (sandbox, model) = (sandbox("sdxl"), single_file("sdxl"));
    let mut merged = model.clone();
    for (layer, _) in LAYERS {
        let matrix = merged.get_mut(&format!("{layer}.weight")).unwrap();
        let ([down, up], columns) = (factors(layer, &matrix.shape), matrix.data.len() / matrix.shape[0]);
        for (at, weight) in matrix.data.iter_mut().enumerate() {
            *weight += 0.5
                * (0..RANK)
                    .map(|k| up.data[at / columns * RANK + k] * down.data[k * columns + at % columns])
                    .sum::<f32>();
        }
    }
    let mut kohya = lora(&model, 0);
    kohya.extend(
        LAYERS.map(|(_, [name, ..])| (format!("{name}.alpha"), Tensor { shape: vec![], data: vec![1.0] })),
    );
    for (file, tensors) in [
        ("model", &model),
        ("merged", &merged),
        ("kohya:1", &kohya),
        ("peft", &lora(&model, 1)),
        ("older", &lora(&model, 2)),
    ] {
        sandbox.write(file, encode(tensors, Dtype::F32));
    }
    let expected = packed(&sandbox, "merged");
    for flags in ["--lora kohya:1", "--lora peft:1.5 --lora older:-1"] {
        assert!(packed(&sandbox, &format!("model {flags}")).relative_error(&expected) < 1e-6, "{flags}");
    }
    assert!(packed(&sandbox, "model --lora peft").relative_error(&expected) > 1e-4);
    let said = sandbox.ok("inspect model --lora peft").stderr;
    assert!(
        said.contains("changed 4 layers, 1 in `text_encoder`, 1 in `text_encoder_2`, 2 in `unet`"),
        "{said}"
    );
}

#[test]
fn one_that_does_not_fit_or_is_of_another_kind_is_refused() {
    let (sandbox, model) = (sandbox("sdxl"), single_file("sdxl"));
    sandbox.write("model", encode(&model, Dtype::F32));
    let (layer, wide) = (LAYERS[0].1[0], Tensor::from_fn(&[RANK, 999], |_| 1.0));
    let with = |name: String| lora(&model, 0).into_iter().chain([(name, wide.clone())]).collect();
    let renamed =
        lora(&model, 0).into_iter().map(|(name, tensor)| (format!("transformer.{name}"), tensor)).collect();
    for (tensors, phrase) in [
        (with(format!("{layer}.lora_down.weight")), "another family"),
        (with(format!("{layer}.dora_scale")), "by [2,999], for a layer of [64,64]"),
        (with(format!("{layer}.hada_w1_a")), "hada_w1_b\", so it is not whole"),
        (with(format!("{layer}.oft_blocks")), "OFT"),
        (with("lora_unet_x.lora_down.weight".into()), "lacks \"lora_unet_x.lora_up.weight\""),
        (renamed, "matches nothing"),
        (model.clone(), "no pair of LoRA matrices"),
    ] {
        sandbox.write("style", encode(&tensors, Dtype::F32));
        sandbox.refuses("compile model --lora style -o out", &["the LoRA \"style\"", phrase]);
    }
    sandbox.refuses("compile model --lora style:nan -o out", &["finite"]);

    sandbox.write("peft/adapter_model.safetensors", encode(&lora(&model, 1), Dtype::F32));
    sandbox.write("peft/adapter_config.json", r#"{ "init_lora_weights": "pissa_niter_4" }"#);
    sandbox.refuses("compile model --lora peft -o out", &["pissa_niter_4", "plain LoRA"]);
}

#[test]
fn a_layer_goes_to_the_encoder_that_it_fits_and_a_second_encoder_is_another_familys() {
    let (sandbox, model) = (sandbox("sd1"), single_file("sdxl"));
    sandbox.write("model", encode(&model, Dtype::F32));
    for (layer, name, stage) in [
        (3, "base_model.model.text_model.encoder.layers.0.mlp.fc1", "text_encoder_2"),
        (2, "base_model.model.text_model.encoder.layers.0.self_attn.v_proj", "text_encoder"),
        (1, "unet.base_model.model.down_blocks.0.downsamplers.0.conv", "unet"),
    ] {
        let matrices = factors(name, &model[&format!("{}.weight", LAYERS[layer].0)].shape);
        let tensors = ENDS[1].map(|end| format!("{name}{end}")).into_iter().zip(matrices).collect();
        sandbox.write("style", encode(&tensors, Dtype::F32));
        let said = sandbox.ok("inspect model --lora style").stderr;
        assert!(said.contains(&format!("1 in `{stage}`")), "{said}");
    }
    let second = lora(&model, 0).into_iter().filter(|(name, _)| name.starts_with("lora_te2")).collect();
    sandbox.write("style", encode(&second, Dtype::F32));
    sandbox.refuses("inspect model.json --lora style", &["another family", "lora_te2"]);
}

/// Writes `style`, a LoRA of one layer whose matrix has this shape.
fn write_one_layer(sandbox: &Sandbox, name: &str, shape: &[usize]) {
    let tensors = ENDS[1].map(|end| format!("{name}{end}")).into_iter().zip(factors(name, shape)).collect();
    sandbox.write("style", encode(&tensors, Dtype::F32));
}

#[test]
fn leaving_stages_out_excuses_only_the_layers_of_those_stages() {
    let (sandbox, model) = (sandbox("sdxl"), single_file("sdxl"));
    sandbox.write("model", encode(&model, Dtype::F32));

    for foreign in ["transformer.single_transformer_blocks.0.attn.to_q", "vae.decoder.conv_in"] {
        write_one_layer(&sandbox, foreign, &[8, 8]);
        for stages in ["", " --stage unet", " --stage unet --stage text_encoder --stage vae_decoder"] {
            sandbox.refuses(&format!("inspect model --lora style{stages}"), &["matches nothing"]);
        }
    }

    // The second encoder has a layer of this name too, in another shape.
    let of_first_encoder = "base_model.model.text_model.encoder.layers.0.self_attn.v_proj";
    write_one_layer(&sandbox, of_first_encoder, &model[&format!("{}.weight", LAYERS[2].0)].shape);
    let said = sandbox.ok("inspect model --lora style --stage text_encoder_2").stderr;
    assert!(said.contains("changed 0 layers") && said.contains("not run"), "{said}");
}

#[test]
fn a_projection_without_a_prefix_is_the_second_encoders() {
    let (sandbox, model) = (sandbox("sdxl"), single_file("sdxl"));
    sandbox.write("model", encode(&model, Dtype::F32));
    // OpenCLIP stores the projection transposed.
    let stored = &model["conditioner.embedders.1.model.text_projection"].shape;
    let shape = [stored[1], stored[0]];
    write_one_layer(&sandbox, "base_model.model.text_projection", &shape);
    let said = sandbox.ok("inspect model --lora style").stderr;
    assert!(said.contains("1 in `text_encoder_2`"), "{said}");
}
