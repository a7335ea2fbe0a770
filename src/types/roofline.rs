//! The vocabulary of the roofline.

use super::{Dtype, named_enum};

named_enum! {
    /// A kind of arithmetic, with a roof of its own.
    Precision {
        Fp64 = "fp64",
        Fp32 = "fp32",
        Fp16 = "fp16",
        TensorFp64 = "tensor_fp64",
        TensorTf32 = "tensor_tf32",
        TensorFp16 = "tensor_fp16",
        TensorBf16 = "tensor_bf16",
        TensorFp8 = "tensor_fp8",
        TensorFp6 = "tensor_fp6",
        TensorFp4 = "tensor_fp4",
        TensorInt8 = "tensor_int8",
        TensorInt4 = "tensor_int4",
        TensorInt1 = "tensor_int1",
        /// Of unknown or mixed type, or estimated from a count of instructions
        Tensor = "tensor",
    }
}

impl Precision {
    pub fn is_scalar(self) -> bool {
        self <= Self::Fp16
    }

    /// The fastest arithmetic for a type.
    pub fn fastest(dtype: Dtype) -> Self {
        match dtype {
            Dtype::Fp64 => Self::TensorFp64,
            Dtype::Fp32 => Self::Fp32,
            Dtype::Tf32 => Self::TensorTf32,
            Dtype::Fp16 => Self::TensorFp16,
            Dtype::Bf16 => Self::TensorBf16,
            Dtype::Fp8 | Dtype::E5m2 => Self::TensorFp8,
        }
    }
}

named_enum! {
    /// A level of memory, with a roof of its own.
    Level {
        Dram = "dram",
        L3 = "l3",
        L2 = "l2",
        L1 = "l1",
        Shared = "shared",
    }
}

named_enum! {
    /// The kind of roof that limits a kernel.
    Bound {
        Memory = "memory",
        Compute = "compute",
    }
}

named_enum! {
    /// What a kernel is on the roofline for.
    Role {
        /// It measures a roof
        Roof = "roof",
        /// A rung of the GEMM ladder
        Ladder = "ladder",
        /// A point of the sweep of arithmetic intensity
        Sweep = "sweep",
        /// STREAM, or a reference kernel
        Reference = "reference",
    }
}
