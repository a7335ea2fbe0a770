//! An NVIDIA GPU as a device. Every CUDA library is loaded at run time.
//!
//! `driver` finds the GPUs, and `architecture` says what each can do. A `Context` holds one GPU's streams and the
//! modules that `compiler` builds from `kernels/` with NVRTC. `gemm`, `attention`, `fp8`, `stream`, `rows` and
//! `reference` turn each kind of `Work` into a `KernelLaunch`.

mod architecture;
mod attention;
mod compiler;
mod context;
mod driver;
mod entry_points;
mod event;
mod fp8;
mod gemm;
mod launch;
pub mod library;
mod memory;
mod per_token;
#[cfg(test)]
mod portability_tests;
mod reference;
mod rows;
pub mod sensors;
mod stream;
#[cfg(test)]
pub mod tests;

use std::{ffi::c_void, rc::Rc};

use anyhow::{Result, ensure};
pub use compiler::{Source, is_compiling};
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS;
pub use driver::{Visible, is_installed, visible};
pub use launch::KernelLaunch;
pub use memory::Memory;

use self::{
    architecture::Capability,
    context::Context,
    driver::cu,
    event::{CudaEvent, Graph},
    gemm::Catalogue,
};
use super::{
    Allocation, Deviation, Device, Event, Gemm, Launch, Matrix, Parts, Queue, Sensors, SignalledGemm, Work,
    in_order, pages,
};
use crate::{
    error::skip,
    profiling::profiler,
    report::{DeviceInfo, Libraries},
    types,
    types::Dtype,
};

/// One GPU.
pub struct Cuda {
    info: DeviceInfo,
    context: Rc<Context>,
    catalogue: Catalogue,
    sensors: Option<sensors::Monitor>,
    /// Whether its kernels can use any host memory, as a GH200's can.
    reaches_pageable: bool,
}

impl Cuda {
    /// Makes `gpu` the calling thread's device.
    pub fn open(gpu: &Visible) -> Result<Self> {
        require_usable(gpu)?;
        let context = Rc::new(Context::open(gpu)?);
        profiler::connect(driver::switch_profiler);
        context.load(&reference::sources())?;
        let reaches_pageable = gpu.attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)? != 0;
        let sensors = sensors::Monitor::open(gpu);
        Ok(Self {
            info: gpu.info.clone(),
            sensors,
            reaches_pageable,
            catalogue: Catalogue::new(&context),
            context,
        })
    }

    /// Starts describing a launch of the kernel `name` in `source`, which is compiled if need be.
    pub fn kernel(&self, source: &Source, name: &str, threads: usize) -> Result<KernelLaunch> {
        KernelLaunch::new(&self.context, source, name, threads)
    }

    /// The stream behind a queue, for libraries that take one.
    pub fn stream(&self, queue: Queue) -> *mut c_void {
        self.context.stream(queue).cast()
    }

    /// Sets a 32-bit flag, on this GPU or a peer, once the queue's earlier writes are visible there.
    pub fn set_flag(&self, address: usize, value: u32, queue: Queue) -> Result<()> {
        self.context.set_flag(address, value, queue)
    }

    /// Holds a queue until a flag of this GPU has reached `value`.
    pub fn await_flag(&self, address: usize, value: u32, queue: Queue) -> Result<()> {
        self.context.await_flag(address, value, queue)
    }
}

impl Device for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn describe_libraries(&self, libraries: &mut Libraries) {
        describe_libraries(libraries);
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.sensors.as_ref().map(|sensors| sensors as _)
    }

    fn free_bytes(&self) -> Result<usize> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to live integers.
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }

    fn allocate(&self, bytes: usize) -> Result<Rc<dyn Allocation>> {
        Ok(Rc::new(Memory::new(bytes)?))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Rc<dyn Allocation>> {
        Ok(Rc::new(Memory::pinned(bytes)?))
    }

    fn allocate_in(&self, memory: types::Memory, bytes: usize) -> Result<Rc<dyn Allocation>> {
        use types::Memory::*;
        Ok(match memory {
            Device => self.allocate(bytes)?,
            Pinned => self.allocate_pinned(bytes)?,
            Managed => Rc::new(Memory::managed(bytes, self.free_bytes()?)?),
            Numa(node) if self.reaches_pageable => Rc::new(pages::allocate(bytes, Some(node))?),
            Numa(node) => Rc::new(Memory::registered(pages::allocate(bytes, Some(node))?)?),
            System | SystemGpu if self.reaches_pageable => Rc::new(pages::allocate(bytes, None)?),
            System | SystemGpu => {
                skip!("this GPU cannot reach pageable memory, as a GH200 can: use --memory pinned")
            }
        })
    }

    fn kernels_fingerprint(&self) -> &str {
        compiler::kernels_fingerprint()
    }

    fn variants(&self, gemm: &Gemm) -> Result<Vec<String>> {
        Ok(self.catalogue.variants(gemm)?.iter().map(|variant| variant.name()).collect())
    }

    fn precompile(&self, gemms: &[Gemm]) -> Result<()> {
        let mut sources = Vec::new();
        for gemm in gemms {
            sources.extend(self.catalogue.variants(gemm)?[gemm.variant].sources());
        }
        self.context.load(&sources)
    }

    fn prepare(&self, work: &Work) -> Result<Rc<dyn Launch>> {
        let context = &self.context;
        Ok(Rc::new(match work {
            Work::Gemm(gemm) => return self.catalogue.prepare(gemm),
            Work::Attention(pass) => return attention::prepare(context, pass),
            Work::AttentionReference(pass) => return attention::reference::prepare(context, pass),
            Work::Stream { a, .. } if !matches!(a.dtype(), Dtype::Fp32 | Dtype::Fp64) => {
                skip!("stream runs fp32 and fp64, not {}", a.dtype())
            }
            Work::Stream { test, a, b, c, .. } => stream::prepare(context, *test, [a, b, c])?,
            Work::Fill { target, random, rows, cols } => {
                gemm::require_dtype(context.spec, target.dtype())?;
                reference::fill(context, target, *random, *rows, *cols)?
            }
            Work::PerToken(kernel) => return per_token::prepare(self, kernel),
            Work::Fp8(pass) => fp8::prepare(context, pass)?,
            Work::TransposeReference { source, target } => reference::transpose(context, source, target)?,
            Work::SelectColumns { source, step, target } => {
                reference::select_columns(context, source, *step, target)?
            }
            Work::RopeReference { rope, tokens, first_col, source, target } => {
                reference::rotate(context, *rope, *tokens, *first_col, source, target)?
            }
            Work::Copy { from, to } => return Ok(rows::copy(context, from, to)),
            Work::Sum { parts, target } => rows::sum(context, parts, target)?,
            Work::Zero(target) => reference::set(context, target, 0.0)?,
            Work::Poison(target) => reference::set(context, target, f64::NAN)?,
            Work::Reference { layout, a, b, c } => reference::gemm(context, *layout, a, b, c)?,
            Work::Pointwise { function, arguments, target } => {
                reference::pointwise(context, *function, arguments, target)?
            }
        }))
    }

    fn signalled(&self, gemm: &Gemm, parts: &Parts) -> Result<Option<Rc<dyn SignalledGemm>>> {
        self.catalogue.signalled(gemm, parts)
    }

    fn abandon(&self) {
        memory::abandon();
    }

    fn batch(&self, launches: Vec<Rc<dyn Launch>>) -> Result<Rc<dyn Launch>> {
        if profiler::mode().profile {
            // Profilers show a graph as one block.
            return Ok(in_order(launches));
        }
        Ok(Rc::new(Graph::capture(&self.context, launches)?))
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(CudaEvent::new(&self.context)?))
    }

    fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }

    fn download(&self, matrix: &Matrix) -> Result<Vec<u8>> {
        self.context.download(matrix.raw().address, matrix.extent())
    }

    fn upload(&self, matrix: &Matrix, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= matrix.extent());
        self.context.upload(matrix.raw().address, bytes)
    }

    fn compare(&self, actual: &Matrix, expected: &Matrix, floor: f64) -> Result<Deviation> {
        reference::compare(&self.context, actual, expected, floor)
    }

    fn reference_budget(&self) -> f64 {
        1e10 * self.context.spec.sms as f64
    }
}

/// Fails if tpbench's kernels cannot run on a GPU however healthy it is.
pub fn require_usable(gpu: &Visible) -> Result<()> {
    let capability = gpu.spec.capability;
    ensure!(
        capability >= Capability::OLDEST,
        "the {} has compute capability {capability}, and tpbench needs 8.0 or later: pass --device cpu",
        gpu.info.name
    );
    compiler::version().map(drop)
}

/// Adds the versions of the driver and of NVRTC, which are quick to load.
pub fn describe_driver(libraries: &mut Libraries) {
    libraries.cuda = driver::version().map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
    libraries.driver = sensors::driver_version();
    libraries.nvrtc = compiler::version().ok();
}

/// Adds the versions of those of NVIDIA's libraries that are found.
pub fn describe_libraries(libraries: &mut Libraries) {
    describe_driver(libraries);
    libraries.cublas = gemm::cublas_version();
}
