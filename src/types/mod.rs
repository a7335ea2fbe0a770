//! The plain types that flags, devices and reports share.
//!
//! Most are enums made with `named_enum!`, which gives each variant one spelling for the command line, the JSON
//! report and case names. `parse` parses what users type, and `units` formats numbers for them. Nothing here depends
//! on another module of tpbench.

mod attention;
mod block;
mod fault;
mod gemm;
mod group_sizes;
mod host_list;
mod id_set;
mod kernel_name;
mod layer;
mod links;
mod memory;
mod model;
mod named_enum;
mod parse;
mod printable;
mod roofline;
mod run;
mod shape;
pub(crate) mod units;

pub use attention::{AttentionKernel, AttentionShape};
pub use block::Block;
pub(crate) use block::HeadColumns;
pub(crate) use fault::{Fault, FaultInjection};
pub use gemm::*;
pub(crate) use group_sizes::Grouping;
pub use group_sizes::group_sizes;
pub(crate) use host_list::HostList;
pub use id_set::IdSet;
pub(crate) use kernel_name::kernel_name;
pub use layer::*;
pub use links::*;
pub use memory::*;
pub use model::{Model, ModelConfig, ModelName, Norm, Positions};
pub(crate) use named_enum::named_enum;
pub(crate) use parse::{
    MOST_COMBINATIONS, SLOWEST_BARE_RATE, Sizes, format_bytes, or_default, or_sizes, parse_count,
    parse_count_up_to, parse_flop_rate, parse_latency, parse_memory, parse_percent, parse_rate,
    parse_seconds, parse_tag, rate_in, split_unit,
};
pub(crate) use printable::{one_line, printable};
pub use roofline::*;
pub(crate) use run::{DeviceChoice, JobSize, SizeClass};
pub use run::{DeviceKind, Regime};
pub use shape::{Cluster, Shape};
