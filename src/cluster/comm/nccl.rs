//! Collectives and messages between GPUs through NCCL.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    iter, ptr,
    rc::Rc,
    thread,
    time::Instant,
};

use anyhow::{Result, bail};
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t as DataType, ncclRedOp_t as Reduction, ncclUniqueId};

use super::{Communicator, Route, elements, ring_neighbours};
use crate::{
    cluster::world::{Group, launcher, waiting},
    device::{
        Device, Event, Launch, Matrix, Queue,
        cuda::{Cuda, library, library::bind},
    },
    error::{Skip, TimedOut, skip},
    profiling::profiler,
    types::{Collective, Dtype, PairTest, units},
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
    fn ncclBroadcast(usize, usize, usize, DataType, c_int, ncclComm_t, *mut c_void) -> c_int;
    fn ncclReduce(usize, usize, usize, DataType, Reduction, c_int, ncclComm_t, *mut c_void) -> c_int;
    fn ncclSend(usize, usize, DataType, c_int, ncclComm_t, *mut c_void) -> c_int;
    fn ncclRecv(usize, usize, DataType, c_int, ncclComm_t, *mut c_void) -> c_int;
    fn ncclGroupStart() -> c_int;
    fn ncclGroupEnd() -> c_int;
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
    /// For a communicator of at most `sms` SMs, unless that is 0. Releases before 2.17 ignore the limit.
    fn new(sms: usize) -> Self {
        const UNSET: c_int = c_int::MIN;
        let unlimited = Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21700,
            // Releases before 2.17 refuse `UNSET` here.
            blocking: 1,
            cluster_size: UNSET,
            fewest_blocks: UNSET,
            most_blocks: UNSET,
            network: ptr::null(),
        };
        if sms == 0 {
            return unlimited;
        }
        // On Hopper, single blocks can strand SMs that the GEMM's clusters of two cannot use, and NCCL's default of four
        // may not fit the SMs that are left. `scripts/cluster-launch.cu` shows both.
        Self { cluster_size: 2, fewest_blocks: 1, most_blocks: sms as c_int, ..unlimited }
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

/// NCCL's version, or why it cannot be loaded.
pub fn version() -> Result<String, String> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { (Api::get()?.ncclGetVersion)(&mut version) };
    Ok(format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100))
}

/// Lets ranks share a GPU. NCCL refuses that on one host, so each rank poses as a host of its own
/// and they talk over sockets. Call it before any thread exists.
pub(super) fn share_gpu_environment() {
    launcher::set_default("NCCL_HOSTID", &format!("{}-{}", launcher::host(), std::process::id()));
    launcher::set_default("NCCL_IB_DISABLE", "1");
    if launcher::ranks() == launcher::ranks_on_this_host() {
        launcher::set_default("NCCL_SOCKET_IFNAME", "lo");
    }
}

fn unprofiled(launch: impl Launch + 'static) -> Rc<dyn Launch> {
    Rc::new(move |queue: Queue| profiler::unprofiled(|| launch.run(queue)))
}

struct Connection {
    api: &'static Api,
    comm: ncclComm_t,
    gpu: Rc<Cuda>,
    rank: usize,
    ranks: usize,
}

/// Bytes of this GPU's memory that go to a peer or come from it.
#[derive(Clone, Copy)]
struct Message {
    outgoing: bool,
    peer: usize,
    address: usize,
    bytes: usize,
}

impl Connection {
    /// Queues messages that progress together.
    ///
    /// # Safety
    /// Their memory is on this GPU, and lives until they are done.
    unsafe fn transfer(&self, messages: impl IntoIterator<Item = Message>, queue: Queue) -> Result<()> {
        let Self { api, comm, gpu, .. } = self;
        let stream = gpu.stream(queue);
        // SAFETY: the communicator is live, the group is closed on every path, and the caller answers for the memory.
        unsafe {
            api.checked("open a group", (api.ncclGroupStart)())?;
            let queued = messages.into_iter().try_for_each(|Message { outgoing, peer, address, bytes }| {
                let call = if outgoing { api.ncclSend } else { api.ncclRecv };
                api.checked(
                    "queue a message",
                    call(address, bytes, DataType::ncclUint8, peer as c_int, *comm, stream),
                )
            });
            queued.and(api.checked("start its messages", (api.ncclGroupEnd)()))
        }
    }
}

/// One rank's NCCL communicator.
pub struct Nccl(Rc<Connection>);

impl Nccl {
    pub fn connect(gpu: Rc<Cuda>, group: &Group, sms: usize) -> Result<Self> {
        let api = Api::get().map_err(Skip)?;
        let _waiting = waiting();
        let mut id = ncclUniqueId { internal: [0; 128] };
        let mut comm = ptr::null_mut();
        if group.is_root() {
            // SAFETY: the pointer is to a live id.
            api.checked("make an id", unsafe { (api.ncclGetUniqueId)(&mut id) })?;
        }
        let shared: Vec<c_char> = group.broadcast(Some(id.internal.to_vec()));
        id.internal.copy_from_slice(&shared);
        let rank = group.rank() as c_int;
        let ranks = group.size() as c_int;
        let config = Config::new(sms);
        // SAFETY: the pointers are to live values, and the GPU's context is current.
        api.checked("connect", unsafe { (api.ncclCommInitRankConfig)(&mut comm, ranks, id, rank, &config) })?;
        Ok(Self(Rc::new(Connection { api, comm, gpu, rank: group.rank(), ranks: group.size() })))
    }
}

impl Communicator for Nccl {
    fn poll(&self) -> Result<()> {
        let Connection { api, comm, .. } = &*self.0;
        let mut state = 0;
        // SAFETY: the communicator is live, and the pointer is to a live integer.
        api.checked("give its state", unsafe { (api.ncclCommGetAsyncError)(*comm, &mut state) })?;
        api.checked("finish a collective", state)
    }

    fn close(&self) -> Result<()> {
        let Connection { api, comm, gpu, .. } = &*self.0;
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
            Dtype::Fp8 | Dtype::E5m2 if collective.sums() => skip!("collectives do not add in fp8"),
            Dtype::Fp8 | Dtype::E5m2 => DataType::ncclUint8,
        };
        let connection = Rc::clone(&self.0);
        let [from, to] = [from, to].map(Matrix::clone);
        let [read, written] = elements([&from, &to]);
        let elements = read.min(written);
        let sum = Reduction::ncclSum;
        let blocks = if collective.has_blocks() { connection.ranks } else { 1 };
        let bytes = elements / blocks * to.dtype().bytes();
        Ok(unprofiled(move |queue: Queue| {
            let Connection { api, comm, gpu, rank, ranks } = &*connection;
            let [from, to] = [&from, &to].map(|matrix| matrix.raw().address);
            let stream = gpu.stream(queue);
            // SAFETY: the matrices are on this GPU, are kept alive here, and cover the counts.
            let status = unsafe {
                match collective {
                    Collective::AllGather => (api.ncclAllGather)(from, to, elements, datatype, *comm, stream),
                    Collective::Broadcast => {
                        (api.ncclBroadcast)(from, to, elements, datatype, 0, *comm, stream)
                    }
                    Collective::AllToAll => {
                        let both_ways = |peer: usize| {
                            [(true, from), (false, to)].map(|(outgoing, first)| Message {
                                outgoing,
                                peer,
                                address: first + peer * bytes,
                                bytes,
                            })
                        };
                        return connection.transfer((0..*ranks).flat_map(both_ways), queue);
                    }
                    Collective::SendRecv => {
                        let [next, previous] = ring_neighbours(*rank, *ranks);
                        let send = Message { outgoing: true, peer: next, address: from, bytes };
                        let receive = Message { outgoing: false, peer: previous, address: to, bytes };
                        return connection.transfer([send, receive], queue);
                    }
                    Collective::Reduce => {
                        (api.ncclReduce)(from, to, elements, datatype, sum, 0, *comm, stream)
                    }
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

    fn messages(&self, route: Route) -> Result<Rc<dyn Launch>> {
        route.assert_fits();
        let Route { peer, leads, window, bytes, .. } = route;
        let message = |outgoing: bool| {
            let address = if outgoing { &route.sent } else { &route.received }.raw().address;
            Message { outgoing, peer, address, bytes }
        };
        let groups = match route.test {
            PairTest::Bandwidth | PairTest::MessageRate => {
                vec![vec![message(leads); window], vec![Message { bytes: 1, ..message(!leads) }]]
            }
            PairTest::BothWays => vec![[message(true), message(false)].repeat(window)],
            PairTest::Latency => vec![vec![message(leads)], vec![message(!leads)]],
        };
        let connection = Rc::clone(&self.0);
        let buffers = [route.sent, route.received];
        Ok(unprofiled(move |queue: Queue| {
            let _alive = &buffers;
            // SAFETY: the buffers are on this GPU, are kept alive here, and cover the messages.
            groups.iter().try_for_each(|group| unsafe { connection.transfer(group.iter().copied(), queue) })
        }))
    }
}

/// Waits for a device's main queue while it watches the communicator that fills it.
pub struct StreamWaiter<'a> {
    device: &'a dyn Device,
    communicator: Rc<dyn Communicator>,
    end: Box<dyn Event>,
    timeout: f64,
}

impl<'a> StreamWaiter<'a> {
    /// A wait may take `timeout` seconds.
    pub fn new(device: &'a dyn Device, communicator: &Rc<dyn Communicator>, timeout: f64) -> Result<Self> {
        Ok(Self { device, communicator: Rc::clone(communicator), end: device.event()?, timeout })
    }

    pub fn wait(&self) -> Result<()> {
        self.end.record(Queue::MAIN)?;
        wait_for_event(
            self.device,
            &*self.end,
            iter::once(&*self.communicator),
            self.timeout,
            || "a transfer",
        )
    }
}

/// Polls `event` and the communicators for at most `timeout` seconds. `unfinished` names what has not ended by then.
pub fn wait_for_event<'a>(
    device: &dyn Device,
    event: &dyn Event,
    communicators: impl Iterator<Item = &'a (dyn Communicator + 'static)> + Clone,
    timeout: f64,
    unfinished: impl Fn() -> &'a str,
) -> Result<()> {
    let _waiting = waiting();
    let began = Instant::now();
    let health = || {
        if began.elapsed().as_secs_f64() > timeout {
            let cause = format!(
                "{} has not finished in {}: check the other ranks, or raise --timeout",
                unfinished(),
                units::duration(timeout)
            );
            return Err(TimedOut(cause).into());
        }
        communicators.clone().try_for_each(|communicator| communicator.poll())
    };
    while !event.is_reached()? {
        health().inspect_err(|_| device.abandon())?;
        thread::yield_now();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const INVALID_ARGUMENT: c_int = 4;

    /// NCCL checks the config before it looks for a GPU.
    #[test]
    #[ignore = "needs NCCL 2.14, and no GPU"]
    fn the_oldest_library_accepts_the_config() {
        assert!(version().unwrap().starts_with("2.14."), "put NCCL 2.14 in TPBENCH_LIBRARY_PATH");
        let status = |config: Config| {
            let id = ncclUniqueId { internal: [0; 128] };
            // SAFETY: the pointers are to live values.
            unsafe { (Api::get().unwrap().ncclCommInitRankConfig)(&mut ptr::null_mut(), 1, id, 0, &config) }
        };
        assert_ne!(status(Config::new(0)), INVALID_ARGUMENT);
        assert_ne!(status(Config::new(16)), INVALID_ARGUMENT);
        assert_eq!(status(Config { blocking: c_int::MIN, ..Config::new(0) }), INVALID_ARGUMENT);
    }
}
