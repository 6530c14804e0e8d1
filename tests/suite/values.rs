//! Finding a wrong number: `run --value`, `run --compare`, and the layers that profiles and faults name.

use std::collections::BTreeMap;

use diffc_ir::Tensor;
use safetensors::Dtype;

use crate::support::{Sandbox, encode, load};

const RUN: &str = "run model.ir --stage net --inputs in.safetensors";

fn with_graph(shape: &[usize], x: impl Fn(usize) -> f32, body: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let graph =
        format!("diffc-ir 1\nstage net {{\n%x = input \"x\" : f32{shape:?}\n{body}\noutput \"y\" = %y\n}}");
    sandbox.write("model.ir", graph);
    let x = Tensor { shape: shape.into(), data: (0..shape.iter().product()).map(x).collect() };
    sandbox.write("in.safetensors", encode(&BTreeMap::from([("x".into(), x)]), Dtype::F32));
    sandbox
}

/// A comparison that fails still prints its errors, which this gives.
#[track_caller]
fn fails(sandbox: &Sandbox, arguments: &str, phrases: &[&str]) -> String {
    let output = sandbox.run(arguments);
    assert_eq!(output.code, Some(1), "{}", output.stderr);
    assert!(phrases.iter().all(|phrase| output.stderr.contains(phrase)), "{}", output.stderr);
    output.stdout
}

#[test]
fn a_value_is_written_in_the_graphs_own_layout_though_it_would_be_fused_away() {
    let body = "%sum = conv2d(%x, fill(1.0, [3,2,1,1]))\n%layer.shifted = add(%sum, fill(-5.0, [1,1,1,1]))\n\
                %layer.cut = relu(%layer.shifted)\n%y = mul(%layer.cut, %layer.cut)";
    let sandbox = with_graph(&[1, 2, 1, 3], |index| index as f32, body);
    sandbox.ok(&format!("{RUN} --value %sum --value layer.* -o out.safetensors"));
    let values = load(&sandbox.path("out.safetensors"));
    assert_eq!(Vec::from_iter(values.keys()), ["layer.cut", "layer.shifted", "sum", "y"]);
    for (name, row) in [("sum", [3.0, 5.0, 7.0]), ("layer.shifted", [-2.0, 0.0, 2.0]), ("y", [0.0, 0.0, 4.0])]
    {
        assert_eq!(
            (&values[name].shape[..], &values[name].data),
            (&[1, 3, 1, 3][..], &row.repeat(3)),
            "{name}"
        );
    }

    sandbox.refuses(
        &format!("{RUN} --value layer.cat -o new"),
        &["no value \"layer.cat\"", "nearest are: layer.cut."],
    );
    sandbox.refuses(&format!("{RUN} --value sum -o model.ir"), &["model.ir"]);
    sandbox.ok("compile model.ir -o out");
    sandbox.refuses("run out --stage net --inputs in.safetensors --compare", &["an artifact has no graph"]);
}

#[test]
fn the_first_value_that_is_not_finite_is_named_though_its_dispatch_has_another_name() {
    let body = "%ms = mul(%x, %x)\n%less = sub(%ms, fill(9.0, [1]))\n%r = rsqrt(%less)\n%y = mul(%r, %x)";
    let mut sandbox = with_graph(&[4], |index| index as f32 / 2.0, body);
    fails(
        &sandbox,
        &format!("{RUN} --compare"),
        &["not finite is %r = rsqrt : f32[4]", "cause is in the graph"],
    );
    sandbox.ok("compile model.ir -o out");
    sandbox.set("DIFFC_FIND_FAULT", "1");
    sandbox
        .refuses("run out --stage net --inputs in.safetensors -o new", &[r#""ms" or "less" or "r" or "y""#]);
}

#[test]
fn the_first_value_that_rounding_spoils_is_named() {
    // In f16 both weights are 1, so only their difference is far off.
    let body = "%one = linear(%x, fill(1.0001, [8,8]))\n%other = linear(%x, fill(1.0002, [8,8]))\n\
                %gap = sub(%other, %one)\n%y = add(%gap, %one)";
    let sandbox = with_graph(&[2, 8], |index| index as f32, body);
    let errors =
        fails(&sandbox, &format!("{RUN} --compare"), &["first value that differs is %gap = sub : f32[2,8]"]);
    assert!(errors.contains("2.0e-4  %other = linear"), "{errors}");
    fails(&sandbox, &format!("{RUN} --compare --tolerance 1.5e-4"), &["differs is %other"]);
    sandbox.ok(&format!("{RUN} --compare --precision f32 --tolerance 0.01"));
}

#[test]
fn a_unet_with_a_short_context_agrees_with_the_interpreter_in_every_value() {
    let sandbox = crate::stable_diffusion::sandbox_with_few_layers();
    let wave = |shape: &[usize]| Tensor::from_fn(shape, |at| (at.iter().sum::<usize>() as f32).sin());
    let inputs = BTreeMap::from([
        ("sample".into(), wave(&[1, 4, 8, 8])),
        ("timestep".into(), Tensor::from_fn(&[1], |_| 500.0)),
        ("encoder_hidden_states".into(), wave(&[1, 5, 24])),
    ]);
    sandbox.write("in.safetensors", encode(&inputs, Dtype::F32));
    let flags =
        "--random-weights 1 --size 8x8 --precision f32 --stage unet --inputs in.safetensors --compare";
    let printed = sandbox.ok(&format!("run model.json {flags}")).stdout;
    assert!(printed.contains("%conv_out = conv2d") && printed.contains("no value differs"), "{printed}");
}

#[test]
fn a_profile_names_layers() {
    let sandbox = Sandbox::with_tiny_artifact();
    let printed = sandbox.ok("bench tiny --stage unet --runs 1 --profile").stdout;
    assert!(printed.contains("%  features\n") && printed.contains("  for noise\n"), "{printed}");
}
