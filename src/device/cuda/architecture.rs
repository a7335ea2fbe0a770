//! What differs between GPUs: one row of facts per architecture, and the sizes that the driver reports.

use std::{
    collections::BTreeMap,
    fmt::{self, Display},
};

use crate::types::Dtype::{self, Bf16, Fp8, Fp16, Fp32, Fp64, Tf32};

/// A GPU's compute capability, as major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Capability(pub u32, pub u32);

/// What holds for all GPUs from one compute capability up to the next row's.
pub struct Architecture {
    since: Capability,
    pub has_fp8: bool,
    /// Programmatic dependent launch.
    pub has_pdl: bool,
    /// wgmma, which exists only in the "a" variant of Hopper's instruction set.
    pub has_wgmma: bool,
    /// The workspace that NVIDIA recommends for cuBLASLt.
    pub cublas_workspace_bytes: usize,
    /// The fastest dense FLOP per SM per clock. Empty where the rates differ from model to model.
    flops_per_clock: &'static [(Dtype, usize)],
}

const A100: Architecture = Architecture {
    since: Capability::OLDEST,
    has_fp8: false,
    has_pdl: false,
    has_wgmma: false,
    cublas_workspace_bytes: 4 << 20,
    flops_per_clock: &[(Fp64, 128), (Fp32, 128), (Tf32, 1024), (Fp16, 2048), (Bf16, 2048)],
};
const OTHER_AMPERE: Architecture = Architecture { since: Capability(8, 6), flops_per_clock: &[], ..A100 };
const ADA: Architecture = Architecture { since: Capability(8, 9), has_fp8: true, ..OTHER_AMPERE };
const HOPPER: Architecture = Architecture {
    since: Capability(9, 0),
    has_fp8: true,
    has_pdl: true,
    has_wgmma: true,
    cublas_workspace_bytes: 32 << 20,
    flops_per_clock: &[(Fp64, 256), (Fp32, 256), (Tf32, 2048), (Fp16, 4096), (Bf16, 4096), (Fp8, 8192)],
};
const BLACKWELL: Architecture =
    Architecture { since: Capability(10, 0), has_wgmma: false, flops_per_clock: &[], ..HOPPER };

/// Newest first.
const ARCHITECTURES: [&Architecture; 5] = [&BLACKWELL, &HOPPER, &ADA, &OTHER_AMPERE, &A100];

impl Capability {
    /// The oldest that tpbench runs on.
    pub const OLDEST: Self = Self(8, 0);

    pub fn architecture(self) -> &'static Architecture {
        const OLDER: Architecture = Architecture { since: Capability(0, 0), ..OTHER_AMPERE };
        ARCHITECTURES.into_iter().find(|architecture| architecture.since <= self).unwrap_or(&OLDER)
    }

    /// NVRTC's name for the instruction set.
    pub fn target(self) -> String {
        format!("sm_{}{}{}", self.0, self.1, if self.architecture().has_wgmma { "a" } else { "" })
    }
}

impl Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// What the kernels need to know of a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuSpec {
    pub capability: Capability,
    pub sms: usize,
    /// The most shared memory that a block can ask for.
    pub shared_bytes: usize,
    pub cache_bytes: usize,
}

impl GpuSpec {
    pub fn architecture(self) -> &'static Architecture {
        self.capability.architecture()
    }

    /// The peak FLOP/s in each type for which it is known.
    pub fn peaks(self, clock_hertz: f64) -> BTreeMap<Dtype, f64> {
        let peak = |&(dtype, flops): &(Dtype, usize)| (dtype, (flops * self.sms) as f64 * clock_hertz);
        self.architecture().flops_per_clock.iter().map(peak).collect()
    }
}

#[cfg(test)]
impl GpuSpec {
    pub const A100: Self =
        Self { capability: A100.since, sms: 108, shared_bytes: 166_912, cache_bytes: 40 << 20 };
    pub const H100: Self =
        Self { capability: HOPPER.since, sms: 132, shared_bytes: 232_448, cache_bytes: 50 << 20 };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_peaks_match_the_data_sheets() {
        let teraflops =
            |spec: GpuSpec, clock, dtype| spec.peaks(clock).get(&dtype).map(|peak| (peak / 1e12).round());
        assert_eq!(teraflops(GpuSpec::A100, 1.41e9, Bf16), Some(312.0));
        assert_eq!(teraflops(GpuSpec::A100, 1.41e9, Fp8), None);
        assert_eq!(teraflops(GpuSpec::H100, 1.83e9, Bf16), Some(989.0));
        assert_eq!(teraflops(GpuSpec::H100, 1.98e9, Fp64), Some(67.0));
    }

    #[test]
    fn other_gpus_get_neither_wgmma_nor_a_peak() {
        for (capability, target) in
            [(Capability(7, 0), "sm_70"), (Capability(8, 9), "sm_89"), (Capability(12, 0), "sm_120")]
        {
            assert_eq!(capability.target(), target);
            assert!(GpuSpec { capability, ..GpuSpec::H100 }.peaks(1e9).is_empty());
        }
        assert_eq!(GpuSpec::H100.capability.target(), "sm_90a");
    }
}
