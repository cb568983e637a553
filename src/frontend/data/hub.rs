//! Files of Hugging Face repositories, in the cache that their own clients use.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::error::{Result, bail, ensure};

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
        let folder = self.folder_in(&cache_folder()?);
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
        download(self, &self.folder_in(&cache), &mut progress)
            .map_err(|error| error.context(format!("cannot download {self}")))
    }

    fn folder_in(&self, cache: &Path) -> PathBuf {
        cache.join(format!("models--{}", self.repository.replace('/', "--")))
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
fn download(_: &HubFile, _: &Path, _: &mut dyn FnMut(u64, u64)) -> Result<PathBuf> {
    bail!(Unsupported, "uopc was built without the `hub` feature")
}

#[cfg(feature = "hub")]
fn download(wanted: &HubFile, folder: &Path, report: &mut dyn FnMut(u64, u64)) -> Result<PathBuf> {
    use crate::frontend::files::{io_error, write_atomically};

    let saved_token = || Some(std::fs::read_to_string(home_folder()?.join("token")).ok()?.trim().to_owned());
    let token = setting("HF_TOKEN").or_else(saved_token).filter(|token| !token.is_empty());
    let endpoint = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let address = format!("{}/{}/resolve/main/{}", endpoint.trim_end_matches('/'), wanted.repository, wanted.file);
    let remote = super::download::Remote::find(&address, token)?;
    let (path, branch) = (folder.join("snapshots").join(&remote.commit).join(&wanted.file), folder.join("refs/main"));
    [&path, &branch]
        .into_iter()
        .filter_map(|path| path.parent())
        .try_for_each(std::fs::create_dir_all)
        .map_err(io_error)?;
    remote.save(&path, report)?;
    write_atomically(&branch, |file| file.write_all(remote.commit.as_bytes())).map(|()| path)
}
