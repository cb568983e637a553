//! Device `metal`: MSL on Apple's GPUs, replayed from an indirect command buffer.

pub(crate) mod api;
mod driver;
#[cfg(target_os = "macos")]
mod framework;
mod queue;
mod recording;
mod render;
mod rules;

pub(crate) use driver::Metal;
