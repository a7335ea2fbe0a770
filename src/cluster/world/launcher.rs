//! What the launcher tells a process through its environment, before MPI starts.

use std::{env, ffi::CStr, fs, iter, os::unix::process::parent_id, process, str::FromStr};

use crate::types::IdSet;

fn first_number(names: &[&str]) -> Option<usize> {
    names.iter().find_map(|name| env::var(name).ok()?.parse().ok())
}

/// How many ranks the launcher started, if one did.
pub fn ranks() -> Option<usize> {
    first_number(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
}

/// This process's rank, if a launcher started it.
pub fn rank() -> Option<usize> {
    first_number(&["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"])
}

/// Whether the launcher offers MPI a way to find the other ranks, or the user has named one to Open MPI.
pub fn serves_mpi() -> bool {
    ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_SIZE", "OMPI_MCA_pmix"]
        .iter()
        .any(|name| env::var_os(name).is_some())
}

/// How many ranks the launcher started on this host.
pub fn ranks_on_this_host() -> Option<usize> {
    first_number(&["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"]).or_else(|| {
        let counts = env::var("SLURM_STEP_TASKS_PER_NODE").ok()?;
        tasks_on_node(&counts, first_number(&["SLURM_NODEID"])?)
    })
}

/// Whether the launcher has given each rank CPUs of its own.
pub fn has_bound_ranks() -> bool {
    let is_set = |name: &str| env::var_os(name).is_some_and(|value| !value.is_empty());
    if is_set("PRTE_LAUNCHED") {
        // Open MPI 5 sets the same variables whether or not it binds.
        return allowed_cpus(process::id())
            .zip(launcher_cpus())
            .is_some_and(|(own, all)| !own.is_superset(&all));
    }
    is_set("OMPI_MCA_orte_bound_at_launch") || is_set("SLURM_CPU_BIND_LIST")
}

/// A line of a process's status in `/proc`.
fn status<T: FromStr>(process: u32, key: &str) -> Option<T> {
    let text = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?.trim().parse().ok()
}

fn allowed_cpus(process: u32) -> Option<IdSet> {
    status(process, "Cpus_allowed_list")
}

/// The CPUs of Open MPI 5's daemon, which is the nearest ancestor that is not a wrapper around this rank.
fn launcher_cpus() -> Option<IdSet> {
    let is_rank = |process: &u32| {
        let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|variable| variable.starts_with(b"OMPI_COMM_WORLD_RANK="))
    };
    let mut ancestors = iter::successors(Some(parent_id()), |&child| status(child, "PPid"));
    allowed_cpus(ancestors.find(|ancestor| !is_rank(ancestor))?)
}

/// Looks a node up in a Slurm list such as `4(x2),3`.
fn tasks_on_node(counts: &str, mut node: usize) -> Option<usize> {
    for item in counts.split(',') {
        let (tasks, nodes) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(rest) => node = rest,
            None => return tasks.parse().ok(),
        }
    }
    None
}

/// This process's place among the ranks of its host.
pub fn local_rank() -> Option<usize> {
    first_number(&["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID"])
}

/// A name in place of the host's. Ranks with different ones count as different nodes.
pub fn given_host() -> Option<String> {
    env::var("TPBENCH_HOST").ok().filter(|name| !name.is_empty())
}

/// This host's name.
pub fn host() -> String {
    if let Some(name) = given_host() {
        return name;
    }
    let mut name = [0_u8; 257];
    // SAFETY: the buffer is longer than the stated length, so it ends in a zero byte.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// Slurm's name for this node, where that differs from the host's. An mpirun may pass on the first node's instead.
pub fn slurm_node() -> Option<String> {
    let by_srun = first_number(&["OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"]).is_none();
    env::var("SLURMD_NODENAME").ok().filter(|name| by_srun && given_host().is_none() && *name != host())
}

/// The switches above this node, from the top one down. Slurm's address has them before the node's own name.
pub fn switches() -> Vec<String> {
    let address = env::var("SLURM_TOPOLOGY_ADDR").unwrap_or_default();
    let path = address.rsplit_once('.').map(|(path, _node)| path.split('.'));
    path.into_iter().flatten().map(str::to_owned).collect()
}

/// When Slurm will end the job, in Unix time. Slurm sets it from 23.02 on, and `slurm/launch` where it does not.
pub fn end_time() -> Option<usize> {
    first_number(&["SLURM_JOB_END_TIME"])
}

/// Sets a library's variable unless the user has. Call it before MPI starts.
pub fn set_default(name: &str, value: &str) {
    if env::var_os(name).is_none() {
        // SAFETY: before MPI starts, the only other threads are the watchdog, which reads the environment under
        // Rust's lock, and those of a CUDA driver that has no context yet and so is idle.
        unsafe { env::set_var(name, value) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_task_lists_are_expanded() {
        let tasks: Vec<_> = (0..5).map(|node| tasks_on_node("4(x2),3,1", node)).collect();
        assert_eq!(tasks, [Some(4), Some(4), Some(3), Some(1), None]);
    }
}
