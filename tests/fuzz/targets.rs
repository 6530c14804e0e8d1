//! The parsers that diffc has of its own: a sample for each, and what to do with a changed one.
//!
//! Whatever the bytes, each gives a result or an error, and never a panic or a fault of diffc's own.

use std::fs;
use std::path::Path;

use diffc_runtime::internal::{Tools, parse_prompt};
use diffc_runtime::{Model, PromptSyntax, Settings, wgpu};

/// Each target's name, and its samples in the repository.
pub(crate) const TARGETS: [(&str, &[&str]); 9] = [
    ("listing", &["tests/fuzz/listing.txt", "tests/fuzz/header.txt", "examples/ddpm-cifar10.json"]),
    ("mlir", &["tests/references/int8/mixed.mlir"]),
    ("ir", &["examples/tiny-denoiser.ir", "passes/tests/blocks.ir", "passes/tests/quantised.ir"]),
    ("gguf", &["tests/references/klein/small.gguf"]),
    ("irpa", &["tests/references/files/small.irpa"]),
    (
        "pickle",
        &[
            "tests/references/files/older.ckpt",
            "tests/references/files/archive.ckpt",
            "tests/references/files/protocol-5.ckpt",
        ],
    ),
    ("prompt", &["tests/fuzz/prompt.txt"]),
    ("record", &["tests/fuzz/record.txt"]),
    ("artifact", &[ARTIFACT_FILES[0], ARTIFACT_FILES[1], ARTIFACT_FILES[2], "tests/fuzz/recipe.json"]),
];

const ARTIFACT: &str = "tests/released/format-1/artifact";
const ARTIFACT_FILES: [&str; 3] = [
    "tests/released/format-1/artifact/artifact.json",
    "tests/released/format-1/artifact/unet/manifest.json",
    "tests/released/format-1/artifact/unet/plan-6x4.software.json",
];

pub(crate) fn sample(path: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

pub(crate) struct Target {
    name: String,
    folder: tempfile::TempDir,
    /// For the artifact's loader.
    device: Option<(wgpu::Device, wgpu::Queue)>,
}

impl Target {
    pub(crate) fn new(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let device = (name == "artifact").then(|| {
            fs::create_dir(folder.path().join("unet")).unwrap();
            for entry in Path::new(env!("CARGO_MANIFEST_DIR"))
                .join(ARTIFACT)
                .join("unet")
                .read_dir()
                .unwrap()
                .flatten()
            {
                fs::copy(entry.path(), folder.path().join("unet").join(entry.file_name())).unwrap();
            }
            let instance =
                wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
            let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
            pollster::block_on(adapter.request_device(&Default::default())).unwrap()
        });
        Self { name: name.into(), folder, device }
    }

    /// Whether the bytes are accepted.
    pub(crate) fn run(&self, bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes);
        if self.name == "prompt" {
            return [PromptSyntax::A1111, PromptSyntax::Comfy]
                .map(|syntax| parse_prompt(&text, syntax).len())
                != [0, 0];
        }
        if self.name == "record" {
            return diffc::internal::is_record(&text);
        }
        let Some((device, queue)) = &self.device else {
            fs::write(self.folder.path().join("model"), bytes).unwrap();
            let outcome = diffc::internal::read_through(&self.folder.path().join("model"));
            assert!(!matches!(outcome, Err(diffc::Error::Internal(_))), "{outcome:?}");
            return outcome.is_ok();
        };
        // The bytes stand in for the file that they still resemble.
        let changed = ["\"stages\"", "\"shards\""].iter().position(|key| text.contains(key)).unwrap_or(2);
        for (number, file) in ARTIFACT_FILES.into_iter().enumerate() {
            let place = self.folder.path().join(&file[ARTIFACT.len() + 1..]);
            fs::write(place, if number == changed { bytes.into() } else { sample(file) }).unwrap();
        }
        // It stops before the first step, whose counts of workgroups may now be anything.
        let load = || {
            let mut model = Model::with_device(self.folder.path(), device, queue)?;
            model.limit_memory(1 << 26);
            let _ = model.generate_with(&Settings::default(), |_| std::ops::ControlFlow::Break(()));
            Tools(&mut model).prepare("unet", 0, &Default::default()).map(drop)
        };
        load().is_ok()
    }
}
