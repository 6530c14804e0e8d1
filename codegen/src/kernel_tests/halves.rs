//! The variants whose products are f16: packed, and on cooperative matrices where the adapter has them.

use super::attention::attention;
use super::convolutions::forcing;
use super::quarters::{has_matrices, rewrite_in_quarters};
use super::transformers::{MASKS, grouped_attention};
use super::*;

/// An f16 is within 2⁻¹¹ of its value. Both factors round so, and then each of a run's 32 sums does, and
/// those errors are independent. That comes to about 1e-3.
const TOLERANCE: f64 = 2e-3;

const FITS: Traits = Traits {
    fits_f16: true,
    has_large_activations: false,
    runs_every_step: false,
    is_sensitive: false,
    kept_wide: &[],
};

/// Each variant with f16 products that the adapter can run, as a portable artifact has it.
fn variants() -> Vec<Tuning> {
    let mut variants = vec![Tuning::half()];
    if has_matrices(8) {
        variants.push(Tuning::on_matrices(8, 32));
    }
    if has_matrices(8) || has_matrices(16) {
        variants.push(Tuning::on_matrices(16, 64));
    }
    variants
}

/// Each schedule with f16 products, and a variant that has it.
fn schedules() -> Vec<(Schedule, Tuning)> {
    let mut schedules: Vec<(Schedule, Tuning)> = Vec::new();
    for tuning in variants() {
        for &schedule in tuning.schedules.iter().chain(&tuning.alternatives) {
            if schedule.takes_halves() && schedules.iter().all(|(earlier, _)| *earlier != schedule) {
                schedules.push((schedule, tuning.clone()));
            }
        }
    }
    schedules
}

fn error(text: &str, tuning: &Tuning, adjust: impl Fn(f32) -> f32) -> Result<f64, diffc_runtime::Error> {
    let compiled = Compiled::new(text, tuning, Limits::default(), DType::F16, FITS, &[]);
    if tuning.uses.matrices == Some(16) && !has_matrices(16) {
        rewrite_in_quarters(compiled.folder.path());
    }
    compiled.error(adjust)
}

/// Fails unless a graph is right, and has rounded as f16 does.
fn check_halves(text: &str, tuning: &Tuning) {
    let error = error(text, tuning, |value| value).unwrap();
    assert!((1e-5..TOLERANCE).contains(&error), "off by {error} under {tuning:?}:\n{text}");
}

fn assert_overflows(text: &str, tuning: &Tuning, adjust: impl Fn(f32) -> f32) {
    let outcome = error(text, tuning, adjust);
    let name = tuning.name();
    assert!(matches!(outcome, Err(diffc_runtime::Error::NotFinite { .. })), "{outcome:?} in {name}:\n{text}");
}

/// The variant with its last schedule, which is its own kind of product, forced on a graph's contractions.
fn forcing_own(text: &str, tuning: &Tuning, algorithm: Algorithm) -> Tuning {
    let schedule = *tuning.schedules.last().unwrap();
    forcing(text, tuning, |choice| *choice == Choice { algorithm, schedule })
}

const DIRECT: Algorithm = Algorithm::Direct { shares: 1 };

#[test]
fn convolutions_under_every_schedule() {
    // The first is ragged in every way. The second has whole tiles, and joins its input.
    let cases = [
        "%x = input \"x\" : f32[2,9,8,44]
        %y = contract(%x, cast(@\"w\"[70,3,3,44], f16)) pad=[1,1,0,0] |> add(@\"b\"[1,1,1,70])",
        "%a = input \"a\" : f32[1,256,40]\n%b = input \"b\" : f32[1,256,56]
        %y = contract(%a, %b, cast(@\"w\"[128,1,1,96], f16))",
    ];
    for (index, (schedule, tuning)) in schedules().into_iter().enumerate() {
        let text = stage(cases[usize::from(index % 3 == 2)]);
        let wanted = Choice { algorithm: DIRECT, schedule };
        check_halves(&text, &forcing(&text, &tuning, |choice| *choice == wanted));
    }
}

#[test]
fn shares_phases_and_bytes() {
    let cases = [
        ("cast(@\"w\"[22,3,3,72], f16)) pad=[1,0,1,0]", Algorithm::Direct { shares: 2 }),
        ("cast(@\"w\"[36,3,3,72], f16)) upsample=2 pad=[1,1,1,1]", Algorithm::Phases),
        // Unscaled, these bytes times these inputs would overflow.
        ("row_bytes(@\"w\"[22,1,1,72]))", DIRECT),
    ];
    // These differ only in their loaders, which all schedules share. So the variants take turns.
    for ((rest, algorithm), tuning) in cases.into_iter().zip(variants().iter().cycle()) {
        let text = stage(&format!(
            "%x = input \"x\" : f32[1,5,7,72]\n%h = mul(%x, fill(300.0, [1,1,1,1]))\n%y = contract(%h, {rest}"
        ));
        check_halves(&text, &forcing_own(&text, tuning, algorithm));
    }
}

#[test]
fn matrices_in_blocks() {
    for tuning in variants() {
        for text in [blocks::layer("int4", 96), blocks::layer("q8_0", 72)] {
            check_halves(&text, &forcing_own(&text, &tuning, DIRECT));
        }
    }
}

#[test]
fn packed_attention_for_heads_of_7_to_160() {
    for (heads, width) in [(2, 7), (2, 64), (2, 80), (1, 128), (1, 160)] {
        check_halves(&attention(2, 70, 45, heads, width).replace("0.7", "0.3"), &Tuning::half());
    }
    // Only many queries and keys get the largest tiles.
    check_halves(&attention(2, 130, 260, 32, 40).replace("0.7", "0.3"), &Tuning::half());
}

#[test]
fn attention_on_matrices_in_one_stage_and_in_two() {
    for tuning in variants().iter().filter(|tuning| tuning.uses.matrices.is_some()) {
        let width = if tuning.uses.matrices == Some(8) { 20 } else { 72 };
        check_halves(&attention(2, 70, 45, 2, width).replace("0.7", "0.3"), tuning);
    }
}

#[test]
fn attention_with_masks() {
    for tuning in variants() {
        check_halves(&attention(2, 9, 77, 2, 8).replace("%v)", "%v, fill(34, [1]))"), &tuning);
        check_halves(&attention(1, 77, 77, 2, 8).replace("scale=", "causal=true scale="), &tuning);
        let [causal, biased] = MASKS.map(|rest| grouped_attention(37, 8, rest));
        check_halves(&causal, &tuning);
        // Attention with a bias goes by bands, whose products are f32.
        assert!(error(&biased, &tuning, |value| value).unwrap() < 1e-5);
    }
}

#[test]
fn a_block_whose_activations_are_stored_as_f16() {
    let text = stage(
        r#"%x = input "x" : f32[2,50,32]
        %h = layer_norm(%x, @"n.weight"[32], @"n.bias"[32]) eps=1e-5
        %qkv = contract(%h, cast(@"qkv"[96,1,1,32], f16))
        %q = slice(%qkv) axis=2 start=0 len=32
        %k = slice(%qkv) axis=2 start=32 len=32
        %v = slice(%qkv) axis=2 start=64 len=32
        %a = attention(%q, %k, %v) heads=2 scale=0.25
        %y = contract(%a, cast(@"out"[32,1,1,32], f16))"#,
    );
    let tuning = forcing_own(&text, &variants().pop().unwrap(), DIRECT);
    check_halves(&text, &Tuning { least_narrowed_bytes: Some(0), ..tuning });
}

#[test]
fn every_kind_of_overflow_fails_the_run() {
    let layer = |weight: f32| {
        stage(&format!(
            "%x = input \"x\" : f32[1,32,64]\n%y = contract(%x, cast(fill({weight:?}, [16,1,1,64]), f16))"
        ))
    };
    for tuning in variants().into_iter().take(2) {
        // One input does not fit, though the result would.
        let faint = layer(1e-3);
        let has_one_huge = |value: f32| if value > 0.995 { 7e4 } else { value };
        assert_overflows(&faint, &forcing_own(&faint, &tuning, DIRECT), has_one_huge);
        // The scores fit, but too coarsely.
        assert_overflows(&attention(1, 8, 32, 1, 8), &tuning, |value| value * 50.0);
    }
    // Every factor fits, and a run's sum does not.
    let loud = layer(100.0);
    assert_overflows(&loud, &forcing_own(&loud, &Tuning::half(), DIRECT), |_| 30.0);
}

#[test]
fn a_graph_that_could_hide_an_overflow_keeps_to_f32() {
    let text = stage(
        r#"%x = input "x" : f32[1,64,64]
        %h = contract(%x, cast(@"a"[64,1,1,64], f16))
        %y = contract(%h, cast(@"b"[64,1,1,64], f16)) |> min(fill(1.0, [1,1,1]))"#,
    );
    let tuning = Tuning { least_narrowed_bytes: Some(0), ..Tuning::half() };
    assert!(error(&text, &tuning, |value| value * 1e6).unwrap() < 1e-5);
}

#[test]
fn a_native_platform_has_matrices_exactly_where_the_adapter_has_them() {
    let platform = native();
    let has_variant = platform.tunings.iter().any(|tuning| tuning.uses.matrices.is_some());
    assert_eq!(has_variant, platform.offered.features.iter().any(|name| name.contains("matrix")));
}
