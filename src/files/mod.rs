//! How diffc writes and deletes, so that nothing of the user's is lost or left behind.
//!
//! Every command writes through an [`OutputFile`] or a [`Destination`], which is a folder. Both keep
//! the same rules:
//!
//! - The place is checked before any work is spent on the contents.
//! - No output replaces one of the run's [`Inputs`], or anything that is read-only.
//! - The contents are built in a [`Workspace`] beside their place, and appear whole or not at all.
//! - What is replaced passes its mode and its owner on.
//! - A file is deleted only if a mark or a list shows that diffc [wrote](written) it.

mod access;
mod destination;
mod inputs;
mod output_file;
mod shared_packs;
mod workspace;
pub(crate) mod written;

pub(crate) use self::destination::{Contents, Destination, Staging};
pub(crate) use self::inputs::Inputs;
pub(crate) use self::output_file::{OutputFile, Place};
pub(crate) use self::shared_packs::SharedPacks;
use self::workspace::Workspace;
pub(crate) use self::workspace::{Scratch, clean_up_on_interrupt, remove_abandoned};
