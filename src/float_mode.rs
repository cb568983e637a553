//! The processor's floating-point mode, which each thread has for itself and any library can change.
#![allow(unsafe_code)]

use std::hint::black_box;

/// Does the work as IEEE 754 has it by default: rounding to nearest, with subnormals and without traps. The thread's own
/// mode is back afterwards. A backend that runs kernels on threads of its own calls this there.
#[inline(always)]
pub fn with_standard_floats<T>(work: impl FnOnce() -> T) -> T {
    let own = register::get();
    if register::is_standard(own) { work() } else { switched(own, work) }
}

#[cold]
#[inline(never)]
fn switched<T>(own: register::Mode, work: impl FnOnce() -> T) -> T {
    struct Restore(register::Mode);

    impl Drop for Restore {
        fn drop(&mut self) {
            register::set(self.0);
        }
    }

    let _restore = Restore(own);
    register::set(register::STANDARD);
    // The compiler knows nothing of modes, and would move arithmetic across the switches.
    black_box(black_box(work)())
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR.
    pub type Mode = u32;
    pub const STANDARD: Mode = 0x1f80;
    const EXCEPTIONS_SEEN: Mode = 0x3f;

    #[inline(always)]
    pub fn is_standard(mode: Mode) -> bool {
        mode & !EXCEPTIONS_SEEN == STANDARD
    }

    #[inline(always)]
    pub fn get() -> Mode {
        let mut mode = 0;
        // SAFETY: it writes these four bytes.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn set(mode: Mode) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR.
    pub type Mode = u64;
    pub const STANDARD: Mode = 0;

    #[inline(always)]
    pub fn is_standard(mode: Mode) -> bool {
        mode == STANDARD
    }

    #[inline(always)]
    pub fn get() -> Mode {
        let mode;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn set(mode: Mode) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

/// On other processors the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Mode = u8;
    pub const STANDARD: Mode = 0;

    pub fn is_standard(_: Mode) -> bool {
        true
    }

    pub fn get() -> Mode {
        STANDARD
    }

    pub fn set(_: Mode) {}
}
