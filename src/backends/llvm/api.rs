//! The part of LLVM's C API that is used, opened at run time.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsString, c_char, c_void};
use std::sync::LazyLock;

use libloading::Library;

use crate::error::{Error, ErrorKind, Result, bail, ensure};

/// Any of LLVM's opaque pointers.
pub(super) type Handle = *mut c_void;
pub(super) type Text = *const c_char;
/// Text that the caller must give back.
pub(super) type Message = *mut c_char;

const OLDEST: u32 = 15;
const NEWEST_SOUGHT: u32 = 30;
const ADVICE: &str = "install LLVM 15 or later (libllvm19 on Debian), or name its library in UOPC_LLVM";

macro_rules! functions {
    ($($field:ident $symbol:literal ($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Api {
            $(pub $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Major, minor and patch.
            pub version: [u32; 3],
            /// What opened it.
            pub path: CString,
            _library: Library,
        }

        impl Api {
            unsafe fn bind(library: Library, path: CString, version: [u32; 3]) -> Result<Self> {
                let missing = |symbol: &str| Error::new(ErrorKind::Device, format!("it lacks {symbol}"));
                // SAFETY: each type is the one that LLVM's headers give the symbol.
                unsafe {
                    Ok(Self { $($field: *library.get($symbol).map_err(|_| missing($symbol))?,)* version, path, _library: library })
                }
            }
        }
    };
}

functions! {
    dispose_message "LLVMDisposeMessage" (Message);
    error_message "LLVMGetErrorMessage" (Handle) -> Message;
    dispose_error_message "LLVMDisposeErrorMessage" (Message);
    create_context "LLVMContextCreate" () -> Handle;
    dispose_context "LLVMContextDispose" (Handle);
    set_diagnostic_handler "LLVMContextSetDiagnosticHandler" (Handle, unsafe extern "C" fn(Handle, Handle), Handle);
    diagnostic_severity "LLVMGetDiagInfoSeverity" (Handle) -> i32;
    diagnostic_text "LLVMGetDiagInfoDescription" (Handle) -> Message;
    copy_to_buffer "LLVMCreateMemoryBufferWithMemoryRangeCopy" (*const u8, usize, Text) -> Handle;
    buffer_start "LLVMGetBufferStart" (Handle) -> *const u8;
    buffer_size "LLVMGetBufferSize" (Handle) -> usize;
    dispose_buffer "LLVMDisposeMemoryBuffer" (Handle);
    parse "LLVMParseIRInContext" (Handle, Handle, &mut Handle, &mut Message) -> i32;
    verify "LLVMVerifyModule" (Handle, i32, &mut Message) -> i32;
    set_triple "LLVMSetTarget" (Handle, Text);
    set_layout "LLVMSetModuleDataLayout" (Handle, Handle);
    host_triple "LLVMGetDefaultTargetTriple" () -> Message;
    host_processor "LLVMGetHostCPUName" () -> Message;
    host_features "LLVMGetHostCPUFeatures" () -> Message;
    find_target "LLVMGetTargetFromTriple" (Text, &mut Handle, &mut Message) -> i32;
    create_machine "LLVMCreateTargetMachine" (Handle, Text, Text, Text, i32, i32, i32) -> Handle;
    dispose_machine "LLVMDisposeTargetMachine" (Handle);
    create_layout "LLVMCreateTargetDataLayout" (Handle) -> Handle;
    dispose_layout "LLVMDisposeTargetData" (Handle);
    create_pass_options "LLVMCreatePassBuilderOptions" () -> Handle;
    dispose_pass_options "LLVMDisposePassBuilderOptions" (Handle);
    set_loop_vectorisation "LLVMPassBuilderOptionsSetLoopVectorization" (Handle, i32);
    set_loop_interleaving "LLVMPassBuilderOptionsSetLoopInterleaving" (Handle, i32);
    set_slp_vectorisation "LLVMPassBuilderOptionsSetSLPVectorization" (Handle, i32);
    run_passes "LLVMRunPasses" (Handle, Text, Handle, Handle) -> Handle;
    emit "LLVMTargetMachineEmitToMemoryBuffer" (Handle, Handle, i32, &mut Message, &mut Handle) -> i32;
    create_jit "LLVMOrcCreateLLJIT" (&mut Handle, Handle) -> Handle;
    dispose_jit "LLVMOrcDisposeLLJIT" (Handle) -> Handle;
    main_dylib "LLVMOrcLLJITGetMainJITDylib" (Handle) -> Handle;
    symbol_prefix "LLVMOrcLLJITGetGlobalPrefix" (Handle) -> c_char;
    create_library_search "LLVMOrcCreateDynamicLibrarySearchGeneratorForPath" (&mut Handle, Text, c_char, Handle, Handle) -> Handle;
    add_generator "LLVMOrcJITDylibAddGenerator" (Handle, Handle);
    add_object "LLVMOrcLLJITAddObjectFile" (Handle, Handle, Handle) -> Handle;
    look_up "LLVMOrcLLJITLookup" (Handle, &mut u64, Text) -> Handle;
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
                let named = format!("UOPC_LLVM names {}", path.display());
                return Api::open(path).map_err(|error| error.context(named));
            }
            let Some(api) = usual_names().find_map(|name| Api::open(name.into()).ok()) else {
                bail!(Device, "cannot find libLLVM; {ADVICE}")
            };
            Ok(api)
        });
        API.as_ref().map_err(Clone::clone)
    }

    fn open(path: OsString) -> Result<Api> {
        let unopened = |error: libloading::Error| {
            let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            Error::new(ErrorKind::Device, format!("cannot open it: {cause}"))
        };
        // SAFETY: a library of this name is LLVM, and each type is the one that its headers give the symbol.
        unsafe {
            let library = Library::new(&path).map_err(unopened)?;
            let mut version = [0; 3];
            if let Ok(tell) = library.get::<unsafe extern "C" fn(&mut u32, &mut u32, &mut u32)>("LLVMGetVersion") {
                let [major, minor, patch] = &mut version;
                tell(major, minor, patch);
            } else if library.get::<Handle>("LLVMContextSetOpaquePointers").is_ok() {
                // Only 15 has this function and not the one above.
                version[0] = 15;
            }
            ensure!(version[0] >= OLDEST, Device, "it is not LLVM {OLDEST} or later");
            // Registering is not safe beside other calls, so all targets are registered now.
            for target in ["X86", "AArch64", "AMDGPU", "RISCV", "PowerPC"] {
                for part in ["TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"] {
                    if let Ok(register) =
                        library.get::<unsafe extern "C" fn()>(&*format!("LLVMInitialize{target}{part}"))
                    {
                        register();
                    }
                }
            }
            Self::bind(library, CString::new(path.into_encoded_bytes()).unwrap_or_default(), version)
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
