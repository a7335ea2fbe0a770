//! What a case asks of a GPU and its links. The verdict turns that into the longest time that healthy hardware takes.
//!
//! Each share of a peak is about two thirds of what an H200 reaches in large cases, so that slower samples of healthy
//! hardware pass and half the speed fails. Small and odd cases are charged for the work that they leave idle.

use crate::types::{AttentionKernel, AttentionShape, Dtype, Kernel, Layout, Regime, Shape};

/// The outputs that one wave of 128 x 128 tiles computes on 132 SMs.
const WAVE: f64 = 132.0 * 128.0 * 128.0;
/// Covers the launch of a kernel, and its first and last partial wave.
const LAUNCH_SECONDS: f64 = 20e-6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    /// The fastest arithmetic in a type, on tensor cores where there are any.
    Flops(Dtype),
    /// The GPU's own memory.
    Memory,
    /// PCIe or C2C, in one direction. It `is_shared` if the node's other GPUs copy at the same time.
    HostLink { is_shared: bool },
    /// The NVLinks to another GPU of the node, in one direction.
    PeerLink,
    /// A rank's part of its node's NICs, in one direction.
    Network,
    /// Time that does not depend on any rate.
    Seconds,
}

/// An `amount` of a resource, of whose peak a healthy machine reaches at least `share`.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub resource: Resource,
    pub amount: f64,
    pub share: f64,
}

impl Resource {
    pub fn at(self, share: f64, amount: f64) -> Need {
        Need { resource: self, amount, share }
    }
}

pub fn launches(count: usize) -> Need {
    Resource::Seconds.at(1.0, count as f64 * LAUNCH_SECONDS)
}

/// A kernel that only moves `bytes` through the GPU's memory.
pub fn streaming(bytes: f64) -> Vec<Need> {
    vec![Resource::Memory.at(0.7, bytes), launches(1)]
}

/// Under sustained load a GPU is at its power cap, and has a lower clock.
fn of_regime(regime: Regime) -> f64 {
    if regime == Regime::Sustained { 0.8 } else { 1.0 }
}

pub fn gemm(kernel: Kernel, dtype: Dtype, layout: Layout, shape: Shape, regime: Regime) -> Vec<Need> {
    let (unit, of_kernel) = match kernel {
        Kernel::Naive => (Dtype::Fp32, 0.005),
        Kernel::Tiled => (Dtype::Fp32, 0.03),
        Kernel::Register if dtype == Dtype::Fp32 => (dtype, 0.45),
        Kernel::Register => (Dtype::Fp32, 0.15),
        Kernel::Wmma => (dtype, 0.1),
        Kernel::Mma => (dtype, 0.25),
        Kernel::Wgmma | Kernel::Best | Kernel::Cublas | Kernel::Blas => (dtype, 0.5),
    };
    // Tensor cores read tf32 and fp8 only along K, so other layouts are transposed first.
    let of_type = match (unit, layout) {
        (Dtype::Tf32 | Dtype::Fp8, Layout::Nt) => 0.75,
        (Dtype::Tf32 | Dtype::Fp8, _) => 0.3,
        _ => 1.0,
    };
    // cuBLAS falls to a tenth of its rate where a row is not a multiple of 16 bytes.
    let is_aligned = [shape.m, shape.n, shape.k].iter().all(|side| side % (16 / dtype.bytes()) == 0);
    let of_sides = if is_aligned { 1.0 } else { 0.1 };
    let [m, n, k] = [shape.m, shape.n, shape.k].map(|side| (side as f64 / 128.0).ceil() * 128.0);
    let flops = 2.0 * (m * n / WAVE).ceil() * WAVE * k;
    let bytes = (m + n) * k * dtype.bytes() as f64 + m * n * dtype.output().bytes() as f64;
    let share = of_kernel * of_type * of_sides * of_regime(regime);
    vec![Resource::Flops(unit).at(share, flops), Resource::Memory.at(0.7 * of_sides, bytes), launches(1)]
}

/// Both passes.
pub fn attention(kernel: AttentionKernel, dtype: Dtype, shape: AttentionShape, regime: Regime) -> Vec<Need> {
    let has_tensor_kernel = dtype.bytes() <= 2 && [64, 128].contains(&shape.head_dim);
    let (unit, of_kernel) = match kernel {
        AttentionKernel::Wgmma | AttentionKernel::Best if has_tensor_kernel => (Dtype::Bf16, 0.5),
        AttentionKernel::Mma if has_tensor_kernel => (Dtype::Bf16, 0.2),
        _ => (Dtype::Fp32, 0.001),
    };
    // A short sequence spends more of its time on the mask's edge and on each block's start, and few rows leave SMs idle.
    let of_length = shape.seq_len as f64 / (shape.seq_len as f64 + 1536.0);
    let of_rows = (shape.tokens() as f64 * shape.heads as f64 / (4.0 * WAVE / 128.0)).min(1.0);
    let of_head = if shape.head_dim == 128 { 1.0 } else { 0.6 };
    let share = of_kernel * of_length * of_rows * of_head * of_regime(regime);
    vec![Resource::Flops(unit).at(share, shape.flops()), launches(4)]
}
