//! The kernels that measure a device's roofs, and those that are placed under them.

mod convolution;
mod prepared;
mod probe;

use self::probe::{Kind, Probe};
use super::{Cases, Session, session::Scale, stream};
use crate::{
    device::{Recurrence, Source},
    terms::{DeviceKind, Dtype, Kernel, Level, Memory, Role, StreamTest},
};

/// Enough that loading and storing vanish beside the loop.
const LOOP_STEPS: usize = 16384;

/// All ranks must call it.
pub fn cases(session: &Session) -> Cases {
    use {Dtype::*, Kernel::*};
    let (info, device, quick) = (session.device.info(), session.kind(), session.settings.quick);
    let agreed = |count: usize| session.world.all.max(count as f64) as usize;
    let threads = agreed(session.host.cores().map_or(1, |cores| cores.count()));
    let cache = agreed(info.cache_bytes.unwrap_or(0));
    let array = stream::default_bytes(
        session,
        device,
        if session.on_gpu() { Memory::Device } else { Memory::System },
    );
    let recur = |source: Source, level: Option<Level>, bytes: usize, steps: usize| Kind::Recur {
        source,
        level,
        bytes: bytes.next_multiple_of(Recurrence::GRAIN_BYTES),
        steps,
    };
    // Four full waves on a GPU; on the CPU, what stays in L1.
    let busy = if session.on_gpu() { agreed(info.multiprocessors.unwrap_or(1)) << 18 } else { threads << 13 };
    let (compute, near) = match device {
        DeviceKind::Cuda => (
            recur(Source::Registers, None, busy, LOOP_STEPS),
            recur(Source::Shared, Some(Level::Shared), busy, LOOP_STEPS / 4),
        ),
        DeviceKind::Cpu => (
            recur(Source::Registers, None, busy, LOOP_STEPS),
            recur(Source::Cache, Some(Level::L1), busy, LOOP_STEPS / 4),
        ),
    };
    let caches = match device {
        DeviceKind::Cuda => vec![(Level::L2, cache / 4, 256)],
        // The recurrence keeps two arrays in the cache. Every CPU that this is for has 512 KiB to 2 MiB of L2 a core.
        DeviceKind::Cpu => [(Level::L2, threads << 17, 256), (Level::L3, (cache / 4).min(threads << 22), 16)]
            .into_iter()
            .filter(|&(level, bytes, _)| level == Level::L2 || bytes >= threads << 21)
            .collect(),
    };
    let [side, large] = match session.scale {
        Scale::QuickCpu => [128, 256],
        Scale::SmallCpu => [512, 1024],
        Scale::LargeCpu => [1024, 4096],
        Scale::QuickGpu => [1536, 1536],
        Scale::Gpu => [4096, 8192],
    };
    let gemm = |kernel: Kernel, side: usize| Kind::Gemm { kernel, side };

    let mut probes: Vec<(Role, String, Dtype, Kind)> = Vec::new();
    let mut add = |role: Role, name: &dyn ToString, dtype: Dtype, kind: Kind| {
        probes.push((role, name.to_string(), dtype, kind))
    };
    [Fp64, Fp32].into_iter().for_each(|dtype| add(Role::Roof, &"fma", dtype, compute));
    for &dtype in if session.on_gpu() { &[Fp64, Tf32, Fp16, Bf16, Fp8][..] } else { &[Fp64, Fp32] } {
        add(Role::Roof, &Best, dtype, gemm(Best, large));
    }
    add(Role::Roof, &"nearest", Fp64, near);
    caches.into_iter().for_each(|(level, bytes, steps)| {
        add(Role::Roof, &level, Fp32, recur(Source::Cache, Some(level), bytes, steps))
    });
    for test in [StreamTest::Scale, StreamTest::Add, StreamTest::Triad] {
        add(Role::Reference, &format!("stream_{test}"), Fp64, Kind::Stream { test, bytes: array });
    }
    let rungs: &[(Kernel, Dtype)] = match device {
        DeviceKind::Cuda => {
            &[(Naive, Fp32), (Tiled, Fp32), (Register, Fp32), (Wmma, Bf16), (Mma, Bf16), (Wgmma, Bf16)]
        }
        DeviceKind::Cpu => &[(Naive, Fp32), (Tiled, Fp32), (Best, Fp32)],
    };
    rungs.iter().for_each(|&(kernel, dtype)| add(Role::Ladder, &kernel, dtype, gemm(kernel, side)));
    for steps in (0..=10).step_by(if quick { 3 } else { 1 }).map(|power| 1 << power) {
        add(
            Role::Sweep,
            &format!("sweep{steps}"),
            Fp32,
            recur(Source::Registers, None, array.min(cache.max(64 << 20) * 4), steps),
        );
    }
    add(Role::Reference, &"compute_loop", Fp32, compute);
    add(Role::Reference, &"smem_loop", Fp32, near);
    add(Role::Reference, &"matmul_timed", Fp32, gemm(Tiled, side / 2));
    add(Role::Reference, &"conv_train_sim", Fp32, Kind::Convolution { images: side / 64 });
    probes
        .into_iter()
        .map(|(role, name, dtype, kind)| Box::new(Probe { device, role, name, dtype, kind }) as _)
        .collect()
}
