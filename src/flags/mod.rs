//! Groups of flags that several commands share. A command flattens a group only if it uses every flag in it.
//!
//! `output` says where a report goes, `judging` what a machine is judged by, and `measuring` how a job starts and
//! samples. `layer` describes a layer in `tp`, `scale` and `predict`, and `block` has what only a block takes.
//! `series` makes scaling series of it.
//!
//! `-h` describes the flags that have no `help_heading`, and only names the others.

mod block;
mod judging;
mod layer;
mod measuring;
mod output;
mod series;

use clap::{Args, Command, Id};

pub use self::{
    judging::{FleetJudging, HostJudging, Strictness},
    layer::LayerOptions,
    measuring::{Binding, DEFAULT_SEED, Drill, LAUNCH, Launch, Measuring, Mpi, Placing, Sampling},
    output::{Output, Tags, also_prints},
    series::SeriesOptions,
};

/// A heading of the help's first page. A command gives its own as its `display_order`.
#[derive(Clone, Copy, strum::Display, strum::EnumIter)]
pub enum Purpose {
    #[strum(to_string = "Find the bad node")]
    Verdict,
    #[strum(to_string = "Choose a parallel layout")]
    Layout,
    #[strum(to_string = "Measure one thing")]
    Study,
    #[strum(to_string = "Set up")]
    SetUp,
}

/// The flags in a group, other than `kept`.
pub fn flags_but<Group: Args>(kept: &[Vec<Id>]) -> Vec<Id> {
    let kept = kept.concat();
    flags_of::<Group>().into_iter().filter(|flag| !kept.contains(flag)).collect()
}

/// The flags in a group, for a flag that conflicts with them.
pub fn flags_of<Group: Args>() -> Vec<Id> {
    Group::augment_args(Command::new("")).get_arguments().map(|flag| flag.get_id().clone()).collect()
}
