//! `tpbench doctor`: what the first rank of each host finds there, and the fix for each lack.

use std::{cmp::Reverse, env, fs, path::PathBuf};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    cluster::{
        comm,
        placement::Host,
        world::{World, launcher},
    },
    device::{cpu::blas, cuda},
    report::Libraries,
    types::HostList,
};

#[serde_with::skip_serializing_none]
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Item {
    pub name: String,
    pub found: String,
    /// Only where something is lacking.
    pub fix: Option<String>,
}

fn item(name: &'static str, found: impl ToString, fine: bool, fix: &'static str) -> Item {
    Item { name: name.to_owned(), found: found.to_string(), fix: (!fine).then(|| fix.to_owned()) }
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
        let fix = "--comm-sms has no effect. Load NCCL 2.17 or later";
        item("NCCL", libraries.nccl.unwrap_or_default(), false, fix)
    } else {
        let fix =
            "GPUs fall back to MPI. Load NCCL 2.14 or later, or name its folder in TPBENCH_LIBRARY_PATH";
        present("NCCL", libraries.nccl, fix)
    };
    vec![
        present("MPI", World::library(), "build tpbench with the site's MPI"),
        item(
            "CUDA-aware MPI",
            if awareness_fix.is_none() { "yes" } else { "no" },
            awareness_fix.is_none(),
            awareness_fix.unwrap_or_default(),
        ),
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
    let gpus = match &visible {
        Ok(gpus) => {
            let models = gpus.iter().map(|gpu| &gpu.info.name).dedup_with_count();
            models.map(|(count, name)| format!("{count} x {name}")).join(", ")
        }
        Err(error) => format!("{error:#}"),
    };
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

/// It comes after `hardware`, since an OpenMP runtime may bind the thread that loads it.
fn cpu_library() -> Item {
    let found = blas::Blas::get().map(|blas| blas.description.clone());
    let is_found = found.is_ok();
    item("BLAS", found.unwrap_or_else(|cause| cause), is_found, blas::FIX)
}

fn profiling() -> Vec<Item> {
    // As in scripts/profile-nsys and scripts/profile-ncu, a variable such as NSYS comes before PATH.
    let find = |program: &str| {
        let program =
            env::var_os(program.to_uppercase()).filter(|name| !name.is_empty()).unwrap_or(program.into());
        let path = env::var_os("PATH").unwrap_or_default();
        let as_given = Some(PathBuf::from(&program)).filter(|path| path.components().count() > 1);
        let mut places =
            as_given.into_iter().chain(env::split_paths(&path).map(|folder| folder.join(&program)));
        places.find(|path| path.is_file()).map(|path| path.display().to_string())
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
        present("nsys", find("nsys"), "load the Nsight Systems or CUDA module"),
        present("ncu", find("ncu"), "load the Nsight Compute or CUDA module"),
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

/// Every host's items, on rank 0. All ranks must call it. A missing item is not a failure, since a login node lacks many.
pub fn examine(world: &World, host: &Host) -> Option<Vec<Item>> {
    let own = world.node.is_root().then(|| {
        let name = launcher::slurm_node().unwrap_or_else(launcher::host);
        (name, [software(), hardware(world, host), vec![cpu_library()], profiling()].concat())
    });
    let hosts = world.all.gather(&own)?.into_iter().flatten().collect_vec();
    let mut items = Vec::new();
    for index in 0..hosts[0].1.len() {
        let answers = hosts.iter().map(|(name, items)| (&items[index], name)).into_group_map();
        let differ = answers.len() > 1;
        // Where hosts differ, each answer names its own, and the commonest comes first.
        for (item, names) in answers.into_iter().sorted_by_key(|(_, names)| (Reverse(names.len()), names[0]))
        {
            let place = if differ { format!(" (on {})", HostList::from_iter(names)) } else { String::new() };
            items.push(Item { found: format!("{}{place}", item.found), ..item.clone() });
        }
    }
    Some(items)
}
