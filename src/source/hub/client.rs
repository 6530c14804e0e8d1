//! Requests to the hub, with the timeouts and the patience of its Python client.
//!
//! The `hf-hub` crate has no setting for a timeout on its first request, for going on with a cut download, or for
//! `Retry-After`. So these are plain requests to a file's `resolve` address, which the hub serves for Xet's files too.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::{Duration, SystemTime};

use indicatif::ProgressBar;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{StatusCode, Url};

use super::cache::{token, variable};
use crate::source::hub_name::is_inside;

const ENDPOINT: &str = "https://huggingface.co";
const USUAL_TIMEOUT: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);
const MOST_REDIRECTS: usize = 10;

/// Why a file could not be had.
pub(super) enum Fault {
    /// The server answered so, and may have said how long to wait.
    Status(StatusCode, Option<Duration>),
    /// The connection failed or went silent, or the answer made no sense.
    Network(String),
    Cache(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Cache(error)
    }
}

fn network(error: impl std::error::Error) -> Fault {
    let mut cause: &dyn std::error::Error = &error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    Fault::Network(cause.to_string())
}

/// What the hub says of a file. The words are fit to be the names of files.
pub(super) struct Facts {
    pub(super) commit: String,
    pub(super) etag: String,
    pub(super) bytes: Option<u64>,
}

pub(super) struct Client {
    endpoint: Url,
    token: Option<String>,
    /// It does not follow redirects, since the hub states a file's facts in the one to its storage.
    asking: reqwest::blocking::Client,
    /// It drops the token on the way to another host.
    fetching: reqwest::blocking::Client,
    /// Hears of each wait that the server asks for.
    pub(super) tell: fn(&str),
}

impl Client {
    pub(super) fn new(tell: fn(&str)) -> Result<Self, Fault> {
        let client = |timeout_variable: &str, redirects: Policy| {
            let seconds = variable(timeout_variable).and_then(|text| text.trim().parse().ok());
            let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            // A blocking client's timeout is for each read, and not for the whole body.
            let builder = reqwest::blocking::Client::builder().timeout(timeout.unwrap_or(USUAL_TIMEOUT));
            builder
                .user_agent(concat!("diffc/", env!("CARGO_PKG_VERSION")))
                .redirect(redirects)
                .build()
                .map_err(network)
        };
        let endpoint = variable("HF_ENDPOINT").unwrap_or(ENDPOINT.into());
        Ok(Self {
            endpoint: endpoint
                .parse()
                .map_err(|_| Fault::Network(format!("HF_ENDPOINT is {endpoint:?}, which is no address")))?,
            token: token().filter(|_| !super::is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            asking: client("HF_HUB_ETAG_TIMEOUT", Policy::none())?,
            fetching: client("HF_HUB_DOWNLOAD_TIMEOUT", Policy::limited(MOST_REDIRECTS))?,
            tell,
        })
    }

    pub(super) fn address(&self, repository: &str, revision: &str, file: &str) -> Url {
        let mut address = self.endpoint.clone();
        if let Ok(mut segments) = address.path_segments_mut() {
            segments
                .pop_if_empty()
                .extend(repository.split('/'))
                .extend(["resolve", revision])
                .extend(file.split('/'));
        }
        address
    }

    fn send(&self, mut request: RequestBuilder, address: &Url) -> Result<Response, Fault> {
        if let Some(token) = self.token.as_ref().filter(|_| address.origin() == self.endpoint.origin()) {
            request = request.bearer_auth(token);
        }
        let response = request.send().map_err(network)?;
        match response.status() {
            status if status.is_success() || status.is_redirection() => Ok(response),
            status => Err(Fault::Status(status, asked_pause(&response))),
        }
    }

    pub(super) fn facts(&self, address: &Url) -> Result<Facts, Fault> {
        let mut address = address.clone();
        for _ in 0..MOST_REDIRECTS {
            let mut failures = 0;
            let response = loop {
                match self.send(self.asking.head(address.clone()), &address) {
                    Ok(response) => break response,
                    Err(fault) => self.pause_after(fault, &mut failures)?,
                }
            };
            // A redirect's own ETag and length are those of its few words.
            let own = |name| header(&response, name).filter(|_| response.status().is_success());
            let etag = header(&response, "x-linked-etag").or(own("etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let is_name = |word: &&str| is_inside(word) && !word.contains('/');
            if let Some((commit, etag)) =
                header(&response, "x-repo-commit").filter(is_name).zip(etag.filter(is_name))
            {
                let bytes = header(&response, "x-linked-size").or(own("content-length"));
                return Ok(Facts {
                    commit: commit.into(),
                    etag: etag.into(),
                    bytes: bytes.and_then(|text| text.parse().ok()),
                });
            }
            let Some(next) = header(&response, LOCATION.as_str()).and_then(|next| address.join(next).ok())
            else {
                break;
            };
            address = next;
        }
        Err(Fault::Network("the server does not give a file's commit and ETag, as the hub does".into()))
    }

    /// Adds the rest of a file to what `part` has. An attempt that gets further than any before it is no failure.
    pub(super) fn fetch(
        &self,
        address: &Url,
        part: &File,
        bytes: Option<u64>,
        bar: &ProgressBar,
    ) -> Result<(), Fault> {
        let mut furthest = part.metadata()?.len();
        let mut failures = 0;
        while let Err(mut fault) = self.fetch_rest(address, part, bytes, bar) {
            if matches!(fault, Fault::Status(StatusCode::RANGE_NOT_SATISFIABLE, _)) {
                part.set_len(0)?;
                fault = Fault::Network("the server refuses to go on with the file".into());
            }
            if part.metadata()?.len() > furthest {
                (furthest, failures) = (part.metadata()?.len(), 0);
            }
            bar.suspend(|| self.pause_after(fault, &mut failures))?;
        }
        Ok(())
    }

    fn fetch_rest(
        &self,
        address: &Url,
        mut part: &File,
        bytes: Option<u64>,
        bar: &ProgressBar,
    ) -> Result<(), Fault> {
        let mut filled = part.metadata()?.len();
        let mut request = self.fetching.get(address.clone());
        if filled > 0 && bytes.is_none_or(|bytes| filled < bytes) {
            request = request.header(RANGE, format!("bytes={filled}-"));
        }
        let mut response = self.send(request, address)?;
        // A server that does not know ranges sends the whole file.
        if response.status() != StatusCode::PARTIAL_CONTENT {
            part.set_len(0)?;
            filled = 0;
        }

        part.seek(SeekFrom::Start(filled))?;
        let mut chunk = vec![0; 1 << 18];
        loop {
            bar.set_position(filled);
            let count = response.read(&mut chunk).map_err(network)?;
            part.write_all(&chunk[..count])?;
            filled += count as u64;
            match bytes {
                Some(bytes) if filled > bytes || count == 0 && filled < bytes => {
                    return Err(Fault::Network(format!(
                        "the server sent {filled} bytes of a file of {bytes}"
                    )));
                }
                _ if count == 0 => return Ok(()),
                _ => {}
            }
        }
    }

    /// Waits until another attempt is due, or gives the fault back if none is worth making.
    fn pause_after(&self, fault: Fault, failures: &mut u32) -> Result<(), Fault> {
        *failures += 1;
        let asked = match &fault {
            Fault::Network(_) => None,
            Fault::Status(status, pause)
                if status.is_server_error() || matches!(status.as_u16(), 408 | 429) =>
            {
                *pause
            }
            _ => return Err(fault),
        };
        let attempts = if asked.is_some() { 2 * ATTEMPTS } else { ATTEMPTS };
        if *failures >= attempts || asked > Some(LONGEST_PAUSE) {
            return Err(fault);
        }
        if let Some(pause) = asked {
            (self.tell)(&format!("waiting {} s, as Hugging Face asks", pause.as_secs()));
        }
        std::thread::sleep(asked.unwrap_or(FIRST_PAUSE * *failures));
        Ok(())
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// How long a server asks to be left alone. The hub itself says so as in `RateLimit: "resolvers";r=0;t=55`.
fn asked_pause(response: &Response) -> Option<Duration> {
    let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
    let limit = header(response, "ratelimit").filter(|_| is_limited);
    let reset = limit.and_then(|limit| limit.split(';').find_map(|field| field.trim().strip_prefix("t=")));
    let text = header(response, "retry-after").or(reset)?.trim();
    let until_date =
        || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}
