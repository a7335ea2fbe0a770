//! Collectives between GPUs through NCCL.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
    rc::Rc,
};

use anyhow::{Result, bail};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t as DataType, ncclRedOp_t as Reduction, ncclUniqueId};

use super::Communicator;
use crate::{
    device::{
        Device, Launch, Matrix, Queue,
        cuda::{
            Cuda,
            library::{self, bind},
        },
    },
    error::{Skip, skip},
    terms::{Collective, Dtype},
    world::{Group, launcher},
};

bind! {
    struct Api from library::open("nccl", &[2]);
    fn ncclGetVersion(*mut c_int) -> c_int;
    fn ncclGetErrorString(c_int) -> *const c_char;
    fn ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    fn ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *const Config) -> c_int;
    fn ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
    fn ncclCommDestroy(ncclComm_t) -> c_int;
    fn ncclAllGather(usize, usize, usize, DataType, ncclComm_t, *mut c_void) -> c_int;
    fn ncclReduceScatter(usize, usize, usize, DataType, Reduction, ncclComm_t, *mut c_void) -> c_int;
    fn ncclAllReduce(usize, usize, usize, DataType, Reduction, ncclComm_t, *mut c_void) -> c_int;
}

/// `ncclConfig_t` as NCCL 2.17 has it. Other releases read as much of it as they know.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
    fewest_blocks: c_int,
    most_blocks: c_int,
    network: *const c_char,
}

impl Config {
    /// Spare multiprocessors are scattered, so a limited communicator's blocks form no clusters.
    fn new(multiprocessors: usize) -> Self {
        const UNSET: c_int = c_int::MIN;
        let [cluster_size, fewest_blocks, most_blocks] =
            if multiprocessors == 0 { [UNSET; 3] } else { [0, 1, multiprocessors as c_int] };
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21700,
            blocking: UNSET,
            cluster_size,
            fewest_blocks,
            most_blocks,
            network: ptr::null(),
        }
    }
}

impl Api {
    fn checked(&self, what: &str, status: c_int) -> Result<()> {
        if status != 0 {
            // SAFETY: NCCL returns a static C string for any status.
            let cause = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy();
            bail!("NCCL could not {what}: {cause}; NCCL_DEBUG=WARN shows more");
        }
        Ok(())
    }
}

pub fn require() -> Result<()> {
    Api::get().map(drop).map_err(|reason| Skip(reason).into())
}

pub fn version() -> Option<String> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { (Api::get().ok()?.ncclGetVersion)(&mut version) };
    Some(format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100))
}

/// Lets ranks share a GPU. NCCL refuses that on one host, so each rank poses as a host of its own
/// and they talk over sockets. Call it before any thread exists.
pub fn share_gpu_environment() {
    launcher::set_default("NCCL_HOSTID", &format!("{}-{}", launcher::host(), std::process::id()));
    launcher::set_default("NCCL_IB_DISABLE", "1");
    if launcher::ranks() == launcher::ranks_on_this_host() {
        launcher::set_default("NCCL_SOCKET_IFNAME", "lo");
    }
}

struct Connection {
    api: &'static Api,
    comm: ncclComm_t,
    gpu: Rc<Cuda>,
}

/// One rank's NCCL communicator.
pub struct Nccl(Rc<Connection>);

impl Nccl {
    pub fn connect(gpu: Rc<Cuda>, group: &Group, multiprocessors: usize) -> Result<Self> {
        let api = Api::get().map_err(Skip)?;
        let (mut id, mut comm) = (ncclUniqueId { internal: [0; 128] }, ptr::null_mut());
        if group.is_root() {
            // SAFETY: the pointer is to a live id.
            api.checked("make an id", unsafe { (api.ncclGetUniqueId)(&mut id) })?;
        }
        let shared: Vec<c_char> = group.broadcast(Some(id.internal.to_vec()));
        id.internal.copy_from_slice(&shared);
        let (rank, ranks, config) =
            (group.rank() as c_int, group.size() as c_int, Config::new(multiprocessors));
        // SAFETY: the pointers are to live values, and the GPU's context is current.
        api.checked("connect", unsafe { (api.ncclCommInitRankConfig)(&mut comm, ranks, id, rank, &config) })?;
        Ok(Self(Rc::new(Connection { api, comm, gpu })))
    }
}

impl Communicator for Nccl {
    fn poll(&self) -> Result<()> {
        let (Connection { api, comm, .. }, mut state) = (&*self.0, 0);
        // SAFETY: the communicator is live, and the pointer is to a live integer.
        api.checked("give its state", unsafe { (api.ncclCommGetAsyncError)(*comm, &mut state) })?;
        api.checked("finish a collective", state)
    }

    fn close(&self) -> Result<()> {
        let Connection { api, comm, gpu } = &*self.0;
        gpu.synchronize()?;
        // SAFETY: the communicator is ours and idle, and the caller does not use it again.
        api.checked("close", unsafe { (api.ncclCommDestroy)(*comm) })
    }

    fn prepare(&self, collective: Collective, [from, to]: [&Matrix; 2]) -> Result<Rc<dyn Launch>> {
        let datatype = match to.dtype() {
            Dtype::Fp64 => DataType::ncclFloat64,
            Dtype::Fp32 | Dtype::Tf32 => DataType::ncclFloat32,
            Dtype::Fp16 => DataType::ncclFloat16,
            Dtype::Bf16 => DataType::ncclBfloat16,
            Dtype::Fp8 => skip!("collectives do not run in fp8"),
        };
        let (connection, from, to) = (Rc::clone(&self.0), from.clone(), to.clone());
        let (elements, sum) = (from.padded_elements().min(to.padded_elements()), Reduction::ncclSum);
        Ok(Rc::new(move |queue: Queue| {
            let Connection { api, comm, gpu } = &*connection;
            let (from, to, stream) = (from.raw().address, to.raw().address, gpu.stream(queue));
            // SAFETY: the matrices are on this GPU, are kept alive here, and cover the counts.
            let status = unsafe {
                match collective {
                    Collective::AllGather => (api.ncclAllGather)(from, to, elements, datatype, *comm, stream),
                    Collective::AllReduce => {
                        (api.ncclAllReduce)(from, to, elements, datatype, sum, *comm, stream)
                    }
                    Collective::ReduceScatter => {
                        (api.ncclReduceScatter)(from, to, elements, datatype, sum, *comm, stream)
                    }
                }
            };
            api.checked("start a collective", status)
        }))
    }
}
