//! Start-up on a node of four GPUs, with a stand-in for the driver.

use std::{fs, time::Duration};

use itertools::Itertools;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    stand_ins::{DRIVER, Socket, bridge, build, gpu, nic, topology},
    support::*,
};

/// A folder with the stand-in as the driver and as NVRTC.
struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let driver = build(DRIVER, "-Wl,-soname,libcuda.so.1", folder.path(), "libcuda.so.1");
        fs::copy(driver, folder.path().join("libnvrtc.so.12")).unwrap();
        Self(folder)
    }

    /// Runs `topo` on each rank, after a line of shell in which `$RANK` is set.
    fn topo(&self, prelude: &str, flags: &str, ranks: usize) -> Launch {
        let script = format!(
            "RANK=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}; unset CUDA_VISIBLE_DEVICES
             export LD_LIBRARY_PATH=$TPBENCH_LIBRARY_PATH${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}} TPBENCH_CACHE=cache
             {prelude}
             exec $0 topo --format json {flags}"
        );
        let launch = Launch::of(["bash", "-c", &script]).args([binary()]);
        launch.env("TPBENCH_LIBRARY_PATH", self.0.path()).on_ranks(ranks)
    }
}

/// Some fields of the contexts that were made before MPI started, sorted.
fn early_contexts(ran: &Ran, keys: &[&str]) -> Vec<String> {
    let log = fs::read_to_string(ran.folder().join("contexts")).unwrap();
    let is_wanted = |field: &&str| field.split_once('=').is_some_and(|(key, _)| keys.contains(&key));
    let early = log.lines().filter(|line| line.starts_with("early"));
    early.map(|line| line.split(' ').filter(is_wanted).join(" ")).sorted().collect()
}

fn of_ranks(ran: &Ran, pointer: &str) -> Vec<String> {
    let field = |rank: &Value| rank.pointer(pointer).and_then(Value::as_str).unwrap_or("none").to_owned();
    list(&ran.json()["ranks"]).iter().map(field).collect()
}

fn codes(ran: &Ran) -> Vec<String> {
    list(&ran.json()["findings"]).iter().map(|finding| text(&finding["code"]).to_owned()).collect()
}

const PCI_ORDER: [&str; 4] = ["0000:10:00.0", "0000:20:00.0", "0000:30:00.0", "0000:40:00.0"];

#[test]
fn each_rank_has_its_own_gpu_before_mpi_starts_whatever_the_ordinals() {
    let ran = Node::new().topo("export CUDA_VISIBLE_DEVICES=2,0,3,1", "", 4).exits(0);
    assert_eq!(of_ranks(&ran, "/device/pci"), PCI_ORDER);
    assert_eq!(
        early_contexts(&ran, &["gpu", "ordinal"]),
        ["gpu=0 ordinal=1", "gpu=1 ordinal=3", "gpu=2 ordinal=0", "gpu=3 ordinal=2"]
    );
    assert_eq!(early_contexts(&ran, &["connections"]), ["connections=32"; 4]);
}

#[test]
fn a_rank_is_pinned_before_mpi_starts() {
    let ran = Node::new().topo("", "", 2).exits(0);
    let pinned = of_ranks(&ran, "/cpus").into_iter().map(|cpus| format!("cpus={}", ids(&cpus).len()));
    assert_eq!(early_contexts(&ran, &["cpus"]), pinned.sorted().collect_vec());
}

#[test]
fn one_visible_gpu_per_task_is_taken_and_the_hidden_peers_are_mentioned() {
    let ran = Node::new().topo("export CUDA_VISIBLE_DEVICES=$((3 - RANK))", "", 4).exits(0);
    assert_eq!(of_ranks(&ran, "/device/pci"), PCI_ORDER.into_iter().rev().collect_vec());
    assert!(codes(&ran).contains(&"hidden_peers".to_owned()), "{ran}");
}

#[test]
fn first_choices_that_clash_are_corrected_once_the_ranks_can_talk() {
    let prelude = "export CUDA_VISIBLE_DEVICES=$([ $RANK = 0 ] && echo 1,2 || echo 0,1)";
    let ran = Node::new().topo(prelude, "", 2).exits(0);
    assert_eq!(early_contexts(&ran, &["gpu"]), ["gpu=1"; 2]);
    assert!(of_ranks(&ran, "/device/pci").iter().all_unique(), "{ran}");
}

#[test]
fn ranks_that_share_a_gpu_leave_its_connections_to_mps() {
    let ran = Node::new().topo("export CUDA_VISIBLE_DEVICES=1,2", "--share-gpu", 4).exits(0);
    assert_eq!(early_contexts(&ran, &["connections"]), ["connections="; 4]);
    assert_eq!(early_contexts(&ran, &["gpu"]), ["gpu=1", "gpu=1", "gpu=2", "gpu=2"]);
}

#[test]
fn mpi_is_asked_for_the_nearest_nic_unless_the_site_has_chosen() {
    let pair = |index: u8| {
        let bus = 0x10 * (index + 1);
        bridge(bus, &[gpu(bus), nic(bus + 1, &format!("mlx5_{}", 3 - index))])
    };
    let xml = topology(&[Socket { gibibytes: 64, devices: (0..4).map(pair).collect() }]);
    let node = Node::new();
    let run = |site: &str| {
        node.topo(&format!("export HWLOC_XMLFILE=node.xml; {site}"), "", 2).file("node.xml", &xml).exits(0)
    };

    let free = run("");
    assert_eq!(early_contexts(&free, &["gpu", "nic"]), ["gpu=0 nic=mlx5_3:1", "gpu=1 nic=mlx5_2:1"]);
    assert_eq!(of_ranks(&free, "/nic"), ["mlx5_3", "mlx5_2"]);

    let in_variable = run("export UCX_NET_DEVICES=mlx5_0:1");
    assert_eq!(of_ranks(&in_variable, "/nic"), ["mlx5_0"; 2]);
    assert_eq!(of_ranks(&in_variable, "/nearest_nic"), ["mlx5_3", "mlx5_2"]);
    assert!(codes(&in_variable).contains(&"far_nic".to_owned()), "{in_variable}");

    for site in ["echo 'UCX_NET_DEVICES = all' >>ucx.conf", "export UCX_TLS=tcp,sm"] {
        let ran = run(site);
        assert_eq!(early_contexts(&ran, &["nic"]), ["nic="; 2]);
        assert_eq!(of_ranks(&ran, "/nic"), ["none"; 2]);
    }
}

#[test]
fn a_stub_never_stands_in_for_the_driver() {
    let node = Node::new();
    let stubs = TempDir::new().unwrap();
    let stub = build(DRIVER, "-DSTUB -Wl,-soname,libcuda.so.1", stubs.path(), "libcuda.so");
    let prelude = format!("LD_LIBRARY_PATH={}:$LD_LIBRARY_PATH", stubs.path().display());
    assert_eq!(of_ranks(&node.topo(&prelude, "", 1).exits(0), "/device/kind"), ["cuda"]);

    fs::copy(stub, stubs.path().join("libcuda.so.1")).unwrap();
    node.topo(&prelude, "--device cuda", 1).exits(3).says_once(&["stub", "LD_LIBRARY_PATH"]);
}

#[test]
fn an_nvrtc_of_unknown_or_too_new_a_version_is_passed_over() {
    let node = Node::new();
    let nvrtc = |ran: &Ran| ran.status == Some(0) && ran.json()["run"]["libraries"]["nvrtc"] == "12.99";
    assert!(nvrtc(&node.topo("", "", 1).run()));
    fs::rename(node.0.path().join("libnvrtc.so.12"), node.0.path().join("libnvrtc.so.13")).unwrap();
    fs::copy(node.0.path().join("libnvrtc.so.13"), node.0.path().join("libnvrtc.so")).unwrap();
    // The machine may have a real NVRTC 12.
    let ran = node.topo("", "", 1).run();
    assert!(
        !nvrtc(&ran) && (ran.status == Some(0) || ran.stderr.contains("libnvrtc.so.12 was not found")),
        "{ran}"
    );
}

#[test]
fn a_dead_gpu_is_named_and_keep_going_leaves_its_node_out() {
    let node = Node::new();
    let prelude = "export STAND_IN_DEAD=2 TPBENCH_HOST=n$((RANK / 2))";
    node.topo(prelude, "", 4).exits(3).says_once(&["rank 2 on n1", "0000:30:00.0", "ECC_UNCORRECTABLE"]);
    assert_eq!(of_ranks(&node.topo(prelude, "--keep-going", 4).exits(0), "/host"), ["n0"; 2]);
}

#[test]
fn a_gpu_that_hangs_before_mpi_starts_is_named() {
    let ran = Node::new().topo("export STAND_IN_HUNG=1", "--start-timeout 3", 2).alone().times_out_starting();
    let cause = ["rank 1 on", "starting the GPU has not finished in 3 s"];
    if is_open_mpi() {
        ran.says_once(&cause);
    } else {
        // MPICH's launcher overlooks a rank that ends before MPI starts, so rank 0 then times out too.
        let first = ran.stderr.lines().find(|line| line.starts_with("tpbench: "));
        assert!(first.is_some_and(|line| cause.iter().all(|part| line.contains(part))), "{ran}");
    }
    assert!(ran.took < Duration::from_secs(20), "{ran}");
}

#[test]
fn an_untuned_gpu_starts_and_claims_no_peak() {
    for capability in [86, 120] {
        let ran = Node::new().topo(&format!("export STAND_IN_CAPABILITY={capability}"), "", 1).exits(0);
        assert!(ran.json()["ranks"][0]["device"].get("peak_flops_per_second").is_none(), "{ran}");
    }
}

#[test]
fn only_one_rank_writes_a_cold_cache() {
    let ran = Node::new().topo("TPBENCH_CACHE=cache-$RANK", "", 3).exits(0);
    let written = [0, 1, 2].map(|rank| ran.folder().join(format!("cache-{rank}")).exists());
    assert_eq!(written, [true, false, false]);
}
