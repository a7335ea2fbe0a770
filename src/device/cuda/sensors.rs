//! A GPU's clock, power and throttling, through NVML.

use std::sync::LazyLock;

use nvml_wrapper::{
    Device, Nvml,
    bitmasks::device::ThrottleReasons as Reasons,
    enum_wrappers::device::{Clock, TemperatureSensor},
    enums::device::SampleValue,
    structs::device::FieldId,
};

use crate::{
    device::Sensors,
    report::{Telemetry, Throttle},
};

/// `NVML_FI_DEV_POWER_INSTANT`. On Hopper the plain power query averages over a whole second.
const INSTANT_POWER: FieldId = FieldId(186);

static NVML: LazyLock<Option<Nvml>> =
    LazyLock::new(|| Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok());

pub fn driver_version() -> Option<String> {
    NVML.as_ref()?.sys_driver_version().ok()
}

/// The sensors of the GPU with this UUID. NVML's own numbering ignores `CUDA_VISIBLE_DEVICES`.
pub fn open(uuid: &str) -> Option<Device<'static>> {
    NVML.as_ref()?.device_by_uuid(uuid).ok()
}

impl Sensors for Device<'static> {
    fn read(&self) -> Telemetry {
        let instant = self.field_values_for(&[INSTANT_POWER]).ok().and_then(|mut fields| {
            match fields.pop()?.ok()?.value.ok()? {
                SampleValue::U32(milliwatts) => Some(milliwatts),
                _ => None,
            }
        });
        let reasons = self.current_throttle_reasons().unwrap_or(Reasons::empty());
        let known = [
            (Reasons::SW_POWER_CAP, Throttle::PowerCap),
            (Reasons::SW_THERMAL_SLOWDOWN | Reasons::HW_THERMAL_SLOWDOWN, Throttle::Thermal),
            (Reasons::HW_SLOWDOWN, Throttle::Hardware),
            (Reasons::HW_POWER_BRAKE_SLOWDOWN, Throttle::PowerBrake),
            (Reasons::APPLICATIONS_CLOCKS_SETTING, Throttle::ClockSetting),
            (Reasons::SYNC_BOOST, Throttle::SyncBoost),
        ];
        Telemetry {
            clock_hertz: self.clock_info(Clock::SM).ok().map(|megahertz| 1e6 * f64::from(megahertz)),
            watts: instant.or_else(|| self.power_usage().ok()).map(|milliwatts| f64::from(milliwatts) / 1e3),
            celsius: self.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
            throttle: known
                .into_iter()
                .filter(|(bits, _)| reasons.intersects(*bits))
                .map(|(_, name)| name)
                .collect(),
        }
    }
}
