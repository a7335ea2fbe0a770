//! A private one-node Slurm that lasts as long as one test.
//!
//! It has its own configuration, ports and MUNGE key, so it neither meets the machine's Slurm nor
//! takes jobs from anyone else.

use std::{
    env,
    fs::{self, File, Permissions},
    io::Read,
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use crate::support::{Launch, leave_any_allocation};

/// The CPUs that the node claims, whatever it has.
pub const CPUS: usize = 8;

const PATIENCE: Duration = Duration::from_secs(60);
const DAEMONS: [&str; 3] = ["munged", "slurmctld", "slurmd"];

pub struct Cluster {
    daemons: Vec<Child>,
    folder: TempDir,
}

fn output_of(command: &str) -> String {
    Launch::of(command.split(' ')).exits(0).stdout.trim().to_owned()
}

/// The daemons listen only on the address of this host's own name, which is usually loopback.
fn configuration(folder: &str) -> String {
    let (user, host) = (output_of("id --user --name"), output_of("uname --nodename"));
    let name = host.split('.').next().unwrap();
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [controller_port, node_port] = listeners.map(|listener| listener.local_addr().unwrap().port());
    format!(
        "ClusterName=tpbench
SlurmctldHost={name}({host})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=pmix
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={name} NodeAddr={host} CPUs={CPUS} Gres=gpu:4
PartitionName=test Nodes=ALL Default=YES MaxTime=10
"
    )
}

impl Cluster {
    /// Returns once the node takes jobs.
    pub fn start() -> Self {
        let mut cluster = Self { daemons: Vec::new(), folder: TempDir::new().unwrap() };
        let folder = cluster.folder.path().to_str().unwrap().to_owned();
        fs::write(cluster.path("slurm.conf"), configuration(&folder)).unwrap();
        // Slurm counts a GPU only if it has a device file, and never opens it.
        fs::write(cluster.path("gres.conf"), format!("Name=gpu File={folder}/gpu[0-3]\n")).unwrap();
        (0..4).for_each(|gpu| fs::write(cluster.path(&format!("gpu{gpu}")), "").unwrap());
        ["state", "spool"].iter().for_each(|name| fs::create_dir(cluster.path(name)).unwrap());
        let mut key = [0; 128];
        File::open("/dev/urandom").unwrap().read_exact(&mut key).unwrap();
        fs::write(cluster.path("munge.key"), key).unwrap();
        fs::set_permissions(cluster.path("munge.key"), Permissions::from_mode(0o600)).unwrap();

        // --force accepts a socket in a folder that only this user can enter.
        let files = "--socket=munge.socket --key-file=munge.key --pid-file=munge.pid --seed-file=munge.seed";
        cluster.spawn("munged", &format!("--foreground --force {files}"));
        cluster.wait_until("MUNGE's socket", || cluster.path("munge.socket").exists());
        cluster.spawn("slurmctld", "-D");
        cluster.spawn("slurmd", "-D");
        cluster.wait_until("an idle node", || cluster.ask("sinfo --noheader --format=%T") == "idle");
        cluster
    }

    /// Points a Slurm command at this cluster.
    pub fn client(&self, launch: Launch) -> Launch {
        launch.env("SLURM_CONF", self.path("slurm.conf"))
    }

    fn ask(&self, command: &str) -> String {
        self.client(Launch::of(command.split(' '))).run().stdout.trim().to_owned()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `timeout` ends the daemon should the test itself be killed.
    fn spawn(&mut self, daemon: &str, arguments: &str) {
        let log = File::create(self.path(&format!("{daemon}.log"))).unwrap();
        let mut command = Command::new("timeout");
        leave_any_allocation(&mut command);
        command.args(["--kill-after=10", "900", daemon]).args(arguments.split(' '));
        command.env("SLURM_CONF", self.path("slurm.conf")).current_dir(self.folder.path());
        command.env("PATH", format!("{}:/usr/sbin", env::var("PATH").unwrap()));
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        self.daemons.push(command.spawn().unwrap());
    }

    fn wait_until(&self, what: &str, ready: impl Fn() -> bool) {
        let started = Instant::now();
        while !ready() {
            assert!(started.elapsed() < PATIENCE, "waited in vain for {what}; scripts/test installs Slurm");
            thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            for daemon in DAEMONS {
                let log = fs::read_to_string(self.path(&format!("{daemon}.log"))).unwrap_or_default();
                eprintln!("-- {daemon}\n{log}");
            }
        }
        for daemon in self.daemons.iter_mut().rev() {
            // SAFETY: the child has not been waited for, so the id is still its own.
            unsafe { libc::kill(daemon.id() as libc::pid_t, libc::SIGTERM) };
            let _ = daemon.wait();
        }
    }
}
