//! An NVIDIA GPU as a device. Every CUDA library is loaded at run time.

mod call;
mod compiler;
mod context;
mod driver;
mod gemm;
pub mod library;
mod reference;
mod sensors;
mod stream;
#[cfg(test)]
mod tests;

use std::{ffi::c_void, rc::Rc};

use anyhow::{Result, ensure};

pub use driver::{Visible, is_installed, visible};

use self::{
    compiler::Capability,
    context::{Context, Graph, Mark, Memory},
    driver::cu,
    gemm::Catalogue,
};
use super::{Allocation, Deviation, Device, Event, Gemm, Launch, Matrix, Queue, Sensors, Work};
use crate::{
    error::skip,
    report::{DeviceInfo, Libraries},
    terms::Dtype,
};

/// One GPU.
pub struct Cuda {
    info: DeviceInfo,
    context: Rc<Context>,
    catalogue: Catalogue,
    sensors: Option<nvml_wrapper::Device<'static>>,
}

impl Cuda {
    /// Makes `gpu` the calling thread's device.
    pub fn open(gpu: &Visible) -> Result<Self> {
        let capability = gpu.chip.capability;
        ensure!(
            capability >= Capability::AMPERE,
            "the {} has compute capability {capability}, and tpbench needs 8.0 or later: pass --device cpu",
            gpu.info.name
        );
        let context = Rc::new(Context::open(gpu)?);
        context.load(&reference::sources())?;
        let sensors = gpu.info.uuid.as_deref().and_then(sensors::open);
        Ok(Self { info: gpu.info.clone(), sensors, catalogue: Catalogue::new(&context), context })
    }

    /// The stream behind a queue, for libraries that take one.
    pub fn stream(&self, queue: Queue) -> *mut c_void {
        self.context.stream(queue).cast()
    }
}

impl Device for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn describe_libraries(&self, libraries: &mut Libraries) {
        libraries.cuda =
            driver::version().map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
        libraries.driver = sensors::driver_version();
        libraries.nvrtc = compiler::version().ok();
        libraries.cublas = gemm::cublas_version();
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.sensors.as_ref().map(|sensors| sensors as _)
    }

    fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }

    fn allocate(&self, bytes: usize) -> Result<Rc<dyn Allocation>> {
        Ok(Rc::new(Memory::new(bytes)?))
    }

    fn variants(&self, product: &Gemm) -> Result<Vec<String>> {
        Ok(self.catalogue.variants(product)?.iter().map(|variant| variant.name()).collect())
    }

    fn precompile(&self, products: &[Gemm]) -> Result<()> {
        let mut sources = Vec::new();
        for product in products {
            sources.extend(self.catalogue.variants(product)?[product.variant].sources());
        }
        self.context.load(&sources)
    }

    fn prepare(&self, work: &Work) -> Result<Rc<dyn Launch>> {
        let context = &self.context;
        Ok(Rc::new(match work {
            Work::Gemm(product) => return self.catalogue.prepare(product),
            Work::Stream { a, .. } if !matches!(a.dtype(), Dtype::Fp32 | Dtype::Fp64) => {
                skip!("stream runs fp32 and fp64, not {}", a.dtype())
            }
            Work::Stream { test, a, b, c } => stream::prepare(context, *test, [a, b, c])?,
            Work::Fill { target, random, rows, cols } => {
                gemm::require_dtype(context.chip, target.dtype())?;
                reference::fill(context, target, *random, *rows, *cols)?
            }
            Work::Zero(target) => reference::set(context, target, 0.0)?,
            Work::Poison(target) => reference::set(context, target, f64::NAN)?,
            Work::Reference { layout, a, b, c } => reference::product(context, *layout, a, b, c)?,
            Work::Pointwise { function, arguments, target } => {
                reference::pointwise(context, *function, arguments, target)?
            }
        }))
    }

    fn batch(&self, launches: Vec<Rc<dyn Launch>>) -> Result<Rc<dyn Launch>> {
        Ok(Rc::new(Graph::capture(&self.context, launches)?))
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(Mark::new(&self.context)?))
    }

    fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }

    fn download(&self, matrix: &Matrix) -> Result<Vec<u8>> {
        self.context.download(matrix.raw().address, matrix.extent())
    }

    fn upload(&self, matrix: &Matrix, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= matrix.extent());
        let (to, stream) = (matrix.raw().address as u64, self.context.stream(Queue::MAIN));
        // SAFETY: the matrix has room, and the copy finishes before `bytes` can change.
        unsafe {
            cu!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream))?;
            cu!(cuStreamSynchronize(stream))
        }
    }

    fn compare(&self, actual: &Matrix, expected: &Matrix, floor: f64) -> Result<Deviation> {
        reference::compare(&self.context, actual, expected, floor)
    }

    fn reference_budget(&self) -> f64 {
        1e10 * self.context.chip.multiprocessors as f64
    }
}
