//! Declares what is taken from C headers, and lists it, so that a test can hold it against those headers.
#![cfg_attr(not(feature = "models"), allow(dead_code))]

/// A name, an expression in C, and the value that both have.
pub(super) type Constant = (&'static str, &'static str, u64);

/// A C function: its name, the size of its result, and the name and size of each parameter.
#[derive(Clone, Copy, Debug)]
pub struct Function(pub &'static str, pub usize, pub &'static [(&'static str, usize)]);

/// A C struct: its type, its size, and the name, offset and size of each field that is used.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout(pub &'static str, pub usize, pub &'static [(&'static str, usize, usize)]);

/// Constants and their list, `CONSTANTS`. Each has its name in C too, unless an expression follows it.
macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr $(, $c:literal)?;)*) => {
        $($(#[$doc])* #[allow(non_upper_case_globals)] pub(in crate::backends::amd) const $name: $type = $value;)*

        pub(in crate::backends::amd) const CONSTANTS: &[crate::backends::amd::bindings::Constant] =
            &[$((stringify!($name), [$($c,)? stringify!($name)][0], $name as u64)),*];
    };
}

/// Structs and their list, `LAYOUTS`. A struct may leave out padding that its alignment implies.
macro_rules! structs {
    ($($name:ident $c:literal { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Default)]
            pub(in crate::backends::amd) struct $name { $(pub $field: $type),* }

            #[cfg_attr(not(feature = "models"), allow(dead_code))]
            impl $name {
                pub const LAYOUT: crate::backends::amd::bindings::Layout = crate::backends::amd::bindings::Layout(
                    $c,
                    size_of::<$name>(),
                    &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
                );
            }
        )*

        #[cfg(feature = "models")]
        pub(in crate::backends::amd) const LAYOUTS: &[crate::backends::amd::bindings::Layout] = &[$($name::LAYOUT),*];
    };
}

/// A trait with a library's functions, `Table` that implements it, and their list, `FUNCTIONS`.
macro_rules! functions {
    ($(#[$doc:meta])* trait $api:ident { $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty;)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case, clippy::too_many_arguments, clippy::missing_safety_doc)]
        pub(crate) trait $api: Send + Sync {
            $(unsafe fn $name(&self, $($argument: $type),*) -> $result;)*

            /// More about the last failure than its status tells, where the implementation knows more.
            fn remark(&self) -> Option<String> {
                None
            }
        }

        crate::exec::kit::function_table! {
            struct Table { $(fn $name($($type),*) -> $result;)* }
        }

        #[allow(non_snake_case)]
        impl $api for Table {
            $(unsafe fn $name(&self, $($argument: $type),*) -> $result {
                // SAFETY: the caller keeps to the function's contract.
                unsafe { (self.$name)($($argument),*) }
            })*
        }

        /// The address of a function that takes a pointer to an `Arc` of the trait, and then the arguments of this one.
        #[allow(non_snake_case)]
        pub(super) fn entry_point(name: &str) -> Option<u64> {
            $(unsafe extern "C" fn $name(api: &std::sync::Arc<dyn $api>, $($argument: $type),*) -> $result {
                // SAFETY: the caller keeps to the function's contract.
                unsafe { api.$name($($argument),*) }
            })*
            match name {
                $(stringify!($name) => Some($name as *const () as u64),)*
                _ => None,
            }
        }

        #[cfg(feature = "models")]
        pub(in crate::backends::amd) const FUNCTIONS: &[crate::backends::amd::bindings::Function] = &[$(
            crate::backends::amd::bindings::Function(
                stringify!($name),
                size_of::<$result>(),
                &[$((stringify!($argument), size_of::<$type>())),*],
            )
        ),*];
    };
}

pub(super) use {constants, functions, structs};
