//! The ladder: tpbench's own GEMM kernels, slowest first.

use crate::types::{
    DeviceKind,
    Dtype::{self, Bf16, Fp8, Fp16, Fp32, Fp64, Tf32},
    Kernel,
};

/// One kernel of a ladder.
pub struct Rung {
    pub kernel: Kernel,
    /// The types that its arithmetic is made for, the customary one first. `naive` and `tiled` also take the others.
    pub dtypes: &'static [Dtype],
}

const GPU: [Rung; 6] = [
    Rung { kernel: Kernel::Naive, dtypes: &[Fp32, Fp64] },
    Rung { kernel: Kernel::Tiled, dtypes: &[Fp32, Fp64] },
    Rung { kernel: Kernel::Register, dtypes: &[Fp32, Fp64] },
    Rung { kernel: Kernel::Wmma, dtypes: &[Bf16, Fp16] },
    Rung { kernel: Kernel::Mma, dtypes: &[Bf16, Fp16, Tf32, Fp64] },
    Rung { kernel: Kernel::Wgmma, dtypes: &[Bf16, Fp16, Tf32, Fp8] },
];

const CPU: [Rung; 3] = [
    Rung { kernel: Kernel::Naive, dtypes: &[Fp32, Fp64] },
    Rung { kernel: Kernel::Tiled, dtypes: &[Fp32, Fp64] },
    Rung { kernel: Kernel::Best, dtypes: &[Fp32, Fp64] },
];

pub fn of(device: DeviceKind) -> &'static [Rung] {
    match device {
        DeviceKind::Cuda => &GPU,
        DeviceKind::Cpu => &CPU,
    }
}

/// The GPU's rungs that are made for a type.
pub fn rungs(dtype: Dtype) -> Vec<Kernel> {
    GPU.iter().filter(|rung| rung.dtypes.contains(&dtype)).map(|rung| rung.kernel).collect()
}
