//! The vocabulary of `p2p` and `collective`.

use super::named_enum;

named_enum! {
    /// An OSU-style exchange between two ranks.
    PairTest {
        /// A window of messages one way, then an acknowledgement
        Bandwidth = "bw",
        /// A window of messages each way at once. The rate is their sum
        BothWays = "bibw",
        /// Half of a round trip
        Latency = "latency",
        /// As bw, from each rank of the job's first half to one of its second half, all at once
        MessageRate = "mbw-mr",
    }
}

impl PairTest {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::Bandwidth => "bandwidth",
            Self::BothWays => "two-way bandwidth",
            Self::Latency => "latency",
            Self::MessageRate => "message rate",
        }
    }

    /// The directions in which a window of messages goes. Latency has no window.
    pub fn directions(self) -> Option<usize> {
        match self {
            Self::Bandwidth | Self::MessageRate => Some(1),
            Self::BothWays => Some(2),
            Self::Latency => None,
        }
    }

    /// Whether only the first rank sends.
    pub fn is_one_way(self) -> bool {
        self.directions() == Some(1)
    }
}

named_enum! {
    /// The kind of link between two ranks.
    Link {
        IntraNode = "intra-node",
        InterNode = "inter-node",
    }
}

named_enum! {
    /// How the ranks of a node are connected.
    Topology {
        /// Each pair has links of its own, as on boards of four A100s or GH200s
        Mesh = "mesh",
        /// Any peer can take all of a rank's bandwidth, as with NVSwitch
        Switch = "switch",
    }
}

named_enum! {
    /// What moves data between ranks.
    Transport {
        Mpi = "mpi",
        Nccl = "nccl",
        /// Copy engines, into the peers' memory
        #[value(skip)]
        Ipc = "ipc",
        /// Copy engines, to and from pinned host memory that stands for the peers
        #[value(skip)]
        Pinned = "pinned",
    }
}

named_enum! {
    /// An operation that all ranks of a group take part in. A matrix's rows are one block per rank.
    Collective {
        /// Every rank gets the sum over the ranks
        AllReduce = "all-reduce",
        /// Each rank's block goes to every rank
        AllGather = "all-gather",
        /// Each rank gets its block of the sum over the ranks
        ReduceScatter = "reduce-scatter",
        /// Each rank gets its block of every rank's buffer
        AllToAll = "all-to-all",
        /// The first rank's buffer goes to every rank
        Broadcast = "broadcast",
        /// The first rank gets the sum over the ranks
        Reduce = "reduce",
        /// Each rank's buffer goes to the next rank, in a ring
        SendRecv = "send-recv",
    }
}

impl Collective {
    /// Whether its whole buffer is one block per rank.
    pub fn has_blocks(self) -> bool {
        matches!(self, Self::AllGather | Self::ReduceScatter | Self::AllToAll)
    }

    pub fn sums(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    /// Whether `library` defines its result when the input and the output are one buffer.
    pub(crate) fn works_in_place(self, library: Transport) -> bool {
        !matches!(self, Self::AllToAll | Self::SendRecv) || library != Transport::Nccl
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it. One rank has no bus.
    pub fn bus_factor(self, ranks: usize) -> Option<f64> {
        let others = (ranks as f64 - 1.0) / ranks as f64;
        (ranks > 1).then_some(match self {
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => others,
            Self::Broadcast | Self::Reduce | Self::SendRecv => 1.0,
        })
    }

    /// The whole buffer over the size that OSU quotes, which is one block's in all-gather and all-to-all.
    pub fn osu_blocks(self, ranks: usize) -> usize {
        if matches!(self, Self::AllGather | Self::AllToAll) { ranks } else { 1 }
    }
}

named_enum! {
    /// Where the buffers of a pair's first and second rank are.
    Buffers {
        /// Both in host memory
        HostHost = "hh",
        /// Both on their GPUs
        DeviceDevice = "dd",
        /// The first rank's in host memory, and the second's on its GPU
        HostDevice = "hd",
        /// The first rank's on its GPU, and the second's in host memory
        DeviceHost = "dh",
    }
}

impl Buffers {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::HostHost => "host-to-host",
            Self::DeviceDevice => "GPU-to-GPU",
            Self::HostDevice => "host-to-GPU",
            Self::DeviceHost => "GPU-to-host",
        }
    }

    /// Whether the first rank's are on its GPU, and whether the second's are.
    pub fn on_gpu(self) -> [bool; 2] {
        [Self::DeviceHost, Self::HostDevice].map(|mixed| self == mixed || self == Self::DeviceDevice)
    }
}

named_enum! {
    /// Which pairs of ranks are measured.
    Pairing {
        /// One pair inside a node, and one across nodes
        One = "one",
        /// Every pair inside a node of up to 16 ranks, and two partners on other nodes for each rank
        Near = "near",
        /// Every pair of up to 256 ranks, and beyond that a sample of 32768 of each kind of link
        All = "all",
    }
}

named_enum! {
    /// A tool whose way of timing and of quoting sizes a case follows.
    Method {
        Osu = "osu",
        NcclTests = "nccl-tests",
    }
}
