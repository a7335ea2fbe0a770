//! How far a run has come: a bar on a terminal, and plain lines in a log.
//!
//! No thread redraws the bar, since it would run during the samples.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use itertools::Itertools;

use crate::types::DeviceKind;

/// How often a long case prints a line to a log.
const LOG_EVERY: Duration = Duration::from_secs(30);
/// A case that has a rate to show prints it this soon, and then after twice the time.
const FIRST_RATE: Duration = Duration::from_secs(2);

static BAR: OnceLock<ProgressBar> = OnceLock::new();
static CASE: Mutex<Option<Case>> = Mutex::new(None);

struct Case {
    name: String,
    began: Instant,
    /// When its last line was printed.
    spoken: Instant,
    rates: BTreeMap<DeviceKind, String>,
}

fn case() -> MutexGuard<'static, Option<Case>> {
    CASE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Announces a case, on the one rank that shows progress.
pub fn begin(index: usize, count: usize, name: &str) {
    let now = Instant::now();
    *case() = Some(Case { name: name.to_owned(), began: now, spoken: now, rates: BTreeMap::new() });
    if !io::stderr().is_terminal() || std::env::var_os("TERM").is_none_or(|term| term == "dumb") {
        return tracing::info!("[{}/{count}] {name}", index + 1);
    }
    let bar = BAR.get_or_init(|| {
        let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {elapsed:>3} {wide_msg}");
        ProgressBar::new(count as u64).with_style(style.expect("a valid template").progress_chars("=> "))
    });
    bar.set_position(index as u64);
    bar.set_message(name.to_owned());
}

/// Sets the latest rate of one of this rank's processors, for the next [`beat`].
pub fn show_rate(device: DeviceKind, rate: String) {
    if let Some(case) = &mut *case() {
        case.rates.insert(device, rate);
    }
}

/// Shows that the case is still running. It is called between samples, and during checks.
pub fn beat() {
    let Some(Case { name, began, spoken, rates }) = &mut *case() else { return };
    let shown = || rates.iter().map(|(device, rate)| format!("{device} at {rate}")).join(", ");
    let interval = if rates.is_empty() { LOG_EVERY } else { (*spoken - *began).clamp(FIRST_RATE, LOG_EVERY) };
    match BAR.get() {
        Some(bar) if rates.is_empty() => bar.tick(),
        Some(bar) => bar.set_message(format!("{}: {name}", shown())),
        None if spoken.elapsed() >= interval => {
            *spoken = Instant::now();
            let separator = if rates.is_empty() { "" } else { ": " };
            tracing::info!("  {} so far{separator}{}", HumanDuration(began.elapsed()), shown());
        }
        None => {}
    }
}

/// Takes the bar off the screen.
pub fn end() {
    if let Some(bar) = BAR.get() {
        bar.finish_and_clear();
    }
}

/// Standard error, above the bar.
pub(super) struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let write = || io::stderr().write(line);
        BAR.get().map_or_else(write, |bar| bar.suspend(write))
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
