//! What the GPUs' own sensors say: throttling, memory errors and a PCIe link that trained down.

use itertools::Itertools;

use crate::report::{
    Finding,
    FindingCode::{self, EccErrors, PcieDegraded, PowerCap, Throttled},
    Health, Pcie, Rank, Record,
    Severity::{self, Error, Info, Warning},
    Throttle,
};

const THROTTLES: [(Throttle, FindingCode, Severity, &str); 4] = [
    (Throttle::Thermal, Throttled, Warning, "was slowed by heat; check its cooling"),
    (
        Throttle::Hardware,
        Throttled,
        Warning,
        "was slowed by its hardware; check its cooling and power supply",
    ),
    (
        Throttle::PowerBrake,
        Throttled,
        Warning,
        "was slowed by the power brake; check the node's power supply",
    ),
    (Throttle::PowerCap, PowerCap, Info, "reached its power cap, which is normal under load"),
];

pub fn find(ranks: &[Rank], results: &[Record]) -> Vec<Finding> {
    let throttled = THROTTLES.into_iter().filter_map(|(cause, code, severity, text)| {
        let readings =
            results.iter().flat_map(|record| record.members.iter().zip(&record.per_rank.telemetry));
        let found = readings.filter(|(_, gpu)| gpu.throttle.contains(&cause)).map(|(&rank, _)| rank);
        let found = found.sorted().dedup().collect_vec();
        (!found.is_empty())
            .then(|| Finding { severity, ..Finding::about(code, ranks, found, &format!("the GPU {text}")) })
    });
    let of_rank = |rank: &Rank| {
        let gpu = rank.device.pci.as_deref().unwrap_or(&rank.device.name);
        let finding = |(code, severity, text)| Finding {
            severity,
            ..Finding::about(code, ranks, vec![rank.rank], &format!("GPU {gpu} {text}"))
        };
        rank.health.iter().flat_map(faults).map(finding).collect_vec()
    };
    throttled.chain(ranks.iter().flat_map(of_rank)).collect()
}

fn faults(health: &Health) -> impl Iterator<Item = (FindingCode, Severity, String)> + use<> {
    let [corrected, uncorrected] =
        [health.ecc_corrected, health.ecc_uncorrected].map(Option::unwrap_or_default);
    let (severity, fix) = if uncorrected > 0 {
        (Error, "drain the node")
    } else {
        (Warning, "watch `nvidia-smi -q -d ECC,ROW_REMAPPER`")
    };
    let ecc = (corrected > 0 || uncorrected > 0).then(|| {
        let counts = format!("{corrected} corrected and {uncorrected} uncorrected");
        (EccErrors, severity, format!("had {counts} ECC errors during the run; {fix}"))
    });
    let pcie = health.pcie.and_then(|Pcie { generation, width, most_generation, most_width }| {
        let text = format!(
            "has PCIe {generation} x{width} under load, and could have {most_generation} x{most_width}; \
             reseat it, or check the slot's settings"
        );
        (generation < most_generation || width < most_width).then_some((PcieDegraded, Warning, text))
    });
    ecc.into_iter().chain(pcie)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Report;

    fn found(change: impl FnOnce(&mut Report)) -> Vec<(FindingCode, Severity)> {
        let mut report = Report::fixture();
        change(&mut report);
        find(&report.ranks, &report.results).iter().map(|finding| (finding.code, finding.severity)).collect()
    }

    #[test]
    fn heat_is_a_warning_and_the_power_cap_only_information() {
        assert_eq!(found(|_| {}), [(PowerCap, Info)]);
        let hot =
            found(|report| _ = report.results[0].per_rank.telemetry[0].throttle.insert(Throttle::Thermal));
        assert_eq!(hot, [(Throttled, Warning), (PowerCap, Info)]);
    }

    #[test]
    fn new_memory_errors_and_a_narrow_or_slow_link_are_found() {
        let with = |[corrected, uncorrected]: [u64; 2], [generation, width]: [u32; 2]| {
            let pcie = Some(Pcie { generation, width, most_generation: 5, most_width: 16 });
            let health = Health { ecc_corrected: Some(corrected), ecc_uncorrected: Some(uncorrected), pcie };
            found(|report| report.ranks[0].health = Some(health)).split_off(1)
        };
        assert_eq!(with([0, 0], [5, 16]), []);
        assert_eq!(with([3, 0], [5, 8]), [(EccErrors, Warning), (PcieDegraded, Warning)]);
        assert_eq!(with([0, 1], [3, 16]), [(EccErrors, Error), (PcieDegraded, Warning)]);
    }
}
