//! A linked program that replays on the caller's arrays.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use uopc::Buffer;
use uopc::exec::Foreign;
use uopc::exec::dlpack::{DLDataType, DLDevice};
use uopc::frontend::{Capture, HubFile, Inputs, Interface, Port, SavedExecutable, TensorFiles};
use uopc::uop::{Program, Role};

use crate::errors::{Failure, Outcome, refuse};
use crate::export::Export;
use crate::interrupt::{Pace, interruptibly, lock};
use crate::settings::{Settings, download};
use crate::view::View;

/// The spare buffers that an output keeps.
const MOST_SPARE: usize = 2;
/// Like 0, this is CUDA's default stream.
const LEGACY_STREAM: u64 = 1;

#[pyclass(frozen)]
pub struct Instance {
    shared: Arc<Shared>,
    pace: Pace,
    /// Whether its buffers are the memory of arrays with any strides, which the program knows.
    takes_strides: bool,
    /// Positions among its buffers.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    /// Of the outputs.
    names: PyOnceLock<Vec<Py<PyString>>>,
}

struct Shared {
    device: uopc::Device,
    interface: Interface,
    state: Mutex<State>,
}

struct State {
    instance: uopc::Instance,
    /// By port.
    slots: Vec<Slot>,
    /// That of the latest replay, once one has had a stream.
    stream: Option<u64>,
}

#[derive(Clone, Default)]
struct Slot {
    /// The caller's memory that is bound. It may be gone, but each replay brings its own.
    foreign: Option<Foreign>,
    /// The buffers that were made for it. One is free when no result shares it.
    own: Vec<Arc<Own>>,
}

struct Own {
    buffer: Buffer,
    /// A stream of the caller's has had it, which the device's other users do not wait for.
    was_on_stream: AtomicBool,
}

impl Drop for Own {
    fn drop(&mut self) {
        if *self.was_on_stream.get_mut() {
            _ = self.buffer.device().synchronise();
        }
    }
}

/// The buffers that an array stands for.
#[derive(FromPyObject)]
enum Positions {
    Whole(usize),
    /// Each with the element at which it starts.
    Parts(Vec<(usize, usize)>),
}

/// The arrays of one replay, which it keeps until it has finished or is on their stream.
struct Call {
    arrays: Vec<(usize, Foreign, Py<PyAny>)>,
    variables: SmallVec<[i64; 4]>,
    results: SmallVec<[usize; 4]>,
    /// Where the caller wants the results.
    place: DLDevice,
    stream: Option<u64>,
    /// Whether an array's library knows nothing of that stream.
    waits: bool,
}

impl Shared {
    /// Binds a buffer of its own that nothing else uses.
    fn bind_own(&self, state: &mut State, position: usize) -> uopc::Result<Arc<Own>> {
        let (port, State { instance, slots, .. }) = (&self.interface.buffers()[position], state);
        let (Slot { foreign, own }, is_free) =
            (&mut slots[position], |buffer: &Arc<Own>| Arc::strong_count(buffer) == 1);
        if own.iter().filter(|buffer| is_free(buffer)).nth(MOST_SPARE).is_some() {
            instance.wait()?;
            own.retain(|buffer| !is_free(buffer));
        }
        let buffer = match own.iter().find(|buffer| is_free(buffer)) {
            Some(free) => free.clone(),
            None => {
                let buffer = Arc::new(Own {
                    buffer: self.device.allocate(port.dtype.into(), port.decl.size())?,
                    was_on_stream: false.into(),
                });
                own.push(buffer.clone());
                buffer
            }
        };
        // Results that the caller keeps by the thousand must not be searched at each call.
        if own.len() > 4 * MOST_SPARE {
            own.drain(..MOST_SPARE);
        }
        *foreign = None;
        instance.bind(&port.decl.name, &buffer.buffer).map(|()| buffer)
    }

    fn export(&self, position: usize, own: Arc<Own>, place: DLDevice) -> uopc::Result<Export> {
        let Port { dtype, decl, .. } = &self.interface.buffers()[position];
        match Export::in_place(&own.buffer, place, &decl.shape, &decl.shape, own.clone()) {
            Some(export) => Ok(export),
            None => Ok(Export::on_host(*dtype, &decl.shape, own.buffer.read_bytes()?)),
        }
    }

    fn replay(&self, call: &Call) -> uopc::Result<Vec<Export>> {
        let (state, mut copied_back) = (&mut *lock(&self.state), Vec::new());
        for &(position, span, _) in &call.arrays {
            let port = &self.interface.buffers()[position];
            if !span.suits(&self.device) {
                let buffer = self.bind_own(state, position)?.buffer.clone();
                // SAFETY: what the device cannot use lies on the host, and the call keeps it.
                buffer.write_bytes(unsafe { std::slice::from_raw_parts(span.handle as *const u8, span.bytes) })?;
                copied_back.extend(port.decl.role.is_result().then_some((buffer, span)));
            } else if state.slots[position].foreign.take() != Some(span) {
                // SAFETY: the call keeps the memory, and no replay uses it unless it is given again.
                let buffer = unsafe { span.to_buffer(&self.device, port.dtype.into(), ()) }?;
                state.instance.bind(&port.decl.name, &buffer)?;
            }
            state.slots[position].foreign = span.suits(&self.device).then_some(span);
        }
        let results = call.results.iter().map(|&position| self.bind_own(state, position));
        let results = results.collect::<uopc::Result<SmallVec<[_; 4]>>>()?;
        for (variable, &value) in self.interface.vars().iter().zip(&call.variables) {
            state.instance.set_var(&variable.name, value)?;
        }
        // Without one, DLPack has made the arrays ready on the default stream.
        if let Some(stream) = call.stream.or(state.stream.map(|_| 0)) {
            // The stream before may still be reading results that have been dropped.
            if state.stream.replace(stream).is_some_and(|before| before != stream) && !results.is_empty() {
                self.device.synchronise()?;
            }
            results.iter().for_each(|own| _ = own.was_on_stream.fetch_or(stream > LEGACY_STREAM, Relaxed));
            // SAFETY: it is the stream of arrays on this device, and their library keeps its streams.
            unsafe { state.instance.set_stream(stream) }?;
        }
        if call.stream.is_some() && !call.waits { state.instance.submit() } else { state.instance.run() }?;
        for (buffer, span) in copied_back {
            // SAFETY: as above, and the array was found to be writable.
            buffer.read_into(unsafe { std::slice::from_raw_parts_mut(span.handle as *mut u8, span.bytes) })?;
        }
        call.results.iter().zip(results).map(|(&position, buffer)| self.export(position, buffer, call.place)).collect()
    }
}

impl Instance {
    fn new(instance: uopc::Instance, interface: Interface, settings: Settings, takes_strides: bool) -> Self {
        let state =
            Mutex::new(State { instance, slots: vec![Slot::default(); interface.buffers().len()], stream: None });
        let ports = interface.buffers();
        let [inputs, outputs] = [Role::Input, Role::Output]
            .map(|role| (0..ports.len()).filter(|&at| ports[at].decl.role == role).collect());
        Self {
            inputs,
            outputs,
            names: PyOnceLock::new(),
            shared: Arc::new(Shared { device: settings.device, interface, state }),
            pace: Pace::default(),
            takes_strides,
        }
    }

    pub fn compile(program: &Program, settings: Settings, takes_strides: bool) -> uopc::Result<Self> {
        let instance = settings.device.compile_with(program, &settings.options)?.instantiate()?;
        Ok(Self::new(instance, Interface::of(program), settings, takes_strides))
    }

    fn port(&self, position: usize) -> Outcome<&Port> {
        self.shared
            .interface
            .buffers()
            .get(position)
            .map_or_else(|| refuse(format!("there is no buffer {position}")), Ok)
    }

    fn replay<'py>(
        &self,
        arrays: impl Iterator<Item = (Positions, Bound<'py, PyAny>)>,
        variables: &Bound<'py, PyTuple>,
        results: SmallVec<[usize; 4]>,
    ) -> Outcome<Vec<Export>> {
        let (py, mut is_first_on_device) = (variables.py(), true);
        let variables: SmallVec<[i64; 4]> = variables.iter().map(|value| value.extract()).collect::<PyResult<_>>()?;
        let sizes = variables.iter().map(|value| value.unsigned_abs()).collect();
        let (room, place) = (Vec::with_capacity(arrays.size_hint().0), DLDevice::CPU);
        let mut call = Box::new(Call { arrays: room, variables, results, place, stream: None, waits: false });
        for (positions, array) in arrays {
            let view = if self.takes_strides { View::of(&array) } else { View::of_any(&array) }?;
            if !view.place().is_host() {
                call.stream = if is_first_on_device { view.stream(py)? } else { call.stream };
                call.place = if call.arrays.is_empty() { view.place() } else { call.place };
                (call.waits, is_first_on_device) = (call.waits || !view.has_stream(), false);
            }
            let mut add = |position: usize, start: Option<usize>| {
                let port = self.port(position)?;
                if port.decl.role.is_result() && !view.is_writable {
                    return refuse(format!("the program writes {:?}, but its array is read-only", port.decl.name));
                }
                call.arrays.push((position, self.admit(port, &view, start)?, view.owner.clone_ref(py)));
                Ok(())
            };
            match positions {
                Positions::Whole(position) => add(position, None)?,
                Positions::Parts(parts) => parts.into_iter().try_for_each(|(at, start)| add(at, Some(start)))?,
            }
        }
        let shared = self.shared.clone();
        // The arrays come back, to be released under the GIL.
        Ok(self.pace.run(py, sizes, move || Ok((shared.replay(&call), call)))?.0?)
    }

    /// With `start`, the buffer is the part of the array from that element on.
    fn admit(&self, port: &Port, view: &View, start: Option<usize>) -> Outcome<Foreign> {
        let name = || format!("{} {:?}", port.decl.role.name(), port.decl.name);
        let wrong = |what| {
            let (dtype, shape) = (port.dtype, &port.decl.shape);
            refuse(format!(
                "wrong {what}: {} is {dtype}{shape:?}, but {}{:?} was given",
                name(),
                view.dtype,
                view.shape()
            ))
        };
        if DLDataType::of(view.dtype) != DLDataType::of(port.dtype) {
            return wrong("dtype");
        }
        if !self.takes_strides && !port.takes_shape(&view.shape()) {
            return wrong("shape");
        }
        let span = view.span(&self.shared.device, self.takes_strides).map_err(|failure| match failure {
            Failure::Library(error) => error.context(name()).into(),
            other => other,
        })?;
        let bytes = port.decl.size() as usize * port.dtype.bytes();
        match start.map(|start| start.saturating_mul(port.dtype.bytes())) {
            None if span.bytes == bytes => Ok(span),
            Some(skipped) if skipped.saturating_add(bytes) <= span.bytes => {
                Ok(Foreign { handle: span.handle + skipped as u64, bytes, ..span })
            }
            _ => wrong("size"),
        }
    }
}

#[pymethods]
impl Instance {
    /// Loads a file or its text, with the tensors of other files. It also gives the names of the buffers that have elements.
    #[staticmethod]
    fn open(
        py: Python<'_>,
        path: PathBuf,
        text: Option<String>,
        data: Vec<PathBuf>,
        settings: &Settings,
        downloads: bool,
    ) -> Outcome<(Self, Vec<String>)> {
        let (settings, is_saved) = (settings.clone(), text.is_none() && SavedExecutable::is_in(&path));
        if is_saved && !settings.options.allow_code {
            return refuse(format!(
                "{}: a saved program is machine code, so it loads only with trusted=True",
                path.display()
            ));
        }
        interruptibly(py, move || {
            let add = |inputs: Inputs, path| TensorFiles::open(path).map(|file| inputs.with_tensors(file));
            let inputs = data.iter().try_fold(Inputs::default(), add)?;
            let locate = |file: &HubFile| if downloads { download(file).map(Some) } else { Ok(file.cached()) };
            let (own, inputs) = if is_saved {
                let saved = SavedExecutable::open(&path)?;
                let interface = saved.interface()?;
                let inputs = inputs.with_published(&interface, saved.weights(), locate)?;
                // SAFETY: the user has said that it is trusted.
                let instance = unsafe { saved.load(&settings.device, &settings.options) }?.instantiate()?;
                (Self::new(instance, interface, settings, false), inputs)
            } else {
                let capture = text.map_or_else(|| Capture::load_any(&path), |text| Capture::parse_any(&path, &text))?;
                let inputs = capture.inputs(inputs, locate)?;
                (Self::compile(capture.program(), settings, false)?, inputs)
            };
            let (interface, mut state) = (&own.shared.interface, lock(&own.shared.state));
            inputs.bind(interface, &mut state.instance)?;
            let names = interface.buffers().iter().map(|port| port.decl.name.clone());
            let filled = names.filter(|name| state.instance.is_given(name)).collect();
            drop(state);
            Ok((own, filled))
        })
    }

    /// The name, role, dtype and shape of each buffer, and whether it is used.
    #[getter]
    fn buffers(&self) -> Vec<(&str, &str, &str, Vec<u64>, bool)> {
        let ports = self.shared.interface.buffers().iter();
        ports
            .map(|port| {
                (&*port.decl.name, port.decl.role.name(), port.dtype.name(), port.decl.shape.clone(), port.is_used)
            })
            .collect()
    }

    /// The name and range of each variable, and whether it is used.
    #[getter]
    fn variables(&self) -> Vec<(&str, i64, i64, bool)> {
        self.shared.interface.vars().iter().map(|var| (&*var.name, var.min, var.max, var.is_used)).collect()
    }

    /// Copies an array on the host into the buffer at a position.
    fn write(&self, py: Python<'_>, position: usize, array: &Bound<'_, PyAny>) -> Outcome<()> {
        let (port, view) = (self.port(position)?, View::of(array)?);
        let span = self.admit(port, &view, None)?;
        if !span.is_on_host {
            return refuse(format!("{:?} is copied from the host, but the array is not there", port.decl.name));
        }
        Ok(py.detach(|| {
            let state = &mut *lock(&self.shared.state);
            if state.slots[position].foreign.is_some() {
                self.shared.bind_own(state, position)?;
            }
            // SAFETY: the view keeps the memory.
            state.instance.write_bytes(&port.decl.name, unsafe {
                std::slice::from_raw_parts(span.handle as *const u8, span.bytes)
            })
        })?)
    }

    /// A copy of a weight or of state.
    fn read(&self, py: Python<'_>, position: usize) -> Outcome<Export> {
        let Port { dtype, decl, .. } = self.port(position)?;
        let bytes = py.detach(|| {
            let state = lock(&self.shared.state);
            state.slots[position].foreign.is_none().then(|| state.instance.read_bytes(&decl.name)).transpose()
        })?;
        bytes.map_or_else(
            || refuse(format!("{:?} is the caller's array", decl.name)),
            |bytes| Ok(Export::on_host(*dtype, &decl.shape, bytes)),
        )
    }

    /// Replays with an array for the buffer at each of some positions, which must include all that had one before.
    fn run(
        &self,
        positions: Vec<Positions>,
        arrays: &Bound<'_, PyList>,
        variables: &Bound<'_, PyTuple>,
    ) -> Outcome<()> {
        self.replay(positions.into_iter().zip(arrays), variables, SmallVec::new()).map(drop)
    }

    /// Replays on all inputs. It gives what `convert` makes of new outputs, which lie where the first array does.
    fn call<'py>(
        &self,
        arrays: &Bound<'py, PyTuple>,
        variables: &Bound<'py, PyTuple>,
        convert: &Bound<'py, PyAny>,
    ) -> Outcome<Bound<'py, PyDict>> {
        let (py, ports) = (arrays.py(), self.shared.interface.buffers());
        let name = |&position: &usize| PyString::intern(py, &ports[position].decl.name).unbind();
        let (names, results) =
            (self.names.get_or_init(py, || self.outputs.iter().map(name).collect()), PyDict::new(py));
        if arrays.len() != self.inputs.len() {
            return refuse("each input needs an array");
        }
        let positions = self.inputs.iter().map(|&position| Positions::Whole(position));
        let exports = self.replay(positions.zip(arrays), variables, self.outputs[..].into())?;
        names.iter().zip(exports).try_for_each(|(name, export)| results.set_item(name, convert.call1((export,))?))?;
        Ok(results)
    }
}
