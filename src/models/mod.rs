//! Models of devices, for tests: `NAME:model` is the backend's own runtime code, driving software in place of a device.
//!
//! A model decodes what it is sent, and refuses what the device's specification forbids. `docs/models.md` says what
//! that shows, and what it does not.

// With no backend that has a model, nothing uses the shared parts.
#![allow(dead_code)]

mod device;
mod machine;
mod panel;
mod space;
mod twin;

use std::sync::Arc;

pub use panel::Panel;

use crate::exec::Registry;

/// The built-in backends, each with its model as the variants `model`, `model1`, ... and all under this panel.
pub fn registry(panel: &Arc<Panel>) -> Registry {
    #[allow(unused_mut)]
    let mut registry = Registry::new();
    let _ = panel;
    registry
}
