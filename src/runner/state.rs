//! The state of a rank's GPU and of its node's NICs and memory, from before a run to its end.

use std::time::Instant;

use crate::{
    cluster::{sysfs, sysfs::PortWatch},
    device::Sensors,
    report::{Health, HostEcc, Occupancy, Probe},
    types::DeviceKind,
};

/// What a rank knows of its hardware from before the run, beside what its sensors remember.
pub struct StateWatch {
    began: Instant,
    kind: DeviceKind,
    occupancy: Option<Occupancy>,
    ports: Option<PortWatch>,
    host_ecc: Option<HostEcc>,
}

impl StateWatch {
    /// One rank of each node `watches_node`.
    pub fn begin(kind: DeviceKind, occupancy: Option<Occupancy>, watches_node: bool) -> Self {
        Self {
            began: Instant::now(),
            kind,
            occupancy,
            ports: watches_node.then(PortWatch::begin),
            host_ecc: watches_node.then(sysfs::host_ecc).flatten(),
        }
    }

    /// `None` if the rank has neither a GPU nor anything of its node to watch.
    pub fn read(&self, sensors: Option<&dyn Sensors>) -> Option<Health> {
        let mut health = sensors.map(Sensors::health).unwrap_or_default();
        health.occupancy = self.occupancy;
        if self.kind == DeviceKind::Cuda && self.occupancy.is_none() {
            health.unchecked.insert(if sensors.is_some() { Probe::OtherProcesses } else { Probe::Nvml });
        }
        health.ports = self.ports.as_ref().map(|ports| ports.read(&mut health.unchecked)).unwrap_or_default();
        health.host_ecc = self.host_ecc.and_then(|before| {
            let now = sysfs::host_ecc()?;
            Some(HostEcc {
                corrected: now.corrected.checked_sub(before.corrected)?,
                uncorrected: now.uncorrected.checked_sub(before.uncorrected)?,
            })
        });
        let seconds = Some(self.began.elapsed().as_secs_f64());
        (health != Health::default()).then_some(Health { seconds, ..health })
    }
}
