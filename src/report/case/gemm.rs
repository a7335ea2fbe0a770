//! A case of `gemm`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::definition::{Amount, Cell, Definition, Figures, Headline, HeadlineKind, Judged, Scope, words};
use super::need::{self, Need};
use crate::{
    report::rank::DeviceInfo,
    types::{Dtype, Kernel, Layout, Regime, Shape},
};

/// One kernel on one GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct GemmCase {
    pub kernel: Kernel,
    pub dtype: Dtype,
    pub layout: Layout,
    #[serde(flatten)]
    pub shape: Shape,
    pub regime: Regime,
}

impl Definition for GemmCase {
    fn name(&self, _: Scope) -> Vec<String> {
        words![self.kernel, self.dtype, self.layout, self.shape, self.regime]
    }

    fn work(&self, _: Scope) -> Option<Amount> {
        Some(Amount::Flops(self.shape.flops()))
    }

    fn peak(&self, device: &DeviceInfo) -> Option<f64> {
        device.peak_flops_per_second.get(&self.dtype).copied()
    }

    fn needs(&self, _: Scope) -> Vec<Need> {
        need::gemm(self.kernel, self.dtype, self.layout, self.shape, self.regime)
    }

    fn topic(&self) -> String {
        format!("GEMM ({})", self.regime)
    }

    fn judged(&self, _: Scope) -> Judged {
        Judged::Ranks
    }

    fn headline(&self) -> Headline {
        let kind =
            if self.regime == Regime::Sustained { HeadlineKind::Sustained } else { HeadlineKind::Main };
        Headline { kind, customary: self.kernel == Kernel::Best }
    }

    fn columns(&self, figures: &Figures) -> Vec<Cell> {
        let kernel = match figures.resolved.kernel {
            Some(ran) if ran != self.kernel => format!("{} ({ran})", self.kernel),
            _ => self.kernel.to_string(),
        };
        vec![
            Cell::words("gemm", kernel),
            Cell::words("type", format!("{} {}", self.dtype, self.layout)),
            Cell::words("shape", self.shape),
            Cell::words("regime", self.regime),
            figures.time("time"),
            figures.rate("rate"),
            Cell::figure("/cuBLAS", figures.metrics.ratio_to_cublas_text()),
            Cell::figure("/BLAS", figures.metrics.ratio_to_blas_text()),
        ]
    }
}
