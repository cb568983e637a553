//! A stand-in for the Metal framework. It holds each message to Metal's rules, and runs the MSL itself on the host.
#![allow(unsafe_code)]

mod gpu;
mod messages;
mod shader;

use std::any::{Any, type_name};
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::device::Model;
use super::machine::Machine;
use crate::backends::metal::Metal;
use crate::backends::metal::api::Object;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::{Driver, lock};

pub(super) struct MetalModel;

impl Model for MetalModel {
    fn open(&self, machine: &Arc<Machine>, _: usize) -> Result<Arc<dyn Driver>> {
        let (family, (objects, made, misuse)) = (machine.panel.setting("family").unwrap_or(7), Default::default());
        Metal::open_on(Arc::new(StandIn { machine: machine.clone(), family, objects, made, misuse }))
    }

    fn codes(&self, _: &str, source: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![source.into()])
    }
}

struct StandIn {
    machine: Arc<Machine>,
    family: u64,
    objects: Mutex<HashMap<Object, Arc<dyn Any + Send + Sync>>>,
    made: AtomicU64,
    /// The first message that Metal would have aborted on. Every command buffer fails with it.
    misuse: OnceLock<Error>,
}

impl StandIn {
    fn get<T: Any + Send + Sync>(&self, object: Object) -> Result<Arc<T>> {
        let found = lock(&self.objects).get(&object).and_then(|found| found.clone().downcast().ok());
        found.ok_or_else(|| Error::new(ErrorKind::Device, format!("{object:#x} is no live {}", type_name::<T>())))
    }

    /// Counts a message, and acts on it unless the panel says to lose it.
    fn message<T>(&self, name: &str, act: impl FnOnce() -> Result<T>) -> Option<T> {
        let panel = &self.machine.panel;
        if panel.call_fails(name) || panel.setting(&format!("lose {name}")).is_some() {
            return None;
        }
        act().map_err(|error| self.misuse.set(error.context(name))).ok()
    }

    fn keep<T: Any + Send + Sync>(&self, made: T) -> Object {
        self.machine.panel.count("object");
        let object = 16 * (self.made.fetch_add(1, Relaxed) + 1);
        lock(&self.objects).insert(object, Arc::new(made));
        object
    }

    fn make<T: Any + Send + Sync>(&self, name: &str, make: impl FnOnce() -> Result<T>) -> Option<Object> {
        self.message(name, make).map(|made| self.keep(made))
    }
}
