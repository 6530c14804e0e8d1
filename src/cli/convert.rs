//! `diffc convert`

use std::path::PathBuf;

use super::output;
use crate::files::{Contents, Destination, Inputs, Place};
use crate::{Result, convert, source};

/// Write a model's tensors in another format, keeping their names, types and values
///
/// The model may be of any architecture. Its config is not copied.
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Safetensors, a PyTorch checkpoint, an .npz, an IRPA archive, a pack or its manifest, a diffusers folder, or a Hugging Face name
    model: PathBuf,

    /// The format to write
    #[arg(long, value_name = "FORMAT")]
    to: Format,

    /// The file to write or, for a pack, the folder
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A folder with manifest.json and hashed shards
    TrellisWebgpuPack,
    /// One file
    Safetensors,
}

pub(super) fn run(Arguments { model, to, output }: Arguments) -> Result<()> {
    let open = || {
        let (checkpoint, files) = source::list_inputs(|| crate::models::open_tensors(&model))?;
        checkpoint.notes.iter().for_each(|note| output::note(&format!("note: {note}")));
        Ok::<_, crate::Failure>((checkpoint, Inputs::of_files(&files)))
    };
    match to {
        Format::TrellisWebgpuPack => {
            let destination = Destination::new(&output, Contents::TrellisPack)?;
            let (checkpoint, inputs) = open()?;
            convert::to_trellis_pack(&checkpoint, destination.stage(&inputs)?)?;
            output::print(&output.display().to_string())
        }
        Format::Safetensors => {
            let place = Place::new(&output)?;
            let (checkpoint, inputs) = open()?;
            let file = place.apart_from(&inputs)?;
            file.write_with(|file| convert::to_safetensors(&checkpoint, file, &output))?;
            output::print_saved("", &file)
        }
    }
}
