//! The C API of uopc. `include/uopc.h` is generated from these functions, and starts with what they ask of a caller.

// That one contract covers every function.
#![allow(clippy::missing_safety_doc)]

mod boundary;
mod compile;
mod dlpack;
mod instance;
mod memory;
mod model;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn uopc_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
