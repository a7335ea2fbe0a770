//! The clock that times the CPU's work and MPI's transfers, and that paces the timing loop.
//!
//! Tests can script it. The work then still runs and is checked, but the clock advances only by each operation's size
//! over a fixed rate, and by each sleep, which takes no real time. Each thread keeps its own time, so waiting for
//! another rank costs nothing. Timeouts always use the real clock.

use std::{
    cell::Cell,
    env,
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::error::usage;

/// Scripts the clock, at this many FLOP or bytes per second.
const VARIABLE: &str = "TPBENCH_SCRIPTED_CLOCK";
/// What starting an operation adds to its size.
const OVERHEAD: f64 = 1e6;

static RATE: OnceLock<f64> = OnceLock::new();

thread_local! {
    static SCRIPTED_TIME: Cell<Instant> = Cell::new(Instant::now());
}

/// Scripts the clock if the environment asks for that. Only for a run on the CPU, since a GPU times its own work.
pub fn script_if_asked() -> Result<()> {
    let text = env::var(VARIABLE).unwrap_or_default();
    if text.is_empty() {
        return Ok(());
    }
    let Some(rate) = text.parse().ok().filter(|rate| (1e6..=1e12).contains(rate)) else {
        usage!("{VARIABLE} is '{text}': unset it to measure, or in a test give a rate from 1e6 to 1e12");
    };
    RATE.get_or_init(|| rate);
    Ok(())
}

pub fn is_scripted() -> bool {
    RATE.get().is_some()
}

/// The present time. Pass it to [`since`], because its own `elapsed` reads the real clock.
pub fn now() -> Instant {
    if is_scripted() { SCRIPTED_TIME.get() } else { Instant::now() }
}

pub fn since(earlier: Instant) -> Duration {
    now() - earlier
}

pub fn sleep(time: Duration) {
    if is_scripted() { SCRIPTED_TIME.set(now() + time) } else { thread::sleep(time) }
}

/// Advances a scripted clock by one operation of `size` FLOP or bytes.
pub fn count(size: f64) {
    if let Some(rate) = RATE.get() {
        sleep(Duration::from_secs_f64((OVERHEAD + size) / rate));
    }
}
