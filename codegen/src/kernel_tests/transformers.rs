//! What transformers and language models add: norms of rows, rotations, attention of other kinds, and gates.

use super::*;

/// Attention with two query heads for each key head.
pub(super) fn grouped_attention(tokens: usize, width: usize, rest: &str) -> String {
    stage(&format!(
        "%q = input \"q\" : f32[2,{tokens},{}]
        %k = input \"k\" : f32[2,{tokens},{keys}]
        %v = input \"v\" : f32[2,{tokens},{keys}]
        %y = attention(%q, %k, %v{rest} heads=4 scale=0.3",
        4 * width,
        keys = 2 * width
    ))
}

/// The ends of [`grouped_attention`] over 37 tokens.
pub(super) const MASKS: [&str; 2] =
    [", count=fill(21, [1])) causal=true", r#", bias=scale(@"b"[1,4,37,37], 30.0), count=fill(30, [1]))"#];

#[test]
fn attention_with_grouped_heads_a_bias_and_masks() {
    for family in families() {
        for (rest, width) in MASKS.into_iter().zip([8, 6]) {
            check(&grouped_attention(37, width, rest), &family);
            check(&grouped_attention(37, width, rest), &banded(&family));
        }
    }
}

#[test]
fn norms_of_rows_with_modulation() {
    for (tuning, width) in reducers().iter().zip([3072, 30, 128, 516]) {
        let body = format!(
            r#"%x = input "x" : f32[2,5,{width}]
            %m = input "m" : f32[1,1,{width}]
            %h = layer_norm(%x) eps=1e-6 |> mul(%m) |> add(%m)
            %y = rms_norm(%h, @"weight"[{width}]) eps=1e-6"#
        );
        check(&stage(&body), tuning);
    }
}

#[test]
fn rotations_in_both_pairings_with_and_without_a_norm() {
    let cases =
        [("adjacent", 128, true), ("halves", 128, true), ("halves", 12, false), ("adjacent", 6, true)];
    for (tuning, (pairing, width, has_norm)) in families().iter().cycle().zip(cases) {
        let (scale, eps) =
            if has_norm { (format!(r#", @"weight"[{width}]"#), "eps=1e-6") } else { Default::default() };
        let body = format!(
            r#"%x = input "x" : f32[2,9,3,{width}]
            %positions = iota() shape=[1,9,1,2] axis=1 start=500
            %turns = rotations(%positions) widths=[4,{}] theta=2000.0
            %y = rope(%x, %turns{scale}) pairing={pairing} {eps}"#,
            width - 4
        );
        // An angle of 500 is itself rounded to 3e-5.
        check_with(&stage(&body), tuning, &[], 5e-5, |value| value);
    }
}

#[test]
fn the_other_functions_stay_finite_far_from_zero() {
    for function in [
        "tanh",
        "sigmoid",
        "gelu_tanh",
        "sub(%w)",
        "sub_from(%w)",
        "div(%w)",
        "div_into(%w)",
        "relu",
        "prelu(%w)",
    ] {
        let body = format!(
            "%x = input \"x\" : f32[3,50]\n%w = input \"w\" : f32[3,1]\n%y = mul(%x, %x) |> mul(%x) |> {function}"
        );
        check_with(&stage(&body), &Tuning::hardware(), &[], 1e-5, |value| 6.0 * value);
    }
}
