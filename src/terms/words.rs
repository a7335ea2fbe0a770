//! Enumerations with one spelling for the command line, the report and case names.

macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(
            Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord,
            serde::Serialize, serde::Deserialize, schemars::JsonSchema, clap::ValueEnum, strum::Display,
        )]
        pub enum $name {
            $(
                $(#[$doc])*
                #[serde(rename = $word)]
                #[value(name = $word)]
                #[strum(serialize = $word)]
                $variant,
            )+
        }
    };
}
pub(crate) use words;

words! {
    /// What computes.
    DeviceKind {
        Cpu = "cpu",
        Cuda = "cuda",
    }
}

words! {
    /// The type of a product's inputs. Sums are kept in fp32, or in fp64 for fp64.
    Dtype {
        Fp64 = "fp64",
        Fp32 = "fp32",
        Tf32 = "tf32",
        Fp16 = "fp16",
        Bf16 = "bf16",
        Fp8 = "fp8",
    }
}

impl Dtype {
    /// Bytes of one stored element. tf32 is stored as fp32; fp8 is E4M3.
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp64 => 8,
            Self::Fp32 | Self::Tf32 => 4,
            Self::Fp16 | Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }

    /// The type that a product of this type is stored in.
    pub fn output(self) -> Self {
        match self {
            Self::Fp8 => Self::Bf16,
            other => other,
        }
    }

    /// The type that a product of this type is summed in.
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
        };
        0.5_f64.powi(significand_bits)
    }
}

words! {
    /// How the row-major operands of C[M,N] are stored.
    Layout {
        /// A[M,K] and B[N,K], as in a layer's forward product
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

    /// The `[rows, columns]` of A and of B, in terms of whatever stands for M, N and K.
    pub fn operands<T: Copy>(self, m: T, n: T, k: T) -> [[T; 2]; 2] {
        match self {
            Self::Nt => [[m, k], [n, k]],
            Self::Nn => [[m, k], [k, n]],
            Self::Tn => [[k, m], [k, n]],
        }
    }
}

words! {
    /// A GEMM implementation.
    Kernel {
        /// One output a thread, straight from memory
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
    }
}

words! {
    /// The thermal and electrical state that a figure is taken in.
    Regime {
        /// Short samples with rests between them
        Burst = "burst",
        /// Long samples, after 3 s under load
        Sustained = "sustained",
    }
}

words! {
    /// A STREAM-style kernel.
    StreamTest {
        /// c = a
        Copy = "copy",
        /// c = s a
        Scale = "scale",
        /// c = a + b
        Add = "add",
        /// c = a + s b
        Triad = "triad",
        /// The sum of a b
        Dot = "dot",
    }
}

words! {
    /// A tensor-parallel layer.
    LayerKind {
        /// A linear layer whose output features are sharded
        Column = "column",
        /// A linear layer whose input features are sharded
        Row = "row",
        /// A column layer, an activation and a row layer
        Mlp = "mlp",
    }
}

words! {
    /// A half of a training step.
    Phase {
        Forward = "forward",
        Backward = "backward",
    }
}

words! {
    /// What stays fixed as ranks are added.
    ScalingMode {
        /// The whole layer
        Strong = "strong",
        /// Each rank's shard
        Weak = "weak",
    }
}

words! {
    /// The function between an MLP's two linear layers.
    Activation {
        Swiglu = "swiglu",
        /// In its tanh form
        Gelu = "gelu",
    }
}

impl Activation {
    /// The values that it takes for each one that it gives. They are neighbours in a row.
    pub fn fold(self) -> usize {
        if self == Self::Swiglu { 2 } else { 1 }
    }
}

words! {
    /// How a layer's communication is hidden behind its products.
    Overlap {
        /// One operation after another
        None = "none",
        /// The backward pass's collectives run beside products that do not need them
        Backward = "backward",
        /// The other collectives too, pipelined with their products in --chunks
        Chunked = "chunked",
        /// Copy engines move the shards while one unsplit product runs; inside a node, on GPUs
        Fused = "fused",
        /// Tries the others, and measures the fastest
        Best = "best",
    }
}

words! {
    /// A benchmark, named as its command.
    BenchmarkName {
        Gemm = "gemm",
        Stream = "stream",
        Copy = "copy",
        P2p = "p2p",
        Collective = "collective",
        Tp = "tp",
        Scale = "scale",
        /// It is not in the suite
        #[value(skip)]
        Burn = "burn",
        /// Nor is this
        #[value(skip)]
        Roofline = "roofline",
    }
}
