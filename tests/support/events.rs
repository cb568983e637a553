//! Counts what the library reports through `tracing`.

use std::cell::Cell;

use tracing::span::{Attributes, Id, Record};

/// Counts, for each thread, the events whose target ends in this.
struct Counter(&'static str);

thread_local!(static COUNT: Cell<usize> = const { Cell::new(0) });

impl tracing::Subscriber for Counter {
    fn enabled(&self, about: &tracing::Metadata<'_>) -> bool {
        about.target().ends_with(self.0)
    }

    fn event(&self, _: &tracing::Event<'_>) {
        COUNT.set(COUNT.get() + 1);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Has [`counted`] count the events of a module. A test binary calls this once, before its tests: a subscriber of one
/// thread would miss events whose site another thread has reached first.
pub fn listen_to(module: &'static str) {
    tracing::subscriber::set_global_default(Counter(module)).unwrap();
}

/// The number of events that some work causes on this thread, and its result.
pub fn counted<T>(work: impl FnOnce() -> T) -> (usize, T) {
    let before = COUNT.get();
    let result = work();
    (COUNT.get() - before, result)
}
