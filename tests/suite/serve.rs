//! `diffc serve` and `diffc completions`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use crate::support::Sandbox;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_folder_is_served_on_loopback_and_nothing_else_is() {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.write("outside/index.html", "secret");
    sandbox.write("tiny/é b.txt", "accents");
    #[cfg(unix)]
    for (target, link) in [("outside", "tiny/link"), ("outside/index.html", "tiny/unet/index.html")] {
        std::os::unix::fs::symlink(sandbox.path(target), sandbox.path(link)).unwrap();
    }
    let mut server = Server(
        sandbox.command("serve tiny --port 0").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap(),
    );
    let line = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let port = line.strip_prefix("http://127.0.0.1:").unwrap().trim_end_matches('/');
    let get = |path: &str| {
        let (mut stream, mut answer) =
            (TcpStream::connect(format!("127.0.0.1:{port}")).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer
    };
    for (path, phrase) in
        [("/", "text/html"), ("/diffc.js?v=1", "javascript"), ("/%C3%A9%20b.txt", "accents")]
    {
        assert!(get(path).starts_with("HTTP/1.0 200") && get(path).contains(phrase), "{path}");
    }
    let absolute = format!("/{}", sandbox.path("outside/index.html").display());
    for path in [
        "/../outside/index.html",
        "/%2e%2e%2foutside/",
        "/link/",
        "/link/index.html",
        "/unet/",
        "/nothing",
        &absolute,
    ] {
        assert!(get(path).starts_with("HTTP/1.0 404"), "{path}: {}", get(path));
    }
    sandbox.refuses(&format!("serve tiny --port {port}"), &["cannot serve", "--port"]);
    sandbox.refuses("serve tiny.ir", &["cannot read"]);
}

#[test]
fn completions_know_the_commands_and_their_values() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Sandbox::new().ok(&format!("completions {shell}")).stdout;
        assert!(
            ["quantize", "random-weights", "portable"].iter().all(|word| script.contains(word)),
            "{shell}"
        );
    }
}
