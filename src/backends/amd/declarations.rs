//! All that is taken from C headers, for a test to hold against those headers.

use super::bindings::{Function, Layout};
use super::{code_object, hip, hsa, kfd};

/// What one set of headers is taken to say.
#[derive(Debug)]
#[non_exhaustive]
pub struct Declarations {
    /// Expressions in C, with their values.
    pub values: Vec<(String, u64)>,
    /// The functions that are called.
    pub functions: &'static [Function],
}

/// What the AMD backends take from the headers `kfd`, `packets`, `descriptor`, `hsa` or `hip`.
pub fn amd_declarations(headers: &str) -> Option<Declarations> {
    let (constants, layouts, functions): (_, &[Layout], &[Function]) = match headers {
        "kfd" => (kfd::ioctl::CONSTANTS, kfd::ioctl::LAYOUTS, &[]),
        "packets" => (kfd::packets::CONSTANTS, &[], &[]),
        "descriptor" => (code_object::CONSTANTS, &[], &[]),
        "hsa" => (hsa::api::CONSTANTS, hsa::api::LAYOUTS, hsa::api::FUNCTIONS),
        "hip" => (hip::api::CONSTANTS, hip::api::LAYOUTS, hip::api::FUNCTIONS),
        _ => return None,
    };
    let mut values: Vec<_> = constants.iter().map(|&(_, expression, value)| (expression.to_owned(), value)).collect();
    for &Layout(name, bytes, fields) in layouts {
        values.push((format!("sizeof({name})"), bytes as u64));
        for &(field, offset, bytes) in fields {
            values.push((format!("offsetof({name}, {field})"), offset as u64));
            values.push((format!("sizeof((({name} *)0)->{field})"), bytes as u64));
        }
    }
    Some(Declarations { values, functions })
}
