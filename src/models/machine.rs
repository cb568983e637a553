//! What the devices of one model share: their memory, their kernels, and a thread that runs their queues by turns.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::Panel;
use super::space::Space;
use super::twin::{HostKernel, Twin};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::lock;

/// Doorbells are plain memory, so an idle machine looks at them after naps that grow from the first to the second.
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(2)];

/// What takes the packets of one queue.
pub(super) trait Engine: Send {
    /// Does one packet or less, and says whether it got anywhere. It never blocks. An error stops the queue for good.
    fn step(&mut self, machine: &Machine) -> Result<bool>;
}

struct Slot {
    engine: Mutex<Option<Box<dyn Engine>>>,
    fault: OnceLock<Error>,
}

/// An engine that has its turns until this is dropped.
pub(super) struct Running(Arc<Slot>);

impl Running {
    /// The error that has stopped it, if one has.
    pub fn check(&self) -> Result<()> {
        self.0.fault.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let engine = lock(&self.0.engine).take();
        drop(engine);
    }
}

pub(super) struct Machine {
    pub panel: Arc<Panel>,
    pub space: Arc<Space>,
    random: Mutex<u64>,
    /// The thread runs while there are any.
    slots: Mutex<Vec<Weak<Slot>>>,
    twins: Mutex<Vec<Weak<Twin>>>,
}

impl Machine {
    pub fn new(panel: &Arc<Panel>) -> Arc<Self> {
        let (space, slots, twins) = Default::default();
        Arc::new(Self { panel: panel.clone(), space, random: panel.seed.into(), slots, twins })
    }

    /// A seeded number below `limit`, which is not 0.
    pub fn pick(&self, limit: usize) -> usize {
        let mut state = lock(&self.random);
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (*state >> 33) as usize % limit
    }

    /// Puts commands that may overlap into a seeded order.
    pub fn shuffle<T>(&self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.pick(last + 1)));
    }

    pub fn start(self: &Arc<Self>, engine: impl Engine + 'static) -> Result<Running> {
        let slot = Arc::new(Slot { engine: Mutex::new(Some(Box::new(engine))), fault: OnceLock::new() });
        let mut slots = lock(&self.slots);
        if slots.is_empty() {
            let machine = self.clone();
            std::thread::Builder::new()
                .name("uopc model".into())
                .spawn(move || machine.serve())
                .map_err(|error| Error::new(ErrorKind::Device, format!("cannot start the model: {error}")))?;
        }
        slots.push(Arc::downgrade(&slot));
        Ok(Running(slot))
    }

    fn serve(&self) {
        let mut nap = NAPS[0];
        loop {
            let mut slots: Vec<Arc<Slot>> = {
                let mut slots = lock(&self.slots);
                slots.retain(|slot| slot.strong_count() > 0);
                if slots.is_empty() {
                    return;
                }
                slots.iter().filter_map(Weak::upgrade).collect()
            };
            self.shuffle(&mut slots);
            if slots.into_iter().any(|slot| self.turn(&slot)) {
                nap = NAPS[0];
            } else {
                std::thread::sleep(nap);
                nap = NAPS[1].min(nap * 2);
            }
        }
    }

    /// Turns differ widely in length, so that one queue can get far ahead of another.
    fn turn(&self, slot: &Slot) -> bool {
        let mut engine = lock(&slot.engine);
        let Some(engine) = engine.as_mut() else { return false };
        let mut step =
            || slot.fault.get().is_none() && engine.step(self).map_err(|error| slot.fault.set(error)).unwrap_or(false);
        (0..1 << self.pick(8)).take_while(|_| self.panel.unless_held(&mut step)).count() > 0
    }

    /// A kernel can be found until its twin is dropped.
    pub fn remember(&self, twin: &Arc<Twin>) {
        let mut twins = lock(&self.twins);
        twins.retain(|twin| twin.strong_count() > 0);
        twins.push(Arc::downgrade(twin));
    }

    fn find(&self, is_its_code: impl Fn(&[u8]) -> bool) -> Vec<Arc<Twin>> {
        let twins: Vec<Arc<Twin>> = lock(&self.twins).iter().filter_map(Weak::upgrade).collect();
        twins.into_iter().filter(|twin| twin.codes.iter().any(|code| is_its_code(code))).collect()
    }

    /// The loaded kernel whose code is at this address of the device.
    pub fn kernel_at(&self, address: u64) -> Result<HostKernel> {
        let twins = self.find(|code| self.space.holds(address, code));
        ensure!(!twins.is_empty(), Device, "no loaded kernel's code is at {address:#x}");
        Ok(HostKernel(twins))
    }

    /// The loaded kernel with this code.
    pub fn kernel_of(&self, code: &[u8]) -> Result<HostKernel> {
        let twins = self.find(|known| known == code);
        ensure!(!twins.is_empty(), Device, "no loaded kernel has this code");
        Ok(HostKernel(twins))
    }
}
