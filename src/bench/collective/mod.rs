//! Collectives over MPI and NCCL, timed in turn, with sizes and bandwidths as nccl-tests defines them.

mod data;
mod suite;
mod timed;

use std::{collections::BTreeMap, num::NonZeroUsize};

use anyhow::Result;
use clap::ValueEnum;
use itertools::{Itertools, iproduct};
use serde::{Deserialize, Serialize};

pub use self::suite::suite;
use self::{
    data::{Placement, Problem, SCRATCH_BYTES},
    timed::{Timed, Variant, is_staged},
};
use super::{Benchmark, Experiment, Experiments, NEEDS_TWO_RANKS, harness::Session};
use crate::{
    bench::harness::{
        Collected, Measured, RankGroups,
        check::Checked,
        measure::{Sampling, Timing, is_cache_resident, measure},
    },
    cluster::comm,
    error::{Skipped, catch_skipped, usage},
    report::{
        Case, Label, Record, Resolved,
        case::{CollectiveCase, Scope},
        summarise,
    },
    types::{
        Collective, DeviceKind, Dtype, Grouping, Method, Regime, SizeClass, Sizes, Transport, or_default,
        or_sizes, parse_count,
    },
};

/// nccl-tests rounds a rank's block down to a multiple of this many bytes.
const BLOCK_GRAIN: usize = 16;
/// How long to sample a library at one size, unless `--duration` says.
const SECONDS: f64 = 0.1;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Collectives to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    op: Vec<Collective>,
    /// Libraries to time against each other [default: mpi, and nccl where it is found]
    #[arg(long, value_delimiter = ',')]
    comm: Vec<Transport>,
    /// Sizes of a rank's larger buffer; with --format osu, as OSU means them [default: 8:128M:x4 on a GPU]
    #[arg(long, value_name = "SIZES")]
    bytes: Option<Sizes>,
    /// Element types: fp64 or fp32, and on a GPU fp16 or bf16 [default: fp32]
    #[arg(long, value_delimiter = ',')]
    dtype: Vec<Dtype>,
    /// Ranks in each group. All groups of one size run at once [default: as many as the job has]
    #[arg(long, value_name = "LIST", value_parser = Sizes::counts)]
    ranks: Option<Sizes>,
    /// A group takes every Nth rank. With N ranks per node, that is the same GPU of each node [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    stride: Option<usize>,
}

impl Options {
    /// By default, the format of OSU times only MPI, and that of nccl-tests only NCCL. All ranks must call it.
    fn libraries(&self, session: &Session) -> Vec<Transport> {
        let has_nccl = self.comm.is_empty() && !session.lacks(comm::require(session.kind(), Transport::Nccl));
        let usual: &[Transport] = match (has_nccl, session.settings.method) {
            (false, _) | (_, Some(Method::Osu)) => &[Transport::Mpi],
            (true, Some(Method::NcclTests)) => &[Transport::Nccl],
            (true, None) => &[Transport::Mpi, Transport::Nccl],
        };
        or_default(&self.comm, usual)
    }

    fn sizes(&self, session: &Session, method: Method) -> Vec<usize> {
        let powers = match (session.size_class, method) {
            (SizeClass::QuickCpu | SizeClass::QuickGpu, _) => (3..=18).step_by(5),
            (_, Method::Osu) => (2..=20).step_by(1),
            (SizeClass::Gpu, _) => (3..=27).step_by(2),
            (SizeClass::SmallCpu | SizeClass::LargeCpu, _) => (3..=23).step_by(2),
        };
        self.bytes.clone().map_or_else(|| powers.map(|power| 1 << power).collect(), |sizes| sizes.0)
    }

    fn stride(&self) -> usize {
        self.stride.unwrap_or(1)
    }

    /// By default, one set of interleaved groups fills the job.
    fn widths(&self, session: &Session) -> Vec<usize> {
        or_sizes(&self.ranks, &[(session.nodes.ranks() / self.stride()).max(1)])
    }

    /// All ranks must call it.
    fn comparisons(&self, session: &Session) -> Vec<Comparison> {
        let libraries = self.libraries(session);
        let method = session.settings.method.unwrap_or(Method::NcclTests);
        let problem = |(ranks, op, dtype, bytes): (usize, Collective, Dtype, usize)| match method {
            Method::NcclTests => Problem::within(op, dtype, ranks, bytes, BLOCK_GRAIN),
            Method::Osu => {
                // The cap is far above any memory, and keeps sums of sizes from overflowing.
                let whole = bytes.saturating_mul(op.osu_blocks(ranks)).min(1 << 56);
                Problem::within(op, dtype, ranks, whole, dtype.bytes())
            }
        };
        let asked = iproduct!(
            self.widths(session),
            or_default(&self.op, Collective::value_variants()),
            or_default(&self.dtype, &[Dtype::Fp32]),
            self.sizes(session, method)
        );
        let comparison = |problem| Comparison {
            device: session.kind(),
            problem,
            stride: self.stride(),
            libraries: libraries.clone(),
            method,
            also_in_place: session.settings.method == Some(Method::NcclTests),
        };
        asked.map(problem).unique().map(comparison).collect()
    }

    /// A dry run may list groups that are wider than the job.
    fn require_ranks(&self, session: &Session) -> Result<()> {
        let started = session.nodes.ranks();
        let width = self.widths(session).into_iter().max().unwrap_or(1);
        let needed = Grouping { width, stride: self.stride() }.span();
        if needed > started && session.settings.dry_run.is_none() {
            let ranks = self.ranks.as_ref().map(|_| format!("--ranks {width}"));
            let stride = self.stride.map(|stride| format!("--stride {stride}"));
            usage!(
                "{} needs {needed} ranks, and {started} were started: lower it, or start more with srun -n{needed}",
                ranks.into_iter().chain(stride).join(" with ")
            );
        }
        Ok(())
    }
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        if let Some(dtype) = self.dtype.iter().find(|dtype| matches!(dtype, Dtype::Tf32 | Dtype::Fp8)) {
            usage!("collectives do not run in {dtype}: give --dtype fp64, fp32, fp16 or bf16");
        }
        self.require_ranks(session)?;
        Ok(self.comparisons(session).into_iter().map(|comparison| Box::new(comparison) as _).collect())
    }
}

/// Several libraries on one problem.
struct Comparison {
    device: DeviceKind,
    problem: Problem,
    stride: usize,
    libraries: Vec<Transport>,
    method: Method,
    /// Whether to time the call in place too, for the columns of nccl-tests.
    also_in_place: bool,
}

/// One rank's mean times of a call, which OSU and nccl-tests average over the ranks.
#[derive(Serialize, Deserialize)]
struct Means {
    out_of_place: f64,
    in_place: Option<f64>,
}

/// One rank's samples of a library, and its check of their result.
struct Sampled {
    timing: Timing,
    checked: Option<Checked>,
}

/// A value for a library, or why all ranks left the library out.
type OrSkipped<T> = Result<T, Skipped>;

impl Comparison {
    fn record(&self, library: Transport) -> Record {
        let Problem { op, dtype, ranks, .. } = self.problem;
        let stride = NonZeroUsize::new(self.stride).filter(|stride| stride.get() > 1);
        let case = CollectiveCase { op, comm: library, dtype, bytes: self.problem.bytes(), stride };
        Record::planned(
            Case::Collective(case),
            Scope { device: self.device, ranks, method: Some(self.method) },
        )
    }

    /// The bytes of the buffers that one call uses, out of place.
    fn buffer_bytes(&self) -> usize {
        (self.problem.input_elements() + self.problem.output_elements()) * self.problem.dtype.bytes()
    }

    /// Times the libraries in turn, and frees their buffers. All active ranks must call it.
    fn sample(
        &self,
        session: &Session,
        groups: &RankGroups,
        placement: Placement,
    ) -> Result<Vec<OrSkipped<Sampled>>> {
        let prepare = |&library: &Transport| {
            let variant = Variant { problem: self.problem, library, method: self.method, placement };
            catch_skipped(Timed::new(session, groups, variant))
        };
        let mut prepared: Vec<OrSkipped<Timed>> = self.libraries.iter().map(prepare).try_collect()?;
        let usual = session.sampling(Regime::Burst);
        let duration = session.settings.duration.unwrap_or(usual.duration.min(SECONDS));
        let mut candidates = prepared.iter_mut().flatten().collect_vec();
        let mut timings =
            measure(Some(&groups.active), &mut candidates, &Sampling { rest: 0.0, duration, ..usual })?;
        let verify = |timed: OrSkipped<Timed>| match timed {
            Ok(timed) => {
                let checked = groups.active.agree_to_run(timed.verify())?;
                Ok(Ok(Sampled { timing: timings.remove(0), checked }))
            }
            Err(reason) => Ok(Err(reason)),
        };
        prepared.into_iter().map(verify).collect()
    }

    /// This rank's result for each library. All active ranks must call it.
    fn measure<'a>(
        &self,
        session: &'a Session,
        groups: &'a RankGroups,
    ) -> Result<Vec<OrSkipped<Measured<'a, Means>>>> {
        let out_of_place = self.sample(session, groups, Placement::OutOfPlace)?;
        let in_place =
            self.also_in_place.then(|| self.sample(session, groups, Placement::InPlace)).transpose()?;
        let mut in_place = in_place.into_iter().flatten();
        let mean = |timing: &Timing| summarise(&timing.samples).mean;
        let combine = |(sampled, &library): (OrSkipped<Sampled>, &Transport)| {
            let in_place = in_place.next().and_then(Result::ok);
            let Sampled { timing, checked } = sampled?;
            let means = Means {
                out_of_place: mean(&timing),
                in_place: in_place.as_ref().map(|sampled| mean(&sampled.timing)),
            };
            let checks = checked.into_iter().chain(in_place.and_then(|sampled| sampled.checked));
            Ok(Measured {
                group: Some(&groups.own),
                extra: means,
                timing,
                checked: checks.reduce(Checked::worse).expect("a call out of place is always checked"),
                resolved: Resolved { comm: Some(library), method: Some(self.method), ..Resolved::default() },
                cache_resident: is_cache_resident(session.device(), self.buffer_bytes()),
            })
        };
        Ok(out_of_place.into_iter().zip(&self.libraries).map(combine).collect())
    }

    /// `means` has each rank of the median group.
    fn add_metrics(&self, record: &mut Record, means: &BTreeMap<usize, Means>) {
        let bus_factor = self.problem.op.bus_factor(self.problem.ranks);
        record.metrics.bus_bytes_per_second =
            record.rate().zip(bus_factor).map(|(rate, factor)| rate * factor);
        let average = |time: fn(&Means) -> Option<f64>| {
            Some(means.values().map(time).sum::<Option<f64>>()? / means.len() as f64)
        };
        record.metrics.rank_mean_seconds = average(|means| Some(means.out_of_place));
        record.metrics.in_place_seconds = average(|means| means.in_place);
    }
}

impl Experiment for Comparison {
    fn planned(&self) -> Vec<Record> {
        self.libraries.iter().map(|&library| self.record(library)).collect()
    }

    fn bytes(&self) -> usize {
        let has_two_whole_buffers = self.also_in_place && self.problem.overwrites_input();
        let buffers = if has_two_whole_buffers { 2 * self.problem.bytes() } else { self.buffer_bytes() };
        self.libraries.len() * buffers + SCRATCH_BYTES.min(2 * self.problem.bytes())
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        if self.problem.ranks > session.world.all.size() {
            return Err(Skipped::from(NEEDS_TWO_RANKS.to_owned()).into());
        }
        let groups = session.groups_of(Grouping { width: self.problem.ranks, stride: self.stride });
        let entries = session.rejoin(groups.as_deref().map(|groups| self.measure(session, groups)))?;
        let mut entries = entries.into_iter().flatten();
        let mut records = Vec::new();
        for &library in &self.libraries {
            let entry = entries.next();
            if let Some(Err(reason)) = &entry {
                records.push(self.record(library).skipped(reason.clone()));
            }
            let measured = entry.and_then(Result::ok);
            if let Some(Collected { mut record, median_group }) =
                session.collect(self.record(library), measured)
            {
                if is_staged(session, self.problem, library) {
                    record.labels.insert(Label::Staged);
                }
                self.add_metrics(&mut record, &median_group);
                records.push(record);
            }
        }
        Ok(records)
    }
}
