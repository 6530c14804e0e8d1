//! Each pass against the interpreter, and the form of what it leaves.

use diffc_ir::testing::{random_graph, seeded_inputs};
use diffc_ir::{DType, Graph, Op, SeededWeights, interpret, parse, print};
use diffc_passes::{Limits, Options, optimize};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const WEIGHTS: Seeded = Seeded(SeededWeights(5));

/// Seeded floats, and values of the right kind and size for the tensors of `quantised.ir`.
struct Seeded(SeededWeights);

impl diffc_ir::Weights for Seeded {
    fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, diffc_ir::WeightError> {
        let (centre, spread, is_whole) = match name.rsplit('.').next().unwrap() {
            "weight:qs" => (0.0, 100.0, true),
            "weight:m" => (0.0, 2.0, true),
            "bias:qs" => (0.0, 2048.0, true),
            "weight:d" => (1.0 / 512.0, 1.0 / 2048.0, false),
            "bias:d" => (1.0 / 16384.0, 0.0, false),
            "q_input:scale" => (32.0, 0.0, false),
            "q_input:rscale" => (1.0 / 32.0, 0.0, false),
            "premul_input" => (1.0, 0.25, false),
            _ => return self.0.read(name, shape),
        };
        let values = self.0.uniform(name, shape.iter().product()).map(|unit| centre + spread * unit);
        Ok(values.map(|value: f32| if is_whole { value.round() } else { value }).collect())
    }
}

fn blocks() -> Graph {
    parse(include_str!("blocks.ir")).unwrap().remove(0)
}

/// Optimises a graph, comparing its results after each pass with those before any.
fn optimize_checked(graph: &Graph, options: Options<'_>) -> Graph {
    let inputs = seeded_inputs(graph);
    let expected = interpret(graph, &WEIGHTS, &inputs).unwrap();
    let check = |pass: &str, after: &Graph| {
        // f16 rounds each weight by up to 2⁻¹¹.
        let tolerance = if options.storage == DType::F16 && ["narrow", "split", "order"].contains(&pass) {
            5e-3
        } else {
            1e-5
        };
        for (name, actual) in interpret(after, &WEIGHTS, &inputs).unwrap() {
            let error = actual.relative_error(&expected[&name]);
            assert!(error < tolerance, "`{pass}` moved {name} by {error}:\n{graph}\n{after}");
        }
    };
    optimize(graph.clone(), options, check).unwrap()
}

fn labels(graph: &Graph, keep: impl Fn(&diffc_ir::Node) -> bool) -> Vec<&str> {
    graph
        .values()
        .map(|value| &graph[value])
        .filter(|node| keep(node))
        .map(|node| node.label.as_str())
        .collect()
}

#[test]
fn the_graph_after_each_pass() {
    let options = Options { storage: DType::F16, ..Options::default() };
    optimize(blocks(), options, |pass, graph| {
        if pass != "order" {
            insta::assert_snapshot!(pass, print([graph]))
        }
    })
    .unwrap();
}

#[test]
fn only_the_edges_transpose_and_the_rest_rides_on_contractions() {
    let graph = optimize_checked(&blocks(), Options { storage: DType::F16, ..Options::default() });
    assert_eq!(
        labels(&graph, |node| matches!(node.op, Op::Transpose { .. })),
        ["x.transposed", "y.transposed"]
    );
    assert_eq!(
        labels(&graph, |node| matches!(node.op, Op::Pad { .. } | Op::Upsample { .. } | Op::Concat { .. })),
        [""; 0]
    );
    let contractions = labels(&graph, |node| matches!(node.op, Op::Contract(_)));
    assert_eq!(contractions, ["class", "down", "q.and_2_more", "out", "up", "shortcut", "conv"]);
    // The sum with the timestep stays apart, or the label's layer would run at every step.
    assert_eq!(labels(&graph, |node| matches!(node.op, Op::Pointwise(_))), ["time"]);
    assert_eq!(labels(&graph, |node| node.hoisted), ["class"]);
}

#[test]
fn a_pass_that_is_left_out_does_nothing() {
    let without =
        |pass: &str| optimize_checked(&blocks(), Options { skip: &[pass.into()], ..Options::default() });
    assert!(labels(&without("fuse"), |node| !node.epilogue.is_empty()).is_empty());
    assert!(labels(&without("hoist"), |node| node.hoisted).is_empty());
}

#[test]
fn a_matrix_that_overflows_f16_stays_f32() {
    let text = r#"diffc-ir 1 stage s {
        %x = input "x" : f32[1,4]
        %small = linear(%x, @"small"[4,4])
        %large = linear(%small, scale(@"large"[4,4], 1e6))
        output "y" = %large
    }"#;
    let options = Options { storage: DType::F16, weights: Some(&WEIGHTS), ..Options::default() };
    let graph = optimize_checked(&parse(text).unwrap()[0], options);
    let matrices = graph.values().filter(|&value| graph.weight(value).is_some());
    assert_eq!(matrices.map(|value| graph.ty(value).dtype).collect::<Vec<_>>(), [DType::F16, DType::F32]);
}

#[test]
fn fusing_stops_at_the_limit_on_bindings() {
    let additions: String = (0..20).map(|i| format!("%v{} = add(%v{i}, @\"b{i}\"[1,4])\n", i + 1)).collect();
    let text =
        format!("diffc-ir 1 stage s {{ %v0 = input \"x\" : f32[3,4] {additions} output \"y\" = %v20 }}");
    let graph = optimize_checked(&parse(&text).unwrap()[0], Options::default());
    assert_eq!(labels(&graph, |node| matches!(node.op, Op::Pointwise(_))).len(), 4);
}

fn quantised() -> Graph {
    parse(include_str!("quantised.ir")).unwrap().remove(0)
}

#[test]
fn the_graph_before_and_after_the_fold() {
    let mut text = String::new();
    let mut record = |pass: &str, graph: &Graph| {
        if ["channels-last", "fold-int8", "fuse"].contains(&pass) {
            text += &format!("// After {pass}\n{graph}\n");
        }
    };
    optimize(quantised(), Options::default(), &mut record).unwrap();
    insta::assert_snapshot!("fold-int8", text);
}

#[test]
fn the_fold_leaves_only_the_quantising_of_a_value_that_others_read_too() {
    let graph = optimize_checked(&quantised(), Options::default());
    let is_apart =
        |node: &diffc_ir::Node| matches!(node.op, Op::Pointwise(_) | Op::Concat { .. } | Op::Upsample { .. });
    let apart: Vec<_> = graph.values().filter(|&value| is_apart(&graph[value])).collect();
    assert_eq!(apart.iter().map(|&value| graph.ty(value).to_string()).collect::<Vec<_>>(), ["i8[1,4,4,8]"]);
    optimize_checked(&parse(&print([&graph])).unwrap()[0], Options::default());

    let skip = ["fold-int8".into()];
    let unfolded = optimize_checked(&quantised(), Options { skip: &skip, ..Options::default() });
    assert!(labels(&unfolded, is_apart).len() > 2);
}

#[test]
fn rounded_weights_are_within_half_a_step() {
    let graph = &parse(
        r#"diffc-ir 1 stage s { %x = input "x" : f32[9,40] %y = linear(%x, @"w"[20,40]) output "y" = %y }"#,
    )
    .unwrap()[0];
    let rounded =
        optimize(graph.clone(), Options { storage: DType::I8, ..Options::default() }, |_, _| {}).unwrap();
    assert!(rounded.values().any(|value| rounded.ty(value).to_string() == "i8[20,1,1,40]"));
    let result = |graph| interpret(graph, &WEIGHTS, &seeded_inputs(graph)).unwrap().remove("y").unwrap();
    // Uniform weights in ±127 steps: the noise of rounding is 1/254 of their deviation.
    assert!((0.003..0.005).contains(&result(&rounded).relative_error(&result(graph))));
}

/// The largest operand or result of a node, in bytes. A stage's own inputs and outputs stay whole.
fn largest_binding(graph: &Graph) -> usize {
    let is_edge = |value| graph.inputs().chain(graph.outputs()).any(|(_, edge)| edge == value);
    let bytes = |value| graph.ty(value).dtype.bytes(graph.shape(value).iter().product());
    graph.values().filter(|&value| !is_edge(value)).map(bytes).max().unwrap()
}

#[test]
fn a_convolution_in_bands_with_halos() {
    let text = r#"diffc-ir 1 stage s {
        %x = input "x" : f32[1,3,40,4]
        %up = contract(%x, @"up"[4,3,3,4]) upsample=2 pad=[1,1,1,1]
        %norm = normalize(%up, @"norm.weight"[4], @"norm.bias"[4]) groups=2 eps=1e-6 |> silu
        %y = contract(%norm, @"down"[4,3,3,4]) pad=[0,0,1,1] stride=2
        output "y" = %y
    }"#;
    let limits = Limits { binding_bytes: 6000, ..Limits::default() };
    let graph = optimize_checked(&parse(text).unwrap()[0], Options { limits, ..Options::default() });
    assert!(largest_binding(&graph) <= 6000);
    insta::assert_snapshot!("bands", print([&graph]));
}

#[test]
fn long_sums_large_matrices_and_many_keys_are_cut() {
    let text = r#"diffc-ir 1 stage s {
        %x = input "x" : f32[2,45,50]
        %wide = linear(%x, @"wide"[72,50], @"bias"[72])
        %y = attention(%wide, %wide, %wide) heads=3 scale=0.4
        output "y" = %y
    }"#;
    let limits = Limits { binding_bytes: 6400, flops: 50_000, terms: 24 };
    let graph = optimize_checked(&parse(text).unwrap()[0], Options { limits, ..Options::default() });
    assert!(largest_binding(&graph) <= 6400);
    for value in graph.values() {
        let (node, elements) = (&graph[value], graph.shape(value).iter().product::<usize>());
        match node.op {
            Op::Contract(_) => {
                let terms = graph.shape(node.args[1])[3];
                assert!(terms <= 24 && 2 * terms * elements <= 50_000);
            }
            Op::Attention { .. } | Op::PartialAttention { .. } => assert!(graph.shape(node.args[1])[1] <= 24),
            _ => {}
        }
    }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn passes_keep_the_results_of_random_graphs(seed: u64, length in 1..16usize) {
        let optimized = optimize_checked(&random_graph(seed, length), Options::default());
        // What --dump-ir writes is a model too.
        optimize_checked(&parse(&print([&optimized])).unwrap()[0], Options::default());
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn splitting_under_tiny_limits_keeps_the_results(
        seed: u64, length in 1..12usize, binding_bytes in 100..3000u64, flops in 100..20_000u64, terms in 4..40usize, fuse: bool,
    ) {
        let skip = if fuse { vec![] } else { vec!["fuse".into()] };
        let options = Options { limits: Limits { binding_bytes, flops, terms }, skip: &skip, ..Options::default() };
        let optimized = optimize_checked(&random_graph(seed, length), options);
        prop_assert_eq!(print(&parse(&print([&optimized])).unwrap()), print([&optimized]));
    }
}
