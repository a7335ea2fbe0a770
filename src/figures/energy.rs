//! A result's energy, and its FLOP or bytes per joule.

use crate::{
    report::Record,
    types::{DeviceKind, Meter},
};

/// Several sets of meters can cover a device. This takes the first set that the record has.
pub fn complete(record: &mut Record) {
    let sets: [&[Meter]; 2] = match record.device {
        DeviceKind::Cuda => [&[Meter::Nvml], &[Meter::CrayAccelerator]],
        DeviceKind::Cpu => [&[Meter::RaplPackage, Meter::RaplDram], &[Meter::CrayCpu, Meter::CrayMemory]],
    };
    let total = |meters: &&[Meter]| {
        let own = record.energy.iter().filter(|energy| meters.contains(&energy.meter));
        own.map(|energy| (energy.watts, energy.joules)).reduce(|sum, next| (sum.0 + next.0, sum.1 + next.1))
    };
    if let Some((watts, joules)) = sets.iter().find_map(total).filter(|(watts, _)| *watts > 0.0) {
        let metrics = &mut record.metrics;
        metrics.joules = Some(joules);
        metrics.flops_per_joule = metrics.flops_per_second.map(|rate| rate / watts);
        metrics.bytes_per_joule = metrics.bytes_per_second.map(|rate| rate / watts);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Report,
        report::{Energy, case::Scope},
    };

    #[test]
    fn a_cpu_counts_its_package_and_memory_and_no_meter_that_overlaps_them() {
        let mut record =
            Record::planned(Report::fixture().results.swap_remove(0).case, Scope::on(DeviceKind::Cpu));
        let meters = [
            (Meter::RaplPackage, 80.0),
            (Meter::RaplDram, 20.0),
            (Meter::CrayCpu, 90.0),
            (Meter::Nvml, 70.0),
        ];
        record.energy =
            meters.map(|(meter, watts)| Energy { meter, counters: 1, watts, joules: watts / 2.0 }).into();
        record.metrics.flops_per_second = Some(1e3);
        complete(&mut record);
        assert_eq!(
            (record.metrics.joules, record.metrics.flops_per_joule, record.metrics.bytes_per_joule),
            (Some(50.0), Some(10.0), None)
        );
    }
}
