//! Every gauge: those of the run, and of each case, size of group, host, GPU and NIC. The manual's table is made from this.

use clap::ValueEnum;
use itertools::Itertools;

use super::{Gauge, Series, Source};
use crate::{
    figures::bus,
    render::{export::labels, words::common_labels},
    report::{FindingCode, Outcome, Point, Pop, Record, Report, Status},
    verdict::parts::{Device, ratios},
};

pub fn gauges() -> Vec<Gauge> {
    [of_run, of_cases, of_scaling, of_groups, of_hosts, of_gpus, of_nics]
        .iter()
        .flat_map(|list| list())
        .collect()
}

fn gauge(
    name: &str,
    labels: &[&'static str],
    help: &'static str,
    fill: impl Fn(&Source, &mut Series) + 'static,
) -> Gauge {
    Gauge { name: format!("tpbench_{name}"), labels: labels.to_vec(), help, fill: Box::new(fill) }
}

fn labels_of(report: &Report, record: &Record) -> String {
    labels(report, &[record]).iter().join(",")
}

fn of_run() -> Vec<Gauge> {
    let single = |name, help, value: fn(&Report) -> f64| {
        gauge(name, &[], help, move |source, series| series.set(&[], value(source.report)))
    };
    vec![
        gauge(
            "run_info",
            &["version", "outcome"],
            "The release that ran, and how it ended.",
            |source, series| {
                series.set(&[&source.report.run.version, &source.report.run.outcome], 1.0);
            },
        ),
        single("run_timestamp_seconds", "When the run began.", |report| {
            report.run.started.as_second() as f64
        }),
        single("run_healthy", "1 if the run passed with no warning.", |report| {
            f64::from(report.run.outcome == Outcome::Passed && report.warnings().next().is_none())
        }),
        single("run_drill", "1 if a fault was injected.", |report| f64::from(report.is_drill())),
        gauge("results", &["status"], "Results by status.", |source, series| {
            for status in Status::value_variants() {
                series.set(&[status], source.report.count(*status) as f64);
            }
        }),
        gauge("findings", &["code"], "Findings by code.", |source, series| {
            let counts = source.report.findings.iter().counts_by(|finding| finding.code);
            for code in FindingCode::value_variants() {
                series.set(&[code], counts.get(code).copied().unwrap_or(0) as f64);
            }
        }),
        gauge("warnings", &["code"], "Warnings and errors, for each code that has any.", |source, series| {
            for (code, count) in source.report.warnings().counts_by(|finding| finding.code) {
                series.set(&[&code], count as f64);
            }
        }),
    ]
}

/// A wrong result has no rate.
fn of_cases() -> Vec<Gauge> {
    let each = |name, help, value: fn(&Record) -> Option<f64>| {
        gauge(name, &["case", "benchmark", "device", "labels"], help, move |Source { report, .. }, series| {
            for record in report.results.iter().filter(|record| record.status != Status::Failed) {
                series.set(
                    &[&record.name, &record.benchmark(), &record.device, &labels_of(report, record)],
                    value(record),
                );
            }
        })
    };
    vec![
        each("case_seconds", "The median time of one operation.", |case| Some(case.seconds?.median)),
        each("case_flops_per_second", "The median rank's arithmetic rate.", |case| {
            case.metrics.flops_per_second
        }),
        each("case_bytes_per_second", "The median rank's or link's rate.", |case| {
            case.metrics.bytes_per_second
        }),
        each("case_bus_bytes_per_second", "A collective's load on one rank's link.", |case| {
            case.metrics.bus_bytes_per_second
        }),
        each("case_peak_ratio", "The rate over the device's derived peak.", |case| {
            case.metrics.share_of_peak
        }),
        each("case_cublas_ratio", "The rate over that of cuBLAS.", |case| case.metrics.ratio_to_cublas),
        each("case_blas_ratio", "The rate over that of the CPU's BLAS.", |case| case.metrics.ratio_to_blas),
        each("case_clock_hertz", "The median GPU's clock.", |case| case.telemetry.as_ref()?.clock_hertz),
        each("case_power_watts", "The median GPU's power.", |case| case.telemetry.as_ref()?.watts),
        each("case_temperature_celsius", "The median GPU's temperature.", |case| {
            case.telemetry.as_ref()?.celsius
        }),
    ]
}

/// The factors of the tree of whatever runs the GEMMs.
fn pop_factors(pop: &Pop) -> [(&'static str, Option<f64>); 6] {
    let tree = pop.working();
    [
        ("global", tree.global),
        ("computation_scalability", tree.computation_scalability),
        ("parallel", Some(tree.parallel)),
        ("load_balance", Some(tree.load_balance)),
        ("communication", Some(tree.communication)),
        ("orchestration", pop.device.as_ref().map(|device| device.orchestration)),
    ]
}

fn of_scaling() -> Vec<Gauge> {
    type Set = fn(&mut Series, &[&dyn ToString], &Point);
    let each = |name, more: &[&'static str], help, set: Set| {
        let names = [&["case", "layer", "tp", "mode", "ranks", "labels"], more].concat();
        gauge(name, &names, help, move |source, series| {
            for scaling in &source.report.scaling {
                let tp = scaling.layer.tp.iter().join("");
                for point in &scaling.points {
                    let labels = point.labels.iter().join(",");
                    set(
                        series,
                        &[&point.case, &scaling.layer.kind, &tp, &scaling.mode, &point.rank_count, &labels],
                        point,
                    );
                }
            }
        })
    };
    let of_pop = "A POP efficiency of the GPUs, or of the CPUs if they run the GEMMs.";
    vec![
        each("scaling_efficiency_ratio", &[], "Speed-up over the growth in ranks.", |series, own, point| {
            series.set(own, point.efficiency);
        }),
        each("scaling_pop_ratio", &["factor"], of_pop, |series, own, point| {
            for (factor, value) in point.pop.iter().flat_map(pop_factors) {
                series.set(&[own, &[&factor]].concat(), value);
            }
        }),
    ]
}

fn of_groups() -> Vec<Gauge> {
    let each = |name, help, value: fn(&bus::Point) -> Option<f64>| {
        let names = ["case", "op", "comm", "nodes", "ranks", "stride", "labels"];
        gauge(name, &names, help, move |source, series| {
            for point in source.curves.iter().flatten() {
                let bus::Point { record, case, nodes, .. } = point;
                let labels = labels_of(source.report, record);
                series.set(
                    &[&record.name, &case.op, &case.comm, nodes, &record.rank_count, &case.stride(), &labels],
                    value(point),
                );
            }
        })
    };
    vec![
        each(
            "group_bus_bytes_per_second",
            "The median group's bus bandwidth at a collective's largest message.",
            |point| Some(point.bytes_per_second),
        ),
        each(
            "group_slowest_bus_bytes_per_second",
            "The slowest group's bus bandwidth at that message.",
            |point| point.slowest().or(Some(point.bytes_per_second)),
        ),
        each("group_latency_seconds", "The median group's time for a message of up to 1 KiB.", |point| {
            point.latency
        }),
    ]
}

fn of_hosts() -> Vec<Gauge> {
    let of_ratio = "The rank's time over the median of its healthy peers.";
    vec![
        gauge("host_status", &["host", "status"], "1 for the status that the host has.", |source, series| {
            for host in &source.report.hosts {
                series.set(&[&host.node(), &host.status], 1.0);
            }
        }),
        gauge("host_listed", &["host"], "1 if the host is faulty or unchecked.", |source, series| {
            for host in &source.report.hosts {
                series.set(&[&host.node()], f64::from(host.status.is_listed()));
            }
        }),
        gauge(
            "rank_faulty",
            &["host", "local_rank"],
            "1 if the evidence points at the rank.",
            |source, series| {
                let faulty = source.report.faulty_ranks();
                for rank in &source.report.ranks {
                    series.set(&[&rank.node(), &rank.local_rank], f64::from(faulty.contains(&rank.rank)));
                }
            },
        ),
        gauge(
            "rank_time_ratio",
            &["host", "local_rank", "work", "labels"],
            of_ratio,
            |Source { report, .. }, series| {
                let labels = common_labels(report).iter().join(",");
                for (work, ratios) in ratios(report) {
                    for (rank, ratio) in ratios {
                        series.set(
                            &[&report.ranks[rank].node(), &report.ranks[rank].local_rank, &work, &labels],
                            ratio,
                        );
                    }
                }
            },
        ),
    ]
}

/// Sets the series of one GPU or NIC, whose own labels come first.
type SetDevice = fn(&mut Series, &[&dyn ToString], &Device, &Report);

fn set_status(series: &mut Series, own: &[&dyn ToString], device: &Device, _: &Report) {
    series.set(&[own, &[&device.status]].concat(), 1.0);
}

/// Its rates in FLOP, or else those in bytes.
fn set_rates<const ARE_FLOPS: bool>(
    series: &mut Series,
    own: &[&dyn ToString],
    device: &Device,
    report: &Report,
) {
    for &(record, rate) in &device.rates {
        if record.metrics.flops_per_second.is_some() == ARE_FLOPS {
            series.set(&[own, &[&record.name, &labels_of(report, record)]].concat(), rate);
        }
    }
}

fn of_gpus() -> Vec<Gauge> {
    let each = |name, more: &[&'static str], help, set: SetDevice| {
        gauge(name, &[&["host", "local_rank", "uuid"], more].concat(), help, move |source, series| {
            for device @ Device { rank, .. } in &source.processors {
                if let Some(uuid) = &rank.device.uuid {
                    set(series, &[&rank.node(), &rank.local_rank, uuid], device, source.report);
                }
            }
        })
    };
    let of_case = &["case", "labels"];
    vec![
        each("gpu_status", &["status"], "1 for the status that the GPU has.", set_status),
        each("gpu_flops_per_second", of_case, "The arithmetic rate of the GPU's rank.", set_rates::<true>),
        each(
            "gpu_bytes_per_second",
            of_case,
            "The memory or copy rate of the GPU's rank.",
            set_rates::<false>,
        ),
        each(
            "gpu_temperature_celsius",
            &[],
            "The GPU's temperature in its hottest case.",
            |series, own, gpu, _| series.set(own, gpu.celsius),
        ),
        each("gpu_power_watts", &[], "The GPU's power in its hungriest case.", |series, own, gpu, _| {
            series.set(own, gpu.watts)
        }),
    ]
}

fn of_nics() -> Vec<Gauge> {
    let each = |name, more: &[&'static str], help, set: SetDevice| {
        gauge(name, &[&["host", "nic"], more].concat(), help, move |source, series| {
            for device @ Device { rank, .. } in &source.nics {
                set(series, &[&rank.node(), &rank.likely_nic().unwrap_or_default()], device, source.report);
            }
        })
    };
    let of_rate = "The median rate of the NIC's links to other hosts.";
    vec![
        each("nic_status", &["status"], "1 for the status that the NIC has.", set_status),
        each("nic_bytes_per_second", &["case", "labels"], of_rate, set_rates::<false>),
    ]
}
