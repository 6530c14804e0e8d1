//! Paints with an artifact from inside an app, which needs only the `diffc-runtime` crate.
//!
//!     cargo run --release --example embed -- site/ out.png

use std::ops::ControlFlow;

use diffc_runtime::{Model, Progress, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let (artifact, output) = arguments.next().zip(arguments.next()).ok_or("usage: embed ARTIFACT OUT.png")?;

    let mut model = Model::load(artifact)?;
    eprintln!("painting on {}", model.adapter());
    let picture = model.generate_with(&Settings::default().seed(7), |progress| {
        if let Progress::Sampling { done, total, .. } = progress {
            eprintln!("step {done} of {total}");
        }
        ControlFlow::Continue(()) // `Break` cancels.
    })?;

    let mut png = png::Encoder::new(std::fs::File::create(output)?, picture.width, picture.height);
    png.set_color(if picture.channels == 1 { png::ColorType::Grayscale } else { png::ColorType::Rgb });
    Ok(png.write_header()?.write_image_data(&picture.pixels)?)
}
