//! `artifact.json`: the stages, their plans, and the recipe that joins them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::recipe::Recipe;
use super::{AdapterFile, AdapterKind, Bundle, Capabilities};
use crate::Error;

pub const INDEX_FILE: &str = "artifact.json";
pub const ARTIFACT_FORMAT: &str = "diffc-artifact";
/// The version of the index and of the plans that it lists.
pub const ARTIFACT_VERSION: u32 = 2;

/// The longest side of a picture.
pub const MAX_SIDE: u32 = 16_384;

/// The words that [`cannot_paint`] starts with.
pub const CANNOT_PAINT: &str = "this model cannot paint: ";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Index {
    pub format: String,
    pub version: u32,
    pub compiler: String,
    pub architecture: String,
    pub target: String,
    pub precision: String,
    pub assumptions: Vec<String>,
    pub unused: Vec<String>,
    pub stages: Vec<Stage>,
    /// Absent where the stages cannot paint.
    pub recipe: Option<Recipe>,
    /// What the stages lack to paint, where that can be said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cannot_paint: Option<String>,
}

impl Index {
    pub fn recipe(&self) -> Result<&Recipe, Error> {
        self.recipe.as_ref().ok_or_else(|| cannot_paint(self.cannot_paint.as_deref()))
    }

    /// The names of the adapters that any stage has, each once.
    pub fn adapter_names(&self) -> BTreeSet<&String> {
        self.stages.iter().flat_map(|stage| stage.adapters.keys()).collect()
    }

    /// The bytes that each adapter downloads, in all stages together.
    pub fn adapter_bytes(&self) -> BTreeMap<String, u64> {
        let mut sizes = BTreeMap::new();
        for (name, file) in self.stages.iter().flat_map(|stage| &stage.adapters) {
            let bytes: &mut u64 = sizes.entry(name.clone()).or_default();
            *bytes = bytes.saturating_add(file.bytes);
        }
        sizes
    }

    /// The stages that a caller can name.
    pub fn public_stages(&self) -> impl Iterator<Item = &Stage> {
        self.stages.iter().filter(|stage| !stage.internal)
    }
}

/// The error for stages that do not paint, with the reason where one is known.
pub fn cannot_paint(why: Option<&str>) -> Error {
    Error::Request(format!("{CANNOT_PAINT}{}", why.unwrap_or("no recipe joins its stages into a picture")))
}

impl Recipe {
    /// The width and height that are wanted, if the recipe paints them, or else its default.
    pub fn size(&self, wanted: Option<(u32, u32)>) -> Result<(u32, u32), Error> {
        match (wanted, self.sizes.first()) {
            (_, None) => Err(Error::damaged(INDEX_FILE, "has a recipe without a size")),
            (None, Some(&default)) => Ok(default),
            (Some(size), _) if self.sizes.contains(&size) => Ok(size),
            (Some(size), _) => {
                let sizes: Vec<String> = self.sizes.iter().copied().map(spell_size).collect();
                Err(no_such_size(size, &sizes))
            }
        }
    }
}

fn no_such_size(wanted: (u32, u32), sizes: &[String]) -> Error {
    Error::Request(format!(
        "the artifact has no size {}; it has {}. Compile it again with the option `size`",
        spell_size(wanted),
        sizes.join(", ")
    ))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    /// An internal stage is glue that only the recipe runs. Callers neither see it nor name it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub internal: bool,
    pub tensors: u64,
    pub parameters: u64,
    pub inferred: u64,
    pub pack: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pack_sha256: Option<String>,
    /// For a stage with ControlNets: how many of the pack's shards come before those that only they read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_shards: Option<usize>,
    /// The LoRAs that change it when a request chooses them, by their names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub adapters: BTreeMap<String, AdapterFile>,
    /// The first is the default.
    pub sizes: Vec<StageSize>,
}

impl Stage {
    /// The first size with this width and height, or the default.
    pub fn size(&self, wanted: Option<(u32, u32)>) -> Result<&StageSize, Error> {
        let found = self.sizes.iter().find(|size| wanted.is_none() || size.picture == wanted);
        found.ok_or_else(|| match &self.pictures()[..] {
            [] => Error::Request(format!(
                "stage `{}` is the same for every size of picture; leave out the option `size`",
                self.name
            )),
            pictures => no_such_size(wanted.unwrap_or_default(), pictures),
        })
    }

    /// The path of a file in the folder of its manifest, as its shards are.
    pub(crate) fn beside_pack(&self, file: &str) -> String {
        let folder_end = self.pack.rfind('/').map_or(0, |slash| slash + 1);
        format!("{}{file}", &self.pack[..folder_end])
    }

    /// Each picture size, as `WxH`.
    pub fn pictures(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let pictures = self.sizes.iter().filter_map(|size| size.picture);
        pictures.filter(|&picture| seen.insert(picture)).map(spell_size).collect()
    }
}

pub fn spell_size((width, height): (u32, u32)) -> String {
    format!("{width}x{height}")
}

/// A stage compiled for one set of input shapes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageSize {
    /// The width and height in pixels, for a stage that has to do with a picture.
    pub picture: Option<(u32, u32)>,
    /// A guided size takes two items at once: one for the negative prompt, and then one for the prompt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub guided: bool,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Plans that compute the same, in order of preference.
    pub variants: Vec<Variant>,
}

impl StageSize {
    pub fn input(&self, name: &str) -> Option<&Port> {
        self.inputs.iter().find(|port| port.name == name)
    }

    pub fn output(&self, name: &str) -> Option<&Port> {
        self.outputs.iter().find(|port| port.name == name)
    }

    /// Whether its plans include the stage's ControlNets.
    pub fn is_steered(&self) -> bool {
        self.input("controlnet_cond").is_some()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub shape: Vec<usize>,
    /// An input that is zero unless it is given.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    /// For an input whose axis 1 may be shorter: the plan's input that takes the actual extent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub length: Option<String>,
    /// For an input of ids: they are whole numbers from 0 to one less than this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ids_below: Option<u32>,
    /// For an input that is the same in every picture: its values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preset: Option<Vec<f32>>,
}

impl Port {
    pub fn bytes(&self) -> u64 {
        self.shape.iter().fold(4, |bytes, &extent| bytes.saturating_mul(extent as u64))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Variant {
    pub name: String,
    pub tuned_for: AdapterKind,
    pub needs: Capabilities,
    pub plan: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan_sha256: Option<String>,
    /// The plan's [`peak_bytes`](super::Plan::peak_bytes), so that a browser can choose without fetching it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// Its [`streamed_bytes`](super::Plan::streamed_bytes), likewise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub streamed_memory: Option<u64>,
    /// The names that earlier releases gave it. A caller may still ask for it by those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_names: Vec<String>,
    /// Whether it keeps activations or sums in f16. A value that does not fit makes its results NaN.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_overflow: bool,
    /// Where several variants have a trial, the fastest of those on the device is the one to run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trial: Option<Trial>,
}

/// One dispatch of a variant's usual product. All trials of an artifact do the same arithmetic.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// A WGSL file, which needs no `enable` to be prepended.
    pub shader: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bundles: Vec<Bundle>,
    pub workgroups: [u32; 3],
    /// The shader's storage buffers, in the order of their `@binding` numbers. It writes the last one.
    pub buffers: Vec<TrialBuffer>,
    /// The f32 that the last buffer is full of after a dispatch, on a device that runs the variant correctly.
    pub expected: f32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TrialBuffer {
    pub bytes: u64,
    /// The word that it is full of before the dispatch.
    pub fill: u32,
}
