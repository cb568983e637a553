//! Files of Hugging Face repositories, in the cache that their own clients use.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::error::{Error, ErrorKind, Result, bail, ensure};

/// A file on the main branch of a Hugging Face repository.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubFile {
    repository: String,
    file: String,
}

impl HubFile {
    /// The file `file` of a repository such as `openai-community/gpt2`.
    pub fn new(repository: &str, file: &str) -> Result<Self> {
        // Both become parts of a path and of an address.
        let is_plain = |part: &str| {
            !matches!(part, "" | "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+=".contains(c))
        };
        let is_repository = repository.split('/').count() <= 2 && repository.split('/').all(is_plain);
        ensure!(is_repository, Parse, "{repository:?} is not the name of a Hugging Face repository");
        ensure!(file.split('/').all(is_plain), Parse, "{file:?} is not the name of a file inside a repository");
        Ok(Self { repository: repository.into(), file: file.into() })
    }

    /// The repository, as `owner/name`.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The path of the file within it.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// Its path, if the cache has it. The cache is `HF_HUB_CACHE`, or else `hub` in `HF_HOME`, which is
    /// `~/.cache/huggingface` unless set.
    pub fn cached(&self) -> Option<PathBuf> {
        let folder = cache_folder()?.join(format!("models--{}", self.repository.replace('/', "--")));
        let commit = std::fs::read_to_string(folder.join("refs/main")).ok()?;
        Some(folder.join("snapshots").join(commit.trim()).join(&self.file)).filter(|path| path.is_file())
    }

    /// Its path in the cache. If it is missing there, it is downloaded from `HF_ENDPOINT` or huggingface.co, unless
    /// `HF_HUB_OFFLINE` is set. `progress` is told the bytes so far and the bytes in all.
    pub fn fetch(&self, mut progress: impl FnMut(u64, u64)) -> Result<PathBuf> {
        if let Some(path) = self.cached() {
            return Ok(path);
        }
        let Some(cache) = cache_folder() else { bail!(Io, "there is no folder to keep {self} in; set HF_HOME") };
        let offline =
            setting("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        ensure!(!offline, Io, "{self} is not in the cache at {}, and HF_HUB_OFFLINE is set", cache.display());
        tracing::info!(file = %self, "downloading");
        download(self, &cache, &mut progress)
            .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot download {self}: {cause}")))
    }
}

impl fmt::Display for HubFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.repository, self.file)
    }
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn folder_setting(name: &str) -> Option<PathBuf> {
    let value = setting(name)?;
    value.strip_prefix("~/").map_or_else(|| Some(PathBuf::from(&value)), |rest| Some(env::home_dir()?.join(rest)))
}

fn home_folder() -> Option<PathBuf> {
    let caches = || folder_setting("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    folder_setting("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn cache_folder() -> Option<PathBuf> {
    folder_setting("HF_HUB_CACHE").or_else(|| Some(home_folder()?.join("hub")))
}

#[cfg(not(feature = "hub"))]
fn download(_: &HubFile, _: &Path, _: &mut dyn FnMut(u64, u64)) -> Result<PathBuf, String> {
    Err("uopc was built without the `hub` feature".into())
}

#[cfg(feature = "hub")]
fn download(wanted: &HubFile, cache: &Path, report: &mut dyn FnMut(u64, u64)) -> Result<PathBuf, String> {
    use hf_hub::api::sync::{ApiBuilder, ApiError};

    struct Progress<'a> {
        report: &'a mut dyn FnMut(u64, u64),
        done: u64,
        total: u64,
    }

    impl hf_hub::api::Progress for Progress<'_> {
        fn init(&mut self, size: usize, _: &str) {
            (self.done, self.total) = (0, size as u64);
        }

        fn update(&mut self, size: usize) {
            self.done += size as u64;
            (self.report)(self.done, self.total);
        }

        fn finish(&mut self) {}
    }

    let saved_token = || Some(std::fs::read_to_string(home_folder()?.join("token")).ok()?.trim().to_owned());
    let token = setting("HF_TOKEN").or_else(saved_token).filter(|token| !token.is_empty());
    let mut client = ApiBuilder::from_cache(hf_hub::Cache::new(cache.into())).with_token(token).with_retries(3);
    if let Some(endpoint) = setting("HF_ENDPOINT") {
        client = client.with_endpoint(endpoint.trim_end_matches('/').into());
    }
    let repository = client.build().map_err(|error| error.to_string())?.model(wanted.repository.clone());
    const MOST_WAITS: u32 = 360;
    let mut waits = 0;
    loop {
        match repository.download_with_progress(&wanted.file, Progress { report, done: 0, total: 0 }) {
            // Another process is downloading it, and the client has waited some seconds for that.
            Err(ApiError::LockAcquisition(_)) if waits < MOST_WAITS => waits += 1,
            result => return result.map_err(|error| error.to_string()),
        }
        if let Some(path) = wanted.cached() {
            return Ok(path);
        }
    }
}
