//! What all benchmarks share: filling, timing, checking and collecting.
//!
//! A benchmark that runs on one device declares a [`Workload`]: its inputs, its launch, and what each output must
//! be. [`Session::time_and_check`] does the rest. It times the workloads in turn with [`measure`](measure::measure),
//! compares their outputs with references through [`check`], and reduces every rank's samples to one record with
//! [`Session::collect`]. A benchmark that communicates implements [`Measurable`](measure::Measurable) itself, and
//! calls those same three steps. The faults of `--inject` all come from one [`Injector`].

pub mod check;
mod collect;
mod groups;
mod inject;
mod live;
pub mod measure;
mod memory;
mod session;
mod single_device;
mod workload;

pub use collect::{Collected, Measured};
pub use groups::RankGroups;
pub use inject::Injector;
pub use live::Live;
pub use memory::require_room;
pub use session::{Devices, DryRun, Session, Settings};
pub use single_device::{Candidate, Compared, Conditions};
pub use workload::{BufferSet, Expected, Input, Operands, Output, Workload, check_outputs};
