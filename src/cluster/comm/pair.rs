//! Messages between two ranks through MPI, exchanged as the OSU Micro-Benchmarks do.

use std::{
    cell::RefCell,
    ffi::{c_int, c_void},
    rc::Rc,
};

use anyhow::Result;
use mpi::ffi;

use super::bytes::Bytes;
use crate::{
    cluster::world::Group,
    device::{Device, Launch, Matrix, Queue},
    types::PairTest,
};

const DATA_TAG: c_int = 100;
const ACKNOWLEDGEMENT_TAG: c_int = 101;

/// One end of an exchange. As in OSU, all its messages leave from one buffer and arrive in another.
pub struct Route {
    pub test: PairTest,
    /// The other end's rank in the communicator.
    pub peer: usize,
    /// Whether this end sends first.
    pub leads: bool,
    pub bytes: usize,
    /// Messages in flight each way.
    pub window: usize,
    pub sent: Matrix,
    pub received: Matrix,
}

impl Route {
    /// Panics unless each buffer holds a message or, where none goes its way, an acknowledgement.
    pub(super) fn assert_fits(&self) {
        for (buffer, forward) in [(&self.sent, self.leads), (&self.received, !self.leads)] {
            let used = forward || !self.test.is_one_way();
            assert!(buffer.extent() >= if used { self.bytes } else { 1 });
        }
    }
}

/// The copies between a GPU's buffers and the pinned ones that MPI is given.
pub struct Staging {
    pub gpu: Rc<dyn Device>,
    pub down: Rc<dyn Launch>,
    pub up: Rc<dyn Launch>,
}

/// One iteration of a route. MPI aborts the job on any error, so no status is left to check.
pub struct Pair {
    group: Rc<Group>,
    route: Route,
    message: Bytes,
    staging: Option<Staging>,
    /// For a window of sends and one of receives.
    requests: RefCell<[Vec<ffi::MPI_Request>; 2]>,
}

impl Pair {
    /// MPI must be able to reach the route's buffers.
    pub fn new(group: &Rc<Group>, route: Route, staging: Option<Staging>) -> Self {
        route.assert_fits();
        // SAFETY: the constant is set when the library is loaded.
        let requests = vec![unsafe { ffi::RSMPI_REQUEST_NULL }; route.window];
        Self {
            group: Rc::clone(group),
            message: Bytes::new(route.bytes),
            requests: RefCell::new([requests.clone(), requests]),
            route,
            staging,
        }
    }

    /// Copies one message out of the GPU or into it, if messages are staged.
    fn stage(&self, outgoing: bool) -> Result<()> {
        let Some(Staging { gpu, down, up }) = &self.staging else { return Ok(()) };
        if outgoing { down } else { up }.run(Queue::MAIN)?;
        gpu.synchronize()
    }

    fn buffer(&self, outgoing: bool) -> *mut c_void {
        if outgoing { &self.route.sent } else { &self.route.received }.raw().address as *mut c_void
    }

    /// Starts a window of messages.
    fn begin(&self, outgoing: bool, requests: &mut [ffi::MPI_Request]) -> Result<()> {
        let comm = self.group.raw();
        let peer = self.route.peer as c_int;
        let buffer = self.buffer(outgoing);
        let Bytes { count, datatype, .. } = self.message;
        for request in requests {
            // SAFETY: the buffer covers the message, and `run` completes the request unless the job is ending.
            // The messages overlap, as OSU's do; they all carry the same bytes.
            unsafe {
                if outgoing {
                    self.stage(outgoing)?;
                    ffi::MPI_Isend(buffer, count, datatype, peer, DATA_TAG, comm, request);
                } else {
                    ffi::MPI_Irecv(buffer, count, datatype, peer, DATA_TAG, comm, request);
                }
            }
        }
        Ok(())
    }

    /// Waits for a window. Staged messages go on to the GPU one by one as they arrive.
    fn complete(&self, outgoing: bool, requests: &mut [ffi::MPI_Request]) -> Result<()> {
        let at_once = if self.staging.is_some() && !outgoing { 1 } else { requests.len() };
        for requests in requests.chunks_mut(at_once) {
            // SAFETY: `begin` has started the requests.
            unsafe {
                ffi::MPI_Waitall(requests.len() as c_int, requests.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE)
            };
            if !outgoing {
                self.stage(outgoing)?;
            }
        }
        Ok(())
    }

    /// Sends or receives one message, and waits for it.
    fn pass(&self, outgoing: bool) -> Result<()> {
        let comm = self.group.raw();
        let peer = self.route.peer as c_int;
        let buffer = self.buffer(outgoing);
        let Bytes { count, datatype, .. } = self.message;
        // SAFETY: the buffer covers the message, and both calls block until they are done with it.
        unsafe {
            if outgoing {
                self.stage(outgoing)?;
                ffi::MPI_Send(buffer, count, datatype, peer, DATA_TAG, comm);
            } else {
                ffi::MPI_Recv(buffer, count, datatype, peer, DATA_TAG, comm, ffi::RSMPI_STATUS_IGNORE);
                self.stage(outgoing)?;
            }
        }
        Ok(())
    }

    /// One byte from the receiver of a window to its sender.
    fn acknowledge(&self) {
        let comm = self.group.raw();
        let peer = self.route.peer as c_int;
        let mut byte = 0_u8;
        let byte = (&raw mut byte).cast();
        // SAFETY: the pointer is to a live byte, and both calls block until they are done with it.
        unsafe {
            if self.route.leads {
                ffi::MPI_Recv(
                    byte,
                    1,
                    ffi::RSMPI_UINT8_T,
                    peer,
                    ACKNOWLEDGEMENT_TAG,
                    comm,
                    ffi::RSMPI_STATUS_IGNORE,
                );
            } else {
                ffi::MPI_Send(byte, 1, ffi::RSMPI_UINT8_T, peer, ACKNOWLEDGEMENT_TAG, comm);
            }
        }
    }
}

impl Launch for Pair {
    fn run(&self, _: Queue) -> Result<()> {
        let leads = self.route.leads;
        let [first, second] = &mut *self.requests.borrow_mut();
        match self.route.test {
            PairTest::Bandwidth | PairTest::MessageRate => {
                self.begin(leads, first)?;
                self.complete(leads, first)?;
                self.acknowledge();
                Ok(())
            }
            PairTest::BothWays => {
                self.begin(false, first)?;
                self.begin(true, second)?;
                self.complete(true, second)?;
                self.complete(false, first)
            }
            PairTest::Latency => self.pass(leads).and_then(|()| self.pass(!leads)),
        }
    }
}
