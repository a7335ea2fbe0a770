//! A job's GEMMs and collectives beside the nearest cases that tpbench measured on its machine.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;

use crate::{
    error::usage,
    report::{
        Finding, MachineRate, Record, Report, Status, Trace, Traced, TracedCollective, TracedGemm,
        case::{CollectiveCase, GemmCase},
    },
    types::{DeviceKind, Dtype, format_bytes},
};

/// A case is like the job's if no size differs by more than this factor.
const ALIKE: f64 = 2.0;
/// A finding needs a rate below this share of a like case's, in work that takes `NOTABLE` of the job's time.
const BELOW: f64 = 0.5;
const NOTABLE: f64 = 0.02;

/// A report of the machine.
pub struct Machine(Report);

impl Machine {
    pub fn load(path: &Path) -> Result<Self> {
        let mut report = Report::load(path)?;
        report.results.retain(|record| record.status == Status::Passed && record.device == DeviceKind::Cuda);
        let cases =
            report.measured_cases::<GemmCase>().count() + report.measured_cases::<CollectiveCase>().count();
        if !report.is_real_run() || cases == 0 {
            usage!(
                "{} has no GEMM or collective that was measured on GPUs: give --against the report of `srun tpbench`, without --inject",
                path.display()
            );
        }
        Ok(Self(report))
    }

    /// Gives each GEMM and collective its nearest case, and finds those that are far slower.
    pub fn compare(&self, trace: &mut Trace) -> Vec<Finding> {
        for gemm in &mut trace.gemms {
            gemm.machine = self.gemm(gemm);
        }
        for collective in &mut trace.collectives {
            collective.machine = self.collective(collective);
        }
        let measured = self.0.ranks.iter().map(|rank| &rank.device.name).collect_vec();
        if let Some(traced) =
            trace.ranks.iter().filter_map(|rank| rank.device.as_ref()).find(|name| !measured.contains(name))
        {
            let measured = measured.iter().unique().join(", ");
            return vec![Finding::new(Traced::OtherGpu { traced: traced.clone(), measured })];
        }
        let far_above = |machine: &Option<MachineRate>, rate: f64, seconds: f64| {
            let alike =
                machine.as_ref().filter(|machine| machine.is_alike && seconds >= NOTABLE * trace.seconds)?;
            (rate < BELOW * alike.rate).then_some(alike.rate)
        };
        let collective = trace.collectives.iter().find_map(|row| {
            let rate = row.bus_bytes_per_second?;
            let machine_rate = far_above(&row.machine, rate, row.transfer_seconds)?;
            let collective = format!("{} of {} in {}", row.op, format_bytes(row.bytes?), row.group.as_ref()?);
            Some(Traced::CollectiveBelowMachine { collective, rate, machine_rate })
        });
        let gemm = trace.gemms.iter().find_map(|row| {
            let rate = row.flops_per_second;
            let machine_rate = far_above(&row.machine, rate, row.seconds / trace.ranks.len() as f64)?;
            Some(Traced::GemmBelowMachine {
                gemm: format!("{} {}", row.dtype, row.shape),
                rate,
                machine_rate,
            })
        });
        collective.into_iter().chain(gemm).map(Finding::new).collect()
    }

    /// A trace does not say whether fp32 ran as tf32, so either will do.
    fn gemm(&self, TracedGemm { shape, dtype, .. }: &TracedGemm) -> Option<MachineRate> {
        let cases = self.0.measured_cases::<GemmCase>();
        let cases = cases
            .filter(|(_, case)| case.dtype == *dtype || (case.dtype, *dtype) == (Dtype::Tf32, Dtype::Fp32));
        nearest(cases.filter_map(|(record, case)| {
            let sides = [(shape.m, case.shape.m), (shape.n, case.shape.n), (shape.k, case.shape.k)];
            let factor = sides.into_iter().map(|(own, other)| factor(own, other)).fold(1.0, f64::max);
            let rate = record.metrics.flops_per_second?;
            Some(Candidate { record, factor, is_otherwise_same: case.dtype == *dtype, rate })
        }))
    }

    fn collective(&self, row: &TracedCollective) -> Option<MachineRate> {
        let (bytes, ranks) = row.bytes.zip(row.group_size)?;
        let cases = self.0.measured_cases::<CollectiveCase>();
        let cases = cases.filter(|(_, case)| case.op.to_string() == row.op && case.stride.is_none());
        nearest(cases.filter_map(|(record, case)| {
            let factor = factor(bytes, case.bytes) * factor(ranks, record.rank_count);
            let rate = record.metrics.bus_bytes_per_second?;
            Some(Candidate { record, factor, is_otherwise_same: ranks == record.rank_count, rate })
        }))
    }
}

/// The larger of two sizes over the smaller.
fn factor(one: usize, other: usize) -> f64 {
    one.max(other) as f64 / one.min(other).max(1) as f64
}

/// A measured case that may stand for some of the job's work.
struct Candidate<'a> {
    record: &'a Record,
    /// By which its size differs.
    factor: f64,
    is_otherwise_same: bool,
    rate: f64,
}

/// Of equally near cases, the fastest shows what the machine can do.
fn nearest<'a>(cases: impl Iterator<Item = Candidate<'a>>) -> Option<MachineRate> {
    let Candidate { record, factor, is_otherwise_same, rate } =
        cases.min_by(|a, b| a.factor.total_cmp(&b.factor).then(b.rate.total_cmp(&a.rate)))?;
    Some(MachineRate { case: record.name.clone(), rate, is_alike: is_otherwise_same && factor <= ALIKE })
}
