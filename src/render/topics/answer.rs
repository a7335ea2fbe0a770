//! What a benchmark or a profile was asked for, in one line. It heads a report that has no fault to tell of.

use itertools::Itertools;

use super::{cases::heading, overview, roofline::own_kernels, usable};
use crate::{
    render::words::{bracketed, common_labels, describe, other_labels, plural, quoted_rate},
    report::{BenchmarkName, Record, Report, Series},
    types::{
        Level, Precision, ScalingMode, kernel_name,
        units::{byte_rate, flop_rate, percent, ratio, seconds},
    },
};

pub struct Answer {
    pub words: String,
    /// The case that it quotes, with that case's labels.
    pub source: String,
}

/// The suite and the tests of health ask only whether the machine is sound, so they have none. Merged runs are asked
/// what the first one was, apart from a roofline.
pub fn of_run(report: &Report) -> Option<Answer> {
    let has = |benchmark| report.results.iter().any(|record| record.benchmark() == benchmark);
    let is_suite = has(BenchmarkName::Gemm) && has(BenchmarkName::Stream);
    if is_suite || report.run.health_check || has(BenchmarkName::Burn) || has(BenchmarkName::Memtest) {
        return None;
    }
    let mut measured = usable(report).map(Record::benchmark);
    let Some(benchmark) = measured.find(|&name| name != BenchmarkName::Roofline) else {
        return roofs(report);
    };
    match benchmark {
        BenchmarkName::Scale => {
            scaling(report).or_else(|| speed(report, report.measured(benchmark).first()?))
        }
        _ => speed(report, overview::chosen(report).iter().find(|record| record.benchmark() == benchmark)?),
    }
}

/// As in `GEMM: 850 TFLOP/s, 79% of peak, 1.01× cuBLAS`.
fn speed(report: &Report, record: &Record) -> Option<Answer> {
    let time = seconds(record.seconds?.median);
    let rate = quoted_rate(record).map(|rate| record.format_rate(rate));
    let figure = match (record.benchmark(), rate) {
        (BenchmarkName::Tp | BenchmarkName::Scale, Some(rate)) => {
            format!("{time} per step on {}, {rate} per rank", plural(record.rank_count, "rank"))
        }
        (BenchmarkName::Collective, Some(rate)) if record.metrics.bus_bytes_per_second.is_some() => {
            format!("{rate} of bus bandwidth on {}", plural(record.rank_count, "rank"))
        }
        (_, rate) => rate.unwrap_or(time),
    };
    let figures = [figure].into_iter().chain(overview::comparisons(record)).join(", ");
    Some(Answer {
        words: format!("{}: {figures}", heading(record.benchmark())),
        source: bracketed(describe(record), other_labels(&record.labels, &common_labels(report))),
    })
}

/// The widest point of the series that is fastest there. Strong scaling comes before weak.
fn scaling(report: &Report) -> Option<Answer> {
    let merit = |series: &Series| {
        let widest = series.points.last().map(|point| (point.rank_count, -point.seconds));
        (series.mode == ScalingMode::Strong, widest)
    };
    let several = report.scaling.iter().filter(|series| series.points.len() > 1);
    let series = several.reduce(|best, other| if merit(other) > merit(best) { other } else { best })?;
    let point = series.points.last()?;
    let efficiency = format!("{} efficiency on {} ranks", percent(point.efficiency), point.rank_count);
    let words = match series.mode {
        ScalingMode::Strong => {
            format!("Strong scaling: {efficiency}, a speed-up of {}", ratio(point.speedup))
        }
        ScalingMode::Weak => format!("Weak scaling: {efficiency}"),
    };
    let case = format!("{}, kernel {}", series.layer.title(), series.layer.kernel);
    Some(Answer { words, source: bracketed(case, other_labels(&point.labels, &common_labels(report))) })
}

fn roofs(report: &Report) -> Option<Answer> {
    let compute = [Precision::TensorBf16, Precision::Fp32].into_iter().filter_map(|precision| {
        let rate = flop_rate(report.roofs.compute.get(&precision)?.rate);
        Some(format!("{rate} in {}", precision.to_string().replace('_', " ")))
    });
    let dram = format!("{} from DRAM", byte_rate(report.roofs.memory.get(&Level::Dram)?.rate));
    Some(Answer {
        words: format!("Roofs: {}", compute.chain([dram]).join(", ")),
        source: "the highest rates that any kernel reached".to_owned(),
    })
}

/// The kernel that takes the most time, and what bounds it.
pub fn of_profile(report: &Report) -> Option<Answer> {
    let kernels = own_kernels(report);
    let longest = kernels.first()?;
    let rate = longest.rate().map_or("no counted FLOP".to_owned(), flop_rate);
    let bound = longest.work.bound.zip(longest.work.share_of_roof);
    let bound = bound.map(|(bound, share)| format!(", {bound}-bound at {} of its roof", percent(share)));
    let share = longest.seconds / kernels.iter().map(|kernel| kernel.seconds).sum::<f64>();
    Some(Answer {
        words: format!("{}: {rate}{}", kernel_name(&longest.name, 36), bound.unwrap_or_default()),
        source: match kernels.len() {
            1 => "the only kernel".to_owned(),
            count => format!("the longest of {count} kernels, with {} of their time", percent(share)),
        },
    })
}
