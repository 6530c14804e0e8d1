//! Architectures are written once, in diffusers' current names and layouts. A [`Naming`] finds a
//! file's own: which prefix the model is behind, and how each of its tensors is spelled.

mod clip;
mod ldm;
mod ldm_unet;
mod tensorflow;

use std::collections::BTreeMap;

pub(super) use self::ldm_unet::spelling as ldm_spelling;
use crate::error::{Error, Result};
use crate::source::{Checkpoint, Family};

/// Whole segments of diffusers' names, and what another scheme has in their place.
type Respellings = &'static [(&'static str, &'static str)];

/// What diffusers called attention's layers before version 0.17.
const OLD_PROJECTIONS: Respellings =
    &[("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")];

/// The default is a file's names exactly as they are.
#[derive(Debug, Default)]
pub(super) struct Naming {
    /// What precedes every name, such as `first_stage_model.`
    prefix: String,
    scheme: Scheme,
    /// Converters have mixed any of these with any scheme.
    projections: Respellings,
    /// Black Forest Labs keeps the quant convolutions inside the encoder and the decoder.
    nests_quant_convs: bool,
    /// `encoder.` or `decoder.`, where the file is that module's own and so leaves its name out.
    lone_half: &'static str,
}

#[derive(Debug, Default)]
enum Scheme {
    #[default]
    Diffusers,
    /// `top_level` is the number of the up block that runs first.
    Ldm {
        top_level: usize,
    },
    TensorFlow {
        top_level: usize,
        suffix: String,
    },
    /// Each module of diffusers' conditional UNet, and its path in the file.
    LdmUnet(BTreeMap<String, String>),
    Clip(clip::Spelling),
}

impl Naming {
    /// How a checkpoint names a model of the family, if any of its names is of that family.
    pub(super) fn find(checkpoint: &Checkpoint, family: Family) -> Result<Option<Self>> {
        match family {
            Family::TextEncoder => return Ok(Self::of_text_encoders(checkpoint).into_iter().next()),
            Family::ConditionalUnet => return Self::of_conditional_unet(checkpoint),
            Family::Unet | Family::Autoencoder => {}
        }
        let suffix = tensorflow::suffix(checkpoint.names(), checkpoint.wants_averages != Some(false));
        let names: Vec<&str> = checkpoint.live_names().filter(|name| name.ends_with(&suffix)).collect();
        let behind = |prefix: &str| -> Vec<&str> {
            names.iter().filter_map(|name| name.strip_prefix(prefix)).collect()
        };
        let with_prefix = |prefix: &str| Self::of(prefix, &behind(prefix), &suffix);

        if family == Family::Autoencoder
            && let Some(prefix) = commonest_prefix(checkpoint, &names, starts_autoencoder)?
        {
            return Ok(Some(with_prefix(prefix)));
        }
        let outside_halves: Vec<&str> =
            names.iter().copied().filter(|name| prefix(name, starts_autoencoder).is_none()).collect();
        let Some(prefix) = commonest_prefix(checkpoint, &outside_halves, starts_network)? else {
            return Ok(None);
        };
        let inside = behind(prefix);
        let has = |starts: &[&str]| {
            inside
                .iter()
                .flat_map(|name| segments(name))
                .any(|segment| starts.iter().any(|start| segment.starts_with(start)))
        };
        let lone_half = match (has(&["time_", "temb"]), has(&["down"]), has(&["up"])) {
            (false, true, false) => "encoder.",
            (false, false, true) => "decoder.",
            _ => "",
        };
        Ok((lone_half.is_empty() == (family == Family::Unet))
            .then(|| Self { lone_half, ..with_prefix(prefix) }))
    }

    /// One for each text encoder in the file, in the order of their prefixes.
    pub(super) fn of_text_encoders(checkpoint: &Checkpoint) -> Vec<Self> {
        let naming = |(prefix, spelling)| Self { prefix, scheme: Scheme::Clip(spelling), ..Self::default() };
        clip::find(checkpoint).map(naming).collect()
    }

    fn of_conditional_unet(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let starts_unet = |name: &str| starts_network(name) || ldm_unet::starts_unet(name);
        let names: Vec<&str> =
            checkpoint.live_names().filter(|name| prefix(name, starts_autoencoder).is_none()).collect();
        Ok(commonest_prefix(checkpoint, &names, starts_unet)?.map(|prefix| {
            let has = |start: &str| checkpoint.has_name_starting(&format!("{prefix}{start}"));
            let scheme = if has("input_blocks.") {
                Scheme::LdmUnet(ldm_unet::modules(has))
            } else {
                Scheme::Diffusers
            };
            Self { prefix: prefix.into(), scheme, ..Self::default() }
        }))
    }

    /// `names` have lost their prefix.
    fn of(prefix: &str, names: &[&str], suffix: &str) -> Self {
        let networks: Vec<&str> =
            names.iter().map(|name| without_half(name)).filter(|name| starts_network(name)).collect();
        let has = |wanted: &str| networks.iter().any(|name| segments(name).any(|segment| segment == wanted));
        let top_level = networks.iter().filter_map(|name| ldm::level(name, "up")).max().unwrap_or(0);
        let scheme = if networks.iter().any(|name| name.contains('/')) {
            Scheme::TensorFlow { top_level, suffix: suffix.into() }
        } else if networks
            .iter()
            .filter_map(|name| segments(name).next())
            .any(|root| ldm::OWN_ROOTS.contains(&root))
        {
            Scheme::Ldm { top_level }
        } else {
            Scheme::Diffusers
        };
        let is_used = |spelling: &Respellings| spelling.iter().any(|(_, own)| has(own));
        let projections = match [OLD_PROJECTIONS, ldm::PROJECTIONS].into_iter().find(is_used) {
            Some(spelling) => spelling,
            None if has("to_q") || matches!(scheme, Scheme::Diffusers) => &[],
            None => ldm::PROJECTIONS,
        };
        let nests_quant_convs = names
            .iter()
            .any(|name| ldm::NESTED_QUANT_CONVS.iter().any(|(_, nested)| name.starts_with(nested)));
        Self { prefix: prefix.into(), scheme, projections, nests_quant_convs, lone_half: "" }
    }

    /// The file's name for a tensor.
    pub(super) fn tensor(&self, name: &str) -> String {
        match (&self.scheme, name.rsplit_once('.')) {
            (Scheme::Clip(spelling), _) => format!("{}{}", self.prefix, spelling.path(name)),
            (_, None) => format!("{}{name}", self.prefix),
            (Scheme::TensorFlow { suffix, .. }, Some((layer, parameter))) => {
                format!("{}{}{suffix}", self.module(layer), tensorflow::parameter(layer, parameter))
            }
            (_, Some((layer, parameter))) => self.module(layer) + parameter,
        }
    }

    /// What the names of all of a module's tensors start with in the file.
    pub(super) fn module(&self, module: &str) -> String {
        let mut path = respell(&format!("{module}."), self.projections);
        if self.nests_quant_convs {
            path = respell(&path, ldm::NESTED_QUANT_CONVS);
        }
        let path = path.strip_prefix(self.lone_half).unwrap_or(&path);
        let path = match self.scheme {
            Scheme::Diffusers => path.into(),
            Scheme::LdmUnet(ref modules) => ldm_unet::path(path, modules),
            Scheme::Clip(spelling) => spelling.path(path),
            Scheme::Ldm { top_level } => ldm::path(path, top_level),
            Scheme::TensorFlow { top_level, .. } => tensorflow::path(&ldm::path(path, top_level)),
        };
        format!("{}{path}", self.prefix)
    }

    /// For each of PyTorch's axes, its place in a stored tensor of this rank.
    pub(super) fn axes(&self, name: &str, rank: usize) -> Vec<usize> {
        match (&self.scheme, rank) {
            (Scheme::Clip(spelling), 2) if spelling.transposes(name) => vec![1, 0],
            (Scheme::TensorFlow { .. }, 2) => vec![1, 0],
            (Scheme::TensorFlow { .. }, 4) => vec![3, 2, 0, 1],
            _ => (0..rank).collect(),
        }
    }

    /// Which third of the stored tensor's rows a tensor is, where q, k and v are stored as one.
    pub(super) fn third(&self, name: &str) -> Option<usize> {
        self.is_open_clip().then(|| clip::third(name))?
    }

    pub(super) fn is_open_clip(&self) -> bool {
        matches!(self.scheme, Scheme::Clip(clip::Spelling::OpenClip { .. }))
    }

    pub(super) fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Whether a name of the file is that of a weight in the module, as against an optimiser's
    /// slot, a counter, or a plain copy beside the moving average.
    pub(super) fn is_weight_of(&self, name: &str, module: &str) -> bool {
        name.starts_with(&self.module(module))
            && match &self.scheme {
                Scheme::TensorFlow { suffix, .. } => {
                    name.strip_suffix(suffix).is_some_and(tensorflow::is_parameter)
                }
                _ => true,
            }
    }

    /// Whether these are the names of DDPM's own checkpoints, or of their early conversions.
    pub(super) fn dates_from_ddpm(&self) -> bool {
        !self.projections.is_empty() || !matches!(self.scheme, Scheme::Diffusers)
    }

    pub(super) fn reads_moving_averages(&self) -> bool {
        matches!(&self.scheme, Scheme::TensorFlow { suffix, .. } if suffix.starts_with(tensorflow::MOVING_AVERAGE))
    }

    /// For people: "LDM's names, behind `vae.`"
    pub(super) fn describe(&self) -> String {
        let whose = match self.scheme {
            Scheme::Diffusers if self.projections.is_empty() => "diffusers'",
            Scheme::Diffusers => "diffusers' older",
            Scheme::Ldm { .. } if self.nests_quant_convs => "Black Forest Labs'",
            Scheme::Ldm { .. } | Scheme::LdmUnet(_) => "LDM's",
            Scheme::Clip(_) if self.is_open_clip() => "OpenCLIP's",
            Scheme::Clip(_) => "transformers'",
            Scheme::TensorFlow { .. } => "TensorFlow's",
        };
        if self.prefix.is_empty() {
            format!("{whose} names")
        } else {
            format!("{whose} names, behind {:?}", self.prefix)
        }
    }
}

/// Applies respellings to a path that ends with a dot.
fn respell(path: &str, respellings: Respellings) -> String {
    let replace =
        |path: String, (from, to): &(&str, &str)| path.replace(&format!(".{from}."), &format!(".{to}."));
    respellings.iter().fold(format!(".{path}"), replace).split_off(1)
}

fn segments(name: &str) -> impl Iterator<Item = &str> {
    name.split(['.', '/'])
}

/// Whether a name starts with a part that UNets, encoders and decoders are made of.
fn starts_network(name: &str) -> bool {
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
        || ldm::level(name, "down").or(ldm::level(name, "up")).is_some()
}

fn without_half(name: &str) -> &str {
    name.strip_prefix("encoder.").or(name.strip_prefix("decoder.")).unwrap_or(name)
}

fn starts_autoencoder(name: &str) -> bool {
    let network = without_half(name);
    network.len() < name.len() && starts_network(network)
}

/// The whole segments before the first one at which a model starts.
fn prefix(name: &str, starts_model: fn(&str) -> bool) -> Option<&str> {
    let mut starts = [0].into_iter().chain(name.match_indices(['.', '/']).map(|(at, _)| at + 1));
    starts.find(|&start| starts_model(&name[start..])).map(|start| &name[..start])
}

/// The prefix with the most tensors of a model behind it. Bare names win a tie.
fn commonest_prefix<'a>(
    checkpoint: &Checkpoint,
    names: &[&'a str],
    starts_model: fn(&str) -> bool,
) -> Result<Option<&'a str>> {
    let mut counts = BTreeMap::new();
    names
        .iter()
        .filter_map(|name| prefix(name, starts_model))
        .for_each(|prefix| *counts.entry(prefix).or_insert(0) += 1);
    let most = counts.values().copied().max();
    let mut winners = counts.into_iter().filter(|&(_, count)| Some(count) == most).map(|(prefix, _)| prefix);
    match (winners.next(), winners.next()) {
        (Some(first), Some(second)) if !first.is_empty() => Err(Error::Model(format!(
            "{:?} holds two models, behind {first:?} and {second:?}; save the one that you want in a file of its own",
            checkpoint.path
        ))),
        (first, _) => Ok(first),
    }
}
