//! Files of Hugging Face repositories, in the cache that their own clients use.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};

#[cfg(feature = "hub")]
use super::download::download;
use super::shards::{INDEX_SUFFIX, Index};
use crate::error::{Result, bail, ensure};

const MAIN: &str = "main";

/// A file in a Hugging Face repository. A `*.safetensors.index.json` stands for its shards too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubFile {
    repository: String,
    file: String,
    revision: String,
}

/// Whether a name is safe as a part of a path and of an address.
fn is_plain(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.+=".contains(c);
    name.split('/').all(|part| !matches!(part, "" | "." | "..") && part.chars().all(is_allowed))
}

impl HubFile {
    /// The file `file` on the main branch of a repository such as `openai-community/gpt2`.
    pub fn new(repository: &str, file: &str) -> Result<Self> {
        let is_repository = repository.split('/').count() <= 2 && is_plain(repository);
        ensure!(is_repository, Parse, "{repository:?} is not the name of a Hugging Face repository");
        ensure!(is_plain(file), Parse, "{file:?} is not the name of a file inside a repository");
        Ok(Self { repository: repository.into(), file: file.into(), revision: MAIN.into() })
    }

    /// The same file at a branch, a tag or a commit.
    pub fn with_revision(self, revision: &str) -> Result<Self> {
        ensure!(is_plain(revision), Parse, "{revision:?} is not the name of a branch, a tag or a commit");
        Ok(Self { revision: revision.into(), ..self })
    }

    /// One as a file names it, on the main branch unless it says.
    pub(crate) fn at(repository: &str, file: &str, revision: Option<String>) -> Result<Self> {
        Self::new(repository, file)?.with_revision(revision.as_deref().unwrap_or(MAIN))
    }

    /// The branch, tag or commit.
    pub fn revision(&self) -> &str {
        &self.revision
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
        let path = self.cached_alone()?;
        self.shards(&path).ok()?.iter().all(|shard| shard.cached_alone().is_some()).then_some(path)
    }

    /// Its path in the cache. If it is missing there, it is downloaded from `HF_ENDPOINT` or huggingface.co, unless
    /// `HF_HUB_OFFLINE` is set. `progress` is told the bytes so far and the bytes in all, of each file in turn.
    pub fn fetch(&self, mut progress: impl FnMut(u64, u64)) -> Result<PathBuf> {
        let path = self.fetch_alone(&mut progress)?;
        self.shards(&path)?.iter().try_for_each(|shard| shard.fetch_alone(&mut progress).map(drop)).map(|()| path)
    }

    /// Like [`HubFile::cached`], whether or not its shards are there.
    pub(crate) fn cached_alone(&self) -> Option<PathBuf> {
        let folder = self.folder_in(&cache_folder()?);
        let named = std::fs::read_to_string(folder.join("refs").join(&self.revision));
        let commit = named.as_deref().map_or(self.revision.as_str(), str::trim);
        Some(folder.join("snapshots").join(commit).join(&self.file)).filter(|path| path.is_file())
    }

    /// The shards that it names if it is an index, at the commit whose snapshot `path` lies in.
    fn shards(&self, path: &Path) -> Result<Vec<Self>> {
        if !self.file.ends_with(INDEX_SUFFIX) {
            return Ok(Vec::new());
        }
        let snapshot = path.ancestors().nth(self.file.split('/').count()).and_then(Path::file_name);
        let commit = snapshot.unwrap_or_default().to_string_lossy();
        let beside = |shard| Path::new(&self.file).with_file_name(shard);
        let shard = |shard| Self::new(&self.repository, &beside(shard).to_string_lossy())?.with_revision(&commit);
        Index::read(path)?.into_keys().map(shard).collect()
    }

    fn folder_in(&self, cache: &Path) -> PathBuf {
        cache.join(format!("models--{}", self.repository.replace('/', "--")))
    }

    fn fetch_alone(&self, progress: &mut dyn FnMut(u64, u64)) -> Result<PathBuf> {
        if let Some(path) = self.cached_alone() {
            return Ok(path);
        }
        let Some(cache) = cache_folder() else { bail!(Io, "there is no folder to keep {self} in; set HF_HOME") };
        let offline =
            setting("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        ensure!(!offline, Io, "{self} is not in the cache at {}, and HF_HUB_OFFLINE is set", cache.display());
        tracing::info!(file = %self, "downloading");
        download(self, &self.folder_in(&cache), progress)
            .map_err(|error| error.context(format!("cannot download {self}")))
    }
}

impl fmt::Display for HubFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.repository, self.file)?;
        if self.revision == MAIN { Ok(()) } else { write!(f, " at {}", self.revision) }
    }
}

pub(super) fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn folder_setting(name: &str) -> Option<PathBuf> {
    let value = setting(name)?;
    value.strip_prefix("~/").map_or_else(|| Some(PathBuf::from(&value)), |rest| Some(env::home_dir()?.join(rest)))
}

pub(super) fn home_folder() -> Option<PathBuf> {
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
