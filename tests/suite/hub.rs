//! Downloads, against a stand-in for the hub on the loopback interface.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use safetensors::Dtype;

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
