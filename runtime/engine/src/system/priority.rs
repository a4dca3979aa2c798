//! The scheduling priority of threads.

use std::io;

/// Sets the niceness of the calling thread, and so of those that it starts.
pub fn set_niceness(niceness: i32) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    match unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, niceness) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Raises the calling thread's niceness. Where that is refused, the thread only stays as it is.
pub fn lower_thread_priority(niceness: i32) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::nice(niceness) };
}
