//! Each kernel and schedule on the adapter, against the interpreter.

use std::collections::BTreeMap;

use diffc_ir::testing::{random_graph, seeded_inputs};
use diffc_ir::{List, SeededWeights, Tensor, interpret, parse, print};
use diffc_passes::Limits;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::Tuning;
use super::contraction::{Schedule, Sharing};
use crate::emit::{Contents, Destination, Platform};
use crate::models::Model;
use crate::{Options, Precision, Target, Weights};

/// Every family that the adapter can run.
fn families() -> Vec<Tuning> {
    let lanes = Platform::new(Target::Native).unwrap().offered.subgroup_size;
    [Tuning::hardware(), Tuning::software()]
        .into_iter()
        .chain(lanes.map(Tuning::software_subgroups))
        .collect()
}

/// Each schedule of each family alone, and a few that no family has.
fn each_schedule() -> Vec<Tuning> {
    let mut families = families();
    let staged =
        |rows, quads, team, depth| Schedule { rows, quads, team, sharing: Sharing::Workgroup { depth } };
    families[0].schedules.extend([staged(3, 2, [5, 3], 3), staged(4, 1, [1, 32], 1)]);
    if let Some(subgroups) = families.get_mut(2) {
        subgroups.schedules.push(Schedule { rows: 1, quads: 3, ..subgroups.schedules[0] });
    }
    let mut alone: Vec<Tuning> = Vec::new();
    for family in families {
        for &schedule in &family.schedules {
            if alone.iter().all(|tuning| tuning.schedules != [schedule]) {
                alone.push(Tuning { schedules: vec![schedule], ..family.clone() });
            }
        }
    }
    alone
}

fn stage(body: &str) -> String {
    format!("diffc-ir 1\nstage s {{\n{body}\noutput \"y\" = %y\n}}")
}

/// Compiles a graph under one tuning, and compares the adapter's results with the interpreter's.
/// `adjust` changes the inputs, which start in [−1, 1).
fn check_with(text: &str, tuning: &Tuning, skip: &[&str], tolerance: f64, adjust: impl Fn(f32) -> f32) {
    check_under(Limits::default(), text, tuning, skip, tolerance, adjust);
}

fn check_under(
    limits: Limits,
    text: &str,
    tuning: &Tuning,
    skip: &[&str],
    tolerance: f64,
    adjust: impl Fn(f32) -> f32,
) {
    let folder = tempfile::tempdir().unwrap();
    let (source, artifact) = (folder.path().join("model.ir"), folder.path().join("artifact"));
    std::fs::write(&source, text).unwrap();
    let skip_passes = skip.iter().map(|&pass| pass.into()).collect();
    let options =
        Options { weights: Weights::Random(9), precision: Precision::F32, skip_passes, ..Options::default() };
    let platform = Platform {
        tunings: vec![tuning.clone()],
        offers_packed_dot: false,
        limits,
        ..Platform::new(Target::Portable).unwrap()
    };
    crate::build(
        &Model::load(&source, &options).unwrap(),
        &platform,
        Destination::new(&artifact, Contents::Artifact).unwrap(),
        &options,
    )
    .unwrap();

    let graph = &parse(text).unwrap()[0];
    let mut inputs = seeded_inputs(graph);
    inputs.values_mut().flat_map(|tensor| &mut tensor.data).for_each(|value| *value = adjust(*value));
    let expected = interpret(graph, &SeededWeights(9), &inputs).unwrap();
    let upload = |(name, tensor): (String, Tensor)| {
        (name, diffc_runtime::Tensor::new(tensor.shape, tensor.data).unwrap())
    };
    let inputs: BTreeMap<_, _> = inputs.into_iter().map(upload).collect();

    let mut model = diffc_runtime::Model::load(&artifact).unwrap();
    // The second run finds the first's leftovers in its buffers, where the first found zeros.
    for _ in 0..2 {
        for (name, actual) in model.run(graph.stage(), &inputs).unwrap() {
            let actual = Tensor { shape: actual.shape().to_vec(), data: actual.data().to_vec() };
            let error = actual.relative_error(&expected[&name]);
            assert!(error < tolerance, "{name} is off by {error} under {tuning:?}:\n{text}");
        }
    }
}

fn check(text: &str, tuning: &Tuning) {
    check_with(text, tuning, &[], 1e-5, |value| value);
}

/// Each case costs the driver a compile, so there are few, and a failure is not shrunk.
fn for_cases<S: Strategy>(seed: usize, cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let rng_seed = RngSeed::Fixed(seed as u64);
    let config = ProptestConfig {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |case| {
        test(case);
        Ok(())
    });
    outcome.unwrap();
}

/// Channel counts that are whole quads as often as not.
fn channels(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![1..=most, (1..=most / 4).prop_map(|quads| 4 * quads)]
}

fn inputs(outer: &[usize], widths: &[usize]) -> (String, String) {
    let declare = |(i, &width): (usize, &usize)| {
        format!("%x{i} = input \"x{i}\" : f32{}\n", List(&[outer, &[width]].concat()))
    };
    (
        widths.iter().enumerate().map(declare).collect(),
        (0..widths.len()).map(|i| format!("%x{i}, ")).collect(),
    )
}

#[test]
fn convolutions_of_awkward_shapes_under_every_schedule() {
    for (seed, tuning) in each_schedule().iter().enumerate() {
        let window = (1..=3usize, 1..=3usize, 1..=2usize, 1..=2usize, [0..=1usize, 0..=1, 0..=2, 0..=1]);
        let shapes =
            (1..=2usize, 3..=9usize, 3..=11usize, prop::collection::vec(channels(20), 1..=2), channels(72));
        for_cases(
            seed,
            4,
            (window, shapes, any::<bool>()),
            |((taps_y, taps_x, upsample, stride, pad), shapes, narrow)| {
                let (batch, height, width, widths, outputs) = shapes;
                let (declarations, sources) = inputs(&[batch, height, width], &widths);
                let matrix = format!("@\"w\"{}", List(&[outputs, taps_y, taps_x, widths.iter().sum()]));
                let matrix = format!("cast({matrix}, {})", if narrow { "f16" } else { "f32" });
                let body = format!(
                    "{declarations}%time = input \"time\" : f32[{batch},1,1,{outputs}]
                %y = contract({sources}{matrix}) upsample={upsample} stride={stride} pad={}
                    |> add(@\"b\"[1,1,1,{outputs}]) |> silu |> mul(%time)",
                    List(&pad)
                );
                check(&stage(&body), tuning);
            },
        );
    }
}

#[test]
fn linear_layers_that_fill_whole_tiles_under_every_schedule() {
    let body = r#"%x = input "x" : f32[3,320,48]
        %r = input "r" : f32[3,320,128]
        %y = contract(%x, @"w"[128,1,1,48]) |> add(%r)"#;
    each_schedule().iter().for_each(|tuning| check(&stage(body), tuning));
}

fn attention(batch: usize, queries: usize, keys: usize, heads: usize, width: usize) -> String {
    let channels = heads * width;
    stage(&format!(
        "%q = input \"q\" : f32[{batch},{queries},{channels}]
        %kv = input \"kv\" : f32[{batch},{keys},{}]
        %k = slice(%kv) axis=2 start=0 len={channels}
        %v = slice(%kv) axis=2 start={channels} len={channels}
        %y = attention(%q, %k, %v) heads={heads} scale=0.7",
        2 * channels
    ))
}

#[test]
fn attention_of_awkward_shapes_under_every_schedule() {
    for (seed, tuning) in each_schedule().iter().enumerate() {
        for_cases(
            seed,
            1,
            (1..=2usize, 1..=70usize, 1..=90usize, 1..=3usize, channels(40)),
            |(batch, queries, keys, heads, width)| {
                check(&attention(batch, queries, keys, heads, width), tuning);
            },
        );
    }
}

#[test]
fn attention_in_bands_of_queries_and_heads() {
    for family in families() {
        check(&attention(2, 150, 21, 3, 6), &Tuning { band_scores: 2 * 2 * 64 * 21, ..family });
    }
}

#[test]
fn attention_over_many_keys_and_with_huge_scores() {
    for family in families() {
        check(&attention(1, 2, 70_001, 1, 4), &family);
        // Scores in the thousands carry rounding of 1e-4, which the exponential passes on.
        check_with(&attention(1, 8, 32, 1, 8), &family, &[], 1e-3, |value| value * 50.0);
    }
}

fn group_norm(outer: &[usize], widths: &[usize], groups: usize) -> String {
    let ((declarations, sources), channels) = (inputs(outer, widths), widths.iter().sum::<usize>());
    stage(&format!(
        "{declarations}%y = normalize({sources}@\"g.weight\"[{channels}], @\"g.bias\"[{channels}]) groups={groups} eps=1e-5 |> silu"
    ))
}

#[test]
fn group_norms_of_awkward_shapes() {
    for (seed, family) in families()[..2].iter().enumerate() {
        for_cases(
            seed,
            8,
            (1..=2usize, 4..=150usize, 1..=5usize, channels(24), any::<usize>()),
            |(batch, pixels, groups, width, cut)| {
                let (channels, first) = (groups * width, cut % (groups * width));
                let widths: Vec<usize> =
                    [first, channels - first].into_iter().filter(|&width| width > 0).collect();
                check(&group_norm(&[batch, pixels], &widths, groups), family);
            },
        );
    }
}

#[test]
fn group_norm_with_a_mean_of_100_deviations() {
    for family in &families()[..2] {
        check_with(&group_norm(&[1, 150, 150], &[8], 2), family, &[], 2e-5, |value| {
            100.0 + value * 3f32.sqrt()
        });
    }
}

#[test]
fn activations_of_small_and_large_values() {
    for (function, scale) in
        ["silu", "gelu", "quick_gelu"].into_iter().flat_map(|name| [(name, 4.0), (name, 1000.0)])
    {
        let text = stage(&format!("%x = input \"x\" : f32[7,9]\n%y = {function}(%x)"));
        check_with(&text, &Tuning::hardware(), &[], 1e-6, |value| value * scale);
    }
}

#[test]
fn timestep_embeddings_up_to_1000() {
    for (width, cos_first, shift) in [(128, false, 1), (320, true, 0), (7, true, 1)] {
        let body = format!(
            "%t = input \"t\" : f32[64]\n%y = timestep_embedding(%t) width={width} cos_first={cos_first} shift={shift}"
        );
        check_with(&stage(&body), &Tuning::hardware(), &[], 1e-6, |value| (value * 1000.0).round());
    }
}

#[test]
fn a_grid_of_more_than_65535_workgroups() {
    let body = "%x = input \"x\" : f32[4200001,1]\n%y = silu(%x)";
    check(&stage(body), &Tuning::hardware());
    let one_row_each = Schedule { rows: 1, quads: 1, team: [2, 1], sharing: Sharing::Workgroup { depth: 1 } };
    let body = "%x = input \"x\" : f32[131075,2]\n%y = linear(%x, @\"w\"[3,2])";
    check(&stage(body), &Tuning { schedules: vec![one_row_each], ..Tuning::hardware() });
}

#[test]
fn random_graphs_with_and_without_fusing() {
    for (seed, family) in families().iter().enumerate() {
        for_cases(seed, 20, (any::<u64>(), 3..14usize, any::<bool>()), |(seed, length, fuse)| {
            let skip: &[&str] = if fuse { &[] } else { &["fuse"] };
            check_with(&print([&random_graph(seed, length)]), family, skip, 2e-5, |value| value);
        });
    }
}

#[test]
fn random_graphs_split_under_tiny_limits() {
    for (seed, family) in families().iter().enumerate() {
        for_cases(seed + 10, 4, (any::<u64>(), 3..8usize), |(seed, length)| {
            let limits = Limits { binding_bytes: 2 << 10, flops: 1 << 14, terms: 64 };
            check_under(limits, &print([&random_graph(seed, length)]), family, &[], 2e-5, |value| value);
        });
    }
}

#[test]
fn a_decoder_split_under_tiny_limits() {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{ "_class_name": "AutoencoderKL", "sample_size": [20, 12], "block_out_channels": [8, 40], "norm_num_groups": 4 }"#;
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    let model = Model::load(&folder.path().join("config.json"), &Options::default()).unwrap();
    let text = print([&model.stages[1].instances[0].graph]);
    // Bands with halos, matrices by rows and by inputs, and attention by ranges of keys.
    let limits = Limits { binding_bytes: 10 << 10, flops: 1 << 22, terms: 256 };
    check_under(limits, &text, &Tuning::hardware(), &[], 2e-5, |value| value);
}

/// An integer contraction of quantised inputs, with weights and zero points over the whole range.
fn integer_layer(outer: &[usize], widths: &[usize], [outputs, taps]: [usize; 2], rest: &str) -> String {
    let (declared, _) = inputs(outer, widths);
    let quantised: String = (0..widths.len()).map(|i| format!("%q{i} = quantize(%x{i})\n")).collect();
    let sources: String = (0..widths.len()).map(|i| format!("%q{i}, ")).collect();
    let matrix = List(&[outputs, taps, taps, widths.iter().sum()]).to_string();
    format!(
        "{declared}{quantised}%y = int_contract({sources}reshape(cast(row_bytes(@\"z\"[1,{outputs}]), f32), [{outputs}]), \
         row_bytes(@\"w\"{matrix})) {rest}"
    )
}

/// Only a sum that is exactly right is within this.
const EXACT: f64 = f64::MIN_POSITIVE;

#[test]
fn integer_sums_are_exact_under_every_schedule() {
    let windows = ["pad=[1,1,1,1]", "pad=[0,0,1,1] stride=2", "upsample=2 pad=[1,1,1,1]"];
    let widths: [&[usize]; 5] = [&[3], &[32], &[16, 22], &[12, 9], &[80]];
    for (seed, tuning) in each_schedule().iter().enumerate() {
        for (case, tuning) in [(seed, tuning), (seed + 2, &tuning.with_packed_dot())] {
            let (widths, outputs) = (widths[case % 5], [5, 32, 44][case % 3]);
            let body = match windows.get(case % 4) {
                Some(window) => integer_layer(&[2, 5, 6], widths, [outputs, 3], window),
                None => integer_layer(&[37], widths, [outputs, 1], ""),
            };
            // Halves are ties, and the largest are clamped.
            check_with(&stage(&body), tuning, &[], EXACT, |value| (value * 300.0).round() / 2.0);
        }
    }
}

#[test]
fn the_longest_integer_sums_do_not_overflow() {
    let text = stage(
        r#"%x = input "x" : f32[1,140000]
        %q = quantize(%x)
        %y = int_contract(%q, fill(-128.0, [1]), cast(fill(127.0, [1,1,1,140000]), i8))"#,
    );
    check_with(&text, &Tuning::hardware(), &[], 1e-6, |_| -200.0);
}

#[test]
fn bytes_are_written_by_epilogues_and_split_into_bands() {
    let first = integer_layer(
        &[1, 24, 6],
        &[8, 10],
        [70, 3],
        "pad=[1,1,1,1] |> mul(fill(0.000244140625, [1,1,1,1])) |> quantize",
    );
    let body = first.replace("%y", "%h")
        + "\n%y = int_contract(%h, fill(3.0, [6]), row_bytes(@\"v\"[6,3,3,70])) pad=[1,1,1,1]";
    let limits = Limits { binding_bytes: 10 << 10, flops: 1 << 22, terms: 512 };
    check_under(limits, &stage(&body), &Tuning::hardware(), &[], EXACT, |value| (value * 100.0).round());
}

#[test]
fn attention_in_bands_quantises_its_result() {
    let body = r#"%x = input "x" : f32[2,70,24]
        %h = attention(%x, %x, %x) heads=3 scale=2.0 |> mul(scale(@"s"[1,1,24], 300.0)) |> quantize
        %y = int_contract(%h, fill(0.0, [8]), row_bytes(@"w"[8,1,1,24]))"#;
    // Rounding may differ in a byte or two.
    check_with(
        &stage(body),
        &Tuning { band_scores: 2 * 64 * 70, ..Tuning::hardware() },
        &[],
        1e-3,
        |value| value,
    );
    let limits = Limits { terms: 32, ..Limits::default() };
    check_under(limits, &stage(body), &Tuning::software(), &[], 1e-3, |value| value);
}

#[test]
fn int8_weights_with_float_activations_and_magnitudes() {
    let body = r#"%x = input "x" : f32[2,5,6,19]
        %h = contract(%x, row_bytes(@"w"[37,3,3,19])) pad=[1,1,1,1]
        %y = magnitudes(%h)"#;
    families().iter().for_each(|family| check(&stage(body), family));
}

#[test]
fn attention_over_more_than_8192_keys() {
    families().iter().for_each(|family| check(&attention(1, 70, 8200, 1, 32), family));
}

#[test]
fn attention_over_a_count_of_keys_under_every_schedule() {
    for (seed, tuning) in each_schedule().iter().enumerate() {
        let count = [1, 45, 70, 77][seed % 4];
        check(&attention(2, 9, 77, 2, 8).replace("%v)", &format!("%v, fill({count}, [1]))")), tuning);
    }
}

#[test]
fn causal_attention_in_bands() {
    for family in families() {
        let text = attention(2, 77, 77, 3, 6).replace("scale=", "causal=true scale=");
        check(&text, &Tuning { band_scores: 2 * 64 * 77, ..family });
    }
}

#[test]
fn layer_norms_of_awkward_widths_and_far_means() {
    for (family, width) in families()[..2].iter().flat_map(|family| [3, 40, 322].map(|width| (family, width)))
    {
        let body = format!(
            "%x = input \"x\" : f32[2,5,{width}]\n%y = layer_norm(%x, @\"g.weight\"[{width}], @\"g.bias\"[{width}]) eps=1e-5 |> gelu"
        );
        check_with(&stage(&body), family, &[], 3e-5, |value| 100.0 + value * 3f32.sqrt());
    }
}

#[test]
fn tables_whole_and_split_by_rows() {
    for (dtype, width, binding_bytes) in [("f32", 7, 1 << 20), ("f32", 7, 1000), ("f16", 12, 1000)] {
        let body = format!(
            "%ids = input \"ids\" : f32[2,9]
            %rows = gather(%ids, cast(@\"table\"[100,{width}], {dtype})) |> add(@\"places\"[1,9,{width}])
            %place = argmax(%rows)
            %y = add(%rows, %place)"
        );
        let limits = Limits { binding_bytes, ..Limits::default() };
        check_under(limits, &stage(&body), &Tuning::hardware(), &[], 1e-6, |value| {
            (value.abs() * 99.0).round()
        });
    }
}
