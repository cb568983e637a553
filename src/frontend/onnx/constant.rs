//! The tensors in a model's file, and in the data files beside it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hashbrown::HashMap;
use prost::bytes::Bytes;

use super::element::{Element, Narrow};
use super::proto;
use crate::error::{Result, bail, ensure};
use crate::frontend::data::{Source, element_count, zeroed};
use crate::frontend::files::{descends, excerpt};
use crate::frontend::{HostTensor, StoredTensor};
use crate::uop::{Scalar, limits};
use crate::{Buffer, Device};

/// Tensors up to this size are read at once, so that shapes can follow from them.
const HELD_BYTES: u64 = 16 << 10;
/// A sparse tensor may be this large once it is dense.
const DENSE_BYTES: u64 = 1 << 32;
const EXTERNAL: i32 = 1;

#[derive(Clone, Debug)]
pub(super) struct Constant {
    pub element: Element,
    pub shape: Vec<u64>,
    pub data: Data,
}

#[derive(Clone, Debug)]
pub(super) enum Data {
    Held(Arc<HostTensor>),
    /// In its file. Integers narrower than a byte are a vector of those bytes.
    Stored(StoredTensor),
}

/// The path of a data file that a model names.
pub(super) type Locate<'a> = &'a dyn Fn(&str) -> Result<PathBuf>;

/// Where a model's tensors are.
pub(super) struct Files<'a> {
    /// The model's own file, and its bytes.
    pub own: Option<(Arc<Source>, Bytes)>,
    pub locate: Locate<'a>,
    pub external: HashMap<String, Arc<Source>>,
}

/// A data file in a model's folder. A link counts only if it leads there, or beside the file that the model's own does.
pub(super) fn beside(model: &Path, name: &str) -> Result<PathBuf> {
    let path = model.parent().unwrap_or(Path::new("")).join(name);
    let leaves = path.canonicalize().is_ok_and(|real| !crate::frontend::files::is_beside(model, &real));
    ensure!(!leaves, Parse, "the external data {:?} leaves the model's folder through a link", excerpt(name));
    Ok(path)
}

pub(super) fn nowhere(name: &str) -> Result<PathBuf> {
    bail!(Unsupported, "the external data {:?} has no folder to be found in", excerpt(name))
}

fn checked_shape(dims: &[i64]) -> Result<Vec<u64>> {
    ensure!(
        dims.len() <= limits::LOOP_NESTING,
        Limit,
        "{} axes are past the limit of {}",
        dims.len(),
        limits::LOOP_NESTING
    );
    ensure!(dims.iter().all(|&size| size >= 0), Parse, "its shape {dims:?} has a negative size");
    let shape: Vec<u64> = dims.iter().map(|&size| size as u64).collect();
    let extent = shape.iter().fold(1u64, |extent, &size| extent.saturating_mul(size.max(1)));
    ensure!(extent <= limits::ELEMENTS, Limit, "its shape {dims:?} is past the limit of {} elements", limits::ELEMENTS);
    Ok(shape)
}

impl<'a> Files<'a> {
    pub fn new(own: Option<(Arc<Source>, Bytes)>, locate: Locate<'a>) -> Self {
        Self { own, locate, external: HashMap::new() }
    }

    pub fn constant(&mut self, tensor: &proto::Tensor) -> Result<Constant> {
        let (element, shape) = (Element::of(tensor.data_type.into())?, checked_shape(&tensor.dims)?);
        let length = (element_count(&shape) * u64::from(element.bits())).div_ceil(8);
        let fits = |given: u64| {
            ensure!(given == length, Parse, "{}{shape:?} takes {length} bytes, but it has {given}", element.name());
            Ok(())
        };
        let (source, offset) = match (&tensor.raw_data, &self.own) {
            _ if tensor.data_location == EXTERNAL => self.external_place(tensor, &fits)?,
            (Some(raw), Some((source, whole))) if length > HELD_BYTES => {
                fits(raw.len() as u64)?;
                (source.clone(), (raw.as_ptr() as usize - whole.as_ptr() as usize) as u64)
            }
            (raw, _) => {
                let bytes = raw.as_ref().map_or_else(|| listed(tensor, element), |raw| raw.to_vec());
                fits(bytes.len() as u64)?;
                return Constant::decode(element, shape, bytes);
            }
        };
        let (dtype, stored) =
            if element.narrow.is_some() { (Scalar::U8, &[length][..]) } else { (element.held, &*shape) };
        let stored = StoredTensor::in_file(source, offset, dtype, stored)?;
        if length <= HELD_BYTES || matches!(element.narrow, Some(Narrow::Float { .. } | Narrow::Power)) {
            return Constant::decode(element, shape, stored.read()?.into_bytes());
        }
        Ok(Constant { element, shape, data: Data::Stored(stored) })
    }

    fn external_place(
        &mut self,
        tensor: &proto::Tensor,
        fits: &dyn Fn(u64) -> Result<()>,
    ) -> Result<(Arc<Source>, u64)> {
        let entry = |key: &str| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
        let number = |key: &str| match entry(key).map(|text| (text, text.parse::<u64>())) {
            Some((text, Err(_))) => bail!(Parse, "the {key} of its external data is {:?}", excerpt(text)),
            parsed => Ok(parsed.and_then(|(_, number)| number.ok())),
        };
        let Some(name) = entry("location").filter(|name| !name.is_empty()) else {
            bail!(Parse, "its external data has no location")
        };
        ensure!(descends(name), Parse, "the external data {:?} leaves the model's folder", excerpt(name));
        number("length")?.map_or(Ok(()), fits)?;
        if !self.external.contains_key(name) {
            let path = (self.locate)(name)?;
            let source =
                Source::open(&path).map_err(|error| error.context(format!("external data {}", path.display())))?;
            self.external.insert(name.into(), source);
        }
        Ok((self.external[name].clone(), number("offset")?.unwrap_or(0)))
    }

    pub fn sparse(&mut self, tensor: &proto::SparseTensor) -> Result<Constant> {
        let (Some(values), Some(indices)) = (&tensor.values, &tensor.indices) else {
            bail!(Parse, "a sparse tensor lacks its values or its indices")
        };
        let (values, indices, shape) =
            (self.constant(values)?, self.constant(indices)?.read()?, checked_shape(&tensor.dims)?);
        let (element, values, count) = (values.element, values.read()?, element_count(&shape));
        let width = values.dtype().bytes();
        ensure!(
            count * width as u64 <= DENSE_BYTES,
            Limit,
            "a sparse {shape:?} is past the limit of {DENSE_BYTES} bytes"
        );
        let sides = if indices.shape().len() == 1 { vec![count] } else { shape.clone() };
        let fits = indices.dtype() == Scalar::I64 && indices.lanes().len() == values.lanes().len() * sides.len();
        ensure!(fits, Parse, "the indices of a sparse tensor do not fit its values");
        let (mut bytes, mut lanes) = (zeroed(count * width as u64)?, indices.lanes());
        for value in values.bytes().chunks_exact(width) {
            let position =
                sides.iter().zip(&mut lanes).try_fold(0, |flat, (&side, at)| (at < side).then(|| flat * side + at));
            let Some(position) = position else { bail!(Parse, "an index of a sparse tensor is outside {shape:?}") };
            bytes[position as usize * width..][..width].copy_from_slice(value);
        }
        Ok(Constant { element, data: Data::Held(HostTensor::new(element.held, &shape, bytes)?.into()), shape })
    }
}

/// The bytes of a tensor that lists its elements as numbers.
fn listed(tensor: &proto::Tensor, element: Element) -> Vec<u8> {
    let width = element.bits().div_ceil(8) as usize;
    let floats = tensor.float_data.iter().map(|number| u64::from(number.to_bits()));
    let lanes = floats
        .chain(tensor.double_data.iter().map(|number| number.to_bits()))
        .chain(tensor.int32_data.iter().map(|&number| number as u64))
        .chain(tensor.int64_data.iter().map(|&number| number as u64))
        .chain(tensor.uint64_data.iter().copied());
    lanes.flat_map(|lane| lane.to_le_bytes().into_iter().take(width)).collect()
}

impl Constant {
    fn decode(element: Element, shape: Vec<u64>, mut bytes: Vec<u8>) -> Result<Self> {
        let tensor = if element.narrow.is_some() {
            let (bits, mask) = (u64::from(element.bits()), u8::MAX >> (8 - element.bits()));
            let lane = |at: u64| element.widen(bytes[(at * bits / 8) as usize] >> (at * bits % 8) & mask);
            HostTensor::from_lanes(element.held, &shape, (0..element_count(&shape)).map(lane))?
        } else {
            if element.held == Scalar::Bool {
                bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            HostTensor::new(element.held, &shape, bytes)?
        };
        Ok(Self { element, shape, data: Data::Held(tensor.into()) })
    }

    pub fn of(tensor: HostTensor) -> Self {
        let element = Element { held: tensor.dtype(), narrow: None };
        Self { element, shape: tensor.shape().to_vec(), data: Data::Held(tensor.into()) }
    }

    /// Its elements, one to a lane.
    pub fn read(&self) -> Result<Arc<HostTensor>> {
        match &self.data {
            Data::Held(tensor) => Ok(tensor.clone()),
            Data::Stored(stored) => Self::decode(self.element, self.shape.clone(), stored.read()?.into_bytes())?.read(),
        }
    }

    /// The lane of every element, if it is small and all are one.
    pub fn uniform(&self) -> Option<u64> {
        let Data::Held(tensor) = &self.data else { return None };
        tensor.lanes().next().filter(|&first| tensor.lanes().all(|lane| lane == first))
    }

    pub fn to_buffer(&self, device: &Device) -> Result<Buffer> {
        match &self.data {
            Data::Stored(stored) => stored.to_buffer(device),
            Data::Held(tensor) => {
                let buffer = device.allocate(tensor.dtype().into(), element_count(tensor.shape()))?;
                buffer.write_bytes(tensor.bytes()).map(|()| buffer)
            }
        }
    }
}
