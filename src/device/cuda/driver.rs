//! The CUDA driver: whether there is one, which GPUs it shows, and what they can do.

use std::{ffi::CStr, path::Path, ptr};

use anyhow::{Result, anyhow, bail, ensure};
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};

use super::{
    architecture::{Capability, GpuSpec},
    entry_points::{self, cu_status},
    sensors,
};
use crate::{error::DeviceFault, report::DeviceInfo, types::DeviceKind};

/// Calls a driver function, and turns its status into an error that names it.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::driver::checked(
            stringify!($function),
            $crate::device::cuda::entry_points::cu_status!($function($($argument),*)),
        )
    };
}
pub(crate) use cu;

pub fn checked(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut meaning = c"unknown error".as_ptr();
    // SAFETY: the pointer is to a live pointer, which the driver sets to null or to a static C string.
    let meaning = unsafe {
        cu_status!(cuGetErrorString(status, &mut meaning));
        meaning.as_ref().map(|first| CStr::from_ptr(first).to_string_lossy()).unwrap_or_default()
    };
    let message = format!("{function} failed: {meaning} ({status:?})");
    if accuses_hardware(status) { Err(DeviceFault(message).into()) } else { Err(anyhow!(message)) }
}

/// Failures to load or to allocate do not. Nor does an illegal access in itself, but tpbench's kernels make none on a
/// healthy GPU.
fn accuses_hardware(status: CUresult) -> bool {
    use CUresult::*;
    matches!(
        status,
        CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_NVLINK_UNCORRECTABLE
            | CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_HARDWARE_STACK_ERROR
            | CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUDA_ERROR_MISALIGNED_ADDRESS
            | CUDA_ERROR_INVALID_PC
            | CUDA_ERROR_LAUNCH_FAILED
            | CUDA_ERROR_SYSTEM_NOT_READY
            | CUDA_ERROR_UNKNOWN
    )
}

/// Starts the driver, which any number of calls do once.
fn initialise() -> CUresult {
    // SAFETY: the call has no preconditions.
    unsafe { cu_status!(cuInit(0)) }
}

/// The newest CUDA that the driver supports, as in 12040.
pub fn version() -> Option<u32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { cu!(cuDriverGetVersion(&mut version)) }.is_ok().then_some(version as u32)
}

/// Whether the machine has an NVIDIA driver, working or not. A toolkit's stub library is none.
pub fn is_installed() -> bool {
    let kernel_module =
        ["/proc/driver/nvidia/version", "/dev/nvidiactl"].iter().any(|path| Path::new(path).exists());
    kernel_module
        || (entry_points::load_error().is_none() && initialise() != CUresult::CUDA_ERROR_STUB_LIBRARY)
}

/// Why `cuInit` has failed, with the fix. It is a [`DeviceFault`] only if no setting can explain it.
fn start_failure(status: CUresult, error: anyhow::Error) -> anyhow::Error {
    let census = sensors::census();
    let finds_none = matches!(status, CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_INVALID_DEVICE);
    let fix = match status {
        CUresult::CUDA_ERROR_SYSTEM_NOT_READY => {
            "check that the fabric manager, nvidia-fabricmanager, is running"
        }
        _ if finds_none && census.has_mig => "MIG is on, so create an instance or turn MIG off",
        _ => "ask the launcher for a GPU and check nvidia-smi, or pass --device cpu",
    };
    let are_chosen = census.has_mig || std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    let message = format!("{error}: {fix}");
    if census.answering > 0 && (error.is::<DeviceFault>() || (finds_none && !are_chosen)) {
        DeviceFault(message).into()
    } else {
        anyhow!(message)
    }
}

/// Starts or stops an attached profiler. Without one it does nothing.
pub fn switch_profiler(on: bool) {
    // SAFETY: neither takes anything, and a context is open.
    unsafe { if on { cu_status!(cuProfilerStart()) } else { cu_status!(cuProfilerStop()) } };
}

/// A GPU that this process can see.
#[derive(Clone, Debug)]
pub struct Visible {
    pub(super) handle: CUdevice,
    pub(super) spec: GpuSpec,
    pub info: DeviceInfo,
}

impl Visible {
    /// Makes the GPU's primary context current on this thread. The context lasts as long as the process.
    pub fn make_current(&self) -> Result<()> {
        let mut context = ptr::null_mut();
        // SAFETY: the handle came from the driver, and the pointer is to a live pointer.
        unsafe {
            cu!(cuDevicePrimaryCtxRetain(&mut context, self.handle))?;
            cu!(cuCtxSetCurrent(context))
        }
    }

    /// Whether a coherent link joins it to its CPU, as in a GH200. Its data then bypasses PCIe.
    pub(super) fn is_coherent(&self) -> bool {
        let attribute = Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
        self.attribute(attribute).is_ok_and(|value| value != 0)
    }

    pub(super) fn attribute(&self, attribute: Attribute) -> Result<usize> {
        read_attribute(self.handle, attribute)
    }
}

fn read_attribute(device: CUdevice, attribute: Attribute) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the handle came from the driver, and the pointer is to a live integer.
    unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, device))? };
    Ok(value as usize)
}

/// The GPUs that the driver shows this process: at least one.
pub fn visible() -> Result<Vec<Visible>> {
    if let Some(error) = entry_points::load_error() {
        let absent =
            "the NVIDIA driver's libcuda.so.1 was not found: run on a GPU node, or pass --device cpu";
        bail!(entry_points::damage(entry_points::NAME, error).unwrap_or(absent.to_owned()));
    }
    let status = initialise();
    ensure!(
        status != CUresult::CUDA_ERROR_STUB_LIBRARY,
        "libcuda.so.1 is a toolkit's stub, not the driver: take its folder out of LD_LIBRARY_PATH, or pass --device cpu"
    );
    checked("cuInit", status).map_err(|error| start_failure(status, error))?;
    ensure!(
        version() >= Some(12000),
        "the NVIDIA driver is older than CUDA 12: update it, or pass --device cpu"
    );
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { cu!(cuDeviceGetCount(&mut count))? };
    ensure!(count > 0, "the driver shows no GPU: ask the launcher for one, or pass --device cpu");
    (0..count).map(describe).collect()
}

fn describe(ordinal: i32) -> Result<Visible> {
    use Attribute::*;
    let mut handle = 0;
    let mut name = [0_u8; 256];
    // SAFETY: the pointers are to live values, and the name's buffer is longer than the stated length.
    unsafe {
        cu!(cuDeviceGet(&mut handle, ordinal))?;
        cu!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
    }
    let get = |attribute: Attribute| read_attribute(handle, attribute);
    let spec = GpuSpec {
        capability: Capability(
            get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32,
            get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32,
        ),
        sms: get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        cache_bytes: get(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
    };
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    let mut memory_bytes = 0;
    // SAFETY: the handle came from the driver, and the pointers are to live values.
    unsafe {
        cu!(cuDeviceGetUuid_v2(&mut uuid, handle))?;
        cu!(cuDeviceTotalMem_v2(&mut memory_bytes, handle))?;
    }
    let domain = get(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
    let bus = get(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
    let clock_hertz = 1e3 * get(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? as f64;
    let transfers_per_second = 2e3 * get(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? as f64;
    let bus_bytes = get(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8;
    let info = DeviceInfo {
        uuid: Some(format!("GPU-{}", uuid::Uuid::from_bytes(bytemuck::cast(uuid.bytes)))),
        pci: Some(format!("{domain:04x}:{bus:02x}:{:02x}.0", get(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?)),
        compute_capability: Some(spec.capability.to_string()),
        multiprocessors: Some(spec.sms),
        clock_hertz: Some(clock_hertz),
        memory_bytes: Some(memory_bytes),
        cache_bytes: Some(spec.cache_bytes),
        peak_flops_per_second: spec.peaks(clock_hertz),
        peak_bytes_per_second: Some(transfers_per_second * bus_bytes as f64).filter(|peak| *peak > 0.0),
        ..DeviceInfo::named(
            DeviceKind::Cuda,
            CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned(),
        )
    };
    Ok(Visible { handle, spec, info })
}
