//! A case of `burn`.

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::definition::{Amount, Cell, Definition, Figures, Headline, Judged, Scope, words};
use super::need::{self, Need};
use crate::types::{
    Checking, DeviceKind, Dtype, Kernel, Layout, Load, Regime, Shape, StreamTest, format_bytes,
    units::percent,
};

/// One processor's load in a burn-in. The record's `device` says which processor.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct BurnCase {
    /// What the GPU does in a burn-in.
    pub gpu: Load,
    /// What the CPU does meanwhile.
    pub cpu: Load,
    pub dtype: Dtype,
    /// Present if the load is a GEMM.
    #[serde(flatten)]
    pub shape: Option<Shape>,
    /// Of each array, if the load is STREAM.
    pub bytes: Option<usize>,
    /// The GEMM's kernel, unless it is `best`.
    pub kernel: Option<Kernel>,
    /// The sets of inputs that the samples rotate through, unless there is one.
    pub seeds: Option<usize>,
    /// Which GEMMs are checked, unless all are.
    pub check: Option<Checking>,
    /// The rest before each sample, if there is one.
    pub idle_milliseconds: Option<u64>,
}

impl BurnCase {
    /// A word for each setting that is not the default.
    fn settings(&self) -> Vec<String> {
        let seeds = self.seeds.map(|seeds| format!("seeds{seeds}"));
        let check = self.check.map(|check| format!("check-{check}"));
        words![; self.kernel, seeds, check, self.idle_milliseconds.map(|idle| format!("idle{idle}ms"))]
    }

    fn load_on(&self, device: DeviceKind) -> Load {
        if device == DeviceKind::Cuda { self.gpu } else { self.cpu }
    }
}

impl Definition for BurnCase {
    fn name(&self, scope: Scope) -> Vec<String> {
        let other = if scope.device == DeviceKind::Cuda { self.cpu } else { self.gpu };
        let size = self.bytes.or(self.shape.map(|shape| shape.m)).unwrap_or_default();
        [words![self.load_on(scope.device), self.dtype, size, format!("beside-{other}")], self.settings()]
            .concat()
    }

    fn summary(&self, scope: Scope) -> Vec<String> {
        [
            words![self.load_on(scope.device), self.dtype; self.shape, self.bytes.map(format_bytes)],
            self.settings(),
        ]
        .concat()
    }

    fn work(&self, _: Scope) -> Option<Amount> {
        let triad = |bytes: usize| Amount::Bytes(StreamTest::Triad.arrays_moved() as f64 * bytes as f64);
        self.shape.map(|shape| Amount::Flops(shape.flops())).or(self.bytes.map(triad))
    }

    fn needs(&self, scope: Scope) -> Vec<Need> {
        let kernel = self.kernel.unwrap_or(Kernel::Best);
        let needs = match self.shape {
            Some(shape) => need::gemm(kernel, self.dtype, Layout::Nt, shape, Regime::Sustained),
            None => need::streaming(self.work(scope).map_or(0.0, Amount::value)),
        };
        // A GH200's CPU takes its power from the GPU's budget.
        let left = if self.cpu == Load::None { 1.0 } else { 0.7 };
        needs.into_iter().map(|need| Need { share: left * need.share, ..need }).collect()
    }

    fn topic(&self) -> String {
        "the burn-in".to_owned()
    }

    fn judged(&self, _: Scope) -> Judged {
        Judged::Ranks
    }

    fn headline(&self) -> Headline {
        Headline::main(false)
    }

    fn columns(&self, figures: &Figures) -> Vec<Cell> {
        let moments = || figures.burn.iter().flat_map(|burn| &burn.series);
        let typical = figures.metrics.flops_per_second.or(figures.metrics.bytes_per_second);
        let lowest = moments().map(|moment| moment.rate).reduce(f64::min);
        let hottest = moments().filter_map(|moment| moment.telemetry.celsius).reduce(f64::max);
        let throttled = moments().flat_map(|moment| &moment.telemetry.throttle).sorted().dedup().join(", ");
        vec![
            Cell::words("burn", format!("{} {}", figures.scope.device, self.load_on(figures.scope.device))),
            Cell::words("type", self.dtype),
            Cell::words("with", self.settings().join(" ")),
            figures.rate("rate"),
            Cell::figure("at worst", lowest.zip(typical).map(|(lowest, typical)| percent(lowest / typical))),
            Cell::figure("hottest", hottest.map(|celsius| format!("{celsius} C"))),
            Cell::words("throttled", throttled),
        ]
    }
}
