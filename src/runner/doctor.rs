//! `tpbench doctor`: what rank 0 finds on its host, and the fix for each lack.

use std::{env, fs};

use itertools::Itertools;
use serde::Serialize;

use crate::{
    cluster::{
        comm,
        placement::Host,
        world::{World, launcher},
    },
    device::cuda,
    report::Libraries,
};

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
pub struct Item {
    pub name: &'static str,
    pub found: String,
    /// Only where something is lacking.
    pub fix: Option<&'static str>,
}

fn item(name: &'static str, found: impl ToString, fine: bool, fix: &'static str) -> Item {
    Item { name, found: found.to_string(), fix: (!fine).then_some(fix) }
}

fn present(name: &'static str, found: Option<String>, fix: &'static str) -> Item {
    item(name, found.as_deref().unwrap_or("not found"), found.is_some(), fix)
}

fn software() -> Vec<Item> {
    let mut libraries = Libraries::default();
    cuda::describe_libraries(&mut libraries);
    let awareness_fix = comm::cuda_awareness_fix();
    libraries.nccl = comm::nccl_version().ok();
    let nccl = if libraries.nccl_ignores_sm_limit() {
        item(
            "NCCL",
            libraries.nccl.unwrap_or_default(),
            false,
            "--comm-sms has no effect. Load NCCL 2.17 or later",
        )
    } else {
        let fix =
            "GPUs fall back to MPI. Load NCCL 2.14 or later, or name its folder in TPBENCH_LIBRARY_PATH";
        present("NCCL", libraries.nccl, fix)
    };
    vec![
        present("MPI", World::library(), "build tpbench with the site's MPI"),
        Item {
            name: "CUDA-aware MPI",
            found: if awareness_fix.is_none() { "yes" } else { "no" }.to_owned(),
            fix: awareness_fix,
        },
        present("CUDA driver", libraries.cuda, "run on a GPU node, with a driver for CUDA 12 or later"),
        present(
            "NVML",
            libraries.driver,
            "no clocks, power or GPU energy. Put the driver's libnvidia-ml.so.1 on LD_LIBRARY_PATH",
        ),
        present(
            "NVRTC",
            libraries.nvrtc,
            "no GPU starts without it. Load the CUDA module, or name its folder in TPBENCH_LIBRARY_PATH",
        ),
        present(
            "cuBLASLt",
            libraries.cublas,
            "no baseline for gemm. Load the CUDA module, or name its folder in TPBENCH_LIBRARY_PATH",
        ),
        nccl,
    ]
}

fn hardware(world: &World, host: &Host) -> Vec<Item> {
    let machine = &host.machine;
    let visible = cuda::visible();
    let ranks = world.node.size();
    let cores = machine.cores_in(&host.binding().cpus).len();
    let gpus = visible.as_ref().map_or_else(
        |error| format!("{error:#}"),
        |gpus| {
            gpus.iter()
                .map(|gpu| &gpu.info.name)
                .dedup_with_count()
                .map(|(count, name)| format!("{count} x {name}"))
                .join(", ")
        },
    );
    let seen = visible.as_ref().map_or(0, Vec::len);
    let numa = machine.numa_of(&(0..machine.cores.len()).collect_vec());
    let launch = match (launcher::ranks(), env::var("SLURM_CPU_BIND")) {
        (None, _) => "none".to_owned(),
        (Some(all), binding) => format!(
            "{all} rank(s), {ranks} here{}",
            binding.map(|binding| format!(", Slurm binding {binding}")).unwrap_or_default()
        ),
    };
    vec![
        item("GPUs", gpus, visible.is_ok(), "ask the launcher for them, as with srun --gpus-per-node=4"),
        item(
            "topology",
            format!(
                "{} cores of {}, NUMA nodes {numa}, {} GPU(s)",
                machine.cores.len(),
                machine.cpu_model,
                machine.gpus.len()
            ),
            machine.gpus.len() >= seen,
            "hwloc misses GPUs, so ranks cannot be bound beside them. Make /sys/bus/pci readable",
        ),
        present(
            "network",
            Some(machine.nics.iter().map(|nic| &nic.name).sorted().join(", "))
                .filter(|names| !names.is_empty()),
            "hwloc finds no NIC. Make /sys/class/net and /sys/class/infiniband readable",
        ),
        item(
            "launcher",
            launch,
            launcher::ranks().is_some(),
            "run doctor under srun or mpirun to see a job's binding",
        ),
        item(
            "CPU binding",
            format!("{cores} of {} cores", machine.cores.len()),
            cores > 1 || machine.cores.len() < 2 * ranks,
            "use srun --cpus-per-task and --cpu-bind=none, or mpirun --bind-to none",
        ),
        item(
            "GPU binding",
            format!("{seen} visible"),
            seen != 1 || ranks == 1,
            "ranks cannot reach each other's GPUs. Use --gpus-per-node and --gpu-bind=none",
        ),
    ]
}

fn profiling() -> Vec<Item> {
    let on_path = |program: &str| {
        env::split_paths(&env::var_os("PATH")?)
            .map(|folder| folder.join(program))
            .find(|path| path.is_file())
            .map(|path| path.display().to_string())
    };
    // SAFETY: the call has no preconditions.
    let is_root = unsafe { libc::geteuid() } == 0;
    let driver = fs::read_to_string("/proc/driver/nvidia/params").ok();
    let has_counters = driver.map(|settings| is_root || !settings.contains("RmProfilingAdminOnly: 1"));
    let counters = match has_counters {
        Some(true) => "allowed",
        Some(false) => "for administrators only",
        None => "no driver",
    };
    let paranoia = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")
        .ok()
        .and_then(|level| level.trim().parse::<i32>().ok());
    vec![
        present("nsys", on_path("nsys"), "load the Nsight Systems or CUDA module"),
        present("ncu", on_path("ncu"), "load the Nsight Compute or CUDA module"),
        item(
            "GPU counters",
            counters,
            has_counters == Some(true),
            "ncu and GPU metrics need the driver's NVreg_RestrictProfilingToAdminUsers=0. Ask the site",
        ),
        item(
            "CPU counters",
            paranoia.map_or("none".to_owned(), |level| format!("perf_event_paranoid is {level}")),
            paranoia.is_some_and(|level| is_root || level <= 2),
            "CPU sampling needs kernel.perf_event_paranoid at 2 or less. Ask the site",
        ),
    ]
}

/// A missing item is not a failure, since a login node lacks many.
pub fn examine(world: &World, host: &Host) -> Vec<Item> {
    software().into_iter().chain(hardware(world, host)).chain(profiling()).collect()
}
