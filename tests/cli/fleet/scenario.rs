//! A simulated cluster on one of the paths by which a site gets a verdict, and what that verdict can be expected to see.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    ops::Range,
};

use fastrand::Rng;
use tempfile::TempDir;

use super::*;

/// So much longer than its peers or its past, a part must be reported.
pub const MILD: f64 = 1.3;
/// The same for a CPU, a group or a two-way copy, whose healthy times vary more.
pub const MILD_IF_NOISY: f64 = 2.0;
/// So much longer than healthy hardware, a part of a known GPU must be reported without peers or a past.
pub const SEVERE: f64 = 3.0;
/// The same for a host link while all GPUs copy, since four of them may share a PCIe switch.
pub const SEVERE_IF_SHARED: f64 = 8.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Path {
    OneJob,
    JobPerNode,
    Health,
    Burn,
    TwoRuns,
    History,
}

pub const PATHS: [Path; 6] =
    [Path::OneJob, Path::JobPerNode, Path::Health, Path::Burn, Path::TwoRuns, Path::History];

#[derive(Clone)]
pub struct Scenario {
    pub path: Path,
    pub cluster: Cluster,
    pub is_job_per_node: bool,
    pub nights: usize,
}

impl fmt::Display for Scenario {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Cluster { machine, hosts, seed, faults } = &self.cluster;
        let jobs = if self.is_job_per_node { "a job per node" } else { "one job" };
        write!(out, "{:?}, {} nights of {jobs} on {hosts} x {}, ", self.path, self.nights, machine.name)?;
        write!(out, "{:?}, seed {seed}, {faults:?}", machine.variation)
    }
}

impl Scenario {
    /// A healthy cluster of any kind. Half of them have a variation.
    pub fn draw(path: Path, random: &mut Rng) -> Self {
        let mut machine = random.choice(MACHINES).unwrap();
        if random.bool() {
            // A history of nothing but profiled runs has nothing to follow, and is refused.
            let fits = |variation: &Variation| path != Path::History || *variation != Variation::Profiled;
            machine = machine.with(random.choice(VARIATIONS.into_iter().filter(fits).collect_vec()).unwrap());
        }
        let sizes: &[usize] = match path {
            Path::Health => &[1],
            Path::History => &[1, 2, 3, 4],
            _ => &[1, 2, 3, 4, 6, 12],
        };
        let hosts = *random.choice(sizes).unwrap();
        let nights = match path {
            Path::TwoRuns => 2,
            Path::History => random.usize(3..=8),
            _ => 1,
        };
        let is_job_per_node = path == Path::JobPerNode || nights > 1 && random.bool();
        Self { path, cluster: Cluster::new(machine, hosts, random.u64(..1 << 32)), is_job_per_node, nights }
    }

    /// Plants a fault that a first night does not have yet, if there is a second.
    pub fn plant(&mut self, fault: Fault, reach: Reach, factor: f64, random: &mut Rng) {
        let gpus = self.cluster.machine.gpus;
        let gpu = random.usize(..self.cluster.hosts) * gpus + random.usize(..3 * gpus / 4);
        let since = if self.nights > 1 { random.usize(1..self.nights) } else { 0 };
        self.cluster.faults.push(Planted { fault, reach, gpu, factor, since });
    }

    fn jobs(&self) -> Vec<Range<usize>> {
        let size = if self.is_job_per_node { 1 } else { self.cluster.hosts };
        (0..self.cluster.hosts).step_by(size).map(|first| first..first + size).collect()
    }

    fn cases(&self, hosts: usize) -> Vec<Case> {
        match self.path {
            Path::Health => health_cases(&self.cluster.machine),
            Path::Burn => vec![Case::Burn],
            _ => suite(&self.cluster.machine, hosts),
        }
    }

    pub fn runs(&self, night: usize) -> Vec<Run> {
        let run = |hosts: Range<usize>| {
            let run = self.cluster.run(hosts.clone(), &self.cases(hosts.len()), night);
            run.set("/run/health_check", json!(self.path == Path::Health))
        };
        self.jobs().into_iter().map(run).collect()
    }

    /// The hosts that have a fault.
    pub fn culprits(&self) -> BTreeSet<usize> {
        let Cluster { machine, hosts, faults, .. } = &self.cluster;
        let has_fault = |gpu: &usize| faults.iter().any(|fault| fault.reaches(machine, *gpu));
        (0..hosts * machine.gpus).filter(has_fault).map(|gpu| gpu / machine.gpus).collect()
    }

    /// The rule of docs/figures.md for what must be found, applied to the times without their noise.
    pub fn visibility(&self, fault: &Planted) -> Visibility {
        let machine = &self.cluster.machine;
        if !matches!(fault.fault, Fault::Slow(_) | Fault::SlowPair | Fault::NarrowPcie) {
            return Visibility::InTheRun;
        }
        let mut kinds: HashMap<(String, u64), Vec<(Case, f64)>> = HashMap::new();
        let mut is_measured = false;
        for hosts in self.jobs() {
            for case in self.cases(hosts.len()) {
                for ranks in case.subjects(machine, hosts.len() * machine.gpus) {
                    let gpus = ranks.iter().map(|rank| hosts.start * machine.gpus + rank).collect_vec();
                    let slowdown = fault.slowdown(machine, case, &gpus);
                    // GPUs that cannot see each other exchange over whatever path the library finds.
                    let is_cut_off = machine.has(Variation::HiddenPeers)
                        && ranks.len() > 1
                        && case.reliance(machine, &ranks, Resource::HostLink) > 0.0;
                    if is_cut_off || case.is_disturbed(machine) {
                        continue;
                    }
                    is_measured |= stands_out(case, slowdown);
                    // A group on several hosts cannot tell which of them is slow.
                    if ranks.len() <= machine.gpus {
                        let kind = (case.name(), case.seconds(machine, &ranks).to_bits());
                        kinds.entry(kind).or_default().push((case, slowdown));
                    }
                }
            }
        }
        let has_healthy_peers = |like: &Vec<(Case, f64)>| {
            let healthy = like.iter().filter(|&&(_, slowdown)| slowdown == 1.0).count();
            4 * healthy >= like.len() && like.iter().any(|&(case, slowdown)| stands_out(case, slowdown))
        };
        let is_under_floor =
            |&(case, slowdown): &(Case, f64)| floor(machine, case).is_some_and(|floor| slowdown >= floor);
        if kinds.values().any(has_healthy_peers) || kinds.values().flatten().any(is_under_floor) {
            Visibility::InTheRun
        } else if is_measured && self.nights > 1 {
            Visibility::OverTime
        } else {
            Visibility::Hidden
        }
    }

    /// A folder with a subfolder of reports for each night.
    pub fn save(&self) -> Saved {
        let saved = Saved { path: self.path, nights: self.nights, root: TempDir::new().unwrap() };
        for night in 0..self.nights {
            fs::create_dir(saved.night(night)).unwrap();
            for (job, run) in self.runs(night).iter().enumerate() {
                fs::write(saved.night(night).join(format!("{job}.json")), run.json.to_string()).unwrap();
            }
        }
        saved
    }
}

fn stands_out(case: Case, slowdown: f64) -> bool {
    let is_noisy = case.is_on_cpu()
        || matches!(case, Case::AllReduce { .. } | Case::Layer { .. } | Case::HostCopy { test: "both", .. });
    slowdown >= if is_noisy { MILD_IF_NOISY } else { MILD }
}

/// The slowdown that the attributes of a GPU must show, if they say how fast the case is.
fn floor(machine: &Machine, case: Case) -> Option<f64> {
    match case {
        _ if case.is_on_cpu() || machine.has(Variation::Mig) => None,
        Case::P2p { link: "inter-node", .. } => None,
        Case::PeerCopy { .. } | Case::P2p { .. } | Case::AllReduce { .. } | Case::Layer { .. } => {
            machine.uses_nvlink().then_some(SEVERE)
        }
        Case::HostCopy { company: "together", .. } => Some(SEVERE_IF_SHARED),
        _ => Some(SEVERE),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Visibility {
    /// Not measured, or mild and without any reference.
    Hidden,
    /// Only its past shows it, so a comparison must fail.
    OverTime,
    /// Its hosts must be listed.
    InTheRun,
}

pub struct Saved {
    path: Path,
    nights: usize,
    root: TempDir,
}

impl Saved {
    pub fn night(&self, night: usize) -> PathBuf {
        self.root.path().join(format!("{night:02}"))
    }

    pub fn latest(&self) -> PathBuf {
        self.night(self.nights - 1)
    }

    /// Runs the command that its path ends in.
    pub fn print(&self, flags: &str) -> Ran {
        let ran = match self.path {
            Path::TwoRuns => tpbench(&format!("compare {flags}")).args([self.night(0), self.night(1)]),
            Path::History => tpbench(&format!("compare {flags}")).args([self.root.path()]),
            _ => tpbench(&format!("report {flags}")).args([self.latest()]),
        }
        .run();
        assert_ne!(ran.status, Some(2), "{ran}");
        ran
    }

    pub fn judge(&self, flags: &str) -> Verdict {
        let ran = self.print(&format!("{flags} --format json"));
        let json = ran.json();
        let entries = |key: &str| json[key].as_array().into_iter().flatten();
        let status = |host: &Value| match self.path {
            Path::TwoRuns => host["new"].as_str().unwrap_or("unchecked").to_owned(),
            Path::History => if host["current"] == true { "faulty" } else { "ok" }.to_owned(),
            _ => text(&host["status"]).to_owned(),
        };
        let grade = |host: &Value| STATUSES.iter().position(|known| *known == status(host)).unwrap();
        let is_alarm = |finding: &&Value| finding["severity"] != "info" && finding["part"] != "job";
        let findings = entries("findings").chain(entries("new_findings")).filter(is_alarm);
        let is_slow = |line: &&Value| line["current"] == true || line["change"] == "slower";
        let hosts_of =
            |name: &str| name.split(' ').filter(|word| word.starts_with('n')).flat_map(hosts_in).collect();
        Verdict {
            status: ran.status.unwrap(),
            grades: entries("hosts")
                .map(|host| (text(&host["host"])[1..].parse().unwrap(), grade(host)))
                .collect(),
            warnings: findings.map(|finding| text(&finding["message"]).to_owned()).collect(),
            slower: entries("hardware")
                .filter(is_slow)
                .map(|line| hosts_of(text(&line["hardware"])))
                .collect(),
            lines: (entries("hardware").chain(entries("cases")).filter(is_slow))
                .map(|line| format!("{} {}", line["hardware"], line["case"]))
                .collect(),
        }
    }
}

const STATUSES: [&str; 4] = ["ok", "suspect", "unchecked", "faulty"];

/// What a report, a comparison and a history have in common.
#[derive(Debug)]
pub struct Verdict {
    pub status: i32,
    /// Each host's place in `STATUSES`. An `ok` one may be left out.
    grades: BTreeMap<usize, usize>,
    /// Without those about the launch.
    pub warnings: Vec<String>,
    /// The hosts of each GPU, link or group that has become slower.
    pub slower: Vec<BTreeSet<usize>>,
    #[expect(dead_code, reason = "a failure prints it")]
    lines: Vec<String>,
}

impl Verdict {
    pub fn grade(&self, host: usize) -> usize {
        self.grades.get(&host).copied().unwrap_or(0)
    }

    pub fn listed(&self) -> BTreeSet<usize> {
        self.grades.keys().copied().filter(|&host| self.grade(host) >= 2).collect()
    }
}

/// The numbers in a host list such as `n[1-3,7]`.
pub fn hosts_in(list: &str) -> BTreeSet<usize> {
    let numbers = list.trim().replace(['n', '[', ']'], "");
    if numbers.is_empty() { BTreeSet::new() } else { ids(&numbers) }
}
