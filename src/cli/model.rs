//! ONNX models on the command line: opening one, giving it inputs, and `uopc info`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::args::DataArgs;
use super::program_file::ProgramFile;
use super::{Context, Outcome, output};
use crate::error::{Result, bail, ensure};
use crate::frontend::data::{element_count, fill_random, zeroed};

use crate::frontend::onnx::{self, Array, Dimension, Model, Port, Session, Value};
use crate::frontend::{Capture, HostTensor, StoredTensor, TensorFiles};
use crate::uop::{BufferDecl, Role, scalar};
use crate::{CompileOptions, Device, Registry};

#[derive(clap::Args)]
pub(super) struct InfoArgs {
    /// An ONNX model, or hf://OWNER/NAME/FILE.onnx
    #[arg(value_name = "MODEL")]
    path: PathBuf,
}

pub(super) fn info(args: InfoArgs, context: &mut Context) -> Outcome {
    let (model, out) = (open(&args.path)?, &mut context.out);
    if !model.producer().is_empty() {
        writeln!(out, "producer     {}", output::printable(model.producer()))?;
    }
    for (domain, version) in model.opsets() {
        writeln!(
            out,
            "opset        {} {version}",
            output::printable(if domain.is_empty() { "ai.onnx" } else { domain })
        )?;
    }
    for (side, ports) in [("input", model.inputs()), ("output", model.outputs())] {
        ports.iter().try_for_each(|port| writeln!(out, "{side:<12} {}: {port}", output::printable(port.name())))?;
    }
    model.unsupported().iter().try_for_each(|missing| writeln!(out, "unsupported  {missing}"))?;
    Ok(ExitCode::SUCCESS)
}

pub(super) fn open(path: &Path) -> Result<Model> {
    Model::open_at(path, |file| Ok(output::fetch(file)?.unwrap_or_default()))
}

/// The programs that a model has at the sizes which the arguments give. Those that must run for that do so on the CPU.
pub(super) fn programs(path: &ProgramFile, data: &DataArgs, registry: &Registry) -> Result<Vec<Capture>> {
    let model = path.model()?;
    let session = session(model, &registry.open("cpu")?, &CompileOptions::default(), data)?;
    let programs = session.programs(inputs(model, data, Some(0))?)?;
    ensure!(!programs.is_empty(), Invalid, "{}: the model computes nothing at these sizes", path.display());
    Ok(programs)
}

pub(super) fn session(model: &Model, device: &Device, options: &CompileOptions, data: &DataArgs) -> Result<Session> {
    let mut session = model.session_with(device, options)?;
    if data.vary {
        session.vary_sizes();
    }
    Ok(session)
}

/// Whether an input has this name.
pub(super) fn takes(model: &Model) -> impl Fn(&str) -> bool {
    |name| model.inputs().iter().any(|port| port.name() == name)
}

/// The inputs that the arguments give. With a seed, the others are made up.
pub(super) fn inputs(model: &Model, data: &DataArgs, seed: Option<u64>) -> Result<BTreeMap<String, Value>> {
    let mut given = BTreeMap::new();
    for (name, path) in data.files(takes(model)) {
        let found = read(model, name, path, data.narrow)?;
        if found.is_empty() {
            output::note(format_args!("warning: {}: no tensor has the name of an input", path.display()));
        }
        given.extend(found);
    }
    let axes = |port: &'_ Port| port.shape().unwrap_or_default().to_vec();
    let mut sizes = BTreeMap::new();
    for port in model.inputs().iter().filter(|port| !port.is_sequence()) {
        let shape =
            given.get(port.name()).and_then(|value: &Value| value.members().first()).map_or(&[][..], Array::shape);
        for (dimension, &size) in axes(port).into_iter().zip(shape) {
            if let Dimension::Named(name) = dimension {
                sizes.entry(name).or_insert(size);
            }
        }
    }
    for (name, size) in &data.vars {
        let is_named = model.inputs().iter().any(|port| axes(port).contains(&Dimension::Named(name.clone())));
        ensure!(is_named, Binding, "no input of the model has a dimension {name:?}; `uopc info` lists them");
        let Ok(size) = u64::try_from(*size) else { bail!(Binding, "dimension {name:?} cannot be {size}") };
        let held = *sizes.entry(name.clone()).or_insert(size);
        ensure!(held == size, Binding, "dimension {name:?} is {size}, but the data has {held}");
    }
    for port in model.inputs().iter().filter(|port| !port.is_optional()) {
        if let Some(seed) = seed.filter(|_| !given.contains_key(port.name())) {
            given.insert(port.name().into(), made_up(port, &mut sizes, seed)?);
        }
    }
    Ok(given)
}

fn read(model: &Model, name: Option<&str>, path: &Path, narrow: bool) -> Result<BTreeMap<String, Value>> {
    let Some(name) = name else {
        if path.join("input_0.pb").exists() {
            return onnx::read_side(path, "input", model.inputs());
        }
        let file = TensorFiles::open(path)?;
        let found = model.inputs().iter().filter_map(|port| Some((port, file.get(port.name())?)));
        return found.map(|(port, tensor)| Ok((port.name().into(), array(tensor, port, narrow)?))).collect();
    };
    let Some(port) = model.inputs().iter().find(|port| port.name() == name) else {
        bail!(Binding, "the model has no input {name:?}; `uopc info` lists them")
    };
    let is_onnx = path.extension().is_some_and(|extension| extension == "pb");
    let value = if is_onnx { Value::open(path, port)? } else { array(&StoredTensor::open_npy(path)?, port, narrow)? };
    Ok([(name.into(), value)].into())
}

/// Floats of a narrower dtype are widened, and with `narrow` any are rounded.
fn array(stored: &StoredTensor, port: &Port, narrow: bool) -> Result<Value> {
    let (tensor, from) = (stored.read()?, stored.dtype()?);
    let Some(to) = port.dtype().filter(|&to| to != from && to.is_float() && from.is_float()) else {
        return Ok(Array::from(tensor).into());
    };
    let (name, file) = (port.name(), stored.path().display());
    ensure!(
        narrow || from.bytes() < to.bytes(),
        Binding,
        "wrong dtype: input {name:?} is {port}, but {file} gives {from}; to round it, pass --narrow"
    );
    Ok(Array::from(HostTensor::from_lanes(
        to,
        tensor.shape(),
        tensor.lanes().map(|lane| scalar::cast(from, to, lane)),
    )?)
    .into())
}

/// Random floats. Any other element is 1, which suits a token, a mask and a length alike.
fn made_up(port: &Port, sizes: &mut BTreeMap<String, u64>, seed: u64) -> Result<Value> {
    let (Some(dtype), Some(axes), false) = (port.dtype(), port.shape(), port.is_sequence()) else {
        bail!(Binding, "input {:?} is {port}, which cannot be made up; give it with --data", port.name())
    };
    let mut size = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => *size,
        Dimension::Named(name) => *sizes.entry(name.clone()).or_insert_with(|| {
            output::note(format_args!("note: dimension \"{dimension}\" is not given, so it is 1"));
            1
        }),
    };
    let shape: Vec<u64> = axes.iter().map(&mut size).collect();
    let mut bytes = zeroed(element_count(&shape).saturating_mul(dtype.bytes() as u64))
        .map_err(|error| error.context(format!("input {:?}", port.name())))?;
    match dtype.is_float() {
        true => fill_random(&mut bytes, dtype, &BufferDecl::new(port.name(), Role::Input, &shape), seed),
        false => bytes.iter_mut().step_by(dtype.bytes()).for_each(|low| *low = 1),
    }
    Ok(Array::from(HostTensor::new(dtype, &shape, bytes)?).into())
}

/// The outputs in the model's order, on the host. The members of a sequence are `NAME.0`, `NAME.1`, ...
pub(super) fn flattened(model: &Model, outputs: &BTreeMap<String, Value>) -> Result<Vec<(String, HostTensor)>> {
    let mut tensors = Vec::new();
    for (name, value) in model.outputs().iter().filter_map(|port| outputs.get_key_value(port.name())) {
        for (position, array) in value.members().iter().enumerate() {
            let name = if value.tensor().is_ok() { name.clone() } else { format!("{name}.{position}") };
            tensors.push((name, array.to_host()?.clone()));
        }
    }
    Ok(tensors)
}
