//! Whether another job is using a GPU.

use nvml_wrapper::{enum_wrappers::device::ComputeMode, enums::device::UsedGpuMemory};

use super::nvml;
use crate::{platform::device::cuda::Visible, report::Occupancy};

/// A CUDA context takes more than this. An idle MPS server and a display take less.
const LEAST_JOB_BYTES: u64 = 200 << 20;

/// Call it before this process has a context on the GPU: in a container, NVML's process ids do not tell whose one is.
pub fn occupancy(visible: &Visible) -> Option<Occupancy> {
    let gpu = nvml::instance(&visible.info)?;
    let is_job =
        |memory: &UsedGpuMemory| !matches!(*memory, UsedGpuMemory::Used(bytes) if bytes < LEAST_JOB_BYTES);
    let processes = gpu.running_compute_processes().ok();
    let processes =
        processes.map(|all| all.iter().filter(|process| is_job(&process.used_gpu_memory)).count());
    let used = gpu.memory_info().ok().map(|memory| memory.used);
    // A GH200's memory is a NUMA node, which cached files can fill.
    let is_working = || gpu.utilization_rates().is_ok_and(|rates| rates.gpu > 0);
    let has_hidden_job = used >= Some(LEAST_JOB_BYTES) && (!visible.is_coherent() || is_working());
    (processes.is_some() || used.is_some()).then_some(Occupancy {
        busy: processes > Some(0) || has_hidden_job,
        used_bytes: used.map(|bytes| bytes as usize),
        processes,
    })
}

/// Whether the GPU's compute mode would refuse one more process.
pub fn is_reserved(visible: &Visible) -> bool {
    let Some(gpu) = nvml::whole_gpu(&visible.info) else { return false };
    match gpu.compute_mode() {
        Ok(ComputeMode::Prohibited) => true,
        Ok(ComputeMode::ExclusiveProcess) => {
            gpu.running_compute_processes_count().is_ok_and(|count| count > 0)
        }
        _ => false,
    }
}
