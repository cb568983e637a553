//! What a test can set and see.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError, RwLock};

use crate::exec::lock;

/// Steers the models of one registry, and counts what happens in them. Each model's page lists the names that it knows.
#[derive(Debug, Default)]
pub struct Panel {
    pub(super) seed: u64,
    held: RwLock<bool>,
    counts: Mutex<HashMap<String, u64>>,
    failures: Mutex<HashMap<String, u64>>,
    settings: Mutex<HashMap<String, u64>>,
}

impl Panel {
    /// The seed picks among the orders that queues and overlapping commands may run in.
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// Stops every queue before its next packet, as if the device had hung, or lets them go on. A packet that is
    /// under way is waited for.
    pub fn hold(&self, held: bool) {
        *self.held.write().unwrap_or_else(PoisonError::into_inner) = held;
    }

    /// Lets this many more calls of a driver's function succeed, and makes the one after them fail.
    pub fn fail_call(&self, function: &str, after: u64) {
        let failing = self.counted(function) + after + 1;
        lock(&self.failures).insert(function.into(), failing);
    }

    /// Sets a property, such as a ring's size, of the devices that are opened from now on.
    pub fn set(&self, name: &str, value: u64) {
        lock(&self.settings).insert(name.into(), value);
    }

    /// How often a function has been called, or an event has happened.
    pub fn counted(&self, event: &str) -> u64 {
        lock(&self.counts).get(event).copied().unwrap_or(0)
    }

    pub(super) fn unless_held(&self, step: impl FnOnce() -> bool) -> bool {
        let held = self.held.read().unwrap_or_else(PoisonError::into_inner);
        !*held && step()
    }

    pub(super) fn setting(&self, name: &str) -> Option<u64> {
        lock(&self.settings).get(name).copied()
    }

    /// Counts an event, and returns its new count.
    pub(super) fn count(&self, event: &str) -> u64 {
        let mut counts = lock(&self.counts);
        let count = counts.entry(event.into()).or_insert(0);
        *count += 1;
        *count
    }

    /// Counts a call of a driver's function, and says whether it is to fail.
    pub(super) fn call_fails(&self, function: &str) -> bool {
        let count = self.count(function);
        lock(&self.failures).get(function) == Some(&count)
    }
}
