//! The kernels that measure a device's roofs, and those that are placed under them.

mod convolution;
mod fma_chain;
mod probe;

use self::{
    convolution::Convolution,
    fma_chain::{Addend, FmaChain, GRAIN_BYTES},
    probe::{Kind, Probe},
};
use super::{Experiments, harness::Session, stream};
use crate::{
    device::ladder::{self, Rung},
    types::{DeviceKind, Dtype, Kernel, Level, Memory, Role, SizeClass, StreamTest},
};

/// Enough that loading and storing vanish beside the loop.
const LOOP_STEPS: usize = 16384;

/// What the probes are sized by. It is the same on all ranks.
struct Target {
    device: DeviceKind,
    size_class: SizeClass,
    threads: usize,
    sms: usize,
    cache_bytes: usize,
    /// The size of an array that no cache can hold.
    array_bytes: usize,
}

/// All ranks must call it.
pub fn experiments(session: &Session) -> Experiments {
    let info = session.device().info();
    let largest = |count: usize| session.world.all.max(count as f64) as usize;
    let memory = if session.on_gpu() { Memory::Device } else { Memory::System };
    let target = Target {
        device: session.kind(),
        size_class: session.size_class,
        threads: largest(session.devices.host.cores().map_or(1, |cores| cores.count())),
        sms: largest(info.multiprocessors.unwrap_or(1)),
        cache_bytes: largest(info.cache_bytes.unwrap_or(0)),
        array_bytes: stream::default_bytes(session, session.kind(), memory),
    };
    target.probes().into_iter().map(|probe| Box::new(probe) as _).collect()
}

fn chain(addend: Addend, level: Option<Level>, bytes: usize, steps: usize) -> Kind {
    Kind::FmaChain { chain: FmaChain { addend, bytes: bytes.next_multiple_of(GRAIN_BYTES), steps }, level }
}

impl Target {
    fn on_gpu(&self) -> bool {
        self.device == DeviceKind::Cuda
    }

    fn probe(&self, role: Role, name: impl ToString, dtype: Dtype, kind: Kind) -> Probe {
        Probe { device: self.device, role, name: name.to_string(), dtype, kind }
    }

    fn probes(&self) -> Vec<Probe> {
        let stream = |test: StreamTest| {
            let kind = Kind::Stream { test, bytes: self.array_bytes };
            self.probe(Role::Reference, format!("stream_{test}"), Dtype::Fp64, kind)
        };
        let streams = [StreamTest::Scale, StreamTest::Add, StreamTest::Triad].map(stream);
        itertools::chain!(
            self.compute_roofs(),
            self.memory_roofs(),
            streams,
            self.ladder(),
            self.sweep(),
            self.references()
        )
        .collect()
    }

    /// Four full waves on a GPU; on the CPU, what stays in L1.
    fn loop_bytes(&self) -> usize {
        if self.on_gpu() { self.sms << 18 } else { self.threads << 13 }
    }

    fn register_loop(&self) -> Kind {
        chain(Addend::Registers, None, self.loop_bytes(), LOOP_STEPS)
    }

    fn nearest_memory_loop(&self) -> Kind {
        if self.on_gpu() {
            chain(Addend::Shared, Some(Level::Shared), self.loop_bytes(), LOOP_STEPS / 4)
        } else {
            chain(Addend::Cache, Some(Level::L1), self.loop_bytes(), LOOP_STEPS / 4)
        }
    }

    /// A tensor roof is the faster of tpbench's GEMM and cuBLAS's.
    fn compute_roofs(&self) -> Vec<Probe> {
        use Dtype::*;
        use Kernel::*;
        let side = match self.size_class {
            SizeClass::QuickCpu => 256,
            SizeClass::SmallCpu => 1024,
            SizeClass::LargeCpu => 4096,
            SizeClass::QuickGpu => 1536,
            SizeClass::Gpu => 8192,
        };
        let dtypes: &[Dtype] = if self.on_gpu() { &[Fp64, Tf32, Fp16, Bf16, Fp8] } else { &[Fp64, Fp32] };
        let kernels: &[Kernel] = if self.on_gpu() { &[Best, Cublas] } else { &[Best] };
        let scalar = [Fp64, Fp32].map(|dtype| self.probe(Role::Roof, "fma", dtype, self.register_loop()));
        let gemms = itertools::iproduct!(dtypes, kernels)
            .map(|(&dtype, &kernel)| self.probe(Role::Roof, kernel, dtype, Kind::Gemm { kernel, side }));
        scalar.into_iter().chain(gemms).collect()
    }

    fn memory_roofs(&self) -> Vec<Probe> {
        let cache = |level: Level, bytes: usize, steps: usize| {
            self.probe(Role::Roof, level, Dtype::Fp32, chain(Addend::Cache, Some(level), bytes, steps))
        };
        let mut probes = vec![self.probe(Role::Roof, "nearest", Dtype::Fp64, self.nearest_memory_loop())];
        if self.on_gpu() {
            probes.push(cache(Level::L2, self.cache_bytes / 4, 256));
        } else {
            // The chain keeps two arrays in the cache. The CPUs in question have 512 KiB to 2 MiB of L2 per core.
            probes.push(cache(Level::L2, self.threads << 17, 256));
            let in_l3 = (self.cache_bytes / 4).min(self.threads << 22);
            if in_l3 >= self.threads << 21 {
                probes.push(cache(Level::L3, in_l3, 16));
            }
        }
        probes
    }

    fn ladder_side(&self) -> usize {
        match self.size_class {
            SizeClass::QuickCpu => 128,
            SizeClass::SmallCpu => 512,
            SizeClass::LargeCpu => 1024,
            SizeClass::QuickGpu => 1536,
            SizeClass::Gpu => 4096,
        }
    }

    fn ladder(&self) -> Vec<Probe> {
        let side = self.ladder_side();
        let probe = |&Rung { kernel, dtypes }: &Rung| {
            self.probe(Role::Ladder, kernel, dtypes[0], Kind::Gemm { kernel, side })
        };
        ladder::of(self.device).iter().map(probe).collect()
    }

    /// Chains of growing length, from bound by DRAM to bound by arithmetic.
    fn sweep(&self) -> Vec<Probe> {
        let quick = matches!(self.size_class, SizeClass::QuickCpu | SizeClass::QuickGpu);
        let bytes = self.array_bytes.min(self.cache_bytes.max(64 << 20) * 4);
        let point = |steps: usize| {
            let kind = chain(Addend::Registers, None, bytes, steps);
            self.probe(Role::Sweep, format!("sweep{steps}"), Dtype::Fp32, kind)
        };
        (0..=10).step_by(if quick { 3 } else { 1 }).map(|power| point(1 << power)).collect()
    }

    fn references(&self) -> Vec<Probe> {
        let side = self.ladder_side();
        let reference = |name: &str, kind: Kind| self.probe(Role::Reference, name, Dtype::Fp32, kind);
        vec![
            reference("compute_loop", self.register_loop()),
            reference("smem_loop", self.nearest_memory_loop()),
            reference("matmul_timed", Kind::Gemm { kernel: Kernel::Tiled, side: side / 2 }),
            reference("conv_train_sim", Kind::Convolution(Convolution { images: side / 64 })),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{report::Resolved, types::Precision};

    #[test]
    fn cublas_counts_toward_every_tensor_roof() {
        let h200 = Target {
            device: DeviceKind::Cuda,
            size_class: SizeClass::Gpu,
            threads: 16,
            sms: 132,
            cache_bytes: 60 << 20,
            array_bytes: 2 << 30,
        };
        let probes = h200.probes();
        let of_cublas =
            probes.iter().filter(|probe| matches!(probe.kind, Kind::Gemm { kernel: Kernel::Cublas, .. }));
        let raised: Vec<Precision> =
            of_cublas.flat_map(|probe| probe.counts(&Resolved::default()).flops.into_keys()).collect();
        use Precision::*;
        assert_eq!(raised, [TensorFp64, TensorTf32, TensorFp16, TensorBf16, TensorFp8]);
    }
}
