//! The vocabulary of `stream`, `copy`, `memtest` and `burn`.

use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::{DeviceKind, named_enum};

/// The kind of memory that arrays are in.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    SerializeDisplay,
    DeserializeFromStr,
    schemars::JsonSchema,
    strum::Display,
)]
#[strum(serialize_all = "kebab-case")]
#[schemars(with = "String")]
pub enum Memory {
    /// The GPU's own.
    Device,
    Pinned,
    /// Ordinary pages, first touched by the CPU.
    System,
    /// Ordinary pages, first touched by the GPU.
    SystemGpu,
    Managed,
    /// Ordinary pages, bound to a NUMA node.
    #[strum(to_string = "numa:{0}")]
    Numa(u16),
}

impl Memory {
    /// Every kind but `Numa`, which needs a node.
    pub const KINDS: [Self; 5] = [Self::Device, Self::Pinned, Self::System, Self::SystemGpu, Self::Managed];
}

impl FromStr for Memory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numa = text.strip_prefix("numa:").and_then(|node| node.parse().ok()).map(Self::Numa);
        numa.or_else(|| Self::KINDS.into_iter().find(|kind| kind.to_string() == text)).ok_or_else(|| {
            format!("'{text}' is not a memory: write device, pinned, system, system-gpu, managed or numa:N")
        })
    }
}

named_enum! {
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

impl StreamTest {
    /// The arrays that the kernel reads or writes. As in STREAM, reads for ownership are not counted.
    pub fn arrays_moved(self) -> usize {
        match self {
            Self::Copy | Self::Scale | Self::Dot => 2,
            Self::Add | Self::Triad => 3,
        }
    }
}

named_enum! {
    /// What a copy goes between.
    CopyTest {
        /// From pinned host memory to the GPU
        HostToDevice = "h2d",
        DeviceToHost = "d2h",
        /// Both at once. The rate is their sum
        BothWays = "both",
        /// Into another GPU of the node, over CUDA IPC
        DeviceToDevice = "d2d",
        /// Inside the device's own memory
        Local = "local",
    }
}

impl CopyTest {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::HostToDevice => "host-to-GPU",
            Self::DeviceToHost => "GPU-to-host",
            Self::BothWays => "two-way",
            Self::DeviceToDevice => "GPU-to-GPU",
            Self::Local => "local",
        }
    }
}

named_enum! {
    /// What moves the bytes of a copy.
    Engine {
        /// A copy engine; on the CPU, memcpy
        CopyEngine = "ce",
        Kernel = "kernel",
    }
}

impl Engine {
    pub(crate) fn in_words(self, device: DeviceKind) -> &'static str {
        match (self, device) {
            (Self::CopyEngine, DeviceKind::Cuda) => "copy engine",
            (Self::CopyEngine, DeviceKind::Cpu) => "memcpy",
            (Self::Kernel, _) => "kernel",
        }
    }
}

named_enum! {
    /// How many of a node's ranks work at once.
    #[schemars(rename = "Company")]
    Concurrency {
        /// One at a time
        Alone = "alone",
        Together = "together",
    }
}

named_enum! {
    /// What a processor does during a burn-in.
    Load {
        Gemm = "gemm",
        /// STREAM-style triad
        Stream = "stream",
        None = "none",
    }
}

named_enum! {
    /// Which GEMMs of a burn-in are checked.
    Checking {
        Every = "every",
        /// The last of each sample
        Last = "last",
    }
}

named_enum! {
    /// What a memory test writes.
    Pattern {
        /// Each word's own address, which finds two addresses that reach one cell
        Address = "address",
        /// Moving inversions, which find stuck bits and writes that disturb other cells
        Inversions = "inversions",
        /// Seeded random words
        Random = "random",
    }
}

impl Pattern {
    /// The passes that verify each word and write its complement. They lie between one that writes and one that verifies.
    pub fn inversions(self) -> usize {
        if self == Self::Inversions { 2 } else { 1 }
    }
}

named_enum! {
    /// What an energy counter covers.
    Meter {
        /// A GPU
        Nvml = "nvml",
        RaplPackage = "rapl_package",
        RaplDram = "rapl_dram",
        /// A whole node, from Cray's pm_counters
        CrayNode = "cray_node",
        CrayCpu = "cray_cpu",
        CrayMemory = "cray_memory",
        CrayAccelerator = "cray_accelerator",
    }
}
