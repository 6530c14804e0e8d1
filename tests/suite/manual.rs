//! Runs the commands of the README and the guides as they are written, with small seeded models in the place of those
//! that do not download. It also follows the manual's links, and finds its quotations in their sources.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use diffc_ir::Tensor;
use safetensors::Dtype;
use serde_json::json;

use crate::support::{Sandbox, encode, in_repository, reference};

/// Each of these commands would run this test again, or build diffc, so the script beside it runs it.
const RUN_ELSEWHERE: [(&str, &str); 2] =
    [("scripts/test", ".ci/run"), ("cargo install --locked --path .", "scripts/check-packages")];

const SEEDED: &str = "model.json --random-weights 1";
/// A word of a command, and the words that take its place.
const SMALL_UNET: [(&str, &str); 9] = [
    ("model.safetensors", SEEDED),
    ("turbo.safetensors", SEEDED),
    ("sdxl.safetensors", SEEDED),
    ("canny.safetensors", "canny.json"),
    ("taesd.safetensors", "taesd.json"),
    ("RealESRGAN_x4plus.pth", "upscaler.json --random-weights 1 --size 16x16"),
    ("512x512", "8x8"),
    ("512x768", "8x12"),
    ("768x768", "12x12"),
];
const SMALL_KLEIN: [(&str, &str); 5] = [
    ("black-forest-labs/FLUX.2-klein-4B", "klein.json --random-weights 1 --tokenizer stored/tokenizer.json"),
    ("klein.gguf", "stored/transformer.gguf"),
    ("qwen3.gguf", "stored/qwen3.gguf"),
    ("flux2-vae.safetensors", "vae.safetensors"),
    ("512x512", "64x64"),
];

fn read(page: impl AsRef<Path>) -> String {
    fs::read_to_string(in_repository("").join(page)).unwrap()
}

/// The lines outside a page's fenced blocks, and each line within one with that block's language.
fn lines_of(text: &str) -> (Vec<&str>, Vec<(&str, &str)>) {
    let (mut outside, mut fenced, mut language) = (Vec::new(), Vec::new(), None);
    for line in text.lines() {
        match (line.strip_prefix("```"), language) {
            (Some(own), None) => language = Some(own),
            (Some(_), Some(_)) => language = None,
            (None, Some(language)) => fenced.push((language, line)),
            (None, None) => outside.push(line),
        }
    }
    (outside, fenced)
}

/// A page's indented lines, as words.
fn commands(page: &str) -> Vec<Vec<String>> {
    let text = read(page).replace("\\\n", "");
    let indented = lines_of(&text).0.into_iter().filter(|line| line.starts_with("    "));
    indented.map(|line| shlex::split(line).unwrap()).collect()
}

fn sandbox() -> Sandbox {
    let sandbox = crate::stable_diffusion::sandbox_with_few_layers();
    sandbox.edit_json("model.json", |model| {
        (model["text_encoder"]["num_hidden_layers"], model["unet"]["sample_size"]) = (json!(2), json!(8));
    });
    let mut controlnet = sandbox.json("model.json")["unet"].clone();
    controlnet.as_object_mut().unwrap().retain(|key, _| !["up_block_types", "sample_size"].contains(&&**key));
    (controlnet["_class_name"], controlnet["conditioning_embedding_out_channels"]) =
        (json!("ControlNetModel"), json!([4]));
    sandbox.write("canny.json", controlnet.to_string());
    let tiny = json!({
        "_class_name": "AutoencoderTiny", "encoder_block_out_channels": [4], "decoder_block_out_channels": [4],
        "num_encoder_blocks": [1], "num_decoder_blocks": [1],
    });
    sandbox.write("taesd.json", tiny.to_string());
    let upscaler = json!({ "_class_name": "SRVGGNetCompact", "num_feat": 4, "num_conv": 1, "upscale": 4 });
    sandbox.write("upscaler.json", upscaler.to_string());

    let layer = "text_encoder.text_model.encoder.layers.0.self_attn.q_proj";
    let factors = [("A", [1, 24]), ("B", [24, 1])];
    let lora = factors
        .map(|(side, shape)| (format!("{layer}.lora_{side}.weight"), Tensor::from_fn(&shape, |_| 0.1)));
    for name in ["ink", "oil", "lightning-4step", "lcm-lora"] {
        sandbox.write(&format!("{name}.safetensors"), encode(&BTreeMap::from(lora.clone()), Dtype::F32));
    }
    let picture = image::open(reference("real-ddpm-ddim.png")).unwrap().crop_imm(0, 0, 8, 8);
    for name in ["in.jpg", "mask.png", "edges.png"] {
        picture.save(sandbox.path(name)).unwrap();
    }

    sandbox.write("examples/tiny-denoiser.ir", read("examples/tiny-denoiser.ir"));
    let inputs = [("sample", &[1, 3, 4, 6][..]), ("timestep", &[1])];
    let inputs =
        inputs.map(|(name, shape)| (name.to_owned(), Tensor::from_fn(shape, |at| at[at.len() - 1] as f32)));
    sandbox.write("in.safetensors", encode(&BTreeMap::from(inputs), Dtype::F32));
    sandbox
}

fn add_klein(sandbox: &Sandbox) {
    let klein = crate::klein::files::sandbox_with_folder();
    for file in ["tokenizer.json", "transformer.gguf", "qwen3.gguf"] {
        sandbox.write(&format!("stored/{file}"), fs::read(reference(&format!("klein/{file}"))).unwrap());
    }
    for (from, to) in
        [("model.json", "klein.json"), ("folder/vae/diffusion_pytorch_model.safetensors", "vae.safetensors")]
    {
        sandbox.write(to, fs::read(klein.path(from)).unwrap());
    }
}

/// Runs a page's commands in order. Each must succeed, and write any output that it names.
fn run(sandbox: &Sandbox, page: &str) {
    let commands = commands(page);
    assert!(!commands.is_empty(), "{page}");
    for words in commands {
        let line = words.join(" ");
        if let Some((_, script)) = RUN_ELSEWHERE.iter().find(|(command, _)| *command == line) {
            assert!(read(script).contains(&line), "{script} does not run {line}");
            continue;
        }
        let stand_ins = if line.contains("klein") { &SMALL_KLEIN[..] } else { &SMALL_UNET[..] };
        let mut small: Vec<&str> = Vec::new();
        for word in &words {
            match stand_ins.iter().find(|(real, _)| real == word) {
                Some((_, stand_in)) => small.extend(stand_in.split(' ')),
                None => small.push(word),
            }
        }
        // The real DDPM does download, but its default steps take long without a GPU.
        if line.contains("google/ddpm") {
            small.extend(["--steps", "1"]);
        }
        run_one(sandbox, &small);
        if let Some(place) = words.iter().position(|word| ["-o", "--html", ">"].contains(&word.as_str())) {
            assert!(sandbox.path(&words[place + 1]).exists(), "{line}");
        }
    }
}

fn run_one(sandbox: &Sandbox, words: &[&str]) {
    let diffc = Path::new(env!("CARGO_BIN_EXE_diffc"));
    let (program, mut arguments) = match words {
        ["diffc" | "scripts/diffc", arguments @ ..] => (diffc.into(), arguments),
        ["cargo", "run", "--release", "--example", name, "--", arguments @ ..] => {
            (diffc.with_file_name("examples").join(name), arguments)
        }
        _ => panic!("no test runs {words:?}"),
    };
    let mut command = sandbox.within(Command::new(program));
    if let [before @ .., ">", file] = arguments {
        command.stdout(File::create(sandbox.path(file)).unwrap());
        arguments = before;
    }
    command.args(arguments);
    if arguments[0] == "serve" {
        let mut server = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let address = BufReader::new(server.stdout.take().unwrap()).lines().next();
        server.kill().and_then(|()| server.wait()).unwrap();
        assert!(address.unwrap().unwrap().starts_with("http://127.0.0.1:"));
    } else {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{words:?}\n{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
#[cfg(feature = "hub")]
fn the_readme_and_the_guide_to_klein() {
    let sandbox = sandbox();
    add_klein(&sandbox);
    run(&sandbox, "README.md");
    run(&sandbox, "docs/guides/klein-gguf.md");
}

#[test]
fn the_other_guides() {
    let sandbox = sandbox();
    for guide in
        pages().iter().filter(|page| page.starts_with("docs/guides") && !page.ends_with("klein-gguf.md"))
    {
        run(&sandbox, guide.to_str().unwrap());
    }
    run(&sandbox, "docs/add-ons.md");
    run(&sandbox, "docs/debugging.md");
}

#[test]
fn the_walkthrough_and_the_guide_to_rust_quote_their_sources() {
    let sandbox = sandbox();
    run(&sandbox, "docs/walkthrough.md");
    let mut sources = read("examples/embed.rs");
    for contents in sandbox.tree("").into_values() {
        sources += &String::from_utf8_lossy(&contents);
    }
    for page in ["docs/walkthrough.md", "docs/guides/rust-app.md"] {
        for (language, line) in lines_of(&read(page)).1 {
            let is_quoted = ["ir", "wgsl", "rust"].contains(&language) && line.trim() != "…";
            assert!(!is_quoted || sources.contains(line.trim()), "{page}: {line}");
        }
    }
}

/// Every page, by its path in the repository.
fn pages() -> Vec<PathBuf> {
    let mut pages = vec![PathBuf::from("README.md")];
    for folder in ["docs", "docs/guides"] {
        let names = in_repository(folder).read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        pages.extend(
            names
                .map(|name| Path::new(folder).join(name))
                .filter(|path| path.extension() == Some("md".as_ref())),
        );
    }
    pages.sort();
    pages
}

/// A heading's anchor, as GitHub makes it.
fn anchor_of(heading: &str) -> String {
    let kept =
        heading.trim_start_matches('#').trim().chars().filter(|&c| c.is_alphanumeric() || "-_ ".contains(c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_leads_somewhere_and_the_index_has_every_page() {
    let mut broken = Vec::new();
    for page in pages() {
        let text = lines_of(&read(&page)).0.join("\n");
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name("").join(file) };
            let has_anchor =
                || read(&target).lines().any(|line| line.starts_with('#') && anchor_of(line) == anchor);
            if !in_repository("").join(&target).exists() || !anchor.is_empty() && !has_anchor() {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
        if let Ok(name) = page.strip_prefix("docs")
            && name != "README.md"
        {
            assert!(read("docs/README.md").contains(&format!("]({})", name.display())), "{page:?}");
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
