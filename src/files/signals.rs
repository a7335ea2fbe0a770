//! Deferring the signals that end a process, while a temporary file exists or the watchdog has a report to save.
//!
//! Blocking them would not do, since the kernel would then deliver them to one of MPI's threads.

use std::{
    ffi::c_int,
    mem, ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
};

/// What a terminal, a launcher, Slurm's `--signal` and resource limits send.
const SIGNALS: [c_int; 8] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGXCPU,
    libc::SIGXFSZ,
];

/// A bit for each signal that has arrived, by its number.
static PENDING: AtomicU32 = AtomicU32::new(0);
static STATE: Mutex<State> = Mutex::new(State { guards: 0, replaced: Vec::new() });

struct State {
    guards: usize,
    /// Each signal with the action that it had before the first guard.
    replaced: Vec<(c_int, libc::sigaction)>,
}

extern "C" fn note(signal: c_int) {
    let earlier = PENDING.fetch_or(1 << signal, Ordering::SeqCst);
    // A user who presses Ctrl-C twice does not want to wait for a save.
    if signal == libc::SIGINT && earlier & (1 << signal) != 0 {
        // SAFETY: the call has no preconditions, and is safe in a handler.
        unsafe { libc::_exit(128 + signal) }
    }
}

/// Whether a signal has arrived that waits to take effect.
pub fn is_pending() -> bool {
    PENDING.load(Ordering::SeqCst) != 0
}

/// Has a signal only noted, if it would end the process, and returns the action that it had.
fn replace(signal: c_int) -> Option<(c_int, libc::sigaction)> {
    // SAFETY: zeros are a valid `sigaction`, the pointers are to live values, and `note` is safe as a handler.
    unsafe {
        let mut noting: libc::sigaction = mem::zeroed();
        let mut before = noting;
        libc::sigaction(signal, ptr::null(), &mut before);
        // A library's handler of any other signal may be there to log or to profile.
        let is_stop = matches!(signal, libc::SIGTERM | libc::SIGINT);
        if before.sa_sigaction == libc::SIG_IGN || (before.sa_sigaction != libc::SIG_DFL && !is_stop) {
            return None;
        }
        noting.sa_sigaction = note as *const () as usize;
        noting.sa_flags = libc::SA_RESTART;
        libc::sigaction(signal, &noting, ptr::null_mut());
        Some((signal, before))
    }
}

/// While one exists, signals are only noted. They take effect when the last one is dropped.
pub struct Deferred(());

impl Deferred {
    pub fn begin() -> Self {
        let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
        state.guards += 1;
        if state.guards == 1 {
            state.replaced = SIGNALS.into_iter().filter_map(replace).collect();
        }
        Self(())
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
        state.guards -= 1;
        if state.guards > 0 {
            return;
        }
        for (signal, before) in &state.replaced {
            // SAFETY: this is the action that the signal had.
            unsafe { libc::sigaction(*signal, before, ptr::null_mut()) };
        }
        let pending = PENDING.swap(0, Ordering::SeqCst);
        for signal in SIGNALS.into_iter().filter(|signal| pending & (1 << signal) != 0) {
            // SAFETY: raising a signal has no preconditions.
            unsafe { libc::raise(signal) };
        }
    }
}
