//! Opens a shared library at run time, and binds a table of its functions.
#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString, c_void};

use crate::error::{Error, ErrorKind, Result, ensure};

/// An open shared library. It is closed when this is dropped.
#[derive(Debug)]
pub struct Library {
    raw: libloading::Library,
    name: OsString,
    advice: &'static str,
}

/// What the system's loader has said.
pub(super) fn loader_message(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}

impl Library {
    /// The first of these names or paths that opens; the error is that of the first. `advice` says what to install,
    /// and ends the error for a missing library or symbol.
    ///
    /// # Safety
    ///
    /// Opening a library runs its initialisers, and closing it its finalisers.
    pub unsafe fn open(names: impl IntoIterator<Item = impl AsRef<OsStr>>, advice: &'static str) -> Result<Self> {
        let mut first_failure = None;
        for name in names {
            let name = name.as_ref();
            // SAFETY: the caller vouches for the library.
            match unsafe { libloading::Library::new(name) } {
                Ok(raw) => return Ok(Self { raw, name: name.into(), advice }),
                Err(error) => {
                    first_failure.get_or_insert_with(|| format!("{} ({})", name.display(), loader_message(error)));
                }
            }
        }
        let failure = first_failure.as_deref().unwrap_or("a library that has no name");
        Err(Error::new(ErrorKind::Device, format!("cannot open {failure}; {advice}")))
    }

    /// The name that opened it.
    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// The function of this name, or the pointer to the variable.
    ///
    /// # Safety
    ///
    /// `T` must be that pointer's type, and the result must not be used once the library is dropped.
    pub unsafe fn symbol<T: Copy>(&self, symbol: &str) -> Result<T> {
        ensure!(
            size_of::<T>() == size_of::<*mut c_void>(),
            Device,
            "the type that is given for {symbol} is no pointer"
        );
        // SAFETY: the caller vouches for the type, and it is as large as the address.
        self.address(symbol).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }

    /// Not generic, since nearly every function of a table has a type of its own.
    fn address(&self, symbol: &str) -> Result<*mut c_void> {
        let Self { raw, name, advice } = self;
        // SAFETY: every symbol is an address.
        let found = unsafe { raw.get::<*mut c_void>(symbol) }.map(|found| *found);
        found.map_err(|_| Error::new(ErrorKind::Device, format!("{} lacks {symbol}; {advice}", name.display())))
    }
}

/// Declares a struct of pointers to a C library's functions, and its `unsafe fn bind(Library) -> Result<Self>`.
///
/// A function's symbol is its name, unless one follows `=`. The struct keeps the library open, in its field `library`.
/// Whoever calls `bind` vouches that each type is the one that the library's header gives.
///
/// ```
/// # #[cfg(target_os = "linux")] {
/// use uopc::exec::kit::{Library, function_table};
///
/// function_table! {
///     struct Maths {
///         fn floor(f64) -> f64;
///         fn next_after(f64, f64) -> f64 = "nextafter";
///     }
/// }
///
/// // SAFETY: the library of this name is C's, and the types are those of math.h.
/// unsafe {
///     let maths = Maths::bind(Library::open(["libm.so.6"], "install glibc")?)?;
///     assert_eq!((maths.floor)((maths.next_after)(3.0, 0.0)), 2.0);
/// }
/// # }
/// # Ok::<(), uopc::Error>(())
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! __function_table {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $table:ident {
            $(fn $function:ident($($argument:ty),* $(,)?) $(-> $result:ty)? $(= $symbol:literal)?;)*
        }
    ) => {
        $(#[$attribute])*
        #[allow(missing_docs, non_snake_case)]
        $visibility struct $table {
            $(pub $function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            #[allow(dead_code)]
            pub library: $crate::exec::kit::Library,
        }

        impl $table {
            /// Looks up every function. The error names the first that the library lacks.
            ///
            /// # Safety
            ///
            /// Each function must have the type that is declared for it.
            pub unsafe fn bind(library: $crate::exec::kit::Library) -> $crate::Result<Self> {
                // SAFETY: the caller vouches for the types, and the table keeps the library open.
                unsafe { Ok(Self { $($function: library.symbol([$($symbol,)? stringify!($function)][0])?,)* library }) }
            }
        }
    };
}

#[doc(inline)]
pub use __function_table as function_table;
