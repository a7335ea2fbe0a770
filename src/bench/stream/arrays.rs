//! The kernels on one set of three arrays.

use std::rc::Rc;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::buffers::{Buffers, Stores};
use crate::{
    bench::{
        Experiment,
        harness::{
            Candidate, Conditions, Injector, Session,
            measure::{Rotation, Sampling, measure},
            require_room,
        },
    },
    device::{Device, Matrix, pages},
    error::skip,
    report::{
        Case, Label, Record,
        case::{Scope, StreamCase},
    },
    statistics::median,
    types::{Concurrency, DeviceKind, Dtype, Memory, Regime, StreamTest},
};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Arrays {
    pub processor: DeviceKind,
    pub memory: Memory,
    pub threads: Option<usize>,
    pub concurrency: Concurrency,
    pub tests: Vec<StreamTest>,
    pub dtype: Dtype,
    pub elements: usize,
}

impl Arrays {
    fn array_bytes(&self) -> usize {
        self.elements * self.dtype.bytes()
    }

    fn record(&self, test: StreamTest) -> Record {
        let Self { dtype, memory, threads, concurrency, .. } = *self;
        let case = StreamCase { test, dtype, bytes: self.array_bytes(), memory, threads, concurrency };
        Record::planned(Case::Stream(case), Scope::on(self.processor))
    }

    /// The device that runs the kernels, if the memory has room for all ranks.
    fn device(&self, session: &Session) -> Result<Rc<dyn Device>> {
        let bytes = 3 * self.array_bytes();
        match self.memory {
            Memory::Device if self.processor == DeviceKind::Cpu => skip!(
                "the CPU cannot run on a GPU's memory: on a GH200, name that memory's node as --memory numa:N"
            ),
            Memory::Numa(node) => {
                require_room(
                    bytes,
                    session.world.node.size(),
                    &format!("NUMA node {node}"),
                    pages::free_on(node)?,
                )?;
            }
            Memory::Managed | Memory::SystemGpu => session.require_memory(session.kind(), bytes)?,
            _ => {}
        }
        if self.memory != Memory::Device {
            session.require_memory(DeviceKind::Cpu, bytes)?;
        }
        match (self.processor, self.threads) {
            (DeviceKind::Cuda, _) if !session.on_gpu() => skip!("this run has no GPU"),
            (DeviceKind::Cuda, _) => Ok(Rc::clone(&session.devices.measured)),
            (DeviceKind::Cpu, None) => Ok(Rc::clone(&session.devices.host)),
            (DeviceKind::Cpu, Some(threads)) => {
                Ok(session.devices.host.cores().context("the host is a CPU")?.only(threads)?.device())
            }
        }
    }

    /// The arrays in their kind of memory, first written by the processor that is to own their pages.
    fn allocate(&self, session: &Session, device: &dyn Device) -> Result<Buffers> {
        let gpu = session.device();
        let cpu = if self.processor == DeviceKind::Cpu { device } else { &*session.devices.host };
        let owner = if matches!(self.memory, Memory::System | Memory::Numa(_)) { device } else { gpu };
        let first_writer = match self.memory {
            Memory::System | Memory::Numa(_) => cpu,
            Memory::SystemGpu => gpu,
            _ => device,
        };
        let size = [1, self.elements];
        let array = || {
            let memory = owner.allocate_in(self.memory, Matrix::footprint(size, self.dtype))?;
            if self.memory == Memory::System && self.processor == DeviceKind::Cuda {
                pages::bind(&*memory, &pages::host_nodes(session.numa_nodes()))?;
            }
            Ok(Matrix::within(memory, 0, size, self.dtype))
        };
        Buffers::in_arrays(&session.operands(first_writer), array)
    }

    /// Whether pages that are meant to stay on some NUMA nodes have left them.
    fn has_migrated(&self, session: &Session, buffers: &Buffers) -> bool {
        let home = match self.memory {
            Memory::System if self.processor == DeviceKind::Cuda => pages::host_nodes(session.numa_nodes()),
            Memory::Numa(node) => [usize::from(node)].into_iter().collect(),
            _ => return false,
        };
        buffers.arrays().any(|array| !pages::residence(&**array.allocation()).is_subset(&home))
    }

    /// The kind of store that is faster on the slowest rank. Only x86-64 has a choice.
    fn faster_stores(
        &self,
        session: &Session,
        device: &dyn Device,
        buffers: &Buffers,
        test: StreamTest,
    ) -> Result<Stores> {
        if self.processor == DeviceKind::Cuda || test == StreamTest::Dot || !cfg!(target_arch = "x86_64") {
            return Ok(Stores::Cached);
        }
        let all = &session.world.all;
        let with = |stores: Stores| {
            anyhow::Ok(Rotation::new(device, buffers.workload(device, test, stores)?, Injector::default()))
        };
        let sampling =
            Sampling { warmup: 0, samples: Some(3), reported: false, ..session.sampling(Regime::Burst) };
        let timings =
            measure(Some(all), &mut [&mut with(Stores::Cached)?, &mut with(Stores::Streaming)?], &sampling)?;
        let [cached, streaming] = [0, 1].map(|which| median(&all.max_each(&timings[which].samples)));
        Ok(if streaming < cached { Stores::Streaming } else { Stores::Cached })
    }
}

impl Experiment for Arrays {
    fn planned(&self) -> Vec<Record> {
        self.tests.iter().map(|&test| self.record(test)).collect()
    }

    fn bytes(&self) -> usize {
        if self.processor == DeviceKind::Cpu || self.memory == Memory::Device {
            3 * self.array_bytes()
        } else {
            0
        }
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let all = &session.world.all;
        let device = &*all.agree_to_run(self.device(session))?;
        let buffers = all.agree_to_run(self.allocate(session, device))?;
        let mut records = Vec::new();
        for &test in self.tests.iter().sorted() {
            if test == StreamTest::Dot {
                // Dot's result has no tiles or chunks, so an injected fault damages an input. Dot runs last.
                session.injector().damage_result(device, &buffers.a.matrix)?;
            }
            let stores = self.faster_stores(session, device, &buffers, test)?;
            let workload = all.agree_to_run(buffers.workload(device, test, stores))?;
            let conditions = Conditions {
                device,
                concurrency: self.concurrency,
                sampling: Sampling { rest: 0.0, ..session.sampling(Regime::Burst) },
                working_set: Some(test.arrays_moved() * self.array_bytes()),
            };
            let candidate = Candidate { record: self.record(test), workload };
            let measured = session.time_and_check(&conditions, vec![candidate])?;
            let migrated = all.any(self.has_migrated(session, &buffers)).then_some(Label::Migrated);
            for mut record in measured {
                record.labels.extend(migrated);
                records.push(record);
            }
        }
        Ok(records)
    }
}
