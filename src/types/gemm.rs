//! A GEMM's element types, layouts and kernels.

use super::{DeviceKind, named_enum};

named_enum! {
    /// The type of a GEMM's inputs. Sums are kept in fp32, or in fp64 for fp64.
    Dtype {
        Fp64 = "fp64",
        Fp32 = "fp32",
        Tf32 = "tf32",
        Fp16 = "fp16",
        Bf16 = "bf16",
        Fp8 = "fp8",
        // The gradients inside an fp8 layer. No flag or report names it, and a doc comment would change the schema.
        #[value(skip)]
        #[serde(skip)]
        E5m2 = "e5m2",
    }
}

impl Dtype {
    /// Bytes of one stored element. tf32 is stored as fp32; fp8 is E4M3.
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp64 => 8,
            Self::Fp32 | Self::Tf32 => 4,
            Self::Fp16 | Self::Bf16 => 2,
            Self::Fp8 | Self::E5m2 => 1,
        }
    }

    /// The type that a GEMM of this type is stored in.
    pub fn output(self) -> Self {
        if self.is_fp8() { Self::Bf16 } else { self }
    }

    /// Whether it is E4M3 or E5M2.
    pub(crate) fn is_fp8(self) -> bool {
        self.bytes() == 1
    }

    /// The type of all but the GEMMs' operands in a layer of this type. The CPU has no bf16.
    pub(crate) fn wide(self, device: DeviceKind) -> Self {
        if self.is_fp8() && device == DeviceKind::Cpu { Self::Fp32 } else { self.output() }
    }

    /// The type that a GEMM of this type is summed in.
    pub fn accumulator(self) -> Self {
        match self {
            Self::Fp64 => Self::Fp64,
            _ => Self::Fp32,
        }
    }

    /// The largest relative error of rounding to this type.
    pub fn roundoff(self) -> f64 {
        let significand_bits = match self {
            Self::Fp64 => 53,
            Self::Fp32 => 24,
            Self::Tf32 | Self::Fp16 => 11,
            Self::Bf16 => 8,
            Self::Fp8 => 4,
            Self::E5m2 => 3,
        };
        0.5_f64.powi(significand_bits)
    }
}

named_enum! {
    /// How the row-major operands of C[M,N] are stored.
    Layout {
        /// A[M,K] and B[N,K], as in a layer's forward GEMM
        Nt = "nt",
        /// A[M,K] and B[K,N], as in its dX
        Nn = "nn",
        /// A[K,M] and B[K,N], as in its dW
        Tn = "tn",
    }
}

impl Layout {
    /// Whether K runs along the rows of A, and of B.
    pub fn k_major(self) -> [bool; 2] {
        [self != Self::Tn, self == Self::Nt]
    }

    /// The `[rows, columns]` of A and of B, given M, N and K as sizes or as ranges.
    pub fn operands<T: Copy>(self, m: T, n: T, k: T) -> [[T; 2]; 2] {
        match self {
            Self::Nt => [[m, k], [n, k]],
            Self::Nn => [[m, k], [k, n]],
            Self::Tn => [[k, m], [k, n]],
        }
    }
}

named_enum! {
    /// A GEMM implementation.
    Kernel {
        /// One output per thread, straight from memory
        Naive = "naive",
        /// Tiles staged in shared memory, or in the CPU's cache
        Tiled = "tiled",
        /// A block of outputs in each thread's registers
        Register = "register",
        /// Tensor cores through wmma
        Wmma = "wmma",
        /// Tensor cores through mma.sync, fed by cp.async
        Mma = "mma",
        /// Hopper's warpgroup tensor cores, fed by TMA
        Wgmma = "wgmma",
        /// tpbench's fastest kernel for the device, type and shape
        Best = "best",
        /// The fastest of cuBLASLt's timed candidates
        Cublas = "cublas",
        /// The CPU's BLAS library, or the one that TPBENCH_BLAS names
        Blas = "blas",
    }
}
