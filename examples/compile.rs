//! Compiles a model through the library, as a build script might.
//!
//!     cargo run --release --example compile -- google/ddpm-cifar10-32 site/

use diffc::{Options, Precision};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let (model, output) = arguments.next().zip(arguments.next()).ok_or("usage: compile MODEL DIR")?;

    let mut options = Options::default();
    options.precision = Precision::F32;
    for assumption in diffc::compile(model, output, &options)?.assumptions {
        eprintln!("assuming: {assumption}");
    }
    Ok(())
}
