//! A scratch folder to run the command in, and the files that tests give it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use diffc_ir::{Graph, SeededWeights, Tensor, Weights};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

pub(crate) type Tensors = BTreeMap<String, Tensor>;

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub(crate) fn reference(file: &str) -> PathBuf {
    in_repository("tests/references").join(file)
}

/// The settings that the stored references were made with.
pub(crate) fn cases() -> Value {
    serde_json::from_slice(&fs::read(reference("cases.json")).unwrap()).unwrap()
}

pub(crate) fn seed() -> u64 {
    cases()["seed"].as_u64().unwrap()
}

pub(crate) fn unet_config(case: &str) -> Value {
    let mut config = cases()["unets"][case].clone();
    config["_class_name"] = "UNet2DModel".into();
    config
}

pub(crate) fn description(case: &str, scheduler: &Value) -> String {
    json!({ "format": "diffc-description", "version": 1, "unet": unet_config(case), "scheduler": scheduler })
        .to_string()
}

pub(crate) fn autoencoder_description(case: &str) -> String {
    json!({ "format": "diffc-description", "version": 1, "vae": cases()["autoencoders"][case] }).to_string()
}

pub(crate) struct Output {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) struct Sandbox {
    folder: tempfile::TempDir,
    variables: Vec<(String, String)>,
}

impl Sandbox {
    pub(crate) fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    /// A sandbox that holds `tiny.ir`, compiled into `tiny`.
    pub(crate) fn with_tiny_artifact() -> Self {
        let sandbox = Self::new();
        sandbox.write("tiny.ir", include_str!("../../examples/tiny-denoiser.ir"));
        sandbox.ok("compile tiny.ir --random-weights 1 -o tiny");
        sandbox
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) {
        self.variables.push((name.into(), value.into()));
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    pub(crate) fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut document = self.json(name);
        edit(&mut document);
        self.write(name, document.to_string());
    }

    /// Lets a test edit an artifact's text files. As in format 1, they then have no hashes, and each shader is
    /// read from its own file.
    pub(crate) fn unseal(&self, artifact: &str) {
        let remove = |object: &mut Value, key: &str| drop(object.as_object_mut().map(|own| own.remove(key)));
        self.edit_json(&format!("{artifact}/artifact.json"), |index| {
            for stage in index["stages"].as_array_mut().unwrap() {
                remove(stage, "pack_sha256");
                for size in stage["sizes"].as_array_mut().unwrap() {
                    for variant in size["variants"].as_array_mut().unwrap() {
                        remove(variant, "plan_sha256");
                        remove(&mut variant["trial"], "bundles");
                        let plan = format!("{artifact}/{}", variant["plan"].as_str().unwrap());
                        self.edit_json(&plan, |plan| remove(plan, "bundles"));
                    }
                }
            }
        });
    }

    /// Every file under a folder, by relative path. Folders are listed as empty files.
    pub(crate) fn tree(&self, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let (root, mut files) = (self.path(name), BTreeMap::new());
        let mut pending = vec![root.clone()];
        while let Some(path) = pending.pop() {
            pending.extend(path.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()));
            files.insert(path.strip_prefix(&root).unwrap().to_owned(), fs::read(&path).unwrap_or_default());
        }
        files
    }

    /// `arguments` are separated by single spaces, and `␣` is a space inside one.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_diffc"));
        command.args(arguments.split(' ').map(|argument| argument.replace('␣', " ")));
        self.within(command)
    }

    /// Has any command run in the sandbox, with its variables.
    pub(crate) fn within(&self, mut command: Command) -> Command {
        command
            .current_dir(self.folder.path())
            .env("DIFFC_CACHE", self.path("cache"))
            .envs(self.variables.clone());
        command
    }

    pub(crate) fn run(&self, arguments: &str) -> Output {
        let output = self.command(arguments).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Output { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub(crate) fn ok(&self, arguments: &str) -> Output {
        let output = self.run(arguments);
        assert_eq!(output.code, Some(0), "diffc {arguments}\n{}", output.stderr);
        output
    }

    /// Asserts a failure with one message that has each phrase, and that no file changed.
    #[track_caller]
    pub(crate) fn refuses(&self, arguments: &str, phrases: &[&str]) {
        let before = self.tree("");
        let Output { code, stdout, stderr } = self.run(arguments);
        assert_eq!((code, stdout.as_str()), (Some(1), ""), "diffc {arguments}\n{stderr}");
        assert_eq!(stderr.lines().filter(|line| line.starts_with("error: ")).count(), 1, "{stderr}");
        for phrase in phrases {
            assert!(stderr.contains(phrase), "diffc {arguments}\nno {phrase:?} in: {stderr}");
        }
        assert!(self.tree("") == before, "diffc {arguments} changed files");
    }

    pub(crate) fn inspect(&self, model: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("inspect {model} --json")).stdout).unwrap()
    }

    /// The largest relative L2 error of a stage, against the inputs and outputs stored from diffusers.
    #[track_caller]
    pub(crate) fn stage_error(&self, artifact: &str, stage: &str, stored: &str) -> f64 {
        let outputs: &[&str] = match stage {
            "text_encoder" => &["hidden_states"],
            "text_encoder_2" => &["hidden_states", "text_embeds"],
            "unet" | "transformer" => &["out_sample"],
            "vae_encoder" => &["latent_parameters", "latents"],
            _ => &["sample"],
        };
        let (expected, inputs): (Tensors, Tensors) = load(&reference(&format!("{stored}.safetensors")))
            .into_iter()
            .partition(|(name, _)| outputs.contains(&name.as_str()));
        let actual = self.run_stage(artifact, stage, &inputs);
        outputs
            .iter()
            .map(|&name| actual[name].relative_error(&expected[name]))
            .max_by(f64::total_cmp)
            .unwrap()
    }

    #[track_caller]
    pub(crate) fn step_error(&self, artifact: &str, case: &str) -> f64 {
        self.stage_error(artifact, "unet", case)
    }

    #[track_caller]
    pub(crate) fn run_stage(&self, artifact: &str, stage: &str, inputs: &Tensors) -> Tensors {
        self.write("in.safetensors", encode(inputs, Dtype::F32));
        self.ok(&format!("run {artifact} --stage {stage} --inputs in.safetensors -o out.safetensors"));
        load(&self.path("out.safetensors"))
    }

    #[track_caller]
    pub(crate) fn step(&self, artifact: &str, inputs: &Tensors) -> Tensor {
        self.run_stage(artifact, "unet", inputs).remove("out_sample").unwrap()
    }
}

/// The seeded weights of a case, under diffusers' current names.
pub(crate) fn weights(case: &str) -> Tensors {
    let sandbox = Sandbox::new();
    let is_unet = cases()["unets"].get(case).is_some();
    sandbox.write(
        "model.json",
        if is_unet { description(case, &json!({})) } else { autoencoder_description(case) },
    );
    stage_weights(&sandbox, "").into_values().flatten().collect()
}

/// The seeded weights of each stage of the sandbox's `model.json`, when that is compiled with these flags.
pub(crate) fn stage_weights(sandbox: &Sandbox, flags: &str) -> BTreeMap<String, Tensors> {
    sandbox.ok(format!("compile model.json -o out --dump-ir ir {flags}").trim_end());
    let tensor = |(name, shape): (&str, &[usize])| {
        (
            name.to_owned(),
            Tensor { shape: shape.to_vec(), data: SeededWeights(seed()).read(name, shape).unwrap() },
        )
    };
    let stage = |graph: &Graph| (graph.stage().into(), graph.source_tensors().map(tensor).collect());
    dumped_graphs(sandbox, "source").iter().map(stage).collect()
}

/// The graphs that `--dump-ir ir` wrote after a pass.
pub(crate) fn dumped_graphs(sandbox: &Sandbox, pass: &str) -> Vec<Graph> {
    let is_wanted = |path: &PathBuf| path.to_str().unwrap().ends_with(&format!("-{pass}.ir"));
    let files = sandbox.tree("ir").into_iter().filter(|(path, _)| is_wanted(path));
    files.flat_map(|(_, text)| diffc_ir::parse(str::from_utf8(&text).unwrap()).unwrap()).collect()
}

pub(crate) fn encode(tensors: &Tensors, dtype: Dtype) -> Vec<u8> {
    let element = |&value: &f32| match dtype {
        Dtype::F16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::BF16 => half::bf16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::F64 => f64::from(value).to_le_bytes().to_vec(),
        Dtype::I64 => (value as i64).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    let bytes: Vec<Vec<u8>> =
        tensors.values().map(|tensor| tensor.data.iter().flat_map(element).collect()).collect();
    let views = tensors
        .iter()
        .zip(&bytes)
        .map(|((name, tensor), bytes)| (name, TensorView::new(dtype, tensor.shape.clone(), bytes).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

pub(crate) fn load(path: &Path) -> Tensors {
    let tensor = |(name, view): (&str, TensorView<'_>)| {
        let data = match view.dtype() {
            Dtype::F32 => view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
            Dtype::I64 => {
                view.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes) as f32).collect()
            }
            other => panic!("{name} is {other}"),
        };
        (name.to_owned(), Tensor { shape: view.shape().to_vec(), data })
    };
    SafeTensors::deserialize(&fs::read(path).unwrap()).unwrap().iter().map(tensor).collect()
}

pub(crate) fn read_png(path: &Path) -> (png::Info<'static>, Vec<u8>) {
    let mut reader = png::Decoder::new(std::io::Cursor::new(fs::read(path).unwrap())).read_info().unwrap();
    let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
    reader.next_frame(&mut pixels).unwrap();
    (reader.info().clone(), pixels)
}

/// Two right pictures differ only in how they were rounded.
#[track_caller]
pub(crate) fn assert_within_a_level(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len());
    assert!(actual.iter().zip(expected).all(|(a, b)| a.abs_diff(*b) <= 1));
}

/// The peak signal-to-noise ratio of two pictures, in decibels.
#[track_caller]
pub(crate) fn psnr(actual: &Path, expected: &Path) -> f64 {
    let ((own, actual), (other, expected)) = (read_png(actual), read_png(expected));
    assert_eq!((own.size(), own.color_type), (other.size(), other.color_type));
    let squares: f64 = actual.iter().zip(&expected).map(|(&a, &b)| f64::from(a.abs_diff(b)).powi(2)).sum();
    10.0 * (255.0 * 255.0 * actual.len() as f64 / squares).log10()
}
