//! Group and layer norms.

use super::convolutions::forcing;
use super::*;

fn group_norm(outer: &[usize], widths: &[usize], groups: usize) -> String {
    let ((declarations, sources), channels) = (inputs(outer, widths), widths.iter().sum::<usize>());
    stage(&format!(
        "{declarations}%y = normalize({sources}@\"g.weight\"[{channels}], @\"g.bias\"[{channels}]) groups={groups} eps=1e-5 |> silu"
    ))
}

#[test]
fn group_norms_of_awkward_shapes() {
    for (seed, family) in reducers().iter().enumerate() {
        for_cases(
            seed,
            4,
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
fn layer_norms_of_awkward_widths_and_far_means() {
    for (family, width) in reducers().iter().flat_map(|family| [3, 40, 322].map(|width| (family, width))) {
        let body = format!(
            "%x = input \"x\" : f32[2,5,{width}]\n%y = layer_norm(%x, @\"g.weight\"[{width}], @\"g.bias\"[{width}]) eps=1e-5 |> gelu"
        );
        check_with(&stage(&body), family, &[], 3e-5, |value| 100.0 + value * 3f32.sqrt());
    }
}

#[test]
fn moments_from_winograds_output_with_a_mean_of_100_deviations() {
    // The chunks have one tile, four tiles, and two tiles in many bands.
    let cases = [
        (Tuning::software(), 4, "2,8,12"),
        (Tuning::hardware(), 4, "2,8,12"),
        (Tuning::hardware(), 2, "2,8,12"),
        (Tuning::hardware(), 4, "1,128,256"),
    ];
    for (family, side, pixels) in cases {
        let text = stage(&format!(
            "%x = input \"x\" : f32[{pixels},4]
            %h = contract(%x, @\"w\"[64,3,3,4]) pad=[1,1,1,1] |> add(fill(50.0, [1,1,1,1]))
            %y = normalize(%h, @\"g.weight\"[64], @\"g.bias\"[64]) groups=8 eps=1e-5"
        ));
        let tuning = Tuning { band_bytes: 4 << 20, ..family };
        let tuning = forcing(&text, &tuning, |choice| choice.algorithm == Algorithm::Winograd { side });
        // The values themselves round by 4e-6, which is 1e-5 of a deviation.
        let shaders = check_with(&text, &tuning, &[], 5e-5, |value| value);
        assert!(shaders.contains("_moments.") && !shaders.contains("norm_moments"), "{shaders}");
    }
}
