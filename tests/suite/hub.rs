//! Downloads, against a stand-in for the hub on the loopback interface.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use diffc_runtime::internal::hex;
use safetensors::Dtype;
use sha2::{Digest, Sha256};

use crate::spellings::old_diffusers;
use crate::support::{Sandbox, cases, encode, unet_config, weights};

/// Serves the files of `owner/model`, and answers `otherwise` for the rest. The revision `v2` needs a token. Returns its address and
/// the files that have been fetched.
fn serve(files: HashMap<&'static str, Vec<u8>>, otherwise: u16) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, fetched) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<String>>>::default());
    let log = Arc::clone(&fetched);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let request: Vec<&str> = head[0].split(' ').collect();
            let name = request[1].trim_start_matches("/owner/model/resolve/").trim_start_matches("main/");
            let has_token = head.iter().any(|line| line.eq_ignore_ascii_case("authorization: bearer secret"));
            let (status, body) = files
                .get(name)
                .filter(|_| has_token || !name.starts_with("v2/"))
                .map_or((otherwise, &[][..]), |body| (200, body));
            let (etag, commit, length) = (name.replace(['/', '.'], ""), "c0ffee00".repeat(5), body.len());
            let headers = format!(
                "ETag: \"{etag}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {length}\r\nConnection: close"
            );
            write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n").unwrap();
            if request[0] == "GET" {
                log.lock().unwrap().push(name.to_owned());
                stream.write_all(body).unwrap();
            }
        }
    });
    (address, fetched)
}

/// An address on the loopback interface that was just free, and so refuses connections.
fn unreachable() -> String {
    format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

fn sandbox(endpoint: &str, cache: &Sandbox) -> Sandbox {
    let mut sandbox = Sandbox::new();
    let home = cache.path("home");
    let hub = cache.path("hub");
    for (name, value) in [
        ("HF_ENDPOINT", endpoint),
        ("HF_HOME", home.to_str().unwrap()),
        ("HF_HUB_CACHE", hub.to_str().unwrap()),
    ] {
        sandbox.set(name, value);
    }
    sandbox.set("HF_HUB_OFFLINE", "0");
    sandbox.set("NO_PROXY", "127.0.0.1");
    sandbox
}

#[test]
fn only_the_files_needed_are_fetched_and_then_the_network_is_not() {
    let files = [
        ("unet/config.json", unet_config("one-level").to_string().into_bytes()),
        ("unet/diffusion_pytorch_model.safetensors", encode(&weights("one-level"), Dtype::F32)),
        ("unet/diffusion_pytorch_model.bin", vec![0; 9]),
        ("scheduler/scheduler_config.json", br#"{ "steps_offset": 1 }"#.to_vec()),
        ("README.md", vec![0; 9]),
    ];
    let ((endpoint, fetched), cache) = (serve(files.into(), 404), Sandbox::new());
    let online = sandbox(&endpoint, &cache);
    online.ok("compile owner/model --precision f32 --target native -o out");
    assert_eq!(
        *fetched.lock().unwrap(),
        ["unet/config.json", "scheduler/scheduler_config.json", "unet/diffusion_pytorch_model.safetensors"]
    );
    assert!(cache.path("hub/models--owner--model/refs/main").exists());
    assert!(online.step_error("out", "one-level") < 1e-4);

    let offline = sandbox(&unreachable(), &cache);
    offline.ok("compile owner/model --precision f32 --target native -o out");
    assert!(offline.tree("out") == online.tree("out"));

    let snapshot = cache.path("hub/models--owner--model/snapshots").join("c0ffee00".repeat(5));
    for file in [
        snapshot.join("unet/config.json"),
        cache.path("hub/models--owner--model/blobs/unetconfigjson"),
        cache.path("hub/models--owner--model/refs/main"),
    ] {
        offline.refuses(
            &format!("convert owner/model --to safetensors -o {}", file.display()),
            &["also an input"],
        );
    }

    for (blob, answer) in
        [("unetconfigjson", "<html>503</html>"), ("schedulerscheduler_configjson", r#"{"error":"busy"}"#)]
    {
        cache.write(&format!("hub/models--owner--model/blobs/{blob}"), answer);
        online.ok("compile owner/model --precision f32 --target native -o out");
        assert!(offline.tree("out") == online.tree("out"), "{answer}");
    }
}

#[test]
fn an_autoencoder_is_a_flat_folder_with_no_scheduler() {
    let case = "vae-like-sd";
    let files = [
        ("config.json", cases()["autoencoders"][case].to_string().into_bytes()),
        ("diffusion_pytorch_model.safetensors", encode(&old_diffusers(&weights(case)), Dtype::F32)),
    ];
    let ((endpoint, _), cache) = (serve(files.into(), 404), Sandbox::new());
    for endpoint in [endpoint, unreachable()] {
        let sandbox = sandbox(&endpoint, &cache);
        sandbox.ok("compile owner/model --precision f32 --target native -o out");
        for stage in ["vae_encoder", "vae_decoder"] {
            assert!(sandbox.stage_error("out", stage, &format!("{case}.{stage}")) < 1e-4, "{stage}");
        }
    }
}

#[test]
fn a_revision_of_a_gated_model() {
    let files = [
        ("v2/config.json", unet_config("one-level").to_string().into_bytes()),
        ("v2/diffusion_pytorch_model.fp16.safetensors", encode(&weights("one-level"), Dtype::F32)),
    ];
    let cache = Sandbox::new();
    let mut sandbox = sandbox(&serve(files.into(), 404).0, &cache);
    sandbox.set("HF_TOKEN", "secret");
    sandbox.refuses("inspect owner/model@v3", &["owner/model@v3", "revision"]);
    sandbox.ok("compile owner/model@v2 --precision f32 --target native -o out");
    assert!(sandbox.step_error("out", "one-level") < 1e-4);
}

#[test]
fn an_unknown_name() {
    // The hub answers 401 to a client without a token, so as not to reveal private models.
    for (status, phrase) in [(401, "Check the name"), (403, "gated"), (404, "Check the name")] {
        let cache = Sandbox::new();
        sandbox(&serve(HashMap::new(), status).0, &cache)
            .refuses("compile owner/model -o out", &["owner/model", phrase, "HF_TOKEN"]);
    }
}

#[test]
fn no_network() {
    let cache = Sandbox::new();
    let mut sandbox = sandbox(&unreachable(), &cache);
    sandbox.refuses("generate owner/model -o out.png", &["owner/model", "Check the network"]);
    sandbox.set("HF_HUB_OFFLINE", "1");
    sandbox.refuses("generate owner/model -o out.png", &["owner/model", "HF_HUB_OFFLINE"]);
}

fn one_level() -> Vec<u8> {
    encode(&weights("one-level"), Dtype::F32)
}

#[test]
fn half_files_are_fetched_for_a_half_pack_and_never_serve_for_an_exact_one() {
    let [half, full] = ["diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.safetensors"];
    let files = [
        ("config.json", unet_config("one-level").to_string().into_bytes()),
        ("scheduler_config.json", b"{}".to_vec()),
        (half, encode(&weights("one-level"), Dtype::F16)),
        (full, one_level()),
    ];
    let ((endpoint, fetched), cache) = (serve(files.into(), 404), Sandbox::new());
    let sandbox = sandbox(&endpoint, &cache);
    sandbox.ok("inspect owner/model");
    assert_eq!(*fetched.lock().unwrap(), ["config.json", "scheduler_config.json", half]);
    sandbox.ok("compile owner/model --precision f32 --target native -o out");
    assert_eq!(fetched.lock().unwrap()[3..], [full]);
    assert!(sandbox.step_error("out", "one-level") < 1e-4);
}

#[test]
fn one_file_by_its_name_or_its_address() {
    let lora = std::fs::read(crate::support::reference("stable-diffusion/lokr-whole.safetensors")).unwrap();
    let files = [("a/b.safetensors", one_level()), ("pytorch_lora_weights.safetensors", lora)];
    let ((endpoint, fetched), cache) = (serve(files.into(), 404), Sandbox::new());
    let sandbox = sandbox(&endpoint, &cache);
    sandbox.write("model.json", crate::support::description("one-level", &serde_json::json!({})));
    sandbox.ok(
        "compile model.json --weights owner/model/a/b.safetensors --precision f32 --target native -o out",
    );
    assert!(sandbox.step_error("out", "one-level") < 1e-4);
    sandbox.ok("inspect model.json --weights https://huggingface.co/owner/model/blob/main/a/b.safetensors");
    assert_eq!(*fetched.lock().unwrap(), ["a/b.safetensors"]);
    sandbox
        .refuses("inspect owner/model/c.safetensors", &["owner/model/c.safetensors", "no file of that name"]);

    let pipeline = crate::stable_diffusion::sandbox("sd1");
    for lora in ["owner/model:0.5", "owner/model/pytorch_lora_weights.safetensors:0.5"] {
        let notes =
            sandbox.ok(&format!("inspect {} --lora {lora}", pipeline.path("model.json").display())).stderr;
        assert!(notes.contains("changed 3 layers"), "{notes}");
    }
}

/// What the storage does with one request for the file.
#[derive(Clone, Copy)]
enum Answer {
    Whole,
    CutAfter(usize),
    SilentAfter(usize),
    Busy(&'static str),
    Garbled,
}

/// Serves one large file as the hub does: by a redirect with its facts, Xet's included, to a storage that knows ranges.
/// Returns its address, and the start of each range that the storage was asked for.
fn serve_large(answers: Vec<Answer>) -> (String, Arc<Mutex<Vec<usize>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, starts) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<usize>>>::default());
    let log = Arc::clone(&starts);
    std::thread::spawn(move || {
        let (file, mut answers, mut silent) = (one_level(), answers.into_iter(), Vec::new());
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let mut respond = |status: u16, headers: String, body: &[u8]| {
                let _ = write!(stream, "HTTP/1.1 {status} -\r\nConnection: close\r\n{headers}\r\n\r\n");
                let _ = stream.write_all(body);
            };
            if head[0].contains("/resolve/") {
                let (etag, commit, bytes) = (hex(&Sha256::digest(&file)), "c0ffee00".repeat(5), file.len());
                let facts =
                    format!("X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {bytes}\r\nX-Repo-Commit: {commit}");
                respond(
                    302,
                    format!("{facts}\r\nX-Xet-Hash: 0\r\nLocation: /storage\r\nContent-Length: 0"),
                    &[],
                );
                continue;
            }
            let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
            let start = range.map_or(0, |start| start.parse().unwrap());
            log.lock().unwrap().push(start);
            let (status, length) =
                (if start > 0 { 206 } else { 200 }, format!("Content-Length: {}", file.len() - start));
            match answers.next().unwrap_or(Answer::Whole) {
                Answer::Whole => respond(status, length, &file[start..]),
                Answer::CutAfter(end) => respond(status, length, &file[start..end]),
                Answer::Busy(header) => respond(429, format!("{header}\r\nContent-Length: 0"), &[]),
                Answer::Garbled => respond(status, length, &vec![0; file.len() - start]),
                Answer::SilentAfter(end) => {
                    respond(status, length, &file[start..end]);
                    silent.push(stream);
                }
            }
        }
    });
    (address, starts)
}

const LARGE: &str = "convert owner/model/large.safetensors --to safetensors -o out";

#[test]
fn a_download_that_is_cut_or_stalls_goes_on_from_where_it_stopped_even_in_a_later_run() {
    let answers = [100, 300, 300, 300].map(Answer::CutAfter).into_iter().chain([Answer::SilentAfter(700)]);
    let ((endpoint, starts), cache) = (serve_large(answers.collect()), Sandbox::new());
    let mut sandbox = sandbox(&endpoint, &cache);
    sandbox.set("HF_HUB_DOWNLOAD_TIMEOUT", "2");
    sandbox.refuses(LARGE, &["cannot be downloaded", "goes on from where"]);
    sandbox.ok(LARGE);
    assert_eq!(*starts.lock().unwrap(), [0, 100, 300, 300, 300, 700]);
    assert_eq!(crate::support::load(&sandbox.path("out")), weights("one-level"));
}

#[test]
fn a_file_that_does_not_match_its_hash_is_not_kept() {
    let ((endpoint, starts), cache) =
        (serve_large(vec![Answer::CutAfter(100), Answer::Garbled]), Sandbox::new());
    let sandbox = sandbox(&endpoint, &cache);
    sandbox.refuses(LARGE, &["damaged"]);
    sandbox.ok(LARGE);
    assert_eq!(*starts.lock().unwrap(), [0, 100, 0]);
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_lasts_too_long() {
    let answers =
        ["Retry-After: 3600", "Retry-After: 1", "RateLimit: \"resolvers\";r=0;t=2"].map(Answer::Busy);
    let cache = Sandbox::new();
    let sandbox = sandbox(&serve_large(answers.into()).0, &cache);
    sandbox.refuses(LARGE, &["too many requests", "3600 s"]);
    let start = Instant::now();
    let notes = sandbox.ok(LARGE).stderr;
    assert!(notes.contains("waiting 1 s") && notes.contains("waiting 2 s"), "{notes}");
    assert!(start.elapsed() >= Duration::from_secs(3));
}

#[test]
fn a_silent_server_is_given_up_on() {
    let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), Sandbox::new());
    let mut sandbox = sandbox(&format!("http://{}", listener.local_addr().unwrap()), &cache);
    sandbox.set("HF_HUB_ETAG_TIMEOUT", "0.2");
    sandbox.refuses("inspect owner/model", &["timed out"]);
}
