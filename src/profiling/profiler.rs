//! What `--profile` and `--capture` change, for whichever profiler is attached to the process.

use std::{
    env,
    sync::{LazyLock, OnceLock},
};

use tracing::span::EnteredSpan;

use super::span;

/// The flags. They hold for the whole process, as a profiler does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    pub profile: bool,
    pub capture: bool,
}

// Nsight Compute and compute-sanitizer set these variables for the program that they start.
static UNDER_NCU: LazyLock<bool> =
    LazyLock::new(|| env::var_os("NV_COMPUTE_PROFILER_PERFWORKS_DIR").is_some());
static UNDER_SANITIZER: LazyLock<bool> =
    LazyLock::new(|| env::var_os("NV_SANITIZER_INJECTION_PORT_BASE").is_some());

static MODE: OnceLock<Mode> = OnceLock::new();
static SWITCH: OnceLock<fn(bool)> = OnceLock::new();

pub fn set(mode: Mode) {
    MODE.get_or_init(|| mode);
}

pub fn mode() -> Mode {
    MODE.get().copied().unwrap_or_default()
}

/// Whether a tool slows the work, so that its times say nothing about the hardware.
pub fn disturbs_times() -> bool {
    mode().profile || *UNDER_NCU || *UNDER_SANITIZER
}

/// Whether Nsight Compute runs each profiled kernel several times over.
pub fn replays() -> bool {
    mode().profile && *UNDER_NCU
}

/// Registers CUDA's profiler start and stop call, which needs a context.
pub fn connect(switch: fn(bool)) {
    SWITCH.get_or_init(|| switch);
}

fn switch(on: bool) {
    if let Some(switch) = SWITCH.get() {
        switch(on);
    }
}

thread_local! {
    static CAPTURING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// The timed samples, marked for both of nsys's capture ranges: the NVTX range `capture`, and CUDA's switch.
pub struct Capture {
    _range: EnteredSpan,
}

pub fn capture() -> Option<Capture> {
    mode().capture.then(|| {
        CAPTURING.set(true);
        switch(true);
        Capture { _range: span!(Timed, "capture") }
    })
}

impl Drop for Capture {
    fn drop(&mut self) {
        CAPTURING.set(false);
        switch(false);
    }
}

/// Hides launches that wait for other ranks from Nsight Compute, which would replay them alone for ever.
pub fn unprofiled<T>(launch: impl FnOnce() -> T) -> T {
    if !replays() || (mode().capture && !CAPTURING.get()) {
        return launch();
    }
    switch(false);
    let result = launch();
    switch(true);
    result
}
