//! Memory that a GPU can reach: its own, pinned host memory, and a peer's.

use std::{
    ptr,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::Result;
use cudarc::driver::sys::{self, CUdeviceptr, CUipcMemHandle, CUresult};
use memmap2::MmapRaw;

use super::{
    driver::{self, cu},
    entry_points::cu_status,
};
use crate::{
    device::Allocation,
    error::{Skip, skip},
    types::format_bytes,
};

static ABANDONED: AtomicBool = AtomicBool::new(false);

/// Leaves all memory to the end of the process, since freeing it would wait for stuck work.
pub fn abandon() {
    ABANDONED.store(true, Ordering::Relaxed);
}

enum Place {
    Device,
    Pinned,
    /// Ordinary pages, pinned until they are unmapped.
    Registered {
        _pages: MmapRaw,
    },
    Peer,
}

/// One allocation of the current context.
pub struct Memory {
    address: CUdeviceptr,
    bytes: usize,
    place: Place,
}

impl Memory {
    fn checked(self, function: &str, status: CUresult) -> Result<Self> {
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            let owner = if matches!(self.place, Place::Device) { "GPU" } else { "host" };
            skip!("the {owner} has no room for {} more", format_bytes(self.bytes));
        }
        driver::checked(function, status).map(|()| self)
    }

    /// The GPU's own memory.
    pub fn new(bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a live integer.
        let status = unsafe { cu_status!(cuMemAlloc_v2(&mut address, bytes)) };
        Self { address, bytes, place: Place::Device }.checked("cuMemAlloc", status)
    }

    /// Host memory, at the same address for the host and the GPU.
    pub fn pinned(bytes: usize) -> Result<Self> {
        let mut address = ptr::null_mut();
        // SAFETY: the pointer is to a live pointer.
        let status = unsafe { cu_status!(cuMemHostAlloc(&mut address, bytes, 0)) };
        Self { address: address as u64, bytes, place: Place::Pinned }.checked("cuMemHostAlloc", status)
    }

    /// Memory that moves to whichever processor uses it. More than the GPU has free can hang it.
    pub fn managed(bytes: usize, free: usize) -> Result<Self> {
        if bytes > free {
            skip!("the GPU has no room for {} more", format_bytes(bytes));
        }
        let mut address = 0;
        // SAFETY: the pointer is to a live integer.
        let status = unsafe {
            cu_status!(cuMemAllocManaged(
                &mut address,
                bytes,
                sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32
            ))
        };
        Self { address, bytes, place: Place::Device }.checked("cuMemAllocManaged", status)
    }

    /// Pins pages where they are, for a GPU that cannot reach pageable memory.
    pub fn registered(pages: MmapRaw) -> Result<Self> {
        let address = pages.as_mut_ptr();
        let bytes = pages.len();
        // SAFETY: the range is the mapping, which lives until it is unregistered.
        unsafe { cu!(cuMemHostRegister_v2(address.cast(), bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP)) }
            .map_err(|error| Skip(error.to_string()))?;
        Ok(Self { address: address as u64, bytes, place: Place::Registered { _pages: pages } })
    }

    /// What another process of this host needs to [`import`](Self::import) the GPU's own memory.
    pub fn export(allocation: &dyn Allocation) -> Result<Vec<u8>> {
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the pointer is to a live handle, and the driver checks the address.
        unsafe { cu!(cuIpcGetMemHandle(&mut handle, allocation.address() as u64)) }
            .map_err(unreachable_peer)?;
        Ok(bytemuck::cast_slice(&handle.reserved).to_vec())
    }

    /// Another process's memory, which that process must keep until this is dropped.
    pub fn import(exported: &[u8], bytes: usize) -> Result<Self> {
        let mut address = 0;
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        handle.reserved.copy_from_slice(bytemuck::cast_slice(exported));
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the pointer is to a live integer, and the driver checks the handle.
        unsafe { cu!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }.map_err(unreachable_peer)?;
        Ok(Self { address, bytes, place: Place::Peer })
    }
}

fn unreachable_peer(cause: anyhow::Error) -> Skip {
    Skip(format!(
        "the GPUs cannot reach each other's memory ({cause}): let every rank see all GPUs of its node, as with \
         srun --gpu-bind=none"
    ))
}

impl Allocation for Memory {
    fn address(&self) -> usize {
        self.address as usize
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.address == 0 || ABANDONED.load(Ordering::Relaxed) {
            return;
        }
        // SAFETY: the allocation is ours, and no work that uses it is left once the context is idle.
        unsafe {
            cu_status!(cuCtxSynchronize());
            match self.place {
                Place::Device => cu_status!(cuMemFree_v2(self.address)),
                Place::Pinned => cu_status!(cuMemFreeHost(self.address as *mut _)),
                Place::Registered { .. } => cu_status!(cuMemHostUnregister(self.address as *mut _)),
                Place::Peer => cu_status!(cuIpcCloseMemHandle(self.address)),
            };
        }
    }
}
