//! The command line, run as a user runs it.

mod additions;
mod cache;
mod check;
mod data;
#[cfg(feature = "hub")]
mod downloads;
mod folders;
mod models;
mod outputs;
mod queues;
mod reports;
mod run;
mod saved;
mod weights;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use uopc::frontend::{HostTensor, save_safetensors};
use uopc::uop::Scalar;

/// `total += x * scale` over the first `n` elements, and `y = total`.
const ACCUMULATE: &str = r#"{"format": "uop-capture", "version": 1, "name": "accumulate",
 "vars": [{"name": "n", "min": 0, "max": 3}],
 "buffers": [{"name": "total", "dtype": "f32", "shape": [3], "role": "state"},
             {"name": "x", "dtype": "f32", "shape": [3], "role": "input"},
             {"name": "scale", "dtype": "f32", "shape": [], "role": "weight"},
             {"name": "y", "dtype": "f32", "shape": [3], "role": "output"}],
 "kernels": [{"name": "add", "nodes": [
   ["param", "f32", [], {"slot": 0, "size": 3}], ["param", "f32", [], {"slot": 1, "size": 3}],
   ["param", "f32", [], {"slot": 2, "size": 1}], ["var", "index", [], "n"], ["range", "index", [3], 0],
   ["const", "index", [], 0], ["load", "f32", [0, 4]], ["load", "f32", [1, 4]], ["load", "f32", [2, 5]],
   ["mul", "f32", [7, 8]], ["add", "f32", [6, 9]], ["store", "void", [0, 4, 10]], ["end", "void", [11, 4]]]},
  {"name": "show", "nodes": [
   ["param", "f32", [], {"slot": 0, "size": 3}], ["param", "f32", [], {"slot": 1, "size": 3}],
   ["const", "index", [], 3], ["range", "index", [2], 0], ["load", "f32", [1, 3]],
   ["store", "void", [0, 3, 4]], ["end", "void", [5, 3]]]}],
 "calls": [{"kernel": 0, "args": [0, 1, 2]}, {"kernel": 1, "args": [3, 0]}]}"#;

/// A folder to work in, which also holds every cache. Nothing is downloaded unless a test serves it.
struct Folder(TempDir);

struct Finished {
    status: Option<i32>,
    out: String,
    errors: String,
}

impl Folder {
    /// One with `accumulate.json`, and its inputs in `in.safetensors`.
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("accumulate.json", ACCUMULATE);
        folder.save("in.safetensors", &[("x", &[1.0, 2.0, 3.0]), ("scale", &[2.0])]);
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// The names in a folder, sorted.
    fn list(&self, name: &str) -> Vec<String> {
        let entries = self.path(name).read_dir().unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Writes the capture with more fields.
    fn capture(&self, name: &str, fields: &str) {
        self.write(name, ACCUMULATE.replacen('{', &format!("{{{fields}, "), 1));
    }

    fn save(&self, name: &str, tensors: &[(&str, &[f32])]) {
        let tensor = |values: &[f32]| {
            HostTensor::new(
                Scalar::F32,
                &[values.len() as u64],
                values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            )
        };
        let tensors: BTreeMap<_, _> =
            tensors.iter().map(|&(name, values)| (name.into(), tensor(values).unwrap())).collect();
        save_safetensors(self.path(name), &tensors).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_uopc"));
        command
            .args(line.split_whitespace())
            .current_dir(self.0.path())
            .env("UOPC_CACHE_DIR", self.path("cache"))
            .env_remove("UOPC_CACHE_MIB")
            .env_remove("UOPC_TUNING");
        command
            .env("HF_HOME", self.path("hf"))
            .env("HF_HUB_OFFLINE", "1")
            .env_remove("HF_HUB_CACHE")
            .env_remove("HF_TOKEN")
            .env_remove("HF_TOKEN_PATH");
        command
    }

    fn uopc(&self, line: &str) -> Finished {
        finish(&mut self.command(line))
    }
}

fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Finished { status: output.status.code(), out, errors }
}

impl Finished {
    #[track_caller]
    fn succeeds(self) -> String {
        assert_eq!(self.status, Some(0), "{}{}", self.out, self.errors);
        self.out
    }

    #[track_caller]
    fn fails(self, status: i32, cause: &str) -> String {
        assert_eq!(self.status, Some(status), "{}{}", self.out, self.errors);
        assert!(self.errors.contains(cause), "{:?} lacks {cause:?}", self.errors);
        self.out
    }
}
