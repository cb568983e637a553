//! ONNX's own files of values, and its test folders: a model beside `test_data_set_N/{input,output}_K.pb`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::constant::{self, Files};
use super::model::decode_file;
use super::{Array, Port, Session, Value, proto};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::frontend::files::{io_error, read_text};
use crate::frontend::{CheckResult, Tolerance};
use crate::sort::Sort;
use crate::uop::Scalar;

/// What `data.json` says, with the defaults of ONNX's runner.
#[derive(Clone, Copy, Deserialize)]
#[serde(default)]
struct Limits {
    rtol: f64,
    atol: f64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { rtol: 1e-3, atol: 1e-7 }
    }
}

/// The least `rtol` of that runner for `bf16`.
const BF16_RTOL: f64 = 1.0 / 64.0;

impl Value {
    /// Reads a `.pb` file, which holds a tensor, a sequence or an optional value as the port says.
    pub fn open(path: impl AsRef<Path>, port: &Port) -> Result<Self> {
        let (path, locate) = (path.as_ref(), |name: &str| constant::beside(path.as_ref(), name));
        let array = |tensor: &proto::Tensor| {
            let constant = Files::new(None, &locate).constant(tensor)?;
            Ok(Array::on_host(constant.element, constant.read()?))
        };
        let read = || {
            if !port.is_sequence && !port.is_optional {
                return array(&decode_file(path, "an ONNX tensor")?.0).map(Self::Tensor);
            }
            let held: proto::Collection = decode_file(path, "an ONNX sequence or optional value")?.0;
            match (port.is_optional, held.tensors.first(), held.sequences.first()) {
                (true, None, None) => Ok(Self::Absent),
                (true, Some(only), _) => array(only).map(Self::Tensor),
                (_, _, inner) => {
                    inner.unwrap_or(&held).tensors.iter().map(array).collect::<Result<_>>().map(Self::Sequence)
                }
            }
        };
        read().map_err(|error| error.in_file(path))
    }

    /// How it differs from an expected value; `None` if they agree. `tolerance` is given each tensor's dtype.
    pub fn difference(&self, want: &Self, tolerance: impl Fn(Scalar) -> Tolerance) -> Result<Option<String>> {
        if !self.pairs_with(want, |got, want| (got.dtype(), got.shape()) == (want.dtype(), want.shape())) {
            return Ok(Some(format!("it is {:?}, but {:?} is expected", self.members(), want.members())));
        }
        for (got, want) in self.members().iter().zip(want.members()) {
            if let Some(difference) = tolerance(got.dtype()).difference(got.to_host()?, want.to_host()?) {
                return Ok(Some(difference));
            }
        }
        Ok(None)
    }
}

/// The `test_data_set_N` folders in a folder, in order.
pub fn data_sets(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.join(".").read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.map_err(|error| io_error(error).context(folder.display()))?;
    let number = |path: &Path| path.file_name()?.to_str()?.strip_prefix("test_data_set_")?.parse::<u64>().ok();
    let mut sets: Vec<PathBuf> =
        entries.iter().map(|entry| entry.path()).filter(|path| number(path).is_some()).collect();
    sets.order_by_key(|path| number(path));
    Ok(sets)
}

/// The values of `input_K.pb` or `output_K.pb` in a folder, by the names of the ports, which count without defaults.
pub(crate) fn read_side(set: &Path, side: &str, ports: &[Port]) -> Result<BTreeMap<String, Value>> {
    let ports = ports.iter().filter(|port| !port.has_default).chain(ports.iter().filter(|port| port.has_default));
    let files = ports.enumerate().map(|(position, port)| (port, set.join(format!("{side}_{position}.pb"))));
    files
        .filter(|(_, path)| path.exists())
        .map(|(port, path)| Ok((port.name().into(), Value::open(path, port)?)))
        .collect()
}

impl Session {
    /// Runs the model on one of [`data_sets`], within the tolerances of the `data.json` beside that, or else ONNX's own.
    pub fn check(&mut self, set: &Path) -> Result<CheckResult> {
        let settings = set.with_file_name("data.json");
        let Limits { rtol, atol } = match settings.exists() {
            true => serde_json::from_str(&read_text(&settings)?)
                .map_err(|error| Error::new(ErrorKind::Parse, error.to_string()).in_file(&settings))?,
            false => Limits::default(),
        };
        let model = self.model().clone();
        let wanted = read_side(set, "output", model.outputs())?;
        ensure!(!wanted.is_empty(), Parse, "{} has no output_0.pb to compare with", set.display());
        let got = self.run(read_side(set, "input", model.inputs())?)?;
        let tolerance =
            |dtype| Tolerance::Each { rtol: if dtype == Scalar::BF16 { rtol.max(BF16_RTOL) } else { rtol }, atol };
        let differences = self.differences(&got, &wanted, tolerance)?;
        Ok(CheckResult { name: set.file_name().unwrap_or_default().to_string_lossy().into(), differences })
    }

    /// Runs the model here and in another session, and compares the outputs as [`compare`](crate::frontend::compare) does.
    pub fn compare(&mut self, reference: &mut Self, inputs: BTreeMap<String, Value>) -> Result<CheckResult> {
        let (got, wanted) = (self.run(inputs.clone())?, reference.run(inputs)?);
        let constants = self.model().0.values.constants.iter().flatten().map(|constant| constant.element.held);
        let limit = constants.map(Tolerance::limit_for).fold(0.0, f64::max);
        let differences =
            self.differences(&got, &wanted, |dtype| Tolerance::Norm(limit.max(Tolerance::limit_for(dtype))))?;
        Ok(CheckResult { name: String::new(), differences })
    }

    fn differences(
        &self,
        got: &BTreeMap<String, Value>,
        wanted: &BTreeMap<String, Value>,
        tolerance: impl Fn(Scalar) -> Tolerance,
    ) -> Result<Vec<String>> {
        let mut differences = Vec::new();
        for (name, want) in wanted {
            let difference = got.get(name).unwrap_or(&Value::Absent).difference(want, &tolerance)?;
            differences.extend(difference.map(|difference| format!("{name:?}: {difference}")));
        }
        if let Some(node) = self.random_node().filter(|_| !differences.is_empty()) {
            let cause = format!("{node} draws random numbers, so comparing its results is not supported");
            return Err(self.model().blame(Error::new(ErrorKind::Unsupported, cause)));
        }
        Ok(differences)
    }
}
