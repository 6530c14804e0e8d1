//! Attention, tiled and in bands.

use super::*;

pub(super) fn attention(batch: usize, queries: usize, keys: usize, heads: usize, width: usize) -> String {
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
    for family in reducers() {
        check(&attention(2, 150, 21, 3, 6), &Tuning { band_scores: 2 * 2 * 64 * 21, ..banded(&family) });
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

#[test]
fn attention_in_bands_quantises_its_result() {
    let body = r#"%x = input "x" : f32[2,70,24]
        %h = attention(%x, %x, %x) heads=3 scale=2.0 |> mul(scale(@"s"[1,1,24], 300.0)) |> quantize
        %y = int_contract(%h, fill(0.0, [8]), row_bytes(@"w"[8,1,1,24]))"#;
    // Rounding may differ in a byte or two.
    for tuning in [Tuning::hardware(), Tuning { band_scores: 2 * 64 * 70, ..banded(&Tuning::hardware()) }] {
        check_with(&stage(body), &tuning, &[], 1e-3, |value| value);
    }
    let limits = Limits { terms: 32, ..Limits::default() };
    check_under(limits, &stage(body), &Tuning::software(), &[], 1e-3, |value| value);
}

#[test]
fn attention_over_more_than_8192_keys() {
    families().iter().for_each(|family| _ = check(&attention(1, 70, 8200, 1, 32), family));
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
fn tiled_attention_for_heads_of_7_to_160() {
    let tiled = Tuning::hardware();
    for (heads, width) in [(2, 7), (1, 22), (3, 40), (2, 64), (2, 80), (1, 128), (1, 160)] {
        let text = attention(2, 37, 45, heads, width);
        assert!(check(&text, &tiled).contains("by_45"), "{width}");
    }
    for count in [1, 45, 77] {
        check(&attention(2, 9, 77, 2, 80).replace("%v)", &format!("%v, fill({count}, [1]))")), &tiled);
    }
}

#[test]
fn tiled_attention_in_its_largest_tiles() {
    for width in [40, 64] {
        assert!(check(&attention(2, 130, 260, 32, width), &Tuning::hardware()).contains("by_260"));
    }
}

#[test]
fn tiled_attention_over_4608_keys_with_a_head_of_128() {
    assert!(check(&attention(1, 20, 4608, 1, 128), &Tuning::hardware()).contains("by_4608"));
}
