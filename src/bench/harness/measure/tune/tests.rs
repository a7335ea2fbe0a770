//! The tuner on two real ranks, with a device that has two variants and may run out of memory.

use std::{cell::Cell, env, process::Command};

use super::*;
use crate::{
    cluster::world::{World, launcher},
    device::{Allocation, Deviation, Event, Matrix, testing},
    error::{catch_skipped, skip},
    profiling::profiler::Mode,
    report::DeviceInfo,
    types::{Dtype, Layout, Memory},
};

/// A CPU whose GEMM has two variants.
struct TwoVariants {
    cpu: Rc<dyn Device>,
    has_room: Cell<bool>,
    source: Cell<&'static str>,
    prepared: Cell<usize>,
}

impl Device for TwoVariants {
    fn kernels_fingerprint(&self) -> &str {
        self.source.get()
    }

    fn variants(&self, _: &Gemm) -> Result<Vec<String>> {
        Ok(vec!["first".into(), "second".into()])
    }

    fn prepare(&self, work: &Work) -> Result<Rc<dyn Launch>> {
        if !self.has_room.get() {
            skip!("no room for scratch");
        }
        self.prepared.update(|count| count + 1);
        self.cpu.prepare(work)
    }

    fn info(&self) -> &DeviceInfo {
        self.cpu.info()
    }

    fn free_bytes(&self) -> Result<usize> {
        self.cpu.free_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<Rc<dyn Allocation>> {
        self.cpu.allocate(bytes)
    }

    fn allocate_in(&self, memory: Memory, bytes: usize) -> Result<Rc<dyn Allocation>> {
        self.cpu.allocate_in(memory, bytes)
    }

    fn batch(&self, launches: Vec<Rc<dyn Launch>>) -> Result<Rc<dyn Launch>> {
        self.cpu.batch(launches)
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        self.cpu.event()
    }

    fn synchronize(&self) -> Result<()> {
        self.cpu.synchronize()
    }

    fn download(&self, matrix: &Matrix) -> Result<Vec<u8>> {
        self.cpu.download(matrix)
    }

    fn upload(&self, matrix: &Matrix, bytes: &[u8]) -> Result<()> {
        self.cpu.upload(matrix, bytes)
    }

    fn compare(&self, actual: &Matrix, expected: &Matrix, floor: f64) -> Result<Deviation> {
        self.cpu.compare(actual, expected, floor)
    }

    fn reference_budget(&self) -> f64 {
        self.cpu.reference_budget()
    }
}

/// Runs `test` on two ranks, by starting the calling test again under mpirun.
fn on_two_ranks(test: impl Fn(&Tuner, &TwoVariants, &Gemm)) {
    const CHILD: &str = "TPBENCH_TEST_RANK";
    if env::var_os(CHILD).is_none() {
        let cache = tempfile::tempdir().unwrap();
        let output = Command::new("timeout")
            .args(["120", "mpirun", "-n", "2", "--bind-to", "none"])
            .arg(env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap()])
            .envs([CHILD, "OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")))
            .env("OMPI_MCA_rmaps_base_oversubscribe", "1")
            .env("TPBENCH_CACHE", cache.path())
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && printed.matches("1 passed").count() == 2, "{printed}");
        return;
    }
    assert_eq!(launcher::ranks(), Some(2));
    World::set_environment(1);
    let world = World::start(false).unwrap();
    let device =
        TwoVariants { cpu: testing::cpu(), has_room: true.into(), source: "old".into(), prepared: 0.into() };
    let matrices = [(); 3].map(|()| Matrix::new(&device, [8, 8], Dtype::Fp32).unwrap());
    let tuner = Tuner {
        device: &device,
        ranks: &world.all,
        peers: &world.all,
        choices: &Choices::default(),
        regime: Regime::Burst,
        skip_tuning: false,
    };
    test(&tuner, &device, &Gemm::new(Kernel::Naive, Layout::Nt, matrices.each_ref()));
    world.finish();
}

#[test]
fn a_rank_without_room_for_scratch_makes_all_skip() {
    on_two_ranks(|tuner, device, gemm| {
        // Rank 0 runs out while it tunes, and rank 1 when it prepares the choice.
        for full in [0, 1] {
            device.has_room.set(tuner.ranks.rank() != full);
            let reason = catch_skipped(tuner.prepare(gemm.clone())).unwrap().err().unwrap().reason;
            assert!(reason.starts_with(&format!("rank {full} ")) && reason.ends_with("no room for scratch"));
        }
        device.has_room.set(true);
        assert!(tuner.prepare(gemm.clone()).is_ok());
    });
}

#[test]
fn a_choice_holds_only_for_the_same_source_buffers_and_profiling() {
    on_two_ranks(|tuner, device, gemm| {
        // As in a new run, which has only the disk cache.
        let times_again = |sets: usize| {
            device.prepared.set(0);
            Tuner { choices: &Choices::default(), ..*tuner }.tune(&mut vec![gemm.clone(); sets]).unwrap();
            tuner.ranks.any(device.prepared.get() > 0)
        };
        assert!(times_again(1));
        assert!(!times_again(1));
        assert!(times_again(2), "cold buffers took the choice of hot ones");
        device.source.set("new");
        assert!(times_again(1), "new kernels took the choice of old ones");
        profiler::set(Mode { profile: true, capture: false });
        assert!(times_again(1), "a profiled run shares its choices with others");
    });
}
