//! Roofs, and kernels' places under them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::types::{Bound, Level, Precision};

/// One ceiling, in FLOP or bytes per second.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Roof {
    pub rate: f64,
    /// What the device's attributes allow.
    pub derived_peak: Option<f64>,
    /// For arithmetic: the FLOP per DRAM byte from which it is the limit.
    pub ridge: Option<f64>,
}

impl From<f64> for Roof {
    fn from(rate: f64) -> Self {
        Self { rate, derived_peak: None, ridge: None }
    }
}

/// One device's ceilings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Roofs {
    pub compute: BTreeMap<Precision, Roof>,
    pub memory: BTreeMap<Level, Roof>,
}

impl Roofs {
    pub fn is_empty(&self) -> bool {
        self.compute.is_empty() && self.memory.is_empty()
    }

    /// A GPU's L1 and its shared memory are one array, so either's roof serves for L1.
    pub(crate) fn of_level(&self, level: Level) -> Option<&Roof> {
        self.memory.get(&level).or(self.memory.get(&Level::Shared).filter(|_| level == Level::L1))
    }

    /// Adds other roofs, which replace any of the same kind.
    pub fn extend(&mut self, other: Self) {
        self.compute.extend(other.compute);
        self.memory.extend(other.memory);
    }
}

/// The FLOP and bytes of one operation of a kernel, and its place under the roofs.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Work")]
pub struct Counts {
    pub flops: BTreeMap<Precision, f64>,
    pub bytes: BTreeMap<Level, f64>,
    /// The precision with the most FLOP. This and the fields below are derived from the counts and the roofs.
    pub precision: Option<Precision>,
    /// Its FLOP per byte, at each level that has traffic.
    pub intensity: BTreeMap<Level, f64>,
    pub bound: Option<Bound>,
    /// The level of memory that bounds it, if one does.
    pub level: Option<Level>,
    /// Its rate over that of the roof that bounds it.
    pub share_of_roof: Option<f64>,
}

impl Counts {
    /// The FLOP of all precisions, with or without those of the tensor cores.
    pub fn total(&self, with_tensor: bool) -> f64 {
        self.flops
            .iter()
            .filter(|(precision, _)| with_tensor || precision.is_scalar())
            .map(|(_, flops)| flops)
            .sum()
    }
}
