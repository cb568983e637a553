//! Downloading into the Hugging Face cache. hf-hub does the requests, the locks and the resuming; this adds a time
//! limit, further attempts, and a test of what has arrived.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use hf_hub::api::tokio::{ApiBuilder, ApiError, Progress};
use hf_hub::{Cache, Repo, RepoType};
use sha2::{Digest, Sha256};

use super::HubFile;
use super::hub::{folder_setting, home_folder, setting};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::frontend::files::io_error;

/// How long the server may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says.
const SILENT_SECONDS: u64 = 30;
/// How long hf-hub waits for another process's lock.
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// Attempts in a row that may fail with nothing gained.
const ATTEMPTS: u32 = 4;
const CONNECTIONS: usize = 4;

/// Puts the file into the cache, and returns its path there.
pub(super) fn download(file: &HubFile, cache: &Path, report: &mut dyn FnMut(u64, u64)) -> Result<PathBuf> {
    let mut download = Download { file, cache, token: None, report, furthest: 0 };
    let mut failures = 0;
    loop {
        let before = download.furthest;
        match download.attempt()? {
            Ok(path) => return Ok(path),
            // hf-hub also shows the token to the storage that the hub redirects to, so it is sent only on demand.
            Err(Failure::Refused(cause)) => match (&download.token, token()?) {
                (None, Some(token)) => download.token = Some(token),
                (None, None) => bail!(Io, "{cause}; check the name, or set HF_TOKEN if the repository is private"),
                (Some(_), _) => bail!(Io, "{cause}; check the name, and that the token may read the repository"),
            },
            Err(Failure::Busy) => tracing::info!(%file, "waiting for another download"),
            Err(Failure::Passing(cause)) => {
                failures = if download.furthest > before { 1 } else { failures + 1 };
                ensure!(failures < ATTEMPTS, Io, "{cause}, after {ATTEMPTS} attempts");
                // A token raises the hub's limit on requests.
                if cause.contains("429 Too Many Requests") {
                    download.token = token()?;
                }
                std::thread::sleep(Duration::from_millis(125 << failures));
            }
        }
        if let Some(path) = file.cached_alone() {
            return Ok(path);
        }
    }
}

/// `HF_TOKEN`, or else the one in `HF_TOKEN_PATH`, which is `token` in `HF_HOME` unless set.
fn token() -> Result<Option<String>> {
    let path = || folder_setting("HF_TOKEN_PATH").or_else(|| Some(home_folder()?.join("token")));
    let token = setting("HF_TOKEN").or_else(|| std::fs::read_to_string(path()?).ok());
    let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
    let is_plain = token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic());
    ensure!(is_plain, Parse, "the Hugging Face token holds a space or another character that no token has");
    Ok(token)
}

struct Download<'a> {
    file: &'a HubFile,
    cache: &'a Path,
    token: Option<String>,
    report: &'a mut dyn FnMut(u64, u64),
    /// The most bytes that an attempt has reached.
    furthest: u64,
}

/// A failure that another attempt may get past.
enum Failure {
    Refused(String),
    /// Another process is downloading the file.
    Busy,
    Passing(String),
}

enum Event {
    Size(usize),
    Arrived(usize),
    Ended(Result<PathBuf, ApiError>),
}

#[derive(Clone)]
struct Events(Sender<Event>);

impl Progress for Events {
    async fn init(&mut self, size: usize, _: &str) {
        _ = self.0.send(Event::Size(size));
    }

    async fn update(&mut self, size: usize) {
        _ = self.0.send(Event::Arrived(size));
    }

    async fn finish(&mut self) {}
}

impl Download<'_> {
    fn attempt(&mut self) -> Result<Result<PathBuf, Failure>> {
        let cache = Cache::new(std::path::absolute(self.cache).map_err(io_error)?);
        let mut builder = ApiBuilder::from_cache(cache).with_token(self.token.clone()).with_max_files(CONNECTIONS);
        if let Some(endpoint) = setting("HF_ENDPOINT") {
            builder = builder.with_endpoint(endpoint.trim_end_matches('/').into());
        }
        let repository =
            Repo::with_revision(self.file.repository().into(), RepoType::Model, self.file.revision().into());
        let repository = builder.build().map_err(|error| Error::new(ErrorKind::Io, explain(&error)))?.repo(repository);
        // It has a thread of its own, as the caller may be in a runtime already.
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let (runtime, name, (sender, events)) =
            (runtime.map_err(io_error)?, self.file.file().to_owned(), mpsc::channel());
        runtime.spawn(async move {
            let outcome = repository.download_with_progress(&name, Events(sender.clone())).await;
            _ = sender.send(Event::Ended(outcome));
        });
        let outcome = self.follow(&events);
        runtime.shutdown_background();
        outcome
    }

    fn follow(&mut self, events: &mpsc::Receiver<Event>) -> Result<Result<PathBuf, Failure>> {
        let seconds = setting("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let patience = Duration::from_secs(seconds.filter(|&seconds| seconds > 0).map_or(SILENT_SECONDS, u64::from));
        let (mut done, mut size) = (0, None);
        loop {
            match events.recv_timeout(if size.is_some() { patience } else { patience + LOCK_WAIT }) {
                Ok(Event::Size(bytes)) => size = Some(bytes as u64),
                Ok(Event::Arrived(bytes)) => {
                    done += bytes as u64;
                    self.furthest = self.furthest.max(done);
                    (self.report)(done, size.unwrap_or(done));
                }
                Ok(Event::Ended(Ok(path))) => return keep_if_whole(path, done, size.unwrap_or(done)).map(Ok),
                Ok(Event::Ended(Err(error))) => return classify(&error).map(Err),
                Err(RecvTimeoutError::Timeout) => {
                    return Ok(Err(Failure::Passing(format!("the server was silent for {patience:?}"))));
                }
                Err(RecvTimeoutError::Disconnected) => bail!(Io, "the server's answer cannot be understood"),
            }
        }
    }
}

fn classify(error: &ApiError) -> Result<Failure> {
    let cause = explain(error);
    match error {
        ApiError::LockAcquisition(_) => Ok(Failure::Busy),
        ApiError::RequestError(error) if !error.is_builder() => match error.status().map(|status| status.as_u16()) {
            Some(401 | 403 | 404) => Ok(Failure::Refused(cause)),
            None | Some(408 | 429 | 500..) => Ok(Failure::Passing(cause)),
            Some(_) => bail!(Io, "{cause}"),
        },
        _ => bail!(Io, "{cause}"),
    }
}

/// The cause of an error, without the address: that of a redirect is signed, and so a secret.
fn explain(error: &ApiError) -> String {
    let ApiError::RequestError(error) = error else { return error.to_string() };
    if let Some(status) = error.status() {
        return format!("the server answered {status}");
    }
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    let host = error.url().and_then(|address| address.host_str()).unwrap_or("the server");
    format!("{host}: {}", causes.last().map_or("the request failed".into(), ToString::to_string))
}

/// hf-hub tests nothing. It links the path to a blob, and a large file's blob is named by its SHA-256.
fn keep_if_whole(path: PathBuf, arrived: u64, size: u64) -> Result<PathBuf> {
    let blob = path.canonicalize().map_err(io_error)?;
    let tag = blob.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_checksum = tag.len() == 64 && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
    // A resumed download may count one byte past the end.
    let fault = if arrived < size {
        format!("{arrived} of {size} bytes arrived")
    } else if is_checksum && sha256(&blob).map_err(io_error)? != tag {
        "its checksum does not match".into()
    } else {
        return Ok(path);
    };
    [path, blob].iter().try_for_each(std::fs::remove_file).map_err(io_error)?;
    bail!(Io, "{fault}")
}

fn sha256(path: &Path) -> std::io::Result<String> {
    let (mut file, mut chunk, mut checksum) = (File::open(path)?, Vec::new(), Sha256::new());
    while file.by_ref().take(1 << 20).read_to_end(&mut chunk)? > 0 {
        checksum.update(&chunk);
        chunk.clear();
    }
    Ok(checksum.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
