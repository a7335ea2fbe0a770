//! `tracing` spans as nested, coloured NVTX ranges, and `tracing` events as progress lines.

pub mod profiler;
pub mod progress;

use std::{
    cell::RefCell,
    ffi::CString,
    fmt::Debug,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use nvtx::{
    Domain,
    domain::{LocalRange, RegisteredString},
};
use tracing::{
    Level, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id},
};
use tracing_subscriber::{
    Layer,
    filter::filter_fn,
    layer::{Context, SubscriberExt},
    registry::LookupSpan,
    util::SubscriberInitExt,
};

/// A kind of work. The value is its colour, from Okabe and Ito's colour-blind-safe palette.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Kind {
    Run = 0xff99_9999,
    Case = 0xff00_72b2,
    Setup = 0xfff0_e442,
    WarmUp = 0xffe6_9f00,
    Timed = 0xff56_b4e9,
    Compute = 0xff00_9e73,
    Communication = 0xffd5_5e00,
    Check = 0xffcc_79a7,
}

/// A span of a [`Kind`] with a formatted label. Entering it later allocates nothing.
///
/// A `size`, in bytes, FLOP or launches, becomes the range's payload.
macro_rules! prepared_span {
    ($kind:expr, size = $size:expr, $($label:tt)+) => {
        tracing::info_span!(parent: None, "range", colour = $kind as u32, size = $size as u64, label = format_args!($($label)+))
    };
    ($kind:expr, $($label:tt)+) => {
        tracing::info_span!(parent: None, "range", colour = $kind as u32, label = format_args!($($label)+))
    };
}

/// Enters a new span until the returned guard is dropped.
macro_rules! span {
    ($kind:ident, $($label:tt)+) => {
        $crate::profiling::prepared_span!($crate::profiling::Kind::$kind, $($label)+).entered()
    };
}
pub(crate) use prepared_span;
pub(crate) use span;

static DOMAIN: LazyLock<Domain> = LazyLock::new(|| Domain::new(c"tpbench".to_owned()));

thread_local! {
    static OPEN_RANGES: RefCell<Vec<LocalRange<'static>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
struct Range {
    label: Option<RegisteredString<'static>>,
    colour: u32,
    payload: Option<u64>,
}

impl Visit for Range {
    fn record_u64(&mut self, field: &Field, value: u64) {
        if field.name() == "size" {
            self.payload = Some(value);
        } else {
            self.colour = value as u32;
        }
    }

    fn record_debug(&mut self, _: &Field, label: &dyn Debug) {
        self.label = Some(DOMAIN.register_string(CString::new(format!("{label:?}")).unwrap_or_default()));
    }
}

/// The `nvtx` crate's own layer takes only fixed names, and opens ranges that profilers do not nest.
struct Nvtx;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Nvtx {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut range = Range::default();
        attributes.record(&mut range);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(range);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        if let Some(Range { label: Some(label), colour, payload }) = span.extensions().get() {
            let attributes = DOMAIN.event_attributes_builder().message(*label).color(*colour);
            let attributes =
                payload.iter().fold(attributes, |attributes, &size| attributes.payload(size)).build();
            OPEN_RANGES.with_borrow_mut(|open| open.push(DOMAIN.local_range(attributes)));
        }
    }

    fn on_exit(&self, _: &Id, _: Context<'_, S>) {
        OPEN_RANGES.with_borrow_mut(Vec::pop);
    }
}

static SPEAKS: AtomicBool = AtomicBool::new(false);

/// Makes this the rank that shows progress, or one that shows only warnings.
pub fn speak(speaks: bool) {
    SPEAKS.store(speaks, Ordering::Relaxed);
}

/// Turns on the ranges, and sends events up to `level` to standard error.
pub fn start(level: Level) {
    let progress = tracing_subscriber::fmt::layer()
        .with_writer(|| progress::Log)
        .log_internal_errors(false)
        .without_time()
        .with_level(false)
        .with_target(false)
        .with_filter(filter_fn(move |metadata| {
            metadata.is_event()
                && *metadata.level() <= if SPEAKS.load(Ordering::Relaxed) { level } else { Level::WARN }
        }));
    tracing_subscriber::registry().with(Nvtx).with(progress).init();
}
