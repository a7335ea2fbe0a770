//! Holding a fatal signal back until the watchdog has saved the report.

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

pub(super) enum Caught {
    /// With the signal's name.
    Crash(&'static str),
    /// The launcher is ending the job.
    Termination,
}

/// Starts to hold the signals of a crash, and SIGTERM too if `termination`. Later calls do nothing.
pub(super) fn catch(termination: bool) {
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
    let signals = CRASHES.iter().map(|&(signal, _)| signal).chain(termination.then_some(libc::SIGTERM));
    EARLIER.get_or_init(|| signals.map(install).collect());
}

/// Gives a signal back to its earlier handler, and sends it again.
fn pass_on(signal: c_int) {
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

extern "C" fn hold(signal: c_int) {
    CAUGHT.store(signal, Ordering::SeqCst);
    // The interrupted thread can go on after SIGTERM, and may have a save to finish.
    if signal == libc::SIGTERM && !RELEASED.load(Ordering::SeqCst) {
        return;
    }
    for _ in (0..LONGEST_HOLD_MILLISECONDS).take_while(|_| !RELEASED.load(Ordering::SeqCst)) {
        thread::sleep(Duration::from_millis(1));
    }
    pass_on(signal);
}

pub(super) fn caught() -> Option<Caught> {
    let signal = CAUGHT.load(Ordering::SeqCst);
    let crash = CRASHES.iter().find(|(own, _)| *own == signal).map(|(_, name)| Caught::Crash(name));
    crash.or((signal == libc::SIGTERM).then_some(Caught::Termination))
}

/// Lets the signal that is held, and any later one, take its course.
pub(super) fn release() {
    RELEASED.store(true, Ordering::SeqCst);
    if CAUGHT.load(Ordering::SeqCst) == libc::SIGTERM {
        pass_on(libc::SIGTERM);
    }
}
