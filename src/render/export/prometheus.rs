//! Gauges for node_exporter's textfile collector: for the run, and for each case, host, GPU and NIC.

use anyhow::Result;
use clap::ValueEnum;
use itertools::Itertools;
use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

use super::devices::{self, Device};
use crate::{
    report::{FindingCode, Outcome, Record, Report, Status},
    verdict::speed::standings,
};

/// A gauge with a series for each case.
struct CaseGauge {
    name: &'static str,
    help: &'static str,
    figure: fn(&Record) -> Option<f64>,
}

const CASE_GAUGES: [CaseGauge; 9] = [
    CaseGauge {
        name: "case_seconds",
        help: "The median time of one operation.",
        figure: |record| Some(record.seconds?.median),
    },
    CaseGauge {
        name: "case_flops_per_second",
        help: "The median rank's arithmetic rate.",
        figure: |record| record.metrics.flops_per_second,
    },
    CaseGauge {
        name: "case_bytes_per_second",
        help: "The median rank's or link's rate.",
        figure: |record| record.metrics.bytes_per_second,
    },
    CaseGauge {
        name: "case_bus_bytes_per_second",
        help: "A collective's load on one rank's link.",
        figure: |record| record.metrics.bus_bytes_per_second,
    },
    CaseGauge {
        name: "case_peak_ratio",
        help: "The rate over the device's derived peak.",
        figure: |record| record.metrics.share_of_peak,
    },
    CaseGauge {
        name: "case_cublas_ratio",
        help: "The rate over that of cuBLAS.",
        figure: |record| record.metrics.ratio_to_cublas,
    },
    CaseGauge {
        name: "case_clock_hertz",
        help: "The median GPU's clock.",
        figure: |record| record.telemetry.as_ref()?.clock_hertz,
    },
    CaseGauge {
        name: "case_power_watts",
        help: "The median GPU's power.",
        figure: |record| record.telemetry.as_ref()?.watts,
    },
    CaseGauge {
        name: "case_temperature_celsius",
        help: "The median GPU's temperature.",
        figure: |record| record.telemetry.as_ref()?.celsius,
    },
];

struct Gauges(Registry);

impl Gauges {
    fn add(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        let gauge = GaugeVec::new(Opts::new(format!("tpbench_{name}"), help), labels)?;
        self.0.register(Box::new(gauge.clone()))?;
        Ok(gauge)
    }
}

fn set(gauge: &GaugeVec, labels: &[&dyn ToString], value: f64) {
    gauge.with_label_values(&labels.iter().map(|label| label.to_string()).collect_vec()).set(value);
}

fn labels_of(record: &Record) -> String {
    record.labels.iter().join(",")
}

pub fn render(report: &Report) -> Result<String> {
    let gauges = Gauges(Registry::new());
    for add in [add_run, add_cases, add_hosts, add_gpus, add_nics] {
        add(&gauges, report)?;
    }
    Ok(TextEncoder::new().encode_to_string(&gauges.0.gather())?)
}

fn add_run(gauges: &Gauges, report: &Report) -> Result<()> {
    let run = &report.run;
    let info = gauges.add("run_info", "The release that ran, and how it ended.", &["version", "outcome"])?;
    set(&info, &[&run.version, &run.outcome], 1.0);
    set(
        &gauges.add("run_timestamp_seconds", "When the run began.", &[])?,
        &[],
        run.started.as_second() as f64,
    );
    let is_healthy = run.outcome == Outcome::Passed && report.warnings().next().is_none();
    set(&gauges.add("run_healthy", "1 if the run passed with no warning.", &[])?, &[], f64::from(is_healthy));
    let results = gauges.add("results", "Results by status.", &["status"])?;
    Status::value_variants().iter().for_each(|status| set(&results, &[status], report.count(*status) as f64));
    let findings = gauges.add("findings", "Findings by code.", &["code"])?;
    let counts = report.findings.iter().counts_by(|finding| finding.code);
    FindingCode::value_variants()
        .iter()
        .for_each(|code| set(&findings, &[code], *counts.get(code).unwrap_or(&0) as f64));
    Ok(())
}

/// A wrong result has no rate.
fn add_cases(gauges: &Gauges, report: &Report) -> Result<()> {
    for CaseGauge { name, help, figure } in CASE_GAUGES {
        let gauge = gauges.add(name, help, &["case", "benchmark", "device", "labels"])?;
        for record in report.results.iter().filter(|record| record.status != Status::Failed) {
            if let Some(figure) = figure(record) {
                set(&gauge, &[&record.name, &record.benchmark(), &record.device, &labels_of(record)], figure);
            }
        }
    }
    let efficiency = gauges.add(
        "scaling_efficiency_ratio",
        "Speed-up over the growth in ranks.",
        &["case", "mode", "ranks", "labels"],
    )?;
    for series in &report.scaling {
        for point in &series.points {
            let labels = point.labels.iter().join(",");
            set(&efficiency, &[&point.case, &series.mode, &point.rank_count, &labels], point.efficiency);
        }
    }
    Ok(())
}

fn add_hosts(gauges: &Gauges, report: &Report) -> Result<()> {
    let status = gauges.add("host_status", "1 for the status that the host has.", &["host", "status"])?;
    let listed = gauges.add("host_listed", "1 if the host is faulty or unchecked.", &["host"])?;
    for host in &report.hosts {
        set(&status, &[&host.node(), &host.status], 1.0);
        set(&listed, &[&host.node()], f64::from(host.status.is_listed()));
    }
    let faulty =
        gauges.add("rank_faulty", "1 if the evidence points at the rank.", &["host", "local_rank"])?;
    let faulty_ranks = report.faulty_ranks();
    for rank in &report.ranks {
        set(&faulty, &[&rank.host, &rank.local_rank], f64::from(faulty_ranks.contains(&rank.rank)));
    }
    let help = "The rank's time over the median of the ranks with the same device.";
    let ratio = gauges.add("rank_time_ratio", help, &["host", "local_rank", "work", "labels"])?;
    let labels = crate::render::text::common_labels(report).iter().join(",");
    for (work, ratios) in standings(report) {
        for (rank, figure) in ratios {
            set(&ratio, &[&report.ranks[rank].host, &report.ranks[rank].local_rank, &work, &labels], figure);
        }
    }
    Ok(())
}

fn add_gpus(gauges: &Gauges, report: &Report) -> Result<()> {
    let add =
        |name, help, more: &[&str]| gauges.add(name, help, &[&["host", "local_rank", "uuid"], more].concat());
    let statuses = add("gpu_status", "1 for the status that the GPU has.", &["status"])?;
    let flops = add("gpu_flops_per_second", "The arithmetic rate of the GPU's rank.", &["case", "labels"])?;
    let bytes =
        add("gpu_bytes_per_second", "The memory or copy rate of the GPU's rank.", &["case", "labels"])?;
    let temperature = add("gpu_temperature_celsius", "The GPU's temperature in its hottest case.", &[])?;
    let power = add("gpu_power_watts", "The GPU's power in its hungriest case.", &[])?;
    for Device { rank, status, rates, celsius, watts } in devices::processors(report) {
        let Some(uuid) = &rank.device.uuid else { continue };
        let node = rank.node();
        let own: [&dyn ToString; 3] = [&node, &rank.local_rank, uuid];
        set(&statuses, &[&own[..], &[&status]].concat(), 1.0);
        celsius.inspect(|&celsius| set(&temperature, &own, celsius));
        watts.inspect(|&watts| set(&power, &own, watts));
        for (record, rate) in rates {
            let gauge = if record.metrics.flops_per_second.is_some() { &flops } else { &bytes };
            set(gauge, &[&own[..], &[&record.name, &labels_of(record)]].concat(), rate);
        }
    }
    Ok(())
}

fn add_nics(gauges: &Gauges, report: &Report) -> Result<()> {
    let statuses =
        gauges.add("nic_status", "1 for the status that the NIC has.", &["host", "nic", "status"])?;
    let help = "The median rate of the NIC's links to other hosts.";
    let bytes = gauges.add("nic_bytes_per_second", help, &["host", "nic", "case", "labels"])?;
    for Device { rank, status, rates, .. } in devices::nics(report) {
        let nic = rank.likely_nic().unwrap_or_default();
        set(&statuses, &[&rank.node(), &nic, &status], 1.0);
        for (record, rate) in rates {
            set(&bytes, &[&rank.node(), &nic, &record.name, &labels_of(record)], rate);
        }
    }
    Ok(())
}
