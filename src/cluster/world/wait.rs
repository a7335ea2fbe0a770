//! Whether this rank is waiting for others, which the watchdog asks when time is up.

use std::sync::atomic::{AtomicUsize, Ordering};

static WAITS: AtomicUsize = AtomicUsize::new(0);

/// While it lives, this rank counts as waiting for others.
pub struct Waiting(());

pub fn waiting() -> Waiting {
    WAITS.fetch_add(1, Ordering::Relaxed);
    Waiting(())
}

impl Drop for Waiting {
    fn drop(&mut self) {
        WAITS.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) fn is_waiting() -> bool {
    WAITS.load(Ordering::Relaxed) > 0
}
