//! Talking to a device through memory.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use crate::error::Result;

/// Makes a device see earlier writes before later ones. A fence between threads does not order its memory.
pub fn device_fence() {
    fence(SeqCst);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_mfence();
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it only orders memory.
    unsafe {
        std::arch::asm!("dsb sy", options(nostack, preserves_flags));
    }
}

/// Asks until the answer is yes, ever more seldom, and says whether that was within the time-out.
pub fn poll(timeout: Duration, mut is_done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let mut since = None;
    while !is_done()? {
        match since.get_or_insert_with(Instant::now).elapsed() {
            waited if waited >= timeout => return Ok(false),
            waited if waited > Duration::from_millis(1) => {
                std::thread::sleep((waited / 16).min(Duration::from_millis(1)))
            }
            _ => std::thread::yield_now(),
        }
    }
    Ok(true)
}
