//! Collectives and layers at sizes and widths that were not run, from the measurements in a report.
//!
//! `traffic` has the formulas for a collective, `curves` the report's collectives, and `links` anchors the first to
//! the second. `rates` does the same for GEMMs, `attention` and copies, whether they were measured alone or in a
//! `measured_block`. `simulate` runs a layer's own schedule on those costs, and `costs` offers them to `plan`. Each cost is an
//! `estimate` with a range, and notes what it rests on.

mod attention;
mod costs;
mod curves;
mod estimate;
mod links;
mod measured_block;
mod rates;
mod simulate;
mod traffic;

use std::{collections::BTreeMap, ops::RangeInclusive};

use anyhow::Result;
use itertools::Itertools;

pub use self::{
    costs::{BlockSeconds, PassSeconds},
    links::LinkFlags,
    simulate::Simulator,
    traffic::{Group, PerLink},
};
use self::{
    estimate::{Caveat, Evidence},
    links::{Call, Links},
    rates::Rates,
};
use crate::{
    error::{Skip, skip},
    layer::{LayerRun, OverlapChoice, StepSeconds},
    report::{
        Case, Finding, Interval, Label, Record, Report, Status, Timeline,
        case::{CollectiveCase, Scope},
    },
    types::{DeviceKind, Method, Overlap, Transport, units::seconds},
};

/// What tpbench itself takes for each launch of a step on an H200, in seconds.
const GPU_LAUNCH: f64 = 10e-6;
/// What eager PyTorch takes for a tensor-parallel operation on a GH200, in seconds.
const FRAMEWORK_LAUNCH: f64 = 100e-6;
const CANNOT_FUSE: &str = "fused overlap needs GPUs of one node: use --overlap chunked or best";

/// The host's time for each operation of a step.
#[derive(Clone, Copy)]
pub enum LaunchOverhead {
    /// In seconds, from `--launch-overhead`.
    Given(f64),
    Tpbench,
    EagerPyTorch,
}

impl LaunchOverhead {
    fn seconds(self, device: DeviceKind) -> f64 {
        match (self, device) {
            (Self::Given(seconds), _) => seconds,
            (_, DeviceKind::Cpu) => 0.0,
            (Self::Tpbench, DeviceKind::Cuda) => GPU_LAUNCH,
            (Self::EagerPyTorch, DeviceKind::Cuda) => FRAMEWORK_LAUNCH,
        }
    }

    /// What to say of a step so short that eager PyTorch's launches would set its time.
    fn caveat(self) -> Option<Caveat> {
        match self {
            Self::Given(_) => None,
            Self::Tpbench => Some(Caveat::ShortLaunches),
            Self::EagerPyTorch => Some(Caveat::AssumedLaunches),
        }
    }
}

/// Makes predictions from one report, and gathers their warnings.
pub struct Predictor<'a> {
    report: &'a Report,
    flags: &'a LinkFlags,
    launch_overhead: LaunchOverhead,
    rates: Rates<'a>,
    links: BTreeMap<Transport, Links<'a>>,
    /// Each caveat so far, with the widths that it spans.
    caveats: Vec<(Caveat, RangeInclusive<usize>)>,
}

impl<'a> Predictor<'a> {
    /// The report must have at least one rank.
    pub fn new(report: &'a Report, flags: &'a LinkFlags, launch_overhead: LaunchOverhead) -> Self {
        Self {
            report,
            flags,
            launch_overhead,
            rates: Rates::new(report),
            links: BTreeMap::new(),
            caveats: Vec::new(),
        }
    }

    /// A layer's record, predicted, or skipped with what the report lacks.
    pub fn layer(&mut self, run: &LayerRun) -> Result<Record> {
        self.layer_among(run, |_| Ok(()))
    }

    /// A layer's record that also names the sources, and raises the warnings, of the costs that `others` asks for.
    pub fn layer_among(
        &mut self,
        run: &LayerRun,
        others: impl FnOnce(&Simulator) -> Result<()>,
    ) -> Result<Record> {
        self.predict(run.record(), run.comm, |predictor, record, evidence| {
            others(&predictor.simulator(run.comm, evidence))?;
            predictor.step(run, record, evidence)
        })
    }

    /// Asks for costs, and keeps none of their sources or warnings.
    pub fn explore<T>(&mut self, comm: Transport, ask: impl FnOnce(&Simulator) -> T) -> T {
        self.find_links(comm);
        ask(&self.simulator(comm, &Evidence::default()))
    }

    /// A collective's record, predicted, or skipped with what the report lacks.
    pub fn collective(&mut self, case: CollectiveCase, ranks: usize) -> Result<Record> {
        let scope = Scope { device: self.rates.device.kind, ranks, method: Some(Method::NcclTests) };
        self.predict(
            Record::planned(Case::Collective(case), scope),
            case.comm,
            |predictor, record, evidence| {
                let Some(bus_factor) = case.op.bus_factor(ranks) else {
                    skip!("a collective needs two ranks: raise --ranks");
                };
                let call = Call {
                    op: case.op,
                    group: Group::of_neighbours(ranks),
                    dtype: case.dtype,
                    bytes: case.bytes as f64,
                };
                record.seconds = Some(predictor.links[&case.comm].collective(call, evidence)?.into());
                record.resolved.comm = Some(case.comm);
                record.set_rate(predictor.rates.device);
                record.metrics.bus_bytes_per_second = record.rate().map(|rate| rate * bus_factor);
                Ok(())
            },
        )
    }

    /// One finding for each caveat of the predictions so far, with the widths that it applies to.
    pub fn warnings(&self) -> Vec<Finding> {
        self.caveats
            .iter()
            .map(|(caveat, widths)| caveat.finding(Some([*widths.start(), *widths.end()])))
            .collect()
    }

    pub fn warnings_without_widths(&self) -> Vec<Finding> {
        self.caveats.iter().map(|(caveat, _)| caveat.finding(None)).collect()
    }

    fn find_links(&mut self, comm: Transport) {
        self.links.entry(comm).or_insert_with(|| Links::new(self.report, self.flags, comm));
    }

    /// The links of `comm` must have been found.
    fn simulator<'b>(&'b self, comm: Transport, evidence: &'b Evidence) -> Simulator<'b> {
        if let LaunchOverhead::Given(given) = self.launch_overhead {
            evidence.cite_flag(format!("--launch-overhead {}", seconds(given)));
        }
        let launch_overhead = self.launch_overhead.seconds(self.rates.device.kind);
        Simulator { rates: &self.rates, links: &self.links[&comm], evidence, launch_overhead }
    }

    /// Has `fill` complete a planned record, and adds what it drew on.
    fn predict(
        &mut self,
        mut record: Record,
        comm: Transport,
        fill: impl FnOnce(&Self, &mut Record, &Evidence) -> Result<()>,
    ) -> Result<Record> {
        self.find_links(comm);
        let evidence = Evidence::default();
        if let Err(error) = fill(self, &mut record, &evidence) {
            return Ok(record.skipped(error.downcast::<Skip>()?.0));
        }
        record.status = Status::Predicted;
        record.labels.extend(evidence.labels.take().into_iter().chain([Label::Predicted]));
        record.resolved.basis = evidence.sources.take().into_iter().collect();
        let width = record.rank_count;
        for caveat in evidence.caveats.take() {
            match self.caveats.iter_mut().find(|(known, _)| *known == caveat) {
                Some((_, widths)) => *widths = width.min(*widths.start())..=width.max(*widths.end()),
                None => self.caveats.push((caveat, width..=width)),
            }
        }
        Ok(record)
    }

    /// Simulates every candidate of a run, and fills the record with the fastest and its baselines.
    fn step(&self, run: &LayerRun, record: &mut Record, evidence: &Evidence) -> Result<()> {
        run.require_divisible()?;
        let on_gpu = run.device == DeviceKind::Cuda;
        let simulator = self.simulator(run.comm, evidence);
        let layer = run.whole_layer();
        let can_fuse = run.is_emulated() || (on_gpu && run.width <= self.flags.ranks_per_node);
        let (possible, dropped): (Vec<OverlapChoice>, Vec<_>) =
            run.candidates().iter().partition(|choice| can_fuse || choice.overlap != Overlap::Fused);
        let try_out = |choice: OverlapChoice| {
            simulator
                .simulate(run, &layer.schedule(run.config(choice, 0)), run.comm_sms(choice))
                .map(|step| (choice, step))
        };
        let steps: Vec<_> = possible.into_iter().map(try_out).try_collect()?;
        let fastest = steps.into_iter().min_by(|a, b| a.1.seconds.likely.total_cmp(&b.1.seconds.likely));
        let Some((choice, step)) = fastest else { skip!("{CANNOT_FUSE}") };
        let serial_schedule = layer.schedule(run.config(choice, 0).serial());
        let serial = simulator.simulate(run, &serial_schedule, None)?;
        let compute_only = simulator.simulate(run, &serial_schedule.without_communication(), None)?;
        let unreduced = match run.replicas {
            1 => step.seconds,
            _ => {
                let schedule = layer.schedule(run.config(choice, 0).unreduced());
                simulator.simulate(run, &schedule, run.comm_sms(choice))?.seconds
            }
        };
        if on_gpu
            && serial.seconds.likely.min(step.seconds.likely) <= serial.launches as f64 * FRAMEWORK_LAUNCH
            && let Some(caveat) = self.launch_overhead.caveat()
        {
            evidence.warn(caveat);
        }

        let seconds = StepSeconds {
            step: step.seconds.likely,
            compute: step.busy(false),
            communication: step.busy(true),
            serial: serial.seconds.likely,
            unreduced: unreduced.likely,
            per_gradient_byte: Interval::per_gradient_byte(&serial.intervals),
            compute_only: compute_only.seconds.likely,
            compute_alone: compute_only.busy(false),
        };
        record.seconds = Some(step.seconds.into());
        run.set_metrics(record, &seconds, self.rates.device);
        record.resolved.overlap = Some(choice.overlap);
        record.resolved.chunks = choice.chunks;
        record.resolved.comm_sms = run.comm_sms(choice);
        record.resolved.dropped =
            dropped.into_iter().map(|choice| choice.dropped(CANNOT_FUSE.to_owned())).collect();
        let serial = if choice.overlap == Overlap::None { Vec::new() } else { serial.intervals };
        record.timeline = vec![Timeline { rank: 0, overlapped: step.intervals, serial }];
        Ok(())
    }
}
