//! The built-in backends, compiled as another crate. It builds only while they use nothing but the public API:
//! `cargo check --test outside`.
#![allow(dead_code, unused_imports, missing_docs)]

use uopc::{Error, ErrorKind, Result, encode, exec, lower, rewrite, uop};

/// The library's two shorthands for [`Error::new`].
mod error {
    pub use uopc::{Error, ErrorKind, Result};

    macro_rules! bail {
        ($kind:ident, $($message:tt)*) => { return Err(uopc::Error::new(uopc::ErrorKind::$kind, format!($($message)*))) };
    }

    macro_rules! ensure {
        ($condition:expr, $($rest:tt)*) => {
            if !$condition {
                $crate::error::bail!($($rest)*);
            }
        };
    }

    pub(crate) use {bail, ensure};
}

#[path = "../../src/backends"]
mod backends {
    mod amd;
    mod choice;
    mod cpu;
    mod cuda;
    mod disk;
    mod dsp;
    mod interp;
    mod llvm;
    mod metal;
    mod nv;
    mod opencl;
    mod vulkan;
    mod x86;
}

fn main() {}
