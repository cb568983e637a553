//! Requests to a Hugging Face server. ureq sees to proxies, TLS, time limits, and keeping the token from other hosts.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::{HeaderValue, Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::HubFile;
use super::hub::{folder_setting, home_folder, setting};
use crate::error::{Error, ErrorKind, Result};

const REDIRECTS: u32 = 8;
/// How long the server may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says.
const SILENT_SECONDS: u64 = 30;

pub(super) enum Failure {
    /// Another attempt may get past it.
    Passing(String),
    Lasting(String),
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
        let answered = |code| format!("the server answered {}", StatusCode::from_u16(code).unwrap_or_default());
        match error {
            ureq::Error::StatusCode(code @ (401 | 403 | 404)) => Self::Lasting(format!(
                "{}; check the name, and for a private repository that HF_TOKEN may read it",
                answered(code)
            )),
            ureq::Error::StatusCode(code @ (408 | 429 | 500..)) => Self::Passing(answered(code)),
            ureq::Error::StatusCode(code) => Self::Lasting(answered(code)),
            Timeout(_) => Self::Passing("the server was silent for longer than HF_HUB_DOWNLOAD_TIMEOUT".into()),
            Io(_) | Protocol(_) | HostNotFound | ConnectionFailed => Self::Passing(error.to_string()),
            _ => Self::Lasting(error.to_string()),
        }
    }
}

/// A file that the server has.
pub(super) struct Remote {
    address: String,
    pub commit: String,
    pub bytes: Option<u64>,
    pub sha256: Option<String>,
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    authorization: Option<HeaderValue>,
}

impl Client {
    pub fn from_env() -> Result<Self> {
        let seconds = setting("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let patience = Duration::from_secs(seconds.filter(|&seconds| seconds > 0).map_or(SILENT_SECONDS, u64::from));
        let roots = rustls_native_certs::load_native_certs().certs;
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a far larger C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider)
            .root_certs(RootCerts::from(roots.iter().map(|root| Certificate::from_der(root).to_owned())));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(patience))
            .timeout_per_read(Some(patience))
            .max_redirects(REDIRECTS)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost);
        let endpoint = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self { agent: config.build().into(), endpoint, authorization: authorization()? })
    }

    pub fn find(&self, file: &HubFile) -> Result<Remote, Failure> {
        let (endpoint, revision) = (self.endpoint.trim_end_matches('/'), file.revision().replace('/', "%2F"));
        let origin = endpoint.match_indices('/').nth(2).map_or(endpoint, |(end, _)| &endpoint[..end]);
        let mut address = format!("{endpoint}/{}/resolve/{revision}/{}", file.repository(), file.file());
        for _ in 0..REDIRECTS {
            // The facts are on the hub's own answer, so a redirect to storage is not followed.
            let response = self.call(self.agent.head(&address).config().max_redirects(0).build())?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            if let Some(path) = header("location").filter(|location| location.starts_with('/')) {
                address = format!("{origin}{path}");
                continue;
            }
            let is_hex = |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            let commit = header("x-repo-commit").filter(is_hex);
            let own_length = header("content-length").filter(|_| response.status() == StatusCode::OK);
            let tag = header("x-linked-etag").or(header("etag")).map(|tag| tag.trim_matches('"'));
            return Ok(Remote {
                address,
                commit: commit.ok_or(Failure::Lasting("the server names no commit".into()))?.into(),
                bytes: header("x-linked-size").or(own_length).and_then(|bytes| bytes.parse().ok()),
                // A large file's tag is its checksum.
                sha256: tag.filter(is_hex).filter(|tag| tag.len() == 64).map(str::to_lowercase),
            });
        }
        Err(Failure::Lasting("the server redirects without end".into()))
    }

    /// The file's bytes, and where they start: at `offset`, or at 0 if the server sends no parts.
    pub fn read(&self, remote: &Remote, offset: u64) -> Result<(impl Read, u64), Failure> {
        let request = self.agent.get(&remote.address);
        let response =
            self.call(if offset > 0 { request.header("range", format!("bytes={offset}-")) } else { request })?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }

    fn call(&self, request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, ureq::Error> {
        let request = request.header("accept-encoding", "identity");
        self.authorization.iter().fold(request, |request, value| request.header("authorization", value)).call()
    }
}

/// From `HF_TOKEN`, or else the file `HF_TOKEN_PATH`, which is `token` in `HF_HOME` unless set.
fn authorization() -> Result<Option<HeaderValue>> {
    let path = || folder_setting("HF_TOKEN_PATH").or_else(|| Some(home_folder()?.join("token")));
    let token = setting("HF_TOKEN").or_else(|| std::fs::read_to_string(path()?).ok());
    let Some(token) = token.as_deref().map(str::trim).filter(|token| !token.is_empty()) else { return Ok(None) };
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| Error::new(ErrorKind::Parse, "the Hugging Face token holds a control character"))?;
    value.set_sensitive(true);
    Ok(Some(value))
}
