//! A private Slurm, with all its nodes on this host, that lasts as long as some test uses it.
//!
//! It has its own configuration, ports and MUNGE key, so it neither meets the machine's Slurm nor
//! takes jobs from anyone else.

use std::{
    fs::{self, File, Permissions},
    io::Read,
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use tempfile::TempDir;

use crate::{
    daemons::{Daemons, wait_until},
    support::{Launch, leave_any_allocation},
};

/// The CPUs that each node claims, whatever it has: those of the largest site.
pub const CPUS: usize = 288;

pub struct Cluster {
    daemons: Daemons,
    folder: TempDir,
}

fn output_of(command: &str) -> String {
    Launch::of(command.split(' ')).exits(0).stdout.trim().to_owned()
}

/// The daemons listen only on the address of this host's own name, which is usually loopback.
fn configuration(folder: &str, nodes: usize) -> String {
    let (user, host) = (output_of("id --user --name"), output_of("uname --nodename"));
    let name = host.split('.').next().unwrap();
    let listeners: Vec<_> = (0..=nodes).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let port = |index: usize| listeners[index].local_addr().unwrap().port();
    let controller_port = port(0);
    // Open MPI names its shared memory by host and job id, so two clusters' jobs with one id would mix messages.
    let first_job = 1000 * u32::from(controller_port);
    let node = |node| {
        let place = format!("NodeName=n{node} NodeHostname={name} NodeAddr={host} Port={}", port(node));
        format!("{place} CPUs={CPUS} Gres=gpu:4 Features=gpu\n")
    };
    let partition = |name| format!("PartitionName={name} Nodes=ALL MaxTime=10\n");
    let nodes: String = (1..=nodes).map(node).collect();
    let partitions = ["normal", "booster", "boost_usr_prod", "acc"].map(partition).concat();
    format!(
        "ClusterName=tpbench
SlurmctldHost={name}({host})
SlurmctldPort={controller_port}
FirstJobId={first_job}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=pmix
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
{nodes}{partitions}PartitionName=test Nodes=ALL Default=YES MaxTime=10
"
    )
}

impl Cluster {
    /// The cluster of n1 to n4, for tests that leave its nodes as they find them. Other tests' jobs may be in its queue.
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Cluster>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let cluster = shared.upgrade().unwrap_or_else(|| Arc::new(Self::start_with(4, "")));
        *shared = Arc::downgrade(&cluster);
        cluster
    }

    /// Starts a cluster that has more lines in its `slurm.conf`, and returns once its nodes take jobs.
    pub fn start_with(nodes: usize, settings: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let mut cluster = Self { daemons: Daemons::new(folder.path()), folder };
        let folder = cluster.folder.path().to_str().unwrap().to_owned();
        fs::write(cluster.path("slurm.conf"), configuration(&folder, nodes) + settings).unwrap();
        // Slurm counts a GPU only if it has a device file, and never opens it.
        fs::write(cluster.path("gres.conf"), format!("Name=gpu File={folder}/gpu[0-3]\n")).unwrap();
        (0..4).for_each(|gpu| fs::write(cluster.path(&format!("gpu{gpu}")), "").unwrap());
        fs::create_dir(cluster.path("state")).unwrap();
        let mut key = [0; 128];
        File::open("/dev/urandom").unwrap().read_exact(&mut key).unwrap();
        fs::write(cluster.path("munge.key"), key).unwrap();
        fs::set_permissions(cluster.path("munge.key"), Permissions::from_mode(0o600)).unwrap();

        // --force accepts a socket in a folder that only this user can enter.
        let files = "--socket=munge.socket --key-file=munge.key --pid-file=munge.pid --seed-file=munge.seed";
        cluster.spawn("munged", &format!("--foreground --force {files}"));
        wait_until("MUNGE's socket", || cluster.path("munge.socket").exists());
        cluster.spawn("slurmctld", "-D");
        for node in 1..=nodes {
            fs::create_dir(cluster.path(&format!("n{node}"))).unwrap();
            cluster.spawn("slurmd", &format!("-D -N n{node}"));
        }
        wait_until("idle nodes", || cluster.ask("sinfo --noheader --partition=test --format=%T") == "idle");
        cluster
    }

    /// Points a Slurm command at this cluster.
    pub fn client(&self, launch: Launch) -> Launch {
        launch.env("SLURM_CONF", self.path("slurm.conf"))
    }

    /// The output of a command that starts no job. It never waits for a test that runs alone, since that test could
    /// itself be waiting for a job that only this command ends.
    pub fn ask(&self, words: &str) -> String {
        let mut command = Command::new("timeout");
        leave_any_allocation(&mut command);
        command.arg("60").args(words.split(' ')).env("SLURM_CONF", self.path("slurm.conf"));
        String::from_utf8(command.stdin(Stdio::null()).output().unwrap().stdout).unwrap().trim().to_owned()
    }

    pub fn wait_for(&self, job: &str) {
        wait_until("the job's end", || self.ask(&format!("squeue --noheader --jobs={job}")).is_empty());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn spawn(&mut self, daemon: &str, arguments: &str) {
        self.daemons.spawn(daemon, arguments, &[("SLURM_CONF", self.path("slurm.conf"))]);
    }
}
