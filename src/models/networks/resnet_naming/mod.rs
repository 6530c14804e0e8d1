//! The naming schemes of the networks that descend from DDPM's: its own UNet, and the autoencoders.
//! They are made of the same blocks, so their files come in the same spellings.

mod ldm;
mod tensorflow;

use crate::Result;
use crate::models::naming::{
    DIFFUSERS, Naming, Respellings, Scheme, commonest_prefix, prefix_of, respell, segments,
};
use crate::source::Checkpoint;

pub(crate) const LDM: Scheme = Scheme("LDM's");

/// What diffusers called attention's layers before version 0.17.
const OLD_PROJECTIONS: Respellings =
    &[("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")];

#[derive(Debug)]
struct ResnetNaming {
    prefix: String,
    paths: Paths,
    /// Converters have mixed each spelling of attention's layers with each kind of path.
    projections: Respellings,
    /// Black Forest Labs keeps the quant convolutions inside the encoder and the decoder.
    nests_quant_convs: bool,
    /// `encoder.` or `decoder.`, where the file holds that module alone and so leaves its name out.
    lone_half: &'static str,
}

/// `top_level` is the number of the up block that runs first.
#[derive(Debug)]
enum Paths {
    Diffusers,
    Ldm { top_level: usize },
    TensorFlow { top_level: usize, suffix: String },
}

/// How a file names a UNet without cross-attention, if it has one.
pub(super) fn find_unet(file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
    match Names::of(file).outside_autoencoders()? {
        Some(naming) if naming.lone_half.is_empty() => Ok(Some(Box::new(naming))),
        _ => Ok(None),
    }
}

/// How a file names an autoencoder or one half of it, if it has one.
pub(super) fn find_autoencoder(file: &Checkpoint) -> Result<Option<Box<dyn Naming>>> {
    let names = Names::of(file);
    if let Some(prefix) = commonest_prefix(file, &names.names, starts_autoencoder)? {
        return Ok(Some(Box::new(names.naming_behind(prefix))));
    }
    match names.outside_autoencoders()? {
        Some(naming) if !naming.lone_half.is_empty() => Ok(Some(Box::new(naming))),
        _ => Ok(None),
    }
}

/// The names in a file that may be a network's.
struct Names<'a> {
    file: &'a Checkpoint,
    names: Vec<&'a str>,
    /// What each of them ends with, in a TensorFlow checkpoint.
    suffix: String,
}

impl<'a> Names<'a> {
    fn of(file: &'a Checkpoint) -> Self {
        let suffix = tensorflow::suffix(file.names(), file.wants_averages != Some(false));
        let names = file.live_names().filter(|name| name.ends_with(&suffix)).collect();
        Self { file, names, suffix }
    }

    fn behind(&self, prefix: &str) -> Vec<&'a str> {
        self.names.iter().filter_map(|name| name.strip_prefix(prefix)).collect()
    }

    /// The network that is not inside an `encoder` or a `decoder`. With no timestep and only one
    /// direction, it is the lone half of an autoencoder.
    fn outside_autoencoders(&self) -> Result<Option<ResnetNaming>> {
        let mut names = self.names.clone();
        names.retain(|name| !is_in_autoencoder(name));
        let Some(prefix) = commonest_prefix(self.file, &names, starts_network)? else { return Ok(None) };

        let inside = self.behind(prefix);
        let has = |start: &str| inside.iter().any(|name| segments(name).any(|word| word.starts_with(start)));
        let has_time = has("time_") || has("temb");
        let lone_half = match (has("down"), has("up")) {
            (true, false) if !has_time => "encoder.",
            (false, true) if !has_time => "decoder.",
            _ => "",
        };
        Ok(Some(ResnetNaming { lone_half, ..self.naming_behind(prefix) }))
    }

    fn naming_behind(&self, prefix: &str) -> ResnetNaming {
        let inside = self.behind(prefix);
        let mut layers: Vec<&str> = inside.iter().map(|name| without_half(name)).collect();
        layers.retain(|name| starts_network(name));

        let top_level = layers.iter().filter_map(|name| ldm::level(name, "up")).max().unwrap_or(0);
        let has_ldm_root = |name: &&str| segments(name).next().is_some_and(|root| ldm::ROOTS.contains(&root));
        let paths = if layers.iter().any(|name| name.contains('/')) {
            Paths::TensorFlow { top_level, suffix: self.suffix.clone() }
        } else if layers.iter().any(has_ldm_root) {
            Paths::Ldm { top_level }
        } else {
            Paths::Diffusers
        };

        let has = |wanted: &str| layers.iter().any(|name| segments(name).any(|word| word == wanted));
        let is_used = |spelling: Respellings| spelling.iter().any(|(_, theirs)| has(theirs));
        let projections = if is_used(OLD_PROJECTIONS) {
            OLD_PROJECTIONS
        } else if is_used(ldm::PROJECTIONS) || !has("to_q") && !matches!(paths, Paths::Diffusers) {
            ldm::PROJECTIONS
        } else {
            &[]
        };

        let is_nested = |name: &&str| ldm::NESTED_QUANT_CONVS.iter().any(|(_, path)| name.starts_with(path));
        let nests_quant_convs = inside.iter().any(is_nested);
        ResnetNaming { prefix: prefix.into(), paths, projections, nests_quant_convs, lone_half: "" }
    }
}

impl Naming for ResnetNaming {
    fn scheme(&self) -> Scheme {
        match self.paths {
            Paths::Diffusers if self.projections.is_empty() => DIFFUSERS,
            Paths::Diffusers => Scheme("diffusers' older"),
            Paths::Ldm { .. } if self.nests_quant_convs => Scheme("Black Forest Labs'"),
            Paths::Ldm { .. } => LDM,
            Paths::TensorFlow { .. } => Scheme("TensorFlow's"),
        }
    }

    fn prefix(&self) -> &str {
        &self.prefix
    }

    fn module(&self, module: &str) -> String {
        let mut path = respell(&format!("{module}."), self.projections);
        if self.nests_quant_convs {
            path = respell(&path, ldm::NESTED_QUANT_CONVS);
        }
        let path = path.strip_prefix(self.lone_half).unwrap_or(&path);
        let path = match self.paths {
            Paths::Diffusers => path.into(),
            Paths::Ldm { top_level } => ldm::path(path, top_level),
            Paths::TensorFlow { top_level, .. } => tensorflow::path(&ldm::path(path, top_level)),
        };
        format!("{}{path}", self.prefix)
    }

    fn tensor(&self, name: &str) -> String {
        let Some((layer, parameter)) = name.rsplit_once('.') else { return format!("{}{name}", self.prefix) };
        match &self.paths {
            Paths::TensorFlow { suffix, .. } => {
                format!("{}{}{suffix}", self.module(layer), tensorflow::parameter(layer, parameter))
            }
            _ => self.module(layer) + parameter,
        }
    }

    fn axes(&self, _name: &str, rank: usize) -> Vec<usize> {
        match (&self.paths, rank) {
            (Paths::TensorFlow { .. }, 2) => vec![1, 0],
            (Paths::TensorFlow { .. }, 4) => vec![3, 2, 0, 1],
            _ => (0..rank).collect(),
        }
    }

    fn is_weight(&self, stored_name: &str) -> bool {
        match &self.paths {
            Paths::TensorFlow { suffix, .. } => {
                stored_name.strip_suffix(suffix).is_some_and(tensorflow::is_parameter)
            }
            _ => true,
        }
    }

    fn reads_moving_averages(&self) -> bool {
        matches!(&self.paths, Paths::TensorFlow { suffix, .. } if suffix.starts_with(tensorflow::MOVING_AVERAGE))
    }
}

/// Whether a name starts with a module that UNets, encoders and decoders are made of.
pub(super) fn starts_network(name: &str) -> bool {
    const ROOTS: [&str; 10] = [
        "conv_in",
        "time_embedding",
        "temb",
        "down_blocks",
        "mid_block",
        "mid",
        "up_blocks",
        "conv_norm_out",
        "norm_out",
        "conv_out",
    ];
    segments(name).next().is_some_and(|root| ROOTS.contains(&root))
        || ldm::level(name, "down").is_some()
        || ldm::level(name, "up").is_some()
}

pub(super) fn is_in_autoencoder(name: &str) -> bool {
    prefix_of(name, starts_autoencoder).is_some()
}

fn starts_autoencoder(name: &str) -> bool {
    let inside = without_half(name);
    inside.len() < name.len() && starts_network(inside)
}

fn without_half(name: &str) -> &str {
    name.strip_prefix("encoder.").or(name.strip_prefix("decoder.")).unwrap_or(name)
}
