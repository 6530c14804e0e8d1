//! A text form means the same with any line ends.

use crate::support::Sandbox;

#[test]
fn listings_graphs_and_descriptions() {
    let texts = [
        include_str!("../fuzz/header.txt"),
        include_str!("../fuzz/listing.txt"),
        include_str!("../references/int8/whole.mlir"),
        include_str!("../../examples/tiny-denoiser.ir"),
        include_str!("../../examples/ddpm-cifar10.json"),
    ];
    let sandbox = Sandbox::new();
    for text in texts {
        sandbox.write("model", text);
        let clean = sandbox.inspect("model");
        for line_end in ["\r", "\r\n"] {
            sandbox.write("model", text.replace('\n', line_end));
            assert_eq!(sandbox.inspect("model"), clean, "{line_end:?}");
        }
    }
}

#[test]
fn an_error_names_its_line() {
    let sandbox = Sandbox::new();
    for line_end in ["\n", "\r", "\r\n"] {
        sandbox.write("model", ["model/a [1]", "model/b [2]", "model/c [x]"].join(line_end));
        sandbox.refuses("inspect model", &["line 3"]);
    }
}
