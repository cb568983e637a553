//! Models of devices, for tests: `NAME:model` is the backend's own runtime code, driving software in place of a device.
//!
//! A model decodes what it is sent, and refuses what the device's specification forbids. `docs/models.md` says what
//! that shows, and what it does not.

// With no backend that has a model, nothing uses the shared parts.
#![allow(dead_code)]

#[cfg(feature = "amd")]
mod amd;
mod device;
mod machine;
#[cfg(feature = "metal")]
mod metal;
#[cfg(feature = "nv")]
mod nv;
mod panel;
mod space;
mod twin;

use std::sync::Arc;

pub use panel::Panel;

#[cfg(feature = "amd")]
pub use crate::backends::amd::{
    bindings::Function,
    declarations::{Declarations, amd_declarations},
};
use crate::exec::Registry;

/// The built-in backends, each with its model as the variants `model`, `model1`, ... and all under this panel.
#[allow(unused_mut, unused_variables)]
pub fn registry(panel: &Arc<Panel>) -> Registry {
    let mut registry = Registry::new();
    #[cfg(feature = "nv")]
    registry.register(device::Modelled::new(crate::backends::nv::Nv::new(), nv::NvModel::default(), panel));
    #[cfg(feature = "metal")]
    registry.register(device::Modelled::new(crate::backends::metal::Metal, metal::MetalModel, panel));
    #[cfg(feature = "amd")]
    amd::register(&mut registry, panel);
    registry
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/models.md")]
struct Guide;
