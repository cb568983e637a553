//! Ways in: captures, tensor files and builders.

mod capture;
mod files;

pub use capture::{Capture, Check, HubFile};
