//! A GPU's clock, power, throttling and health, through NVML. None of it needs a CUDA context.
//!
//! A [`Monitor`] takes a `snapshot` of the state when it is opened, and compares later ones with that. `nvml` finds
//! the GPU and makes the calls that the `nvml-wrapper` crate lacks.

mod nvml;
mod snapshot;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    thread,
    time::Duration,
};

use nvml_wrapper::{
    EventSet,
    bitmasks::{device::ThrottleReasons as Reasons, event::EventTypes},
    enum_wrappers::device::{Clock, TemperatureSensor, TemperatureThreshold},
    enums::event::XidError,
};

pub use self::{
    nvml::{Census, census, driver_version, serial},
    snapshot::{is_reserved, occupancy},
};
use self::{
    nvml::{Field, Gpu},
    snapshot::Snapshot,
};
use super::Visible;
use crate::{
    device::Sensors,
    report::{ErrorCounter, Health, NvmlStatus, Pcie, Probe, Slowdown, Telemetry, Throttle},
};

/// The most events taken in one reading, since a broken GPU can raise them without end.
const MOST_EVENTS: usize = 1000;
/// NVML's code for an Xid that it does not know.
const UNKNOWN_XID: u64 = 999;
/// Between the readings that tell a lasting slowdown from a change of the clock.
const SLOWDOWN_PAUSE: Duration = Duration::from_millis(100);

/// One GPU's sensors.
pub struct Monitor {
    gpu: Gpu,
    /// Whether C2C joins it to its CPU, in place of PCIe.
    is_coherent: bool,
    at_start: Snapshot,
    xid_events: Option<EventSet<'static>>,
    xids: RefCell<BTreeSet<u64>>,
    /// An idle link drops to a lower generation.
    best_pcie: Cell<Option<Pcie>>,
    hottest_memory: Cell<Option<u64>>,
}

impl Monitor {
    /// For a MIG instance, it watches the whole GPU.
    pub fn open(visible: &Visible) -> Option<Self> {
        let gpu = Gpu { device: nvml::whole_gpu(&visible.info)?, statuses: RefCell::default() };
        let is_coherent = visible.is_coherent();
        let events = gpu.device.nvml().create_event_set().ok();
        Some(Self {
            xid_events: events
                .and_then(|set| gpu.device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok()),
            at_start: Snapshot::take(&gpu, is_coherent),
            gpu,
            is_coherent,
            xids: RefCell::default(),
            best_pcie: Cell::default(),
            hottest_memory: Cell::default(),
        })
    }

    fn pcie(&self) -> Option<Pcie> {
        let gpu = (!self.is_coherent).then_some(&self.gpu.device)?;
        Some(Pcie {
            generation: gpu.current_pcie_link_gen().ok()?,
            width: gpu.current_pcie_link_width().ok()?,
            most_generation: gpu.max_pcie_link_gen().ok()?,
            most_width: gpu.max_pcie_link_width().ok()?,
        })
    }

    /// A GPU without the sensor may answer with zero.
    fn hottest_memory(&self) -> Option<u64> {
        let now = nvml::field(&self.gpu, Field::MemoryTemperature).filter(|&celsius| celsius > 0);
        self.hottest_memory.update(|hottest| hottest.max(now));
        self.hottest_memory.get()
    }

    /// A Grace module shares one budget between its CPU and GPU, so there the limit that was set is compared.
    fn power_limit_watts(&self) -> Option<u32> {
        let limit = self.gpu.ask(|gpu| {
            if self.is_coherent { gpu.power_management_limit() } else { gpu.enforced_power_limit() }
        });
        limit.map(|milliwatts| milliwatts / 1000)
    }

    fn xids(&self) -> BTreeSet<u64> {
        let events = (0..MOST_EVENTS).map_while(|_| self.xid_events.as_ref()?.wait(0).ok());
        let code = |xid| if let XidError::Value(code) = xid { code } else { UNKNOWN_XID };
        self.xids.borrow_mut().extend(events.filter_map(|event| event.event_data).map(code));
        self.xids.borrow().clone()
    }

    /// The clock and its reasons, if several readings in a row show heat or a lack of power.
    fn throttled(&self) -> Option<Telemetry> {
        let mut readings = Vec::new();
        while readings.len() < Slowdown::FEWEST_READINGS {
            if !readings.is_empty() {
                thread::sleep(SLOWDOWN_PAUSE);
            }
            readings.push(Some(self.read()).filter(|now| now.throttle.iter().any(|cause| cause.is_fault()))?);
        }
        Some(Telemetry { slowdown: Slowdown::longest_in(&readings), ..readings.pop()? })
    }

    /// What a GPU in need of repair does not answer is part of that finding.
    fn unchecked(&self, health: &Health) -> BTreeSet<Probe> {
        if health.statuses.iter().any(|&status| status != NvmlStatus::CorruptedInforom) {
            return BTreeSet::new();
        }
        let has = |counter| health.link_errors.contains_key(&counter);
        let uses_nvlink = health.nvlink.is_some_and(|links| links.up > 0);
        let was_read = [
            (Probe::Ecc, health.ecc_uncorrected.is_some()),
            (Probe::RowRemaps, health.row_remaps.is_some()),
            (Probe::RecoveryAction, health.recovery_action.is_some()),
            (Probe::Sram, health.sram.is_some()),
            (Probe::Xid, self.xid_events.is_some()),
            (Probe::Nvlink, health.nvlink.is_some()),
            (Probe::NvlinkErrors, !uses_nvlink || has(ErrorCounter::NvlinkRecoveries)),
            (Probe::C2c, !self.is_coherent || health.c2c.is_some()),
            (Probe::C2cErrors, !self.is_coherent || has(ErrorCounter::C2cCrc)),
            (Probe::PcieReplays, has(ErrorCounter::PcieReplays)),
            (Probe::MemoryTemperature, health.memory_celsius.is_some()),
            (Probe::PowerLimit, health.power_limit_watts.is_some()),
            (Probe::Vbios, health.vbios.is_some()),
            (Probe::Firmware, health.firmware.is_some()),
        ];
        was_read.into_iter().filter(|(_, was_read)| !was_read).map(|(probe, _)| probe).collect()
    }
}

impl Sensors for Monitor {
    fn note_load(&self) {
        self.best_pcie.update(|best| best.max(self.pcie()));
        self.hottest_memory();
    }

    fn health(&self) -> Health {
        let gpu = &self.gpu;
        let mut health = Health {
            xids: self.xids(),
            pcie: self.best_pcie.get(),
            fabric: nvml::registration(gpu),
            mig: gpu.ask(|gpu| gpu.mig_mode()).is_some_and(|mode| mode.current != 0),
            throttled: self.throttled(),
            memory_celsius: self.hottest_memory().map(|celsius| celsius as f64),
            memory_limit_celsius: gpu
                .ask(|gpu| gpu.temperature_threshold(TemperatureThreshold::MemoryMax))
                .map(f64::from),
            power_limit_watts: self.power_limit_watts(),
            vbios: gpu.ask(|gpu| gpu.vbios_version()),
            firmware: gpu.ask(|gpu| gpu.gsp_firmware_version()),
            ecc_enabled: gpu.ask(|gpu| gpu.is_ecc_enabled()).map(|mode| mode.currently_enabled),
            ..Snapshot::take(gpu, self.is_coherent).since(&self.at_start)
        };
        health.statuses = gpu.statuses.borrow().clone();
        health.lost = health.statuses.contains(&NvmlStatus::GpuLost);
        Health { unchecked: self.unchecked(&health), ..health }
    }

    fn read(&self) -> Telemetry {
        let gpu = &self.gpu;
        let instant = nvml::field(gpu, Field::InstantPower).map(|milliwatts| milliwatts as u32);
        let reasons = gpu.ask(|gpu| gpu.current_throttle_reasons()).unwrap_or(Reasons::empty());
        let known = [
            (Reasons::SW_POWER_CAP, Throttle::PowerCap),
            (Reasons::SW_THERMAL_SLOWDOWN | Reasons::HW_THERMAL_SLOWDOWN, Throttle::Thermal),
            (Reasons::HW_SLOWDOWN, Throttle::Hardware),
            (Reasons::HW_POWER_BRAKE_SLOWDOWN, Throttle::PowerBrake),
            (Reasons::APPLICATIONS_CLOCKS_SETTING, Throttle::ClockSetting),
            (Reasons::SYNC_BOOST, Throttle::SyncBoost),
        ];
        Telemetry {
            clock_hertz: gpu.ask(|gpu| gpu.clock_info(Clock::SM)).map(|megahertz| 1e6 * f64::from(megahertz)),
            watts: instant
                .or_else(|| gpu.ask(|gpu| gpu.power_usage()))
                .map(|milliwatts| f64::from(milliwatts) / 1e3),
            celsius: gpu.ask(|gpu| gpu.temperature(TemperatureSensor::Gpu)).map(f64::from),
            throttle: known
                .into_iter()
                .filter(|(bits, _)| reasons.intersects(*bits))
                .map(|(_, name)| name)
                .collect(),
            slowdown: None,
        }
    }
}
