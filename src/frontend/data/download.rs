//! Downloading one file from a Hugging Face server.

use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::{AgentBuilder, RedirectAuthHeaders, Response};

use crate::error::{Error, ErrorKind, Result, bail};
use crate::frontend::files::write_atomically;

const REDIRECTS: u32 = 8;
/// How long the server may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says.
const SILENT_SECONDS: u64 = 30;

/// A file that the server has.
pub(super) struct Remote {
    address: String,
    token: Option<String>,
    pub commit: String,
    bytes: Option<u64>,
    sha256: Option<String>,
}

impl Remote {
    pub fn find(address: &str, token: Option<String>) -> Result<Self> {
        let mut current = address.to_owned();
        let origin = address.match_indices('/').nth(2).map_or(address, |(end, _)| &address[..end]);
        for _ in 0..REDIRECTS {
            // The facts are on the hub's own answer, so a redirect to storage is not followed.
            let response = request("HEAD", &current, token.as_deref(), 0)?;
            if let Some(path) = response.header("location").filter(|location| location.starts_with('/')) {
                current = format!("{origin}{path}");
                continue;
            }
            let is_hex = |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            let Some(commit) = response.header("x-repo-commit").filter(is_hex) else {
                bail!(Io, "the server names no commit")
            };
            let own_length = response.header("content-length").filter(|_| response.status() == 200);
            let tag = response.header("x-linked-etag").or(response.header("etag")).map(|tag| tag.trim_matches('"'));
            return Ok(Self {
                address: current,
                token,
                commit: commit.into(),
                bytes: response.header("x-linked-size").or(own_length).and_then(|bytes| bytes.parse().ok()),
                // A large file's tag is its checksum.
                sha256: tag.filter(is_hex).filter(|tag| tag.len() == 64).map(str::to_lowercase),
            });
        }
        bail!(Io, "the server redirects without end")
    }

    /// The file appears at the path only when it is whole.
    pub fn save(&self, path: &Path, report: &mut dyn FnMut(u64, u64)) -> Result<()> {
        let mut body = request("GET", &self.address, self.token.as_deref(), REDIRECTS)?.into_reader();
        write_atomically(path, |file| self.copy(&mut body, file, report))
    }

    fn copy(&self, body: &mut dyn Read, file: &mut dyn Write, report: &mut dyn FnMut(u64, u64)) -> io::Result<()> {
        let (mut chunk, mut checksum, mut done) = (Vec::new(), Sha256::new(), 0);
        while body.take(1 << 18).read_to_end(&mut chunk)? > 0 {
            file.write_all(&chunk)?;
            checksum.update(&chunk);
            done += chunk.len() as u64;
            report(done, self.bytes.unwrap_or(done));
            chunk.clear();
        }
        let checksum: String = checksum.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        match (self.bytes, &self.sha256) {
            (Some(bytes), _) if bytes != done => Err(io::Error::other(format!("{done} of {bytes} bytes arrived"))),
            (_, Some(wanted)) if *wanted != checksum => Err(io::Error::other("its checksum does not match")),
            _ => Ok(()),
        }
    }
}

fn request(method: &str, address: &str, token: Option<&str>, redirects: u32) -> Result<Response> {
    let seconds = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|seconds| seconds.parse::<u32>().ok());
    let patience = Duration::from_secs(seconds.filter(|&seconds| seconds > 0).map_or(SILENT_SECONDS, u64::from));
    let agent = AgentBuilder::new().try_proxy_from_env(true).timeout_connect(patience).timeout_read(patience);
    let agent = agent.redirects(redirects).redirect_auth_headers(RedirectAuthHeaders::SameHost).build();
    let mut request = agent.request(method, address).set("accept-encoding", "identity");
    if let Some(token) = token {
        request = request.set("authorization", &format!("Bearer {token}"));
    }
    request.call().map_err(|error| Error::new(ErrorKind::Io, error.to_string()))
}
