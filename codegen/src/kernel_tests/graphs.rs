//! The small kernels, and whole graphs.

use super::*;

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
    let one_block_each =
        Schedule { rows: 4, quads: 1, team: [1, 1], sharing: Sharing::Workgroup { depth: 1 } };
    let body = "%x = input \"x\" : f32[262149,2]\n%y = linear(%x, @\"w\"[3,2])";
    check(&stage(body), &Tuning { schedules: vec![one_block_each], ..Tuning::hardware() });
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
    let text = include_str!("decoder.ir");
    // Bands with halos, matrices by rows and by inputs, and attention by ranges of keys.
    let limits = Limits { binding_bytes: 10 << 10, flops: 1 << 22, terms: 256 };
    let traits = Traits { has_large_activations: true, ..Traits::default() };
    let compiled = Compiled::new(text, &Tuning::hardware(), limits, DType::F32, traits, &[]);
    let error = compiled.error(|value| value).unwrap();
    assert!(error < 2e-5, "off by {error}");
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

#[test]
fn activations_as_f16_where_the_stage_fits_it() {
    // The keys and values of 6 channels are views that no quad is aligned in.
    let text = stage(
        r#"%x = input "x" : f32[2,50,12]
        %context = input "context" fixed=true : f32[2,9,8]
        %kv = contract(%context, cast(@"kv"[24,1,1,8], f16))
        %k = slice(%kv) axis=2 start=0 len=12
        %v = slice(%kv) axis=2 start=12 len=12
        %a = attention(%x, %k, %v) heads=2 scale=0.7
        %h = layer_norm(%a, @"n.weight"[12], @"n.bias"[12]) eps=1e-5
        %gate = contract(%h, cast(@"gate"[48,1,1,12], f16)) |> gelu
        %gated = contract(%h, cast(@"up"[48,1,1,12], f16)) |> mul(%gate)
        %y = contract(%gated, cast(@"down"[12,1,1,48], f16))"#,
    );
    let traits = Traits { fits_f16: true, ..Traits::default() };
    for family in families() {
        let tuning = Tuning { least_narrowed_bytes: Some(0), ..family };
        let error = Compiled::new(&text, &tuning, Limits::default(), DType::F16, traits, &[])
            .error(|value| value)
            .unwrap();
        assert!((1e-5..2e-3).contains(&error), "{error}");
        let loud = text.replace("|> gelu", "|> mul(fill(1e6, [1,1,1]))");
        let outcome =
            Compiled::new(&loud, &tuning, Limits::default(), DType::F16, traits, &[]).error(|value| value);
        assert!(matches!(outcome, Err(diffc_runtime::Error::NotFinite { .. })), "{outcome:?}");
    }
}
