//! How far a run has come: a bar on a terminal, and plain lines in a log.
//!
//! No thread redraws the bar, since it would run during the samples.

use std::{
    io::{self, IsTerminal, Write},
    sync::{Mutex, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

/// How often a long case prints a line to a log.
const LOG_EVERY: Duration = Duration::from_secs(30);

static BAR: OnceLock<ProgressBar> = OnceLock::new();
/// When the present case began, and when its last line was printed.
static CASE: Mutex<Option<[Instant; 2]>> = Mutex::new(None);

/// Announces a case, on the one rank that shows progress.
pub fn begin(index: usize, count: usize, name: &str) {
    if !io::stderr().is_terminal() || std::env::var_os("TERM").is_none_or(|term| term == "dumb") {
        *CASE.lock().unwrap_or_else(PoisonError::into_inner) = Some([Instant::now(); 2]);
        return tracing::info!("[{}/{count}] {name}", index + 1);
    }
    let bar = BAR.get_or_init(|| {
        let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {elapsed:>3} {wide_msg}");
        ProgressBar::new(count as u64).with_style(style.expect("a valid template").progress_chars("=> "))
    });
    bar.set_position(index as u64);
    bar.set_message(name.to_owned());
}

/// Shows that the case is still running. It is called between samples, and during checks.
pub fn beat() {
    BAR.get().inspect(|bar| bar.tick());
    if let Some([began, spoken]) = &mut *CASE.lock().unwrap_or_else(PoisonError::into_inner)
        && spoken.elapsed() >= LOG_EVERY
    {
        *spoken = Instant::now();
        tracing::info!("  {} so far", HumanDuration(began.elapsed()));
    }
}

/// Takes the bar off the screen.
pub fn end() {
    BAR.get().inspect(|bar| bar.finish_and_clear());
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
