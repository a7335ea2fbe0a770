//! One kernel on the roofline: its workload and its analytic counts.

use anyhow::Result;

use super::{convolution::Convolution, fma_chain::FmaChain};
use crate::{
    bench::{
        Experiment,
        gemm::GemmProblem,
        harness::{Candidate, Conditions, Session, Workload},
        stream::{Buffers, Stores},
    },
    device::Matrix,
    report::{
        Case, Counts, Record, Resolved,
        case::{ProbeCase, RooflineCase, Scope},
    },
    types::{
        Cluster, Concurrency, DeviceKind, Dtype, Kernel, Level, Precision, Regime, Role, Shape, StreamTest,
    },
};

#[derive(Clone, Copy)]
pub enum Kind {
    FmaChain {
        chain: FmaChain,
        /// The cache that every step reads from.
        level: Option<Level>,
    },
    Stream {
        test: StreamTest,
        bytes: usize,
    },
    Gemm {
        kernel: Kernel,
        side: usize,
    },
    Convolution(Convolution),
}

pub struct Probe {
    pub device: DeviceKind,
    pub role: Role,
    pub name: String,
    pub dtype: Dtype,
    pub kind: Kind,
}

impl Probe {
    /// The memory level whose roof it measures.
    fn level(&self) -> Option<Level> {
        match self.kind {
            Kind::FmaChain { .. } if self.role == Role::Sweep => Some(Level::Dram),
            Kind::FmaChain { level, .. } => level,
            Kind::Stream { .. } => Some(Level::Dram),
            Kind::Gemm { .. } | Kind::Convolution(_) => None,
        }
    }

    fn record(&self) -> Record {
        let mut case = ProbeCase {
            role: self.role,
            level: self.level(),
            kernel: self.name.clone(),
            dtype: self.dtype,
            shape: None,
            bytes: None,
            images: None,
        };
        match self.kind {
            Kind::Gemm { side, .. } => case.shape = Some(Shape::square(side)),
            Kind::FmaChain { chain: FmaChain { bytes, .. }, .. } | Kind::Stream { bytes, .. } => {
                case.bytes = Some(bytes)
            }
            Kind::Convolution(convolution) => case.images = Some(convolution.images),
        }
        Record::planned(Case::Roofline(RooflineCase::Probe(case)), Scope::on(self.device))
    }

    fn precision(&self, resolved: &Resolved) -> Precision {
        let is_cublas = matches!(self.kind, Kind::Gemm { kernel: Kernel::Cublas, .. });
        if is_cublas || matches!(resolved.kernel, Some(Kernel::Wmma | Kernel::Mma | Kernel::Wgmma)) {
            Precision::fastest(self.dtype)
        } else if self.dtype == Dtype::Fp64 {
            Precision::Fp64
        } else {
            Precision::Fp32
        }
    }

    /// DRAM's bytes are the least that the work needs: each operand once. L2's follow from a GEMM's tile.
    pub(super) fn counts(&self, resolved: &Resolved) -> Counts {
        let element = self.dtype.bytes() as f64;
        let mut counts = Counts::default();
        let flops = match self.kind {
            Kind::FmaChain { chain: FmaChain { bytes, steps, .. }, level } => {
                // The CPU's steps also read and write c.
                let per_step = bytes as f64 * if self.device == DeviceKind::Cuda { 1.0 } else { 3.0 };
                counts.bytes.insert(Level::Dram, 3.0 * bytes as f64);
                counts.bytes.extend(level.map(|level| (level, steps as f64 * per_step)));
                2.0 * (steps * bytes) as f64 / element
            }
            Kind::Stream { test, bytes } => {
                counts.bytes.insert(Level::Dram, (test.arrays_moved() * bytes) as f64);
                bytes as f64 / element * if test == StreamTest::Triad { 2.0 } else { 1.0 }
            }
            Kind::Gemm { side, .. } => {
                let flops = Shape::square(side).flops();
                let written = (side * side * self.dtype.output().bytes()) as f64;
                let cluster = resolved.cluster.unwrap_or(Cluster { m: 1, n: 1 });
                let read = |tile: Shape| {
                    flops / 2.0
                        * element
                        * (1.0 / (tile.m * cluster.m) as f64 + 1.0 / (tile.n * cluster.n) as f64)
                };
                counts.bytes.insert(Level::Dram, 2.0 * (side * side) as f64 * element + written);
                counts.bytes.extend(resolved.tile.map(|tile| (Level::L2, read(tile) + written)));
                flops
            }
            Kind::Convolution(convolution) => {
                counts.bytes.insert(Level::Dram, convolution.elements() as f64 * element);
                convolution.flops()
            }
        };
        counts.flops.insert(self.precision(resolved), flops);
        counts
    }

    /// All ranks must call it.
    fn candidate(&self, session: &Session) -> Result<Candidate> {
        let all = &session.world.all;
        let operands = session.operands(session.device());
        let workload = match self.kind {
            Kind::FmaChain { chain, .. } => chain.workload(&self.name, &operands, self.dtype),
            Kind::Convolution(convolution) => convolution.workload(&self.name, &operands),
            Kind::Stream { test, bytes } => Buffers::new(&operands, self.dtype, bytes)
                .and_then(|buffers| buffers.workload(session.device(), test, Stores::Streaming)),
            Kind::Gemm { kernel, side } => {
                let inputs = all.agree_to_run(GemmProblem::square(self.dtype, side).inputs(&operands, 1))?;
                Ok(inputs.tuned(session, self.record(), kernel, Regime::Burst)?.workload)
            }
        };
        let workload = Workload { name: self.name.clone(), ..all.agree_to_run(workload)? };
        Ok(Candidate { record: self.record(), workload })
    }
}

impl Experiment for Probe {
    fn planned(&self) -> Vec<Record> {
        vec![self.record()]
    }

    fn bytes(&self) -> usize {
        match self.kind {
            Kind::FmaChain { chain: FmaChain { bytes, .. }, .. } | Kind::Stream { bytes, .. } => 3 * bytes,
            Kind::Gemm { side, .. } => 3 * Matrix::footprint([side; 2], self.dtype.output()),
            Kind::Convolution(convolution) => 3 * convolution.elements() * self.dtype.bytes(),
        }
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let conditions = Conditions {
            device: session.device(),
            concurrency: Concurrency::Together,
            sampling: session.sampling(Regime::Burst),
            // The label would only be noise on a kernel that is not about DRAM.
            working_set: (self.level() == Some(Level::Dram)).then(|| self.bytes()),
        };
        let records = session.time_and_check(&conditions, vec![self.candidate(session)?])?;
        let with_counts =
            |record: Record| Record { roofline: Some(Box::new(self.counts(&record.resolved))), ..record };
        Ok(records.into_iter().map(with_counts).collect())
    }
}
