//! Collectives between GPUs through NCCL.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
    rc::Rc,
};

use anyhow::{Result, bail};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t as DataType, ncclRedOp_t as Reduction, ncclUniqueId};

use super::{Collective, Communicator, padded_elements};
use crate::{
    device::{
        Device, Launch, Matrix, Queue,
        cuda::{
            Cuda,
            library::{self, bind},
        },
    },
    error::{Skip, skip},
    terms::{Dtype, Transport},
    world::{Group, launcher},
};

bind! {
    struct Api from library::open("nccl", &[2]);
    fn ncclGetVersion(*mut c_int) -> c_int;
    fn ncclGetErrorString(c_int) -> *const c_char;
    fn ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    fn ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> c_int;
    fn ncclCommDestroy(ncclComm_t) -> c_int;
    fn ncclAllGather(usize, usize, usize, DataType, ncclComm_t, *mut c_void) -> c_int;
    fn ncclAllReduce(usize, usize, usize, DataType, Reduction, ncclComm_t, *mut c_void) -> c_int;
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
pub struct Nccl {
    connection: Rc<Connection>,
    rank: usize,
    ranks: usize,
}

impl Nccl {
    pub fn connect(gpu: Rc<Cuda>, group: &Group) -> Result<Self> {
        let api = Api::get().map_err(Skip)?;
        let (mut id, mut comm) = (ncclUniqueId { internal: [0; 128] }, ptr::null_mut());
        if group.is_root() {
            // SAFETY: the pointer is to a live id.
            api.checked("make an id", unsafe { (api.ncclGetUniqueId)(&mut id) })?;
        }
        let shared: Vec<c_char> = group.broadcast(Some(id.internal.to_vec()));
        id.internal.copy_from_slice(&shared);
        let (rank, ranks) = (group.rank(), group.size());
        // SAFETY: the pointer is to a live handle, and the GPU's context is current.
        api.checked("connect", unsafe {
            (api.ncclCommInitRank)(&mut comm, ranks as c_int, id, rank as c_int)
        })?;
        Ok(Self { connection: Rc::new(Connection { api, comm, gpu }), rank, ranks })
    }
}

impl Communicator for Nccl {
    fn transport(&self) -> Transport {
        Transport::Nccl
    }

    fn close(&self) -> Result<()> {
        let Connection { api, comm, gpu } = &*self.connection;
        gpu.synchronize()?;
        // SAFETY: the communicator is ours and idle, and the caller does not use it again.
        api.checked("close", unsafe { (api.ncclCommDestroy)(*comm) })
    }

    fn prepare(&self, collective: Collective, data: &Matrix) -> Result<Rc<dyn Launch>> {
        let datatype = match data.dtype() {
            Dtype::Fp64 => DataType::ncclFloat64,
            Dtype::Fp32 | Dtype::Tf32 => DataType::ncclFloat32,
            Dtype::Fp16 => DataType::ncclFloat16,
            Dtype::Bf16 => DataType::ncclBfloat16,
            Dtype::Fp8 => skip!("collectives do not run in fp8"),
        };
        let (connection, data) = (Rc::clone(&self.connection), data.clone());
        let (elements, share) = (padded_elements(&data), padded_elements(&data) / self.ranks);
        let own_offset = self.rank * share * data.dtype().bytes();
        Ok(Rc::new(move |queue: Queue| {
            let Connection { api, comm, gpu } = &*connection;
            let (all, stream) = (data.raw().address, gpu.stream(queue));
            // SAFETY: the matrix is on this GPU, is kept alive here, and covers the counts.
            let status = unsafe {
                match collective {
                    Collective::AllGather => {
                        (api.ncclAllGather)(all + own_offset, all, share, datatype, *comm, stream)
                    }
                    Collective::AllReduce => {
                        (api.ncclAllReduce)(all, all, elements, datatype, Reduction::ncclSum, *comm, stream)
                    }
                }
            };
            api.checked("start a collective", status)
        }))
    }
}
