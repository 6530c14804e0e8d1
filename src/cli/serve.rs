//! `diffc serve`

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use tokio::net::TcpListener;
use tower_http::services::ServeDir;

use super::output;
use crate::error::IoContext;
use crate::{Failure, Result};

const USUAL_PORT: u16 = 8080;

/// Serve a folder over HTTP, to try its page in a browser
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A folder from `diffc compile`, or a site that holds one
    #[arg(value_name = "DIR")]
    folder: PathBuf,

    /// The address to listen on. Over plain HTTP, browsers allow WebGPU only on loopback
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    host: IpAddr,

    /// The port; 0 is any that is free [default: 8080 if that is free]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
}

pub(super) fn run(Arguments { folder, host, port }: Arguments) -> Result<()> {
    let root = folder.canonicalize().reading(&folder)?;
    root.read_dir().reading(&folder)?;
    let serve = async {
        let listener = match TcpListener::bind((host, port.unwrap_or(USUAL_PORT))).await {
            Err(_) if port.is_none() => TcpListener::bind((host, 0)).await,
            outcome => outcome,
        }?;
        // Where nobody reads it, there is still a folder to serve.
        let _ = output::print(&format!("http://{}/", listener.local_addr()?));
        output::note(&format!("serving {}; Ctrl-C stops", folder.display()));
        let files = axum::Router::new().fallback_service(ServeDir::new(&root));
        axum::serve(listener, files.layer(middleware::from_fn_with_state(root, stay_inside))).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.and_then(|runtime| runtime.block_on(serve)).map_err(|error| {
        let address = SocketAddr::new(host, port.unwrap_or(USUAL_PORT));
        Failure::options(format!("cannot serve at {address}: {error}; give another --port or --host"))
    })
}

/// `ServeDir` refuses `..`, but follows a link wherever it leads.
async fn stay_inside(State(root): State<PathBuf>, request: Request, next: Next) -> Response {
    let path =
        root.join(percent_decode_str(request.uri().path()).decode_utf8_lossy().trim_start_matches('/'));
    let leads_outside = |path: &Path| path.canonicalize().is_ok_and(|real| !real.starts_with(&root));
    if leads_outside(&path) || leads_outside(&path.join("index.html")) {
        return StatusCode::NOT_FOUND.into_response();
    }
    next.run(request).await
}
