//! Keeps a driver that picks its own addresses within the [`CORRAL`].
//!
//! NVIDIA's driver gives GPU memory addresses that it has mapped in its process, and Linux maps at
//! the highest place that is free. So we take all higher places. Otherwise, a program's pointers to
//! the GPU could equal pointers to its own memory, as it lives in another process.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::{io, ptr};

use dragon_protocol::{Code, Result};

use crate::layout::{CORRAL, MAPPINGS};

/// There is always room for this below the corral, so Linux never looks beside the stack.
const LARGEST: u32 = 42;
/// No GPU memory fits a smaller gap.
const SMALLEST: u32 = 20;

unsafe extern "C" {
    /// glibc clears it when a second thread starts.
    static mut __libc_single_threaded: c_char;
}

/// Takes [`MAPPINGS`] from this process for good, and as much above the [`CORRAL`] as it can.
///
/// It must come before the driver, and before any other thread. A thread's first `malloc` maps
/// 128 MiB and gives half back, which would leave a gap where none was seen.
pub fn corral_addresses() -> Result<()> {
    // SAFETY: glibc writes it only while there is one thread.
    debug_assert!(unsafe { __libc_single_threaded } != 0, "another thread may free addresses");
    take(MAPPINGS.start.0, MAPPINGS.end - MAPPINGS.start, libc::MAP_FIXED_NOREPLACE).map_err(
        |error| Code::System.because(format!("cannot reserve the addresses {MAPPINGS:?}: {error}")),
    )?;
    for len in (SMALLEST..=LARGEST).rev().map(|bits| 1 << bits) {
        // A Linux that was told to map upwards would leave the process nothing.
        let mut wanted = CORRAL.end.0..u64::MAX;
        while let Ok(start) = take(0, len, 0) {
            if !wanted.contains(&(start as u64)) {
                // SAFETY: we have just mapped it, and nothing points there.
                unsafe { libc::munmap(start, len as usize) };
                break;
            }
            wanted.end = start as u64;
        }
    }
    Ok(())
}

fn take(at: u64, len: u64, flags: c_int) -> io::Result<*mut c_void> {
    let at = ptr::without_provenance_mut(at as usize);
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: without `MAP_FIXED`, this replaces nothing.
    let start = unsafe { libc::mmap(at, len as usize, libc::PROT_NONE, flags, -1, 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start) }
}
