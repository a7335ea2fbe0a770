//! Finding a GPU in NVML, and the queries that the `nvml-wrapper` crate lacks. Ids and layouts are those of `nvml.h`.

use std::{cell::RefCell, collections::BTreeSet, ptr, sync::LazyLock};

use nvml_wrapper::{
    Device, Nvml,
    error::{NvmlError, nvml_try},
};

use crate::report::{DeviceInfo, NvmlStatus, Registration};

static NVML: LazyLock<Option<Nvml>> =
    LazyLock::new(|| Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok());

pub fn driver_version() -> Option<String> {
    NVML.as_ref()?.sys_driver_version().ok()
}

/// NVML's own numbering ignores `CUDA_VISIBLE_DEVICES`. A MIG instance's UUID is not its GPU's, but its PCI id is.
pub fn whole_gpu(info: &DeviceInfo) -> Option<Device<'static>> {
    let uuid = info.uuid.as_deref()?;
    let nvml = NVML.as_ref()?;
    nvml.device_by_uuid(uuid).ok().or_else(|| nvml.device_by_pci_bus_id(info.pci.as_deref()?).ok())
}

/// The number on the GPU's board. Reading it starts only this GPU.
pub fn serial(info: &DeviceInfo) -> Option<String> {
    whole_gpu(info)?.serial().ok().filter(|serial| !serial.trim_matches('0').is_empty())
}

/// The MIG instance that CUDA shows as this device, or else the whole GPU.
pub fn instance(info: &DeviceInfo) -> Option<Device<'static>> {
    let as_instance = info.uuid.as_ref()?.replace("GPU-", "MIG-");
    NVML.as_ref()?.device_by_uuid(as_instance).ok().or_else(|| whole_gpu(info))
}

/// All the GPUs that NVML lists, whichever of them CUDA shows.
#[derive(Default)]
pub struct Census {
    pub answering: usize,
    /// What NVML answered for those that it cannot open.
    pub unreachable: Vec<NvmlStatus>,
    /// Whether MIG divides any. CUDA then shows a process one instance only.
    pub has_mig: bool,
}

pub fn census() -> Census {
    let mut census = Census::default();
    let Some(nvml) = NVML.as_ref() else { return census };
    for index in 0..nvml.device_count().unwrap_or(0) {
        match nvml.device_by_index(index) {
            Ok(gpu) => {
                census.answering += 1;
                census.has_mig |= gpu.mig_mode().is_ok_and(|mode| mode.current != 0);
            }
            Err(NvmlError::Unknown) => census.unreachable.push(NvmlStatus::Unknown),
            // A control group that keeps this process from another job's GPU gives "no permission".
            Err(error) => census.unreachable.extend(status_of(&error)),
        }
    }
    census
}

/// `None` if an error is only about the query. Sandboxes answer some queries with "unknown error".
fn status_of(error: &NvmlError) -> Option<NvmlStatus> {
    Some(match error {
        NvmlError::GpuLost => NvmlStatus::GpuLost,
        NvmlError::ResetRequired => NvmlStatus::ResetRequired,
        NvmlError::InsufficientPower => NvmlStatus::InsufficientPower,
        NvmlError::IrqIssue => NvmlStatus::IrqIssue,
        NvmlError::CorruptedInfoROM => NvmlStatus::CorruptedInforom,
        _ => return None,
    })
}

/// A GPU that remembers what the errors of its queries have said about it.
pub struct Gpu {
    pub device: Device<'static>,
    pub statuses: RefCell<BTreeSet<NvmlStatus>>,
}

impl Gpu {
    pub fn ask<T>(&self, query: impl FnOnce(&Device<'static>) -> Result<T, NvmlError>) -> Option<T> {
        let answer = query(&self.device);
        if let Some(status) = answer.as_ref().err().and_then(status_of) {
            self.statuses.borrow_mut().insert(status);
        }
        answer.ok()
    }
}

/// The `NVML_FI_DEV_` fields that are read.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Field {
    MemoryTemperature = 82,
    PcieReplays = 94,
    RemappedAfterCorrected = 142,
    RemappedAfterUncorrected = 143,
    RemapPending = 144,
    RemapFailed = 145,
    NvlinkReplays = 161,
    NvlinkRecoveries = 162,
    NvlinkCrc = 163,
    NvlinkState = 165,
    C2cLinkCount = 170,
    C2cLinkStatus = 171,
    /// On Hopper the plain power query averages over a whole second.
    InstantPower = 186,
    RecoveryAction = 230,
    C2cCrc = 231,
    C2cReplays = 232,
    C2cBackToBackReplays = 233,
}

/// `nvmlFieldValue_t`.
#[derive(Default)]
#[repr(C)]
struct FieldValue {
    field: u32,
    scope: u32,
    timestamp: i64,
    latency: i64,
    value_type: u32,
    status: u32,
    value: u64,
}

pub fn field(gpu: &Gpu, field: Field) -> Option<u64> {
    link_field(gpu, field, 0)
}

/// A field that each link has. The crate cannot name the link.
pub fn link_field(gpu: &Gpu, field: Field, link: u32) -> Option<u64> {
    const UNSIGNED_INT: u32 = 1;
    const UNSIGNED_LONG: u32 = 2;
    const UNSIGNED_LONG_LONG: u32 = 3;
    const SIGNED_LONG_LONG: u32 = 4;
    const SIGNED_INT: u32 = 5;
    let query = gpu.device.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    let mut answer = FieldValue { field: field as u32, scope: link, ..FieldValue::default() };
    // SAFETY: the handle is live, and the pointer is to one value of the header's layout.
    gpu.ask(|device| nvml_try(unsafe { query(device.handle(), 1, ptr::from_mut(&mut answer).cast()) }))?;
    gpu.ask(|_| nvml_try(answer.status))?;
    match answer.value_type {
        UNSIGNED_INT | SIGNED_INT => Some(u64::from(answer.value as u32)),
        UNSIGNED_LONG | UNSIGNED_LONG_LONG | SIGNED_LONG_LONG => Some(answer.value),
        _ => None,
    }
}

/// `nvmlEccSramErrorStatus_v1_t`. Volatile counts are those since the driver was loaded.
#[derive(Default)]
#[repr(C)]
pub struct SramStatus {
    version: u32,
    aggregates: [u64; 3],
    pub volatile_uncorrected_parity: u64,
    pub volatile_uncorrected_sec_ded: u64,
    volatile_corrected: u64,
    aggregates_by_unit: [u64; 5],
    pub threshold_exceeded: u32,
}

/// Only root may ask.
pub fn sram_status(gpu: &Gpu) -> Option<SramStatus> {
    let query = gpu.device.nvml().lib().nvmlDeviceGetSramEccErrorStatus.as_ref().ok()?;
    let mut status =
        SramStatus { version: (1 << 24) | size_of::<SramStatus>() as u32, ..SramStatus::default() };
    // SAFETY: the handle is live, and the pointer is to a value of the header's layout.
    gpu.ask(|device| nvml_try(unsafe { query(device.handle(), ptr::from_mut(&mut status).cast()) }))?;
    Some(status)
}

/// `nvmlGpuFabricInfo_t`.
#[derive(Default)]
#[repr(C)]
struct FabricInfo {
    cluster: [u8; 16],
    /// An NVML status, once the state is `COMPLETED`.
    status: u32,
    clique: u32,
    state: u8,
}

/// `None` for a GPU that has no NVSwitch, or is older than Hopper.
pub fn registration(gpu: &Gpu) -> Option<Registration> {
    const NOT_STARTED: u8 = 1;
    const IN_PROGRESS: u8 = 2;
    const COMPLETED: u8 = 3;
    let query = gpu.device.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    let mut info = FabricInfo::default();
    // SAFETY: the handle is live, and the pointer is to a value of the header's layout.
    gpu.ask(|device| nvml_try(unsafe { query(device.handle(), ptr::from_mut(&mut info).cast()) }))?;
    match (info.state, nvml_try(info.status)) {
        (NOT_STARTED | IN_PROGRESS, _) => Some(Registration::Pending),
        (COMPLETED, Ok(())) => Some(Registration::Done),
        (COMPLETED, Err(NvmlError::NotSupported)) => None,
        (COMPLETED, Err(_)) => Some(Registration::Failed),
        _ => None,
    }
}
