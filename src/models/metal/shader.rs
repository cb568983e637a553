//! A pipeline: MSL that clang++ has compiled for the host, and the layout of its arguments.
#![allow(unsafe_code)]

use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::kit::{Library, ScratchDir, Tool};
use crate::exec::{KernelCache, cache_dir};
use crate::models::twin::HostKernel;

const CLANG: Tool = Tool { variable: "UOPC_METAL_CLANG", names: &["clang++-19", "clang++"], package: "clang-19" };
/// Metal is C++14. A literal with no suffix would be a double here, and a float there.
const FLAGS: &str = "-std=c++14 -O0 -shared -fPIC -fvisibility-inlines-hidden -fsigned-char -fno-exceptions -fno-rtti -nostdlib++ \
    -Wno-unknown-attributes -Werror=double-promotion -Werror=implicit-float-conversion -Werror=return-type";
const HEADERS: [(&str, &str); 2] =
    [("metal_stdlib", include_str!("metal_stdlib")), ("threads.h", include_str!("threads.h"))];
const SLOTS: usize = 31;

#[repr(C)]
pub(super) struct Threads {
    pub buffers: *const u64,
    pub groups: u32,
    pub items: u32,
    pub has_barriers: u32,
    pub is_reversed: u32,
}

/// A parameter that takes a buffer.
pub(super) struct Binding {
    pub slot: usize,
    /// The size of the struct that it refers to, as the compiler has laid it out; 0 for a pointer.
    pub struct_bytes: u64,
}

pub(super) struct Shader {
    pub bindings: Vec<Binding>,
    pub most_items: u64,
    pub has_barriers: bool,
    pub twin: HostKernel,
    pub run: unsafe extern "C" fn(&Threads) -> i32,
    _library: Library,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Compile, cause.to_string())
}

/// The slots of a kernel's parameters, and the code that calls it as their attributes say. Clang ignores those.
fn caller(source: &str, name: &str) -> Result<(Vec<usize>, String)> {
    let parameters = source.split_once(&format!("kernel void {name}(")).and_then(|(_, rest)| rest.split_once(") {"));
    let (mut slots, mut arguments, mut sizes) = (Vec::new(), Vec::new(), String::new());
    for parameter in parameters.ok_or_else(|| failed("the source has no such kernel"))?.0.split(',').map(str::trim) {
        let parts = parameter.strip_suffix("]]").and_then(|rest| rest.split_once(" [["));
        let (declaration, attribute) = parts.ok_or_else(|| failed(format!("`{parameter}` has no attribute")))?;
        let kind = declaration.trim_end_matches(|letter: char| letter.is_alphanumeric() || letter == '_').trim();
        let slot = attribute.strip_prefix("buffer(").and_then(|rest| rest.strip_suffix(')')?.parse::<usize>().ok());
        let has_space = kind.split(' ').any(|word| word == "device" || word == "constant");
        arguments.push(match (slot, attribute, kind) {
            (None, "threadgroup_position_in_grid", "uint") => "group".into(),
            (None, "threadgroups_per_grid", "uint") => "launch.groups".into(),
            (None, "thread_position_in_threadgroup", "uint") => "item".into(),
            (Some(slot), ..) if has_space && slot < SLOTS && !slots.contains(&slot) => {
                slots.push(slot);
                let target = kind.strip_suffix('&');
                sizes += &target.map_or("0, ".into(), |target| format!("sizeof({target}), "));
                target.map_or(format!("({kind})"), |target| format!("*({target}*)"))
                    + &format!("launch.buffers[{slot}]")
            }
            _ => bail!(Compile, "`{parameter}` is not allowed"),
        });
    }
    let call = format!(
        "void model::call(const model::Launch &launch, unsigned group, unsigned item) {{ {name}({}); }}\n\
         extern \"C\" const ulong model_sizes[] = {{{sizes}0}};\n",
        arguments.join(", ")
    );
    Ok((slots, call))
}

/// Like Metal, it keeps what it has compiled.
fn library_of(unit: &str) -> Result<Library> {
    let folder = ScratchDir::new()?;
    let (input, output) = (folder.path().join("kernel.cpp"), folder.path().join("kernel.so"));
    let cache = cache_dir().map(|folder| KernelCache::open(&folder)).transpose()?;
    let entry =
        cache.map(|cache| cache.entry(&[FLAGS, HEADERS[0].1, HEADERS[1].1, std::env::consts::ARCH].concat(), unit));
    if let Some(binary) = entry.as_ref().and_then(|entry| entry.read()) {
        folder.write("kernel.so", binary)?;
    } else {
        for (name, text) in HEADERS.into_iter().chain([("kernel.cpp", unit)]) {
            folder.write(name, text)?;
        }
        CLANG
            .run(|clang| clang.args(FLAGS.split(' ')).arg("-I").arg(folder.path()).arg(input).arg("-o").arg(&output))?;
        if let Some(entry) = entry {
            entry.write(&folder.read("kernel.so")?);
        }
    }
    // SAFETY: it is a kernel that was lowered. Each copy has its own threadgroup memory.
    unsafe { Library::open([output], "the model has built it") }.map_err(failed)
}

impl Shader {
    pub fn new(source: &str, name: &str, twin: HostKernel) -> Result<Self> {
        ensure!(!source.contains("long long"), Compile, "Metal has no `long long`");
        let (slots, call) = caller(source, name)?;
        let most = source.split_once("[[max_total_threads_per_threadgroup(").and_then(|(_, rest)| rest.split_once(')'));
        let most_items = most.map_or(Ok(1024), |(count, _)| count.parse()).map_err(failed)?;
        ensure!(most_items <= 1024, Compile, "a threadgroup cannot have {most_items} threads");
        let library = library_of(&format!("#include <threads.h>\n{source}\n{call}"))?;
        // SAFETY: those are their types, and there is a size for each slot.
        let (run, sizes) = unsafe {
            let sizes = library.symbol::<*const u64>("model_sizes").map_err(failed)?;
            (library.symbol("model_run").map_err(failed)?, std::slice::from_raw_parts(sizes, slots.len()))
        };
        let bindings =
            slots.into_iter().zip(sizes).map(|(slot, &struct_bytes)| Binding { slot, struct_bytes }).collect();
        let has_barriers =
            ["threadgroup_barrier", "simd_shuffle", "simdgroup_"].iter().any(|name| source.contains(name));
        Ok(Self { bindings, most_items, has_barriers, twin, run, _library: library })
    }
}
