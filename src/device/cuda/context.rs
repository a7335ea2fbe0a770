//! One GPU's context and what lives in it: streams, modules and scratch memory.

use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::CString,
    ptr,
    rc::{Rc, Weak},
};

use anyhow::Result;
use cudarc::driver::sys::{self, CUfunction, CUmodule, CUstream};
use rayon::prelude::*;

use super::{
    architecture::GpuSpec,
    compiler::Source,
    driver::{Visible, cu},
    memory::Memory,
};
use crate::device::{Allocation, Queue};

/// Room for the flags and counters of the largest grid.
const FLAG_BYTES: usize = 64 << 10;

/// The primary context of one GPU, current on the thread that opened it. It lasts as long as the process.
pub struct Context {
    pub spec: GpuSpec,
    pub threads_per_sm: usize,
    streams: Vec<CUstream>,
    modules: RefCell<HashMap<Source, CUmodule>>,
    workspace: RefCell<Weak<Memory>>,
    flags: Memory,
}

impl Context {
    pub fn open(gpu: &Visible) -> Result<Self> {
        gpu.make_current()?;
        let mut lowest = 0;
        let mut highest = 0;
        let mut streams = vec![ptr::null_mut(); Queue::COUNT];
        // SAFETY: the pointers are to live values.
        unsafe {
            cu!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            for (index, stream) in streams.iter_mut().enumerate() {
                let priority = match Queue(index) {
                    Queue::BACKGROUND => lowest,
                    Queue::MAIN => lowest - 1,
                    _ => highest,
                };
                cu!(cuStreamCreateWithPriority(
                    stream,
                    sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
                    priority
                ))?;
            }
        }
        let flags = Memory::new(FLAG_BYTES)?;
        // SAFETY: the range is the allocation's.
        unsafe { cu!(cuMemsetD8Async(flags.address() as u64, 0, flags.bytes(), streams[0]))? };
        let threads = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR;
        Ok(Self {
            spec: gpu.spec,
            threads_per_sm: gpu.attribute(threads)?,
            streams,
            modules: RefCell::default(),
            workspace: RefCell::default(),
            flags,
        })
    }

    pub fn stream(&self, queue: Queue) -> CUstream {
        self.streams[queue.0]
    }

    /// Scratch memory that kernels share. They may, because all that do run on the main queue.
    pub fn workspace(&self, bytes: usize) -> Result<Rc<Memory>> {
        let current = self.workspace.borrow().upgrade().filter(|memory| memory.bytes() >= bytes);
        let memory = current.map_or_else(|| Memory::new(bytes.max(16)).map(Rc::new), Ok)?;
        self.workspace.replace(Rc::downgrade(&memory));
        Ok(memory)
    }

    /// The address of `words` 32-bit flags that every kernel finds zero and leaves zero.
    pub fn flags(&self, words: usize) -> usize {
        assert!(4 * words <= FLAG_BYTES);
        self.flags.address()
    }

    /// Compiles, on all the rank's cores, and loads whichever sources are not yet loaded.
    pub fn load(&self, sources: &[Source]) -> Result<()> {
        let mut modules = self.modules.borrow_mut();
        let missing: std::collections::HashSet<&Source> =
            sources.iter().filter(|s| !modules.contains_key(s)).collect();
        let capability = self.spec.capability;
        let cubins: Vec<_> = missing
            .into_par_iter()
            .map(|source| (source, source.compile(capability).map(|compiled| compiled.cubin)))
            .collect();
        for (source, cubin) in cubins {
            let cubin = cubin?;
            let mut module = ptr::null_mut();
            // SAFETY: the image is a whole cubin from NVRTC.
            unsafe { cu!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))? };
            modules.insert(source.clone(), module);
        }
        Ok(())
    }

    pub fn function(&self, source: &Source, name: &str) -> Result<CUfunction> {
        self.load(std::slice::from_ref(source))?;
        let name = CString::new(name)?;
        let mut function = ptr::null_mut();
        // SAFETY: modules are never unloaded, and the name is a C string.
        unsafe { cu!(cuModuleGetFunction(&mut function, self.modules.borrow()[source], name.as_ptr()))? };
        Ok(function)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        unsafe { cu!(cuCtxSynchronize()) }
    }

    /// Sets a 32-bit flag, on this GPU or a peer, once the queue's earlier writes are visible there.
    pub fn set_flag(&self, address: usize, value: u32, queue: Queue) -> Result<()> {
        // SAFETY: the stream is live, and the driver checks the address.
        unsafe { cu!(cuStreamWriteValue32_v2(self.stream(queue), address as u64, value, 0)) }
    }

    /// Holds a queue until a flag, which may wrap around, has reached `value`.
    pub fn await_flag(&self, address: usize, value: u32, queue: Queue) -> Result<()> {
        let reached = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: the stream is live, and the driver checks the address.
        unsafe { cu!(cuStreamWaitValue32_v2(self.stream(queue), address as u64, value, reached)) }
    }

    /// Copies `bytes` to the device, after what is on the main queue.
    pub fn upload(&self, address: usize, bytes: &[u8]) -> Result<()> {
        let stream = self.stream(Queue::MAIN);
        // SAFETY: the driver checks the range, and the copy finishes before `bytes` can change.
        unsafe {
            cu!(cuMemcpyHtoDAsync_v2(address as u64, bytes.as_ptr().cast(), bytes.len(), stream))?;
            cu!(cuStreamSynchronize(stream))
        }
    }

    /// Copies `bytes` from the device, once the main queue has drained.
    pub fn download(&self, address: usize, bytes: usize) -> Result<Vec<u8>> {
        let mut host = vec![0_u8; bytes];
        let stream = self.stream(Queue::MAIN);
        // SAFETY: the vector has room, and is not touched until the copy has finished.
        unsafe {
            cu!(cuMemcpyDtoHAsync_v2(host.as_mut_ptr().cast(), address as u64, bytes, stream))?;
            cu!(cuStreamSynchronize(stream))?;
        }
        Ok(host)
    }
}
