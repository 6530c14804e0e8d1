//! Convolutions and linear layers, by each algorithm.

use super::*;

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
    each_schedule().iter().for_each(|tuning| _ = check(&stage(body), tuning));
}

/// The tuning with the first candidate that `is_wanted` as the winner for each of a graph's contractions.
pub(super) fn forcing(text: &str, tuning: &Tuning, is_wanted: impl Fn(&Choice) -> bool) -> Tuning {
    let graph =
        diffc_passes::optimize(parse(text).unwrap().remove(0), Default::default(), |_, _| {}).unwrap();
    let winner =
        |shape: Shape| (shape.to_string(), shape.candidates(tuning).into_iter().find(&is_wanted).unwrap());
    Tuning {
        winners: graph.values().filter_map(|value| Shape::of(&graph, value)).map(winner).collect(),
        ..tuning.clone()
    }
}

#[test]
fn winograd_with_a_norm_before_it_and_a_residual_after_it() {
    for (seed, family) in families().iter().enumerate() {
        for side in [2, 4] {
            let shapes = (
                1..=2usize,
                5..=19usize,
                5..=21usize,
                prop::collection::vec(channels(20), 1..=2),
                channels(40),
            );
            let window = (1..=2usize, [0..=1usize, 0..=1, 0..=1, 0..=1], any::<bool>());
            for_cases(
                seed + side,
                2,
                (shapes, window),
                |((batch, height, width, widths, outputs), (upsample, pad, narrow))| {
                    let ((declarations, sources), channels) =
                        (inputs(&[batch, height, width], &widths), widths.iter().sum::<usize>());
                    let result = List(&[
                        batch,
                        upsample * height + pad[0] + pad[2] - 2,
                        upsample * width + pad[1] + pad[3] - 2,
                        outputs,
                    ])
                    .to_string();
                    let text = stage(&format!(
                    "{declarations}%r = input \"r\" : f32{result}
                    %h = normalize({sources}@\"g.weight\"[{channels}], @\"g.bias\"[{channels}]) groups=1 eps=1e-5 |> silu
                    %s = silu(%r)
                    %y = contract(%h, cast(@\"w\"[{outputs},3,3,{channels}], {})) upsample={upsample} pad={} |> add(%s)",
                    if narrow { "f16" } else { "f32" },
                    List(&pad)
                ));
                    // The smallest bands, of which most cases have several.
                    let tuning = Tuning {
                        band_bytes: 1,
                        ..forcing(&text, family, |choice| choice.algorithm == Algorithm::Winograd { side })
                    };
                    let shaders = check(&text, &tuning);
                    assert!(
                        shaders.contains(&format!("winograd{side}_input")) && !shaders.contains("norm_apply"),
                        "{shaders}"
                    );
                },
            );
        }
    }
}

#[test]
fn upsampling_and_a_convolution_as_four_phases() {
    for (family, outputs) in families().iter().zip([8, 35, 44]) {
        let text = stage(&format!(
            "%x = input \"x\" : f32[2,5,7,10]
            %r = input \"r\" : f32[2,10,14,{outputs}]
            %s = silu(%r)
            %y = contract(%x, @\"w\"[{outputs},3,3,10]) upsample=2 pad=[1,1,1,1] |> add(@\"b\"[1,1,1,{outputs}]) |> add(%s)"
        ));
        assert!(
            check(&text, &forcing(&text, family, |choice| choice.algorithm == Algorithm::Phases))
                .contains("conv2x2_phases")
        );
    }
}

#[test]
fn long_sums_in_shares() {
    for (family, (taps, shares)) in families().iter().zip([(3, 5), (1, 2), (3, 4)]) {
        let text = stage(&format!(
            "%a = input \"a\" : f32[1,4,3,100]
            %b = input \"b\" : f32[1,4,3,58]
            %y = contract(%a, %b, @\"w\"[22,{taps},{taps},158]) pad=[1,0,1,0] |> silu"
        ));
        assert!(
            check(&text, &forcing(&text, family, |choice| choice.algorithm == Algorithm::Direct { shares }))
                .contains("add_shares")
        );
    }
}

#[test]
fn the_tuners_alternatives() {
    let text = stage(
        r#"%x = input "x" : f32[2,9,8,44]
        %y = contract(%x, cast(@"w"[70,3,3,44], f16)) pad=[1,1,0,0] |> add(@"b"[1,1,1,70])"#,
    );
    for family in families() {
        for schedule in &family.alternatives {
            let tuning = forcing(&text, &family, |choice| {
                choice.schedule == *schedule && choice.algorithm == Algorithm::Direct { shares: 1 }
            });
            check(&text, &tuning);
        }
    }
}

#[test]
fn tiles_in_blocks_cover_the_whole_result() {
    // 16 tiles down and 9 across, for each of two shares.
    let text = stage("%x = input \"x\" : f32[1,510,128]\n%y = contract(%x, @\"w\"[280,1,1,128])");
    let small = Schedule { rows: 4, quads: 1, team: [8, 8], sharing: Sharing::Workgroup { depth: 4 } };
    let wanted = Choice { algorithm: Algorithm::Direct { shares: 2 }, schedule: small };
    check(&text, &forcing(&text, &Tuning::hardware(), |choice| *choice == wanted));
}

#[test]
fn bytes_go_through_winograd_on_a_gpu() {
    let text = stage(
        "%x = input \"x\" : f32[1,9,10,12]\n%y = contract(%x, row_bytes(@\"w\"[20,3,3,12])) pad=[1,1,1,1]",
    );
    let tuning =
        forcing(&text, &Tuning::hardware(), |choice| choice.algorithm == Algorithm::Winograd { side: 4 });
    assert!(check(&text, &tuning).contains("winograd4_weights"));
}
