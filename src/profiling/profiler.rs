//! What `--profile` and `--capture` change, for whichever profiler is attached to the process.

use std::{env, sync::OnceLock};

use tracing::span::EnteredSpan;

use super::span;

/// The flags. They hold for the whole process, as a profiler does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    pub profile: bool,
    pub capture: bool,
}

/// Nsight Compute and compute-sanitizer set these for the program that they start.
const NCU_VARIABLE: &str = "NV_COMPUTE_PROFILER_PERFWORKS_DIR";
const SANITIZER_VARIABLE: &str = "NV_SANITIZER_INJECTION_PORT_BASE";

/// The mode, and whether the profiler is Nsight Compute.
static MODE: OnceLock<(Mode, bool)> = OnceLock::new();
static SWITCH: OnceLock<fn(bool)> = OnceLock::new();

pub fn set(mode: Mode) {
    MODE.get_or_init(|| (mode, env::var_os(NCU_VARIABLE).is_some()));
}

pub fn mode() -> Mode {
    MODE.get().map(|(mode, _)| *mode).unwrap_or_default()
}

/// Whether a tool slows the work, so that its times say nothing about the hardware.
pub fn disturbs_times() -> bool {
    mode().profile || [NCU_VARIABLE, SANITIZER_VARIABLE].iter().any(|name| env::var_os(name).is_some())
}

/// Whether Nsight Compute runs each profiled kernel several times over.
pub fn replays() -> bool {
    MODE.get().is_some_and(|(mode, ncu)| mode.profile && *ncu)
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
