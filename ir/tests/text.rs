//! The text form: what prints parses back, and each fault is reported at its place.

use std::time::Instant;

use diffc_ir::testing::{random_graph, seeded_inputs};
use diffc_ir::{SeededWeights, interpret, parse, print};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const EVERY_FORM: &str = r#"diffc-ir 1

stage all {
  %x = input "x" : f32[1,4,4,8]
  %c = input "c" fixed=true optional=true : f32[1]
  hoisted %t = timestep_embedding(%c) width=8 cos_first=true shift=1.0 : f32[1,8]
  %v = reshape(%t) shape=[1,1,1,8] : f32[1,1,1,8]
  %y = contract(%x, %x, cast(concat([permute(@"a \"b\"\né"[4,16,3,3], [0,2,3,1]), fill(-0.25, [4,3,3,16])], 0), f16)) upsample=2 pad=[-1,1,2,0] stride=2
      |> add(%v)
      |> mul(scale(reshape(@"s"[8], [1,1,1,8]), 1e-7))
      |> silu : f32[1,4,4,8]
  %n = normalize(%y, slice(@"g"[12], 0, 3, 8), @"h"[8]) groups=2 eps=1e-6 : f32[1,4,4,8]
  output "y" = %n
}
"#;

fn fault(body: &str) -> String {
    parse(&format!("diffc-ir 1\nstage s {{\n  %x = input \"x\" : f32[2,4]\n{body}\n}}"))
        .unwrap_err()
        .to_string()
}

#[test]
fn printing_gives_back_the_text() {
    assert_eq!(print(&parse(EVERY_FORM).unwrap()), EVERY_FORM);
}

#[test]
fn text_as_editors_save_it_is_the_same_graph() {
    let saved = format!("\u{feff}// A title\n\n{}", EVERY_FORM.replace("  ", "\t")).replace('\n', "\r\n");
    assert_eq!(print(&parse(&saved).unwrap()), EVERY_FORM);
}

#[test]
fn an_unknown_operation_lists_every_known_one() {
    let message = |name: &str| {
        let text = format!("diffc-ir 1\nstage net {{\n%x = input \"x\" : f32[2]\n%y = {name}(%x)\n}}");
        parse(&text).err().map(|error| error.to_string()).unwrap_or_default()
    };
    let refusal = message("mish");
    let listed: Vec<&str> = refusal.rsplit(": ").next().unwrap().split(", ").collect();
    for name in &listed {
        assert!(!message(name).contains("expected an operation"), "{name}");
    }
    for graph in parse(EVERY_FORM).unwrap() {
        for value in graph.values().filter(|&value| graph.weight(value).is_none()) {
            assert!(listed.contains(&graph[value].op.name()), "{}", graph[value].op.name());
        }
    }
}

#[test]
fn faults_name_their_place_and_cause() {
    let deep = format!("%y = silu({}", "cast(".repeat(100));
    for (body, expected) in [
        ("%y = mish(%x)", "line 4, column 6: expected an operation, found \"mish\""),
        ("%y = silu(%z)", "line 4, column 11: `%z` is not defined above"),
        ("%x = silu(%x)", "`%x` is defined twice"),
        ("%y = silu(%x) : f32[4,2]", "`%y` is f32[2,4], not f32[4,2]"),
        ("%y = silu(%x) axis=1", "silu has no attribute `axis`"),
        ("%y = concat(%x)", "needs `axis=`"),
        ("%y = concat(%x) axis=0 axis=1", "`axis` is given twice"),
        ("%y = linear(%x, @\"w\"[3,5])", "linear `y`: its input has 4 channels, but its weight takes 5"),
        ("%y = linear(%x, %x)", "its matrix must be a weight"),
        ("%y = add(%x, @\"b\"[4])", "[2,4] and [4] do not broadcast"),
        ("%y = add(%x, cast(@\"b\"[1,4], f16))", "operand 2 must be f32"),
        ("%y = transpose(%x) perm=[0,0]", "is not an order of the axes"),
        ("%y = transpose(%x) perm=[1,0] |> silu", "takes no epilogue"),
        ("%y = upsample(%x) factors=[18446744073709551615,2]", "has more than 4294967295 elements"),
        ("%y = slice(%x) axis=1 start=3 len=2", "has no 2 elements from 3"),
        ("%y = mul(%x, fill(1e99, [1,1]))", "expected a finite number"),
        ("%y = silu(%x) $", "found \"$\""),
        (&deep, "nest at most"),
        ("", "it has no output"),
        ("output \"../y\" = %x", "must be 1 to 64 letters"),
        ("output \"y\" = %x output \"y\" = %x", "two outputs are named `y`"),
        ("hoisted %y = silu(%x) output \"y\" = %y", "reads `x`, which changes at every step"),
        ("%y = moments(%x,%x,%x,%x,%x,%x,%x,%x) chunk=1 output \"y\" = %y", "more than 7 operands"),
        ("output \"a\" = @\"w\"[2] output \"b\" = @\"w\"[3]", "given as both [2] and [3]"),
    ] {
        let message = fault(body);
        assert!(message.contains(expected), "{body}\n{message}");
    }
    assert!(parse("diffc-ir 2").unwrap_err().to_string().contains("upgrade"));
}

#[test]
fn parsing_takes_time_in_proportion_to_the_text() {
    let least_time = |layers: usize| {
        let mut text = String::from("diffc-ir 1 stage chain {\n%x0 = input \"x\" : f32[1,4]\n");
        for layer in 0..layers {
            text += &format!("%x{} = layer_norm(%x{layer}, @\"w\"[4], @\"b\"[4]) eps=1e-5\n", layer + 1);
        }
        text += "output \"y\" = %x1 }";
        let time = |_| {
            let start = Instant::now();
            parse(&text).unwrap();
            start.elapsed()
        };
        (0..3).map(time).min().unwrap()
    };
    // A linear parser takes 40 times as long, and a quadratic one 1,600 times.
    assert!(least_time(20_000) < 400 * least_time(500));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_parsed_graph_prints_and_computes_the_same(seed: u64, length in 1..15usize) {
        let graph = random_graph(seed, length);
        let text = print([&graph]);
        let parsed = parse(&text).unwrap();
        prop_assert_eq!(print(&parsed), text);
        let results = [&graph, &parsed[0]].map(|graph| interpret(graph, &SeededWeights(1), &seeded_inputs(graph)).unwrap());
        prop_assert_eq!(&results[0], &results[1]);
    }

    #[test]
    fn edited_text_is_refused_or_round_trips(at: usize, cut in 0..12usize, insert in "[0-9\\[\\](),\"%@=a-z ]{0,4}") {
        let mut characters: Vec<char> = EVERY_FORM.chars().collect();
        let at = at % (characters.len() - cut);
        characters.splice(at..at + cut, insert.chars());
        match parse(&characters.into_iter().collect::<String>()) {
            Ok(graphs) => prop_assert_eq!(print(&parse(&print(&graphs)).unwrap()), print(&graphs)),
            Err(error) => prop_assert!(error.to_string().starts_with("line ")),
        }
    }
}
