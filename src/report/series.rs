//! Scaling series, with what each width means for a model.

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Label, Pop,
    case::{LayerCase, schema::Params},
};
use crate::types::{DeviceKind, ScalingMode, named_enum};

/// One layer on groups of several sizes.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Series {
    pub mode: ScalingMode,
    pub device: DeviceKind,
    /// The layer. In a weak series, `ffn` is one rank's shard, or with `tp` the `tokens` are one replica's.
    #[serde(rename = "params")]
    #[schemars(with = "Params")]
    pub layer: LayerCase,
    /// The width that speed-up and efficiency refer to: the narrowest that passed.
    pub base_rank_count: usize,
    pub points: Vec<Point>,
    /// The width with the most speed-up among those with an efficiency of a half or more.
    pub pays_up_to: Option<usize>,
    /// Only in a saved report that has it. `tpbench plan` recommends layouts.
    pub advice: Option<Advice>,
}

/// How to divide one replica of a model so that it fits, at a width that pays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Advice {
    pub width: usize,
    pub pipeline_stages: usize,
}

impl Series {
    /// Whether its points had different cores per rank, and so differ in more than their width.
    pub fn has_unequal_cores(&self) -> bool {
        !self.points.iter().filter_map(|point| point.cores_per_rank).all_equal()
    }
}

/// One width of a scaling series.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    pub rank_count: usize,
    /// In a series with `tp`, the data-parallel replicas that these ranks form.
    pub replicas: Option<usize>,
    /// On a CPU, the cores that a rank computed on.
    pub cores_per_rank: Option<usize>,
    /// The result that this point comes from.
    pub case: String,
    /// One step, forward and backward.
    pub seconds: f64,
    /// The ends of a predicted step's range.
    pub low_seconds: Option<f64>,
    pub high_seconds: Option<f64>,
    /// Work per second, over the base's.
    pub speedup: f64,
    /// Speed-up over the growth in ranks.
    pub efficiency: f64,
    pub communication_to_compute: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub exposed_communication_seconds: Option<f64>,
    /// These three are as in the result's `metrics`.
    pub exposed_tensor_parallel_seconds: Option<f64>,
    pub exposed_data_parallel_seconds: Option<f64>,
    pub gradient_bus_bytes_per_second: Option<f64>,
    pub pop: Option<Pop>,
    pub limit: Option<Limit>,
    /// In a strong series of a named model, without `tp`.
    pub fit: Option<Fit>,
    pub labels: Vec<Label>,
}

impl Point {
    /// Whether its model, if it has one, can be divided at this width.
    pub fn is_usable(&self) -> bool {
        self.fit.is_none_or(|fit| fit.heads != Heads::Uneven)
    }
}

named_enum! {
    /// What keeps a step from being shorter.
    Limit {
        /// The GEMMs and attention themselves: no loss reaches a tenth of the step
        Compute = "compute",
        Communication = "communication",
        /// The all-reduces of the replicas' gradients
        DataParallel = "data_parallel",
        /// The GEMMs lose speed as their shards shrink
        SmallGemms = "small_products",
        /// Norms, residuals and thin GEMMs, which run at the speed of memory
        Memory = "memory",
        /// The kernels are too short to keep the device busy
        LaunchOverhead = "launch_overhead",
        /// Some ranks compute for longer than others
        Imbalance = "imbalance",
        /// Ranks took turns on a core or a GPU
        Sharing = "sharing",
    }
}

named_enum! {
    /// How a model's attention heads go into a width.
    Heads {
        Divide = "divide",
        /// The query heads divide, and several ranks hold each key and value head
        Replicated = "replicated",
        Uneven = "uneven",
    }
}

/// A whole model divided among the ranks of one width.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fit {
    /// A rank's weights, gradients and optimiser state, without activations.
    pub state_bytes: f64,
    /// The least that a rank needs in all: its state, a margin, and one sequence's activations with full recomputation.
    pub memory_bytes: Option<f64>,
    /// Whether all of that fits the smallest device's memory, where that is known.
    pub fits: Option<bool>,
    pub heads: Heads,
}
