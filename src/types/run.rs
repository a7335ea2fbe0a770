//! What any case runs on, in which state, at which default size, and in how large a job.

use std::str::FromStr;

use super::{named_enum, parse_count_up_to};

/// From this many threads per rank, the CPU's default sizes are the large ones.
const MANY_THREADS: usize = 16;

named_enum! {
    /// What computes.
    DeviceKind {
        Cpu = "cpu",
        Cuda = "cuda",
    }
}

named_enum! {
    /// What to run on.
    #[derive(Default)]
    DeviceChoice {
        /// CUDA, or the CPU on a machine with no NVIDIA driver
        #[default]
        Auto = "auto",
        Cuda = "cuda",
        Cpu = "cpu",
    }
}

named_enum! {
    /// The thermal and electrical state that a figure is taken in.
    Regime {
        /// Short samples with rests between them
        Burst = "burst",
        /// Long samples, after 3 s under load
        Sustained = "sustained",
    }
}

/// How large a default problem should be. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeClass {
    QuickCpu,
    SmallCpu,
    LargeCpu,
    QuickGpu,
    Gpu,
}

impl SizeClass {
    /// Whether a rank with this many threads gets the small CPU sizes.
    pub fn are_few(threads: usize) -> bool {
        threads < MANY_THREADS
    }

    pub fn new(device: DeviceKind, quick: bool, few_threads: bool) -> Self {
        match (device, quick, few_threads) {
            (DeviceKind::Cuda, true, _) => Self::QuickGpu,
            (DeviceKind::Cuda, false, _) => Self::Gpu,
            (DeviceKind::Cpu, true, _) => Self::QuickCpu,
            (DeviceKind::Cpu, false, true) => Self::SmallCpu,
            (DeviceKind::Cpu, false, false) => Self::LargeCpu,
        }
    }
}

/// More than any machine has.
const MOST_RANKS: usize = 1 << 16;

/// As on a node of GH200s.
const USUAL_RANKS_PER_NODE: usize = 4;

/// Ranks that fill one node after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobSize {
    pub ranks: usize,
    pub ranks_per_node: usize,
}

impl FromStr for JobSize {
    type Err = String;

    /// Reads `64` ranks, or `8x8` nodes by ranks on each.
    fn from_str(text: &str) -> Result<Self, String> {
        let count = |text| parse_count_up_to::<MOST_RANKS>(text).ok();
        let size = match text.split_once(['x', 'X']) {
            None => count(text).map(|ranks| Self { ranks, ranks_per_node: USUAL_RANKS_PER_NODE }),
            Some((nodes, each)) => (count(nodes).zip(count(each)))
                .map(|(nodes, ranks_per_node)| Self { ranks: nodes * ranks_per_node, ranks_per_node }),
        };
        size.filter(|size| size.ranks <= MOST_RANKS).ok_or_else(|| {
            format!("write from 1 to {MOST_RANKS} ranks, as 64, or as 8x8 for nodes and the ranks on each")
        })
    }
}
