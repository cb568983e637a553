//! The models of devices `amd`, `hsa` and `hip`: two gfx1100 cards, behind a stand-in for each driver.
#![allow(unsafe_code)]

mod aql;
mod code;
mod hip;
mod hsa;
mod kfd;
mod pm4;
mod sdma;
mod stream;

use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::Panel;
use super::device::{Model, Modelled};
use super::machine::{Engine, Machine, Running};
use crate::backends::amd::{self, Amd};
use crate::error::{Error, Result};
use crate::exec::{Driver, Registry, lock};
use code::{Binary, Catalogue};

const CARDS: usize = 2;

pub(super) fn register(registry: &mut Registry, panel: &Arc<Panel>) {
    registry.register(Modelled::new(Amd::KFD, KfdModel::default(), panel));
    registry.register(Modelled::new(Amd::HSA, HsaModel::default(), panel));
    registry.register(Modelled::new(Amd::HIP, HipModel::default(), panel));
}

#[derive(Default)]
struct KfdModel(Arc<Catalogue>);

#[derive(Default)]
struct HsaModel(Mutex<Weak<hsa::Runtime>>);

#[derive(Default)]
struct HipModel(Mutex<Weak<hip::Runtime>>);

impl Model for KfdModel {
    fn open(&self, machine: &Arc<Machine>, card: usize) -> Result<Arc<dyn Driver>> {
        let ring_bytes = machine.panel.setting("ring_bytes").map(|bytes| bytes as usize);
        amd::kfd::open_on(Arc::new(kfd::Process::new(machine, &self.0)?), card, ring_bytes)
    }

    fn codes(&self, name: &str, binary: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![self.0.add(Binary::parse(binary)?.kernel(name)?)])
    }
}

/// A runtime serves all cards, for as long as one is open.
fn shared<T>(known: &Mutex<Weak<T>>, start: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    let mut known = lock(known);
    let runtime = known.upgrade().map_or_else(|| start().map(Arc::new), Ok)?;
    *known = Arc::downgrade(&runtime);
    Ok(runtime)
}

impl Model for HsaModel {
    fn open(&self, machine: &Arc<Machine>, card: usize) -> Result<Arc<dyn Driver>> {
        let ring_packets = machine.panel.setting("ring_bytes").map(|bytes| bytes as u32 / 64);
        amd::hsa::open_on(shared(&self.0, || hsa::Runtime::new(machine))?, card, ring_packets)
    }

    fn codes(&self, name: &str, binary: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![Binary::parse(binary)?.kernel(name)?.instructions])
    }
}

impl Model for HipModel {
    fn open(&self, machine: &Arc<Machine>, card: usize) -> Result<Arc<dyn Driver>> {
        amd::hip::open_on(shared(&self.0, || Ok(hip::Runtime::new(machine)))?, card)
    }

    fn codes(&self, name: &str, binary: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![Binary::parse(binary)?.kernel(name)?.instructions])
    }
}

/// A fault stops all queues of a process.
#[derive(Clone, Default)]
struct Fault(Arc<OnceLock<Error>>);

struct Guarded<E>(E, Fault);

impl Fault {
    fn start(&self, machine: &Arc<Machine>, engine: impl Engine + 'static) -> Result<Running> {
        machine.start(Guarded(engine, self.clone()))
    }

    fn message(&self) -> Option<String> {
        self.0.get().map(Error::to_string)
    }
}

impl<E: Engine> Engine for Guarded<E> {
    fn step(&mut self, machine: &Machine) -> Result<bool> {
        let Self(engine, Fault(fault)) = self;
        if fault.get().is_some() {
            Ok(false)
        } else {
            engine.step(machine).inspect_err(|error| _ = fault.set(error.clone()))
        }
    }
}

/// The little-endian number in these bytes.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The cards' clock, which runs at 100 MHz.
fn ticks() -> u64 {
    (1 << 40) + crate::exec::now().as_nanos() as u64 / 10
}
