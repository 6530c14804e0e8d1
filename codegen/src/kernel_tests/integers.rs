//! int8 weights and exact integer sums.

use super::*;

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
fn int8_weights_with_float_activations_and_magnitudes() {
    let body = r#"%x = input "x" : f32[2,5,6,19]
        %h = contract(%x, row_bytes(@"w"[37,3,3,19])) pad=[1,1,1,1]
        %y = magnitudes(%h)"#;
    families().iter().for_each(|family| _ = check(&stage(body), family));
}
