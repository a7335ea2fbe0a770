//! GPUs that heat or power held back, during a case or between cases.

use itertools::Itertools;

use crate::report::{DeviceInfo, Finding, Hardware, Rank, Record, Slowdown, Telemetry, Throttle};

/// A hardware slowdown at least halves the clock. A GPU at its power cap stays above this share of its highest.
const SLOWED_CLOCK: f64 = 0.6;

fn was_slow(gpu: &Telemetry, device: &DeviceInfo) -> bool {
    let clock = gpu.slowdown.map_or(gpu.clock_hertz, |slowdown| slowdown.clock_hertz);
    clock.zip(device.clock_hertz).is_none_or(|(clock, highest)| clock < SLOWED_CLOCK * highest)
}

/// Whether `cause` really held a GPU back.
fn was_throttled(cause: Throttle, gpu: &Telemetry, device: &DeviceInfo) -> bool {
    let lasted = gpu.slowdown.is_none_or(|slowdown| slowdown.readings >= Slowdown::FEWEST_READINGS);
    gpu.throttle.contains(&cause)
        && match cause {
            Throttle::Hardware | Throttle::PowerBrake => lasted && was_slow(gpu, device),
            Throttle::Thermal => lasted,
            _ => true,
        }
}

pub fn find(ranks: &[Rank], results: &[Record]) -> Vec<Finding> {
    let finding = |reason| {
        let readings =
            results.iter().flat_map(|record| record.members.iter().zip(&record.per_rank.telemetry));
        let outside =
            ranks.iter().filter_map(|rank| Some((&rank.rank, rank.health.as_ref()?.throttled.as_ref()?)));
        // Outside a case the load may be another job's, and it is normal for that to cost a little of the clock.
        let outside = outside.filter(|&(&rank, gpu)| was_slow(gpu, &ranks[rank].device));
        let found =
            readings.chain(outside).filter(|&(&rank, gpu)| was_throttled(reason, gpu, &ranks[rank].device));
        let found = found.map(|(&rank, _)| rank).sorted().dedup().collect_vec();
        (!found.is_empty()).then(|| Finding::on_ranks(ranks, found, Hardware::Slowed { reason }))
    };
    [Throttle::Thermal, Throttle::Hardware, Throttle::PowerBrake, Throttle::PowerCap]
        .into_iter()
        .filter_map(finding)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{
        FindingCode::{self, PowerCap, Throttled},
        Report,
        Severity::{self, Info, Warning},
    };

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
    fn a_hardware_slowdown_must_last_and_lower_the_clock() {
        // Each reading's clock in MHz, negative where the driver reports a slowdown.
        let is_accused = |clocks: &[i32]| {
            let reading = |&clock: &i32| Telemetry {
                clock_hertz: Some(1e6 * f64::from(clock.abs())),
                throttle: (clock < 0).then_some(Throttle::Hardware).into_iter().collect(),
                ..Telemetry::default()
            };
            let slowdown = Slowdown::longest_in(&clocks.iter().map(reading).collect_vec());
            let typical = Telemetry { slowdown, ..reading(&-1980) };
            found(|report| report.results[0].per_rank.telemetry[0] = typical).contains(&(Throttled, Warning))
        };
        assert!(is_accused(&[1980, 1980, 1980, 1980, -990, -990, -495]));
        assert!(!is_accused(&[1980, -990, 1980, -990, -990, 1980]));
        assert!(!is_accused(&[-1980, -1410, -1410, -1410]));
    }
}
