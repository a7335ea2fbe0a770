//! POP's efficiency trees, from the raw times of one group of ranks.

use itertools::Itertools;

use crate::report::{DevicePop, Efficiencies, GpuTimes, HostPop, Pop, Rank, Times};

/// A load balance below this is worth the name of a rank.
const POOR_BALANCE: f64 = 0.9;

fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

fn most(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}

/// An empty interval loses nothing, so its efficiency is 1.
fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 1.0 }
}

fn efficiencies(elapsed: f64, useful: f64, communication: f64, load_balance: f64) -> Efficiencies {
    Efficiencies {
        parallel: share(useful, elapsed),
        communication,
        load_balance,
        computation_scalability: None,
        global: None,
        busiest_rank: None,
        elapsed_seconds: elapsed,
        useful_seconds: useful,
    }
}

pub fn trees(ranks: &[Rank], times: &[Times]) -> Option<Pop> {
    let gpus: Option<Vec<GpuTimes>> = times.iter().map(|rank| rank.gpu).collect();
    let node = |times: &Times| ranks.get(times.rank).map(|rank| &rank.host);
    let name_busiest = |tree: &mut Efficiencies, work: fn(&Times) -> f64| {
        let busiest = times.iter().max_by(|a, b| work(a).total_cmp(&work(b)));
        tree.busiest_rank = busiest.filter(|_| tree.load_balance < POOR_BALANCE).map(|times| times.rank);
    };
    let mut pop = Pop { host: host(times, node, gpus.as_deref()), device: gpus.as_deref().map(device) };
    name_busiest(&mut pop.host.common, outside_mpi);
    if let Some(device) = &mut pop.device {
        name_busiest(&mut device.common, |times| times.gpu.map_or(0.0, |gpu| gpu.useful));
    }
    (!times.is_empty()).then_some(pop)
}

fn outside_mpi(times: &Times) -> f64 {
    (times.elapsed - times.mpi).max(0.0)
}

/// The elapsed time is the slowest rank's, since a rank that ends early would wait for it in MPI.
fn host<Node: Eq + std::hash::Hash>(
    times: &[Times],
    node: impl Fn(&Times) -> Node,
    gpus: Option<&[GpuTimes]>,
) -> HostPop {
    let elapsed = most(times.iter().map(|times| times.elapsed));
    let by_node = times.iter().map(|times| (node(times), outside_mpi(times))).into_group_map();
    let average = mean(times.iter().map(outside_mpi));
    let busiest_node = most(by_node.into_values().map(mean));
    let busiest = most(times.iter().map(outside_mpi));
    let runtime = gpus.map(|gpus| mean(gpus.iter().map(|gpu| gpu.runtime)).min(average));
    let useful = average - runtime.unwrap_or(0.0);
    HostPop {
        common: efficiencies(elapsed, useful, share(busiest, elapsed), share(average, busiest)),
        load_balance_in: share(busiest_node, busiest),
        load_balance_out: share(average, busiest_node),
        offload: runtime.map(|_| share(useful, average)),
        mpi_seconds: elapsed - average,
        gpu_runtime_seconds: runtime,
    }
}

pub fn device(gpus: &[GpuTimes]) -> DevicePop {
    let of = |part: fn(&GpuTimes) -> f64| gpus.iter().map(part);
    let useful = mean(of(|gpu| gpu.useful));
    let most_useful = most(of(|gpu| gpu.useful));
    let most_active = most(of(|gpu| gpu.active));
    let elapsed = most(of(|gpu| gpu.elapsed));
    DevicePop {
        common: efficiencies(elapsed, useful, share(most_useful, most_active), share(useful, most_useful)),
        orchestration: share(most_active, elapsed),
        active_seconds: mean(of(|gpu| gpu.active)),
    }
}

/// Adds the factors that relate a scaling point to its base. `work` is its work per rank over the base's.
pub fn scaled(mut pop: Pop, base: &Pop, work: f64) -> Pop {
    let relate = |own: &mut Efficiencies, base: &Efficiencies| {
        let scalability = share(work * base.useful_seconds, own.useful_seconds);
        own.computation_scalability = Some(scalability);
        own.global = Some(scalability * own.parallel);
    };
    relate(&mut pop.host.common, &base.host.common);
    if let Some((own, base)) = pop.device.as_mut().zip(base.device.as_ref()) {
        relate(&mut own.common, &base.common);
    }
    pop
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_tree_of_two_nodes_has_its_known_values() {
        let times = [(10.0, 2.0), (10.0, 6.0), (10.0, 7.0), (9.0, 8.0)].into_iter().enumerate();
        let times = times.map(|(rank, (elapsed, mpi))| Times { rank, elapsed, mpi, gpu: None }).collect_vec();
        let tree = host(&times, |times| times.rank / 2, None);
        assert_eq!(
            (tree.common.parallel, tree.common.communication, tree.common.load_balance),
            (0.4, 0.8, 0.5)
        );
        assert_eq!((tree.load_balance_in, tree.load_balance_out, tree.offload), (0.75, 4.0 / 6.0, None));
    }

    #[test]
    fn a_gpu_adds_offload_and_a_tree_of_its_own() {
        let gpus = [(6.0, 7.0), (2.0, 8.0)].map(|(useful, active)| GpuTimes {
            runtime: 7.5,
            elapsed: 10.0,
            useful,
            active,
        });
        let times =
            [0, 1].map(|index| Times { rank: 4 + index, elapsed: 10.0, mpi: 0.0, gpu: Some(gpus[index]) });
        let pop = trees(&[], &times).unwrap();
        assert_eq!((pop.host.offload, pop.host.common.parallel), (Some(0.25), 0.25));
        assert_eq!((pop.host.common.busiest_rank, pop.working().busiest_rank), (None, Some(4)));
        let DevicePop { common, orchestration, .. } = scaled(pop.clone(), &pop, 0.5).device.unwrap();
        assert_eq!(
            (common.parallel, common.communication, common.load_balance, orchestration),
            (0.4, 0.75, 4.0 / 6.0, 0.8)
        );
        assert_eq!((common.computation_scalability, common.global), (Some(0.5), Some(0.2)));
    }
}
