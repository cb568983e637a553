//! What every function does at the border: checking pointers, keeping errors, and stopping panics.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use uopc::{Error, ErrorKind, Result};

/// How a call went. Later versions may add codes.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum UopcStatus {
    /// It succeeded.
    Ok = 0,
    /// An error of no kind below.
    Failed = 1,
    /// A fault in uopc itself. The objects of that call may only be freed.
    Panic = 2,
    /// Text, JSON or a file that cannot be read.
    Parse = 3,
    /// A wrong argument, or a graph that breaks a rule.
    Invalid = 4,
    /// Something that the device cannot do.
    Unsupported = 5,
    /// A missing or failing compiler.
    Compile = 6,
    /// A buffer or variable that is missing, or does not fit.
    Binding = 7,
    /// Memory that cannot be had.
    OutOfMemory = 8,
    /// A missing or failing device.
    Device = 9,
    /// A wait that ran out of time.
    Timeout = 10,
    /// A file operation that failed.
    Io = 11,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of the last call that failed on this thread, or "". It lasts until the next one fails there.
#[unsafe(no_mangle)]
pub extern "C" fn uopc_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) fn guard(work: impl FnOnce() -> Result<()>) -> UopcStatus {
    let (status, message) = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return UopcStatus::Ok,
        Ok(Err(error)) => (status_of(error.kind()), error.to_string()),
        Err(panic) => {
            let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            (UopcStatus::Panic, format!("uopc panicked: {}", cause.unwrap_or("no message")))
        }
    };
    LAST_ERROR.try_with(|last| last.replace(to_c(&message))).ok();
    status
}

fn status_of(kind: ErrorKind) -> UopcStatus {
    match kind {
        ErrorKind::Parse => UopcStatus::Parse,
        ErrorKind::Invalid | ErrorKind::Limit => UopcStatus::Invalid,
        ErrorKind::Unsupported => UopcStatus::Unsupported,
        ErrorKind::Compile => UopcStatus::Compile,
        ErrorKind::Binding => UopcStatus::Binding,
        ErrorKind::OutOfMemory => UopcStatus::OutOfMemory,
        ErrorKind::Device => UopcStatus::Device,
        ErrorKind::Timeout => UopcStatus::Timeout,
        ErrorKind::Io => UopcStatus::Io,
        _ => UopcStatus::Failed,
    }
}

pub(crate) fn to_c(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// References arrive as options, which are pointers that may be null.
pub(crate) fn required<T>(pointer: Option<T>, parameter: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid(format!("`{parameter}` is null")))
}

/// # Safety
///
/// The pointer is null, or a string that ends with a zero and lasts for `'a`.
pub(crate) unsafe fn text<'a>(pointer: *const c_char, parameter: &str) -> Result<&'a str> {
    required((!pointer.is_null()).then_some(()), parameter)?;
    // SAFETY: it is not null, and the caller vouches for the rest.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| invalid(format!("`{parameter}` is not UTF-8")))
}

/// The start of `bytes` bytes, which may be null if there are none.
pub(crate) fn start_of(data: *const c_void, bytes: usize) -> Result<*mut u8> {
    match bytes {
        0 => Ok(std::ptr::dangling_mut::<u64>().cast()),
        _ if bytes > isize::MAX as usize => Err(invalid(format!("no memory has {bytes} bytes"))),
        _ => required((!data.is_null()).then_some(data.cast_mut().cast()), "data"),
    }
}

/// Hands a plain value to the caller.
///
/// # Safety
///
/// `result` is null or can be written.
pub(crate) unsafe fn answer<T>(result: *mut T, make: impl FnOnce() -> Result<T>) -> UopcStatus {
    guard(|| {
        let result = required(std::ptr::NonNull::new(result), "result")?;
        // SAFETY: it is not null, and the caller vouches for the rest.
        unsafe { result.write(make()?) };
        Ok(())
    })
}

/// Hands a new object to the caller, or null if it cannot be made.
///
/// # Safety
///
/// `result` is null or can be written.
pub(crate) unsafe fn create<T>(result: *mut *mut T, make: impl FnOnce() -> Result<T>) -> UopcStatus {
    guard(|| {
        let result = required(std::ptr::NonNull::new(result), "result")?;
        // SAFETY: it is not null, and the caller vouches for the rest.
        unsafe {
            result.write(std::ptr::null_mut());
            result.write(Box::into_raw(Box::new(make()?)));
        }
        Ok(())
    })
}

/// # Safety
///
/// The object is null, or came from `create` and is not used again.
pub(crate) unsafe fn free<T>(object: *mut T) {
    guard(|| {
        // SAFETY: the caller vouches for it.
        drop((!object.is_null()).then(|| unsafe { Box::from_raw(object) }));
        Ok(())
    });
}

#[test]
fn a_panic_becomes_a_status_and_a_message() {
    assert!(matches!(guard(|| panic!("at {}", std::hint::black_box(7))), UopcStatus::Panic));
    assert_eq!(LAST_ERROR.take().to_str(), Ok("uopc panicked: at 7"));
}
