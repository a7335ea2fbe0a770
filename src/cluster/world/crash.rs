//! Holding the signal of a crash back until the watchdog has saved the report.

use std::{
    ffi::c_int,
    mem, ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicI32, Ordering},
    },
    thread,
    time::Duration,
};

/// The signals of a crash, with their names.
const CRASHES: [(c_int, &str); 5] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGABRT, "SIGABRT"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
];
/// The interrupted thread may hold a lock that the watchdog needs, such as the allocator's.
const LONGEST_HOLD_MILLISECONDS: u32 = 60_000;

static CAUGHT: AtomicI32 = AtomicI32::new(0);
static RELEASED: AtomicBool = AtomicBool::new(false);
/// The handlers that were there before, such as MPI's, which prints a backtrace.
static EARLIER: OnceLock<Vec<(c_int, libc::sigaction)>> = OnceLock::new();

/// Starts to hold the signals of a crash. Later calls do nothing.
pub(super) fn catch() {
    let install = |signal: c_int| {
        // SAFETY: all zeros is a valid `sigaction`, and the handler makes only calls that are safe in one.
        unsafe {
            let mut earlier: libc::sigaction = mem::zeroed();
            let mut own: libc::sigaction = mem::zeroed();
            own.sa_sigaction = hold as extern "C" fn(c_int) as usize;
            own.sa_flags = libc::SA_ONSTACK | libc::SA_RESTART;
            libc::sigaction(signal, &own, &mut earlier);
            (signal, earlier)
        }
    };
    EARLIER.get_or_init(|| CRASHES.iter().map(|&(signal, _)| install(signal)).collect());
}

/// Waits for [`release`], and then sends the signal again, to its earlier handler.
extern "C" fn hold(signal: c_int) {
    CAUGHT.store(signal, Ordering::SeqCst);
    for _ in (0..LONGEST_HOLD_MILLISECONDS).take_while(|_| !RELEASED.load(Ordering::SeqCst)) {
        thread::sleep(Duration::from_millis(1));
    }
    let earlier = EARLIER.get().and_then(|all| all.iter().find(|(own, _)| *own == signal));
    // SAFETY: the action is one that the kernel gave out, and all three calls are safe in a handler.
    unsafe {
        match earlier {
            Some((_, action)) => _ = libc::sigaction(signal, action, ptr::null_mut()),
            None => _ = libc::signal(signal, libc::SIG_DFL),
        }
        libc::raise(signal);
    }
}

/// The name of the signal that is held.
pub(super) fn caught() -> Option<&'static str> {
    let signal = CAUGHT.load(Ordering::SeqCst);
    CRASHES.iter().find(|(own, _)| *own == signal).map(|(_, name)| *name)
}

/// Lets the signal that is held, and any later one, take its course.
pub(super) fn release() {
    RELEASED.store(true, Ordering::SeqCst);
}
