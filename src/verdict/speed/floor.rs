//! The second reference: what the hardware should do.
//!
//! A case says what it needs of a GPU and its links, and a rank's attributes give the peak of each. Together they set the
//! longest time that healthy hardware takes. A table of published or of a site's own rates can tighten that.

use std::collections::HashMap;

use itertools::Itertools;

use super::{Check, Repeats, Row, Table, noise, repeats};
use crate::{
    import::expected::Expected,
    report::{
        Grade, Label, Pcie, Rank, Record, Status, Throttle,
        case::need::{Need, Resource},
    },
    types::DeviceKind,
};

/// Where a floor comes from that no table gives.
const DERIVED: &str = "the least that follows from its attributes";
/// The models whose arithmetic peak follows from their SMs and clock. An H20 has the same SMs and a quarter of the rate.
const FULL_RATE_MODELS: [&str; 5] = ["a100", "a800", "h100", "h200", "gh200"];
/// In bytes per second and direction.
const NVLINK: f64 = 25e9;
const C2C: f64 = 450e9;
/// One lane of PCIe 3. Each later generation doubles it.
const PCIE_3_LANE: f64 = 0.985e9;
/// From this many GPUs, a board has NVSwitches. With fewer, each GPU divides its links among up to three peers.
const SWITCHED_GPUS: usize = 8;

impl Default for Expected {
    fn default() -> Self {
        Self::parse(include_bytes!("expected.csv").as_slice()).expect("the built-in table is tested")
    }
}

/// The share of its full power that a site allows a GPU.
fn power_share(rank: &Rank) -> f64 {
    let device = &rank.device;
    let full_watts = match (device.is_named("a100") || device.is_named("a800"), device.is_pcie_card()) {
        (true, true) => 250.0,
        (true, false) => 400.0,
        (false, true) => 350.0,
        (false, false) => 700.0,
    };
    let limit = rank.health.as_ref().and_then(|health| health.power_limit_watts);
    limit.map_or(1.0, |watts| (f64::from(watts) / full_watts).min(1.0))
}

/// The clock that a site has set for each rank's GPU, where that held it back in this result.
fn set_clocks(record: &Record) -> HashMap<usize, f64> {
    let readings = record.members.iter().zip(&record.per_rank.telemetry);
    let held_back = readings.filter(|(_, gpu)| gpu.throttle.contains(&Throttle::ClockSetting));
    held_back.filter_map(|(&rank, gpu)| Some((rank, gpu.clock_hertz?))).collect()
}

/// What a site's settings leave of the rate that a GPU has as its maker sells it.
fn allowed_share(rank: &Rank, set_clock: Option<f64>, resource: Resource) -> f64 {
    // A clock under half the highest is taken for a mistake.
    let of_clock =
        set_clock.zip(rank.device.clock_hertz).map_or(1.0, |(set, highest)| (set / highest).max(0.5));
    match resource {
        Resource::Flops(_) => power_share(rank).min(of_clock),
        Resource::Memory => power_share(rank).min(of_clock).sqrt(),
        _ => 1.0,
    }
}

/// The most that `rank` gets of a resource per second, if its attributes say. Its host has `neighbours` ranks, and the
/// work spans `row_hosts`.
fn peak(resource: Resource, rank: &Rank, neighbours: usize, row_hosts: usize) -> Option<f64> {
    let device = &rank.device;
    let health = rank.health.as_ref();
    match resource {
        Resource::Seconds => Some(1.0),
        Resource::Flops(dtype) => {
            let is_known = FULL_RATE_MODELS.iter().any(|model| device.is_named(model));
            // A PCIe card has half the power of a module with as many SMs.
            let of_board = if device.is_pcie_card() { 0.7 } else { 1.0 };
            device.peak_flops_per_second.get(&dtype).filter(|_| is_known).map(|peak| of_board * peak)
        }
        Resource::Memory => device.peak_bytes_per_second,
        // From another socket's memory, a copy crosses a slower link first. That is the launch's fault.
        Resource::HostLink { .. } if rank.near_gpu == Some(false) => None,
        Resource::HostLink { .. } if device.is_named("gh200") => Some(C2C),
        Resource::HostLink { is_shared } => {
            let Pcie { generation, width, .. } = health?.pcie?;
            // Two modules, or four cards, may share a switch. Together they fill its link better than one does.
            let sharing = match (is_shared && neighbours > 1, device.is_pcie_card()) {
                (false, _) => 1.0,
                (true, false) => 1.5,
                (true, true) => 3.0,
            };
            Some(PCIE_3_LANE * 2_f64.powf(f64::from(generation) - 3.0) * f64::from(width) / sharing)
        }
        Resource::PeerLink => {
            let links = health?.nvlink.filter(|_| rank.has_nvlink_board() && row_hosts == 1)?.up;
            let peers = if rank.visible_gpus.unwrap_or(neighbours) >= SWITCHED_GPUS { 1.0 } else { 3.0 };
            Some(NVLINK * links as f64 / peers)
        }
        Resource::Network => {
            let up = health?.ports.iter().filter(|port| port.up == Some(true));
            let rates = up.filter_map(|port| port.bits_per_second).collect_vec();
            let per_rank = (rates.len() as f64 / neighbours as f64).min(1.0);
            Some(per_rank * *rates.iter().min()? as f64 / 8.0)
        }
    }
    .filter(|&peak| peak > 0.0)
}

/// Whether a result's rate can be held to a table's. Only messages may fit the cache, as in OSU's method.
pub fn meets_tables(record: &Record) -> bool {
    let is_harmless = |label: &Label| match label {
        Label::Injected | Label::ScriptedClock => true,
        Label::CacheResident => !record.pairs.is_empty(),
        _ => false,
    };
    record.status == Status::Passed && record.labels.iter().all(is_harmless)
}

pub fn compare<'a>(table: &mut Table<'a>, expected: &'a Expected) {
    let ranks = table.ranks;
    let neighbours = ranks.iter().counts_by(Rank::node);
    // Of a host's ranks, only one reads its ports.
    let has_ports = |rank: &&Rank| rank.health.as_ref().is_some_and(|health| !health.ports.is_empty());
    let port_readers = ranks.iter().filter(has_ports).into_group_map_by(|rank| rank.node());
    for case in &mut table.cases {
        let record = case.record;
        let needs = record.needs();
        let main = needs.first().map(|need| need.resource);
        let listed =
            expected.rows.iter().filter(|line| meets_tables(record) && line.case.matches(&record.name));
        let listed = listed.collect_vec();
        let set_clocks = set_clocks(record);
        let rechecks = repeats::by_row(record);
        for row in &mut case.rows {
            let rank = &ranks[row.ranks[0]];
            let hosts = row.hosts(ranks);
            let set_clock = set_clocks.get(&rank.rank).copied();
            // A slice of a GPU reports the attributes and has the name of the whole.
            let is_whole_gpu = rank.device.kind == DeviceKind::Cuda && !rank.device.is_named("mig");
            let seconds = |&Need { resource, amount, share }: &Need| {
                let reader =
                    if resource == Resource::Network { port_readers.get(rank.node())?[0] } else { rank };
                let peak = peak(resource, reader, neighbours[rank.node()], hosts)?;
                Some(amount / (share * peak * allowed_share(rank, set_clock, resource)))
            };
            let uses_gpu_or_nic = record.device == DeviceKind::Cuda || main == Some(Resource::Network);
            let is_derivable = row.is_evidence && is_whole_gpu && uses_gpu_or_nic;
            let derived =
                needs.iter().map(seconds).sum::<Option<f64>>().filter(|&sum| is_derivable && sum > 0.0);

            // A site's table is written for its machine as it is, and the built-in one for whole GPUs at full power.
            let is_sites_own = expected.file.is_some();
            let allowed = match main {
                Some(main) if !is_sites_own && record.device == DeviceKind::Cuda => {
                    allowed_share(rank, set_clock, main)
                }
                _ => 1.0,
            };
            let threads = record.resolved.threads.unwrap_or(rank.threads);
            let applies = is_sites_own || (row.is_evidence && is_whole_gpu);
            let from_tables = listed
                .iter()
                .filter(|line| {
                    applies && line.device.matches(&rank.device.name) && line.threads <= Some(threads)
                })
                .filter_map(|line| {
                    Some((record.rate_at(1.0)? / (allowed * line.floor * line.published), &line.source[..]))
                });
            let tightest = from_tables
                .chain(derived.map(|longest| (longest, DERIVED)))
                .min_by(|a, b| a.0.total_cmp(&b.0));
            let Some((longest, source)) = tightest else { continue };
            let again = rechecks.get(&row.ranks[..]).into_iter().flatten();
            let again = again.map(|recheck| noise::level(record.device, recheck.seconds)).collect_vec();
            row.floor = Some((check(record.device, row, hosts, longest, &again), source));
        }
    }
}

/// `again` are the times of the row's repeats. Noise only adds time, so one that is fast enough clears it.
fn check(device: DeviceKind, row: &Row, hosts: usize, longest: f64, again: &[f64]) -> Check {
    let first = noise::level(device, row.times);
    let best = again.iter().copied().fold(first, f64::min);
    let (seconds, grade, repeats) = if first <= longest {
        (first, Grade::NOTE, Repeats::NotNeeded)
    } else if best <= longest {
        (first, Grade::NOTE, Repeats::Cleared)
    } else if hosts > 1 {
        // Only its peers can tell which host, if any, is the cause.
        (best, Grade::ADVICE, Repeats::NotNeeded)
    } else if again.len() < repeats::needed(device) {
        (best, Grade::FAULT, Repeats::Wanted)
    } else {
        (best, Grade::FAULT, Repeats::Confirmed)
    };
    Check { grade, repeats, ..Check::normal(longest, (seconds / longest).ln(), 0.0) }
}
