//! The part of LLVM's C API that is used, opened at run time.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::ops::Deref;
use std::sync::LazyLock;

use crate::error::{Result, bail, ensure};
use crate::exec::kit::{Library, function_table};

/// Any of LLVM's opaque pointers.
pub(super) type Handle = *mut c_void;
pub(super) type Text = *const c_char;
/// Text that the caller must give back.
pub(super) type Message = *mut c_char;

const OLDEST: u32 = 15;
const NEWEST_SOUGHT: u32 = 30;
const ADVICE: &str = "install LLVM 15 or later (libllvm19 on Debian), or name its library in UOPC_LLVM";

pub(super) struct Api {
    functions: Functions,
    /// Major, minor and patch.
    pub version: [u32; 3],
    /// What opened it.
    pub path: CString,
}

impl Deref for Api {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

function_table! {
    pub(super) struct Functions {
        fn dispose_message(Message) = "LLVMDisposeMessage";
        fn error_message(Handle) -> Message = "LLVMGetErrorMessage";
        fn dispose_error_message(Message) = "LLVMDisposeErrorMessage";
        fn create_context() -> Handle = "LLVMContextCreate";
        fn dispose_context(Handle) = "LLVMContextDispose";
        fn set_diagnostic_handler(Handle, unsafe extern "C" fn(Handle, Handle), Handle) = "LLVMContextSetDiagnosticHandler";
        fn diagnostic_severity(Handle) -> i32 = "LLVMGetDiagInfoSeverity";
        fn diagnostic_text(Handle) -> Message = "LLVMGetDiagInfoDescription";
        fn copy_to_buffer(*const u8, usize, Text) -> Handle = "LLVMCreateMemoryBufferWithMemoryRangeCopy";
        fn buffer_start(Handle) -> *const u8 = "LLVMGetBufferStart";
        fn buffer_size(Handle) -> usize = "LLVMGetBufferSize";
        fn dispose_buffer(Handle) = "LLVMDisposeMemoryBuffer";
        fn parse(Handle, Handle, &mut Handle, &mut Message) -> i32 = "LLVMParseIRInContext";
        fn verify(Handle, i32, &mut Message) -> i32 = "LLVMVerifyModule";
        fn set_triple(Handle, Text) = "LLVMSetTarget";
        fn set_layout(Handle, Handle) = "LLVMSetModuleDataLayout";
        fn host_triple() -> Message = "LLVMGetDefaultTargetTriple";
        fn host_processor() -> Message = "LLVMGetHostCPUName";
        fn host_features() -> Message = "LLVMGetHostCPUFeatures";
        fn find_target(Text, &mut Handle, &mut Message) -> i32 = "LLVMGetTargetFromTriple";
        fn create_machine(Handle, Text, Text, Text, i32, i32, i32) -> Handle = "LLVMCreateTargetMachine";
        fn dispose_machine(Handle) = "LLVMDisposeTargetMachine";
        fn create_layout(Handle) -> Handle = "LLVMCreateTargetDataLayout";
        fn dispose_layout(Handle) = "LLVMDisposeTargetData";
        fn create_pass_options() -> Handle = "LLVMCreatePassBuilderOptions";
        fn dispose_pass_options(Handle) = "LLVMDisposePassBuilderOptions";
        fn set_loop_vectorisation(Handle, i32) = "LLVMPassBuilderOptionsSetLoopVectorization";
        fn set_loop_interleaving(Handle, i32) = "LLVMPassBuilderOptionsSetLoopInterleaving";
        fn set_slp_vectorisation(Handle, i32) = "LLVMPassBuilderOptionsSetSLPVectorization";
        fn run_passes(Handle, Text, Handle, Handle) -> Handle = "LLVMRunPasses";
        fn emit(Handle, Handle, i32, &mut Message, &mut Handle) -> i32 = "LLVMTargetMachineEmitToMemoryBuffer";
        fn create_jit_builder() -> Handle = "LLVMOrcCreateLLJITBuilder";
        fn set_linker(Handle, unsafe extern "C" fn(Handle, Handle, Text) -> Handle, Handle) = "LLVMOrcLLJITBuilderSetObjectLinkingLayerCreator";
        fn create_linker(Handle) -> Handle = "LLVMOrcCreateRTDyldObjectLinkingLayerWithSectionMemoryManager";
        fn create_jit(&mut Handle, Handle) -> Handle = "LLVMOrcCreateLLJIT";
        fn dispose_jit(Handle) -> Handle = "LLVMOrcDisposeLLJIT";
        fn main_dylib(Handle) -> Handle = "LLVMOrcLLJITGetMainJITDylib";
        fn symbol_prefix(Handle) -> c_char = "LLVMOrcLLJITGetGlobalPrefix";
        fn create_library_search(&mut Handle, Text, c_char, Handle, Handle) -> Handle = "LLVMOrcCreateDynamicLibrarySearchGeneratorForPath";
        fn add_generator(Handle, Handle) = "LLVMOrcJITDylibAddGenerator";
        fn add_object(Handle, Handle, Handle) -> Handle = "LLVMOrcLLJITAddObjectFile";
        fn look_up(Handle, &mut u64, Text) -> Handle = "LLVMOrcLLJITLookup";
    }
}

/// Something of LLVM's, with the function that frees it.
pub(super) struct Owned(pub Handle, pub unsafe extern "C" fn(Handle));

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it was made with the function that fits its handle, and nothing else frees that.
        unsafe { (self.1)(self.0) }
    }
}

/// The names that distributions give the library, newest first.
fn usual_names() -> impl Iterator<Item = String> {
    let versioned = (OLDEST..=NEWEST_SOUGHT).rev().flat_map(|major| {
        [format!("libLLVM.so.{major}.1"), format!("libLLVM-{major}.so.1"), format!("libLLVM-{major}.so")]
    });
    let plain: &[&str] = match () {
        _ if cfg!(target_os = "macos") => {
            &["libLLVM.dylib", "/opt/homebrew/opt/llvm/lib/libLLVM.dylib", "/usr/local/opt/llvm/lib/libLLVM.dylib"]
        }
        _ => &["libLLVM.so"],
    };
    versioned.chain(plain.iter().map(|&name| name.into()))
}

impl Api {
    /// The library that `UOPC_LLVM` names, or else the newest on the system.
    pub fn get() -> Result<&'static Api> {
        static API: LazyLock<Result<Api>> = LazyLock::new(|| {
            if let Some(path) = std::env::var_os("UOPC_LLVM").filter(|path| !path.is_empty()) {
                return Api::open(&path).map_err(|error| error.context(format!("UOPC_LLVM names {}", path.display())));
            }
            let Some(api) = usual_names().find_map(|name| Api::open(name.as_ref()).ok()) else {
                bail!(Device, "cannot find libLLVM; {ADVICE}")
            };
            Ok(api)
        });
        API.as_ref().map_err(Clone::clone)
    }

    fn open(path: &OsStr) -> Result<Api> {
        // SAFETY: a library of this name is LLVM, and each type is the one that its headers give the symbol.
        unsafe {
            let library = Library::open([path], ADVICE)?;
            let mut version = [0; 3];
            if let Ok(tell) = library.symbol::<unsafe extern "C" fn(&mut u32, &mut u32, &mut u32)>("LLVMGetVersion") {
                let [major, minor, patch] = &mut version;
                tell(major, minor, patch);
            } else if library.symbol::<Handle>("LLVMContextSetOpaquePointers").is_ok() {
                // Only 15 has this function and not the one above.
                version[0] = 15;
            }
            ensure!(version[0] >= OLDEST, Device, "it is not LLVM {OLDEST} or later");
            // Registering is not safe beside other calls, so all targets are registered now.
            for target in ["X86", "AArch64", "AMDGPU", "RISCV", "PowerPC"] {
                for part in ["TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"] {
                    if let Ok(register) =
                        library.symbol::<unsafe extern "C" fn()>(&format!("LLVMInitialize{target}{part}"))
                    {
                        register();
                    }
                }
            }
            let path = CString::new(library.name().as_encoded_bytes()).unwrap_or_default();
            Ok(Self { functions: Functions::bind(library)?, version, path })
        }
    }

    /// # Safety
    ///
    /// The message is null or LLVM's, and is not used again.
    pub unsafe fn take(&self, message: Message) -> String {
        if message.is_null() {
            return String::new();
        }
        // SAFETY: as the caller says.
        unsafe {
            let text = CStr::from_ptr(message).to_string_lossy().trim_end().into();
            (self.dispose_message)(message);
            text
        }
    }

    /// Makes a call that says whether it failed, and why through its last argument.
    ///
    /// # Safety
    ///
    /// The call leaves nothing there but a message of LLVM's.
    pub unsafe fn attempt(&self, action: &str, call: impl FnOnce(&mut Message) -> i32) -> Result<()> {
        let mut message = std::ptr::null_mut();
        let status = call(&mut message);
        // SAFETY: as the caller says.
        let cause = unsafe { self.take(message) };
        ensure!(status == 0, Compile, "LLVM cannot {action}: {cause}");
        Ok(())
    }

    /// # Safety
    ///
    /// The error is null or an `LLVMErrorRef`, and is not used again.
    pub unsafe fn check(&self, action: &str, error: Handle) -> Result<()> {
        if error.is_null() {
            return Ok(());
        }
        // SAFETY: as the caller says.
        let cause = unsafe {
            let message = (self.error_message)(error);
            let cause = CStr::from_ptr(message).to_string_lossy().into_owned();
            (self.dispose_error_message)(message);
            cause
        };
        bail!(Compile, "LLVM cannot {action}: {cause}")
    }
}
