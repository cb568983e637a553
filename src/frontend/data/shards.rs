//! Models in several files: an `index.json` that says which shard holds each tensor, a folder, or numbered parts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::source::Source;
use super::{TensorFiles, gguf};
use crate::error::{Result, bail, ensure};
use crate::frontend::files::{descends, io_error, read_text};
use crate::frontend::json;
use crate::uop::text::source;

pub(super) const INDEX_SUFFIX: &str = ".safetensors.index.json";

#[derive(Deserialize)]
#[serde(expecting = "an index: an object with `weight_map`")]
pub(super) struct Index {
    /// From the name of a tensor to that of its shard.
    weight_map: Option<BTreeMap<String, String>>,
}

impl Index {
    /// The names of the tensors of each shard.
    pub fn read(path: &Path) -> Result<BTreeMap<String, Vec<String>>> {
        let text = read_text(path)?;
        let read = || {
            let name = path.to_string_lossy();
            let source = source::Source::new(&name, &text)?;
            let Some(map) = json::parse::<Self>(source, source.text)?.weight_map else {
                bail!(Parse, "this is JSON, but no index of shards: it has no `weight_map`")
            };
            let mut shards = BTreeMap::<_, Vec<_>>::new();
            for (tensor, shard) in map {
                ensure!(descends(&shard), Parse, "the shard {shard:?} is outside the index's folder");
                shards.entry(shard).or_default().push(tensor);
            }
            Ok(shards)
        };
        read().map_err(|error| error.in_file(path))
    }
}

/// The files that a path stands for.
pub(super) enum Layout {
    /// An index, and each of its shards with the names of its tensors.
    Indexed(PathBuf, BTreeMap<PathBuf, Vec<String>>),
    Plain(BTreeSet<PathBuf>),
}

impl Layout {
    pub fn of(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return match Self::in_folder(path).map_err(|error| error.in_file(path))? {
                (Some(index), _) => Self::of(&index),
                (None, files) => Ok(Self::Plain(files)),
            };
        }
        if let Some(parts) = gguf::parts(path) {
            return Ok(Self::Plain(parts.into_iter().collect()));
        }
        let is_text = || Source::open(path).and_then(|source| source.format()).is_ok_and(|format| format.is_none());
        if !(path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) && is_text()) {
            return Ok(Self::Plain([path.into()].into()));
        }
        let shards = Index::read(path)?.into_iter().map(|(shard, names)| (path.with_file_name(shard), names));
        Ok(Self::Indexed(path.into(), shards.collect()))
    }

    /// A folder's index, and its safetensors files.
    fn in_folder(folder: &Path) -> Result<(Option<PathBuf>, BTreeSet<PathBuf>)> {
        let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>).map_err(io_error)?;
        let ending = |suffix: &str| -> BTreeSet<PathBuf> {
            let is_wanted = |name: &str| name.ends_with(suffix) && !name.starts_with('.');
            entries.iter().filter(|entry| is_wanted(&entry.file_name().to_string_lossy())).map(|e| e.path()).collect()
        };
        let (mut indices, files) = (ending(INDEX_SUFFIX), ending(".safetensors"));
        ensure!(indices.len() <= 1, Parse, "the folder has several indices, so name one of {indices:?}");
        ensure!(indices.len() + files.len() > 0, Parse, "the folder has no .safetensors file");
        Ok((indices.pop_first(), files))
    }

    pub fn paths(self) -> Vec<PathBuf> {
        match self {
            Self::Indexed(index, shards) => shards.into_keys().chain([index]).collect(),
            Self::Plain(files) => files.into_iter().collect(),
        }
    }

    pub fn open(self) -> Result<TensorFiles> {
        let mut all = TensorFiles::default();
        match self {
            Self::Indexed(index, shards) => {
                for (path, names) in shards {
                    let shard = TensorFiles::open_file(&path).map_err(|error| error.context(index.display()))?;
                    for name in names {
                        let Some(tensor) = shard.get(&name) else {
                            bail!(Parse, "{}: {} has no tensor {name:?}", index.display(), path.display())
                        };
                        all.insert(name, tensor.clone());
                    }
                }
            }
            Self::Plain(files) => {
                for path in files {
                    let file = TensorFiles::open_file(&path)?;
                    if let Some((name, first)) = file.iter().find_map(|(name, _)| Some((name, all.get(name)?.path()))) {
                        bail!(Parse, "both {} and {} have a tensor {name:?}", first.display(), path.display())
                    }
                    all.extend(file);
                }
            }
        }
        Ok(all)
    }
}
