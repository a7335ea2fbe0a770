//! A kernel with its grid and arguments, ready to launch any number of times.

use std::{any::Any, cell::Cell, ffi::c_void, mem, ptr, rc::Rc};

use anyhow::Result;
use cudarc::driver::sys::{
    self, CUfunction, CUfunction_attribute as Attribute, CUlaunchAttribute, CUlaunchConfig,
};

use super::{
    compiler::Source,
    context::Context,
    driver::{self, cu},
};
use crate::{
    device::{Launch, Matrix, Queue, Raw},
    error::skip,
    report::Resolved,
};

/// A matrix with its type, laid out as `Values` in `kernels/check/values.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Values {
    matrix: Raw,
    /// The type's name, padded with zeros.
    dtype: [u8; 8],
}

/// The builder's arguments must be the kernel's, in order and in layout.
pub struct KernelLaunch {
    context: Rc<Context>,
    function: CUfunction,
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    /// Blocks per cluster, where the kernel does not declare them.
    cluster: u32,
    pdl: bool,
    /// Boxed, so that `pointers` stays valid. Also holds what the arguments point to.
    owned: Vec<Box<dyn Any>>,
    pointers: Vec<*mut c_void>,
}

impl KernelLaunch {
    /// The kernel `name`, in blocks of `threads`.
    pub fn new(context: &Rc<Context>, source: &Source, name: &str, threads: usize) -> Result<Self> {
        Ok(Self {
            context: Rc::clone(context),
            function: context.function(source, name)?,
            blocks: 1,
            threads: threads as u32,
            shared_bytes: 0,
            cluster: 1,
            pdl: false,
            owned: Vec::new(),
            pointers: Vec::new(),
        })
    }

    pub fn blocks(self, blocks: usize) -> Result<Self> {
        if blocks > i32::MAX as usize {
            skip!("the kernel would need {blocks} blocks, and CUDA allows 2^31");
        }
        Ok(Self { blocks: blocks.max(1) as u32, ..self })
    }

    /// Gives each block dynamic shared memory.
    pub fn shared(self, bytes: usize) -> Result<Self> {
        // The limit belongs to the function, which launches of other sizes share, so it is only ever raised.
        let current = self.attribute(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES).unwrap_or(0);
        let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function's module stays loaded.
        unsafe { cu!(cuFuncSetAttribute(self.function, limit, bytes.max(current) as i32))? };
        Ok(Self { shared_bytes: bytes as u32, ..self })
    }

    /// Groups the blocks into clusters of `size`.
    pub fn cluster(self, size: usize) -> Self {
        Self { cluster: size as u32, ..self }
    }

    /// Programmatic dependent launch: the kernel may start before the previous one ends, and must call
    /// `await_previous_kernel`.
    pub fn with_pdl(self) -> Self {
        // Graphs hold such dependencies from CUDA 12.3 on.
        static SUPPORTED: std::sync::LazyLock<bool> =
            std::sync::LazyLock::new(|| driver::version() >= Some(12030));
        Self { pdl: self.context.spec.architecture().has_pdl && *SUPPORTED, ..self }
    }

    pub fn arg<T: Copy + 'static>(mut self, value: T) -> Self {
        self.owned.push(Box::new(value));
        self.pointers
            .extend(self.owned.last().map(|boxed| ptr::from_ref::<dyn Any>(&**boxed).cast_mut().cast()));
        self
    }

    /// Passes whatever the cell holds at each launch.
    pub fn changing<T: Copy + 'static>(mut self, value: &Rc<Cell<T>>) -> Self {
        self.pointers.push(value.as_ptr().cast());
        self.keep(Rc::clone(value))
    }

    /// Keeps memory that an argument points to alive.
    pub fn keep(mut self, owner: impl Any) -> Self {
        self.owned.push(Box::new(owner));
        self
    }

    /// Passes a `Matrix`.
    pub fn matrix(self, matrix: &Matrix) -> Self {
        self.arg(matrix.raw()).keep(matrix.clone())
    }

    /// Passes a `Matrix`, which has no data where there is none.
    pub fn optional(self, matrix: Option<&Matrix>) -> Self {
        match matrix {
            Some(matrix) => self.matrix(matrix),
            None => self.arg(Raw { address: 0, rows: 0, cols: 0, pitch: 0 }),
        }
    }

    /// Passes a pointer to the first element, or a null pointer.
    pub fn optional_pointer(self, matrix: Option<&Matrix>) -> Self {
        self.arg(matrix.map_or(0, |matrix| matrix.raw().address)).keep(matrix.cloned())
    }

    /// Passes a `Values`.
    pub fn values(self, matrix: &Matrix) -> Self {
        let name = matrix.dtype().to_string();
        let mut dtype = [0; 8];
        dtype[..name.len()].copy_from_slice(name.as_bytes());
        self.arg(Values { matrix: matrix.raw(), dtype }).keep(matrix.clone())
    }

    /// Passes a pointer to the first element.
    pub fn pointer(self, matrix: &Matrix) -> Self {
        self.arg(matrix.raw().address).keep(matrix.clone())
    }

    /// How many blocks one SM holds at once.
    pub fn resident_blocks(&self) -> Result<usize> {
        let mut blocks = 0;
        // SAFETY: the function's module stays loaded, and the pointer is to a live integer.
        unsafe {
            cu!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks,
                self.function,
                self.threads as i32,
                self.shared_bytes as usize
            ))?
        };
        Ok(blocks as usize)
    }

    /// How many clusters of `size` blocks the GPU holds at once.
    pub fn resident_clusters(&self, size: usize) -> Result<usize> {
        let mut attributes = self.attributes();
        let config = CUlaunchConfig { gridDimX: size as u32, ..self.config(Queue::MAIN, &mut attributes) };
        let mut clusters = 0;
        // SAFETY: the function's module stays loaded, and the pointers are to live values.
        unsafe { cu!(cuOccupancyMaxActiveClusters(&mut clusters, self.function, &config))? };
        Ok(clusters as usize)
    }

    fn attribute(&self, attribute: Attribute) -> Option<usize> {
        let mut value = 0;
        // SAFETY: the function's module stays loaded, and the pointer is to a live integer.
        unsafe { cu!(cuFuncGetAttribute(&mut value, attribute, self.function)) }.ok().map(|()| value as usize)
    }

    fn attributes(&self) -> Vec<CUlaunchAttribute> {
        use sys::CUlaunchAttributeID::*;
        // SAFETY: an attribute is plain data, of which all zeros is a valid value.
        let new = |id| CUlaunchAttribute { id, ..unsafe { mem::zeroed() } };
        let mut pdl = new(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        pdl.value.programmaticStreamSerializationAllowed = 1;
        let mut cluster = new(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        cluster.value.clusterDim =
            sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: self.cluster, y: 1, z: 1 };
        self.pdl.then_some(pdl).into_iter().chain((self.cluster > 1).then_some(cluster)).collect()
    }

    fn config(&self, queue: Queue, attributes: &mut [CUlaunchAttribute]) -> CUlaunchConfig {
        CUlaunchConfig {
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: self.context.stream(queue),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        }
    }
}

impl Launch for KernelLaunch {
    fn run(&self, queue: Queue) -> Result<()> {
        let mut attributes = self.attributes();
        let config = self.config(queue, &mut attributes);
        // SAFETY: the pointers are to the kernel's arguments, which `owned` keeps alive with their memory.
        unsafe {
            cu!(cuLaunchKernelEx(&config, self.function, self.pointers.as_ptr().cast_mut(), ptr::null_mut()))
        }
    }

    fn resolved(&self) -> Resolved {
        let resident_threads = self.resident_blocks().ok().map(|blocks| blocks * self.threads as usize);
        let static_bytes = self.attribute(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
        Resolved {
            registers: self.attribute(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS),
            shared_bytes: static_bytes.map(|bytes| bytes + self.shared_bytes as usize),
            occupancy: resident_threads.map(|threads| threads as f64 / self.context.threads_per_sm as f64),
            ..Resolved::default()
        }
    }
}
