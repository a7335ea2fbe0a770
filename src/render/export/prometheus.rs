//! Gauges for node_exporter's textfile collector: for the run, and for each case, host, GPU and NIC.

use anyhow::Result;
use clap::ValueEnum;
use itertools::Itertools;
use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

use super::labels;
use crate::{
    render::words::common_labels,
    report::{FindingCode, Outcome, Record, Report, Status},
    verdict::parts::{Device, nics, processors, ratios},
};

struct Gauges(Registry);
struct Gauge(GaugeVec);

impl Gauges {
    fn add(&self, name: &str, labels: &[&str], help: &str) -> Result<Gauge> {
        let gauge = GaugeVec::new(Opts::new(format!("tpbench_{name}"), help), labels)?;
        self.0.register(Box::new(gauge.clone()))?;
        Ok(Gauge(gauge))
    }
}

impl Gauge {
    /// An unknown value makes no series.
    fn set(&self, labels: &[&dyn ToString], value: impl Into<Option<f64>>) {
        if let Some(value) = value.into() {
            self.0.with_label_values(&labels.iter().map(|label| label.to_string()).collect_vec()).set(value);
        }
    }
}

fn labels_of(report: &Report, record: &Record) -> String {
    labels(report, &[record]).iter().join(",")
}

pub fn prometheus(report: &Report) -> Result<String> {
    let gauges = Gauges(Registry::new());
    for add in [add_run, add_cases, add_hosts, add_gpus, add_nics] {
        add(&gauges, report)?;
    }
    Ok(TextEncoder::new().encode_to_string(&gauges.0.gather())?)
}

fn add_run(gauges: &Gauges, report: &Report) -> Result<()> {
    let run = &report.run;
    let is_healthy = run.outcome == Outcome::Passed && report.warnings().next().is_none();
    let info = gauges.add("run_info", &["version", "outcome"], "The release that ran, and how it ended.")?;
    info.set(&[&run.version, &run.outcome], 1.0);
    gauges.add("run_timestamp_seconds", &[], "When the run began.")?.set(&[], run.started.as_second() as f64);
    gauges.add("run_healthy", &[], "1 if the run passed with no warning.")?.set(&[], f64::from(is_healthy));
    gauges.add("run_drill", &[], "1 if a fault was injected.")?.set(&[], f64::from(report.is_drill()));
    let results = gauges.add("results", &["status"], "Results by status.")?;
    for status in Status::value_variants() {
        results.set(&[status], report.count(*status) as f64);
    }
    let findings = gauges.add("findings", &["code"], "Findings by code.")?;
    for code in FindingCode::value_variants() {
        findings.set(&[code], report.findings.iter().filter(|finding| finding.code == *code).count() as f64);
    }
    Ok(())
}

/// A wrong result has no rate.
fn add_cases(gauges: &Gauges, report: &Report) -> Result<()> {
    let add = |name, help| gauges.add(name, &["case", "benchmark", "device", "labels"], help);
    let seconds = add("case_seconds", "The median time of one operation.")?;
    let flops = add("case_flops_per_second", "The median rank's arithmetic rate.")?;
    let bytes = add("case_bytes_per_second", "The median rank's or link's rate.")?;
    let bus_bytes = add("case_bus_bytes_per_second", "A collective's load on one rank's link.")?;
    let of_peak = add("case_peak_ratio", "The rate over the device's derived peak.")?;
    let of_cublas = add("case_cublas_ratio", "The rate over that of cuBLAS.")?;
    let of_blas = add("case_blas_ratio", "The rate over that of the CPU's BLAS.")?;
    let clock = add("case_clock_hertz", "The median GPU's clock.")?;
    let power = add("case_power_watts", "The median GPU's power.")?;
    let temperature = add("case_temperature_celsius", "The median GPU's temperature.")?;
    for record in report.results.iter().filter(|record| record.status != Status::Failed) {
        let own: &[&dyn ToString] =
            &[&record.name, &record.benchmark(), &record.device, &labels_of(report, record)];
        seconds.set(own, record.seconds.map(|time| time.median));
        flops.set(own, record.metrics.flops_per_second);
        bytes.set(own, record.metrics.bytes_per_second);
        bus_bytes.set(own, record.metrics.bus_bytes_per_second);
        of_peak.set(own, record.metrics.share_of_peak);
        of_cublas.set(own, record.metrics.ratio_to_cublas);
        of_blas.set(own, record.metrics.ratio_to_blas);
        if let Some(telemetry) = &record.telemetry {
            clock.set(own, telemetry.clock_hertz);
            power.set(own, telemetry.watts);
            temperature.set(own, telemetry.celsius);
        }
    }
    let help = "Speed-up over the growth in ranks.";
    let efficiency = gauges.add("scaling_efficiency_ratio", &["case", "mode", "ranks", "labels"], help)?;
    for series in &report.scaling {
        for point in &series.points {
            let labels = point.labels.iter().join(",");
            efficiency.set(&[&point.case, &series.mode, &point.rank_count, &labels], point.efficiency);
        }
    }
    Ok(())
}

fn add_hosts(gauges: &Gauges, report: &Report) -> Result<()> {
    let status = gauges.add("host_status", &["host", "status"], "1 for the status that the host has.")?;
    let listed = gauges.add("host_listed", &["host"], "1 if the host is faulty or unchecked.")?;
    for host in &report.hosts {
        status.set(&[&host.node(), &host.status], 1.0);
        listed.set(&[&host.node()], f64::from(host.status.is_listed()));
    }
    let faulty =
        gauges.add("rank_faulty", &["host", "local_rank"], "1 if the evidence points at the rank.")?;
    let faulty_ranks = report.faulty_ranks();
    for rank in &report.ranks {
        faulty.set(&[&rank.node(), &rank.local_rank], f64::from(faulty_ranks.contains(&rank.rank)));
    }
    let help = "The rank's time over the median of its healthy peers.";
    let ratio = gauges.add("rank_time_ratio", &["host", "local_rank", "work", "labels"], help)?;
    let labels = common_labels(report).iter().join(",");
    for (work, ratios) in ratios(report) {
        for (rank, figure) in ratios {
            ratio.set(&[&report.ranks[rank].node(), &report.ranks[rank].local_rank, &work, &labels], figure);
        }
    }
    Ok(())
}

fn add_gpus(gauges: &Gauges, report: &Report) -> Result<()> {
    let add =
        |name, more: &[&str], help| gauges.add(name, &[&["host", "local_rank", "uuid"], more].concat(), help);
    let statuses = add("gpu_status", &["status"], "1 for the status that the GPU has.")?;
    let flops = add("gpu_flops_per_second", &["case", "labels"], "The arithmetic rate of the GPU's rank.")?;
    let bytes =
        add("gpu_bytes_per_second", &["case", "labels"], "The memory or copy rate of the GPU's rank.")?;
    let temperature = add("gpu_temperature_celsius", &[], "The GPU's temperature in its hottest case.")?;
    let power = add("gpu_power_watts", &[], "The GPU's power in its hungriest case.")?;
    for Device { rank, status, rates, celsius, watts } in processors(report) {
        let Some(uuid) = &rank.device.uuid else { continue };
        let own: &[&dyn ToString] = &[&rank.node(), &rank.local_rank, uuid];
        statuses.set(&[own, &[&status]].concat(), 1.0);
        temperature.set(own, celsius);
        power.set(own, watts);
        for (record, rate) in rates {
            let gauge = if record.metrics.flops_per_second.is_some() { &flops } else { &bytes };
            gauge.set(&[own, &[&record.name, &labels_of(report, record)]].concat(), rate);
        }
    }
    Ok(())
}

fn add_nics(gauges: &Gauges, report: &Report) -> Result<()> {
    let statuses =
        gauges.add("nic_status", &["host", "nic", "status"], "1 for the status that the NIC has.")?;
    let help = "The median rate of the NIC's links to other hosts.";
    let bytes = gauges.add("nic_bytes_per_second", &["host", "nic", "case", "labels"], help)?;
    for Device { rank, status, rates, .. } in nics(report) {
        let nic = rank.likely_nic().unwrap_or_default();
        statuses.set(&[&rank.node(), &nic, &status], 1.0);
        for (record, rate) in rates {
            bytes.set(&[&rank.node(), &nic, &record.name, &labels_of(report, record)], rate);
        }
    }
    Ok(())
}
