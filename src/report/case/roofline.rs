//! A case of `roofline`.

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::definition::{Amount, Cell, Definition, Figures, Headline, Judged, Scope, words};
use super::need::{self, Need};
use crate::types::{Dtype, Kernel, Layout, Level, Regime, Role, Shape, format_bytes};

/// A kernel on the roofline. Its FLOP and bytes are in the record's `roofline`, by precision and memory level.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum RooflineCase {
    Probe(ProbeCase),
    Launch(LaunchCase),
}

/// A kernel that tpbench ran.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ProbeCase {
    pub role: Role,
    /// The memory level whose roof a kernel measures.
    pub level: Option<Level>,
    pub kernel: String,
    pub dtype: Dtype,
    /// Present if the kernel is a GEMM.
    #[serde(flatten)]
    pub shape: Option<Shape>,
    /// Of each array, if the kernel works on arrays.
    pub bytes: Option<usize>,
    /// The batch size of a convolution.
    pub images: Option<usize>,
}

/// A launch in a profile from Nsight Compute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LaunchCase {
    /// Nsight Compute's ID.
    pub launch: u64,
    pub kernel: String,
    /// The profile's file name, and the process if it holds several. A report keeps it only in the case's name.
    #[serde(skip)]
    pub(crate) profile: String,
}

impl ProbeCase {
    /// The size in its name.
    pub(super) fn size(&self) -> Option<usize> {
        self.shape.map(|shape| shape.m).or(self.bytes).or(self.images)
    }
}

impl RooflineCase {
    pub fn kernel(&self) -> &str {
        let (Self::Probe(ProbeCase { kernel, .. }) | Self::Launch(LaunchCase { kernel, .. })) = self;
        kernel
    }

    /// The case, if tpbench ran it.
    pub fn probe(&self) -> Option<&ProbeCase> {
        if let Self::Probe(probe) = self { Some(probe) } else { None }
    }
}

impl Definition for RooflineCase {
    fn name(&self, _: Scope) -> Vec<String> {
        match self {
            Self::Probe(probe) => words![probe.role, probe.kernel, probe.dtype; probe.size()],
            Self::Launch(launch) => words!["ncu", launch.profile, launch.launch],
        }
    }

    fn summary(&self, _: Scope) -> Vec<String> {
        match self {
            Self::Probe(probe) => {
                words![probe.kernel, probe.dtype; probe.shape, probe.bytes.map(format_bytes)]
            }
            Self::Launch(launch) => words![launch.kernel],
        }
    }

    /// Only a GEMM's follows from its parameters.
    fn work(&self, _: Scope) -> Option<Amount> {
        Some(Amount::Flops(self.probe()?.shape?.flops()))
    }

    fn needs(&self, _: Scope) -> Vec<Need> {
        let Some(probe) = self.probe() else { return Vec::new() };
        match Kernel::from_str(&probe.kernel, false).ok().zip(probe.shape) {
            Some((kernel, shape)) => need::gemm(kernel, probe.dtype, Layout::Nt, shape, Regime::Burst),
            None => Vec::new(),
        }
    }

    fn topic(&self) -> String {
        "the roofline's kernels".to_owned()
    }

    fn judged(&self, _: Scope) -> Judged {
        Judged::Ranks
    }

    fn headline(&self) -> Headline {
        Headline::main(false)
    }

    /// A profile can hold many thousands of launches, so the roofline's own table sums them by kernel instead.
    fn columns(&self, _: &Figures) -> Vec<Cell> {
        Vec::new()
    }
}
