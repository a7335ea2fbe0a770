//! What keeps a step from being shorter.

use crate::{
    report::{DeviceInfo, Interval, Limit, Record, Timeline, case::LayerCase},
    types::DeviceKind,
};

/// A loss below this share of a step is not what limits it.
const NOTABLE: f64 = 0.1;
/// A GPU kernel that is shorter than this many seconds spends most of them being launched.
const SHORT_KERNEL: f64 = 15e-6;

/// Where the seconds of a step without communication go.
struct ComputeParts {
    /// Between kernels, and in very short ones.
    launches: f64,
    /// In memory-bound kernels.
    memory: f64,
    /// In the other GEMMs and in attention.
    arithmetic: f64,
}

impl ComputeParts {
    /// The shares of the kernels come from the timeline without overlap, in which none is split or waits.
    fn of(record: &Record, device: Option<&DeviceInfo>) -> Option<Self> {
        let metrics = &record.metrics;
        let all = metrics.compute_only_seconds?;
        let alone =
            metrics.compute_seconds.zip(metrics.gemm_slowdown).map(|(seconds, slowdown)| seconds / slowdown);
        let in_kernels = alone.map_or(all, |seconds| seconds.min(all));
        let intervals = record.timeline.first().map(Timeline::without_overlap);
        let kernels = || {
            intervals.into_iter().flatten().filter(|interval| interval.queue == 0 && !interval.communicates)
        };
        let total: f64 = kernels().map(Interval::seconds).sum();
        let spent_in = |chosen: &dyn Fn(&Interval) -> bool| {
            let seconds: f64 = kernels().filter(|kernel| chosen(kernel)).map(Interval::seconds).sum();
            if total > 0.0 { in_kernels * seconds / total } else { 0.0 }
        };
        let is_short =
            |kernel: &Interval| record.device == DeviceKind::Cuda && kernel.seconds() < SHORT_KERNEL;
        let dtype = record.case.of::<LayerCase>()?.dtype;
        let launches = all - in_kernels + spent_in(&is_short);
        let memory = spent_in(&|kernel| {
            !is_short(kernel) && device.is_some_and(|own| kernel.is_memory_bound(own, dtype))
        });
        Some(Self { launches, memory, arithmetic: all - launches - memory })
    }
}

/// The largest loss of a step whose work per rank is `work` times that of the series' `base`.
pub fn limit(record: &Record, base: &Record, work: f64, device: Option<&DeviceInfo>) -> Option<Limit> {
    if record.took_turns() {
        return Some(Limit::Sharing);
    }
    let step = record.seconds?.median;
    let compute_only = record.metrics.compute_only_seconds?;
    let own = ComputeParts::of(record, device)?;
    let ideal = work * ComputeParts::of(base, device)?.arithmetic;
    let balance = record.pop.as_ref().map_or(1.0, |pop| pop.working().load_balance);
    let data_parallel = record.metrics.exposed_data_parallel_seconds.unwrap_or(0.0);
    let losses = [
        (Limit::Compute, NOTABLE * step),
        (Limit::Communication, step - compute_only - data_parallel),
        (Limit::DataParallel, data_parallel),
        (Limit::Imbalance, compute_only * (1.0 - balance)),
        (Limit::SmallGemms, own.arithmetic * balance - ideal),
        (Limit::Memory, own.memory * balance),
        (Limit::LaunchOverhead, own.launches * balance),
    ];
    losses.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(limit, _)| limit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        report::{Case, Report, case::Scope, summarise},
        types::Phase,
    };

    fn kernel(seconds: f64, flops: Option<f64>, bytes: f64) -> Interval {
        let name = String::new();
        let bytes = Some(bytes);
        Interval {
            name,
            phase: Phase::Forward,
            queue: 0,
            communicates: false,
            across_replicas: false,
            wait: None,
            start: 0.0,
            end: seconds,
            flops,
            bytes,
        }
    }

    fn gemm(seconds: f64) -> Interval {
        kernel(seconds, Some(1e12), 1e8)
    }

    /// The limit of a step on an H200, beside a base of one GEMM that takes a second.
    fn limit_of(step: f64, compute_only: f64, kernels: Vec<Interval>) -> Limit {
        let report = Report::fixture();
        let record = |step: f64, compute_only: f64, kernels: Vec<Interval>| {
            let mut record =
                Record::planned(Case::Scale(report.scaling[0].layer), Scope::on(DeviceKind::Cuda));
            record.seconds = Some(summarise(&[step]));
            record.metrics.compute_only_seconds = Some(compute_only);
            record.metrics.compute_seconds = Some(kernels.iter().map(Interval::seconds).sum());
            record.metrics.gemm_slowdown = Some(1.0);
            Record { timeline: vec![Timeline { rank: 0, overlapped: kernels, serial: Vec::new() }], ..record }
        };
        let base = record(1.0, 1.0, vec![gemm(1.0)]);
        limit(&record(step, compute_only, kernels), &base, 1.0, Some(&report.ranks[0].device)).unwrap()
    }

    #[test]
    fn the_largest_notable_loss_is_the_limit() {
        assert_eq!(limit_of(1.1, 1.05, vec![gemm(1.05)]), Limit::Compute);
        assert_eq!(limit_of(2.0, 1.3, vec![gemm(1.3)]), Limit::Communication);
        assert_eq!(limit_of(2.0, 1.7, vec![gemm(1.7)]), Limit::SmallGemms);
    }

    #[test]
    fn norms_and_thin_gemms_are_limited_by_memory() {
        assert_eq!(limit_of(2.0, 1.7, vec![gemm(1.1), kernel(0.6, None, 1e8)]), Limit::Memory);
        assert_eq!(limit_of(1.0, 1.0, vec![kernel(1.0, Some(1e9), 1e8)]), Limit::Memory);
    }

    #[test]
    fn gaps_and_very_short_kernels_are_launch_overhead() {
        assert_eq!(limit_of(2.0, 1.7, vec![gemm(1.1)]), Limit::LaunchOverhead);
        assert_eq!(limit_of(6e-5, 6e-5, vec![gemm(1e-5); 6]), Limit::LaunchOverhead);
    }
}
