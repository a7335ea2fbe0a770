//! Messages between two ranks' host buffers, exchanged as the OSU Micro-Benchmarks do.

use mpi::ffi;

use super::mpi::Bytes;
use crate::{device::Matrix, world::Group};

const DATA_TAG: i32 = 100;
const ACKNOWLEDGEMENT_TAG: i32 = 101;

/// One end of a group of two, with its one buffer for sending and its one for receiving.
pub struct Pair<'a> {
    group: &'a Group,
    message: Bytes,
    buffers: [Matrix; 2],
    requests: Vec<ffi::MPI_Request>,
}

impl<'a> Pair<'a> {
    /// `buffers` are host matrices of at least `bytes` each. `window` is for [`Pair::stream`].
    pub fn new(group: &'a Group, buffers: [Matrix; 2], bytes: usize, window: usize) -> Self {
        assert!(group.size() == 2 && buffers.iter().all(|buffer| buffer.extent() >= bytes));
        // SAFETY: the constant is set when the library is loaded.
        let requests = vec![unsafe { ffi::RSMPI_REQUEST_NULL }; window];
        Self { group, message: Bytes::new(bytes), buffers, requests }
    }

    fn ends(&self) -> (i32, [*mut std::ffi::c_void; 2]) {
        (1 - self.group.rank() as i32, self.buffers.each_ref().map(|buffer| buffer.raw().address as *mut _))
    }

    /// The first rank sends a window of messages at once, and the second acknowledges it with a byte.
    pub fn stream(&mut self) {
        let (peer, [send, receive]) = self.ends();
        let (comm, Bytes { count, datatype, .. }) = (self.group.raw(), &self.message);
        let mut acknowledgement = 0_u8;
        let acknowledgement = (&raw mut acknowledgement).cast();
        // SAFETY: the buffers cover the message and outlive the requests, which all complete here.
        // The receives overlap, as OSU's do; they all carry the same bytes.
        unsafe {
            for request in &mut self.requests {
                if self.group.is_root() {
                    ffi::MPI_Isend(send, *count, *datatype, peer, DATA_TAG, comm, request);
                } else {
                    ffi::MPI_Irecv(receive, *count, *datatype, peer, DATA_TAG, comm, request);
                }
            }
            ffi::MPI_Waitall(
                self.requests.len() as i32,
                self.requests.as_mut_ptr(),
                ffi::RSMPI_STATUSES_IGNORE,
            );
            if self.group.is_root() {
                ffi::MPI_Recv(
                    acknowledgement,
                    1,
                    ffi::RSMPI_UINT8_T,
                    peer,
                    ACKNOWLEDGEMENT_TAG,
                    comm,
                    ffi::RSMPI_STATUS_IGNORE,
                );
            } else {
                ffi::MPI_Send(acknowledgement, 1, ffi::RSMPI_UINT8_T, peer, ACKNOWLEDGEMENT_TAG, comm);
            }
        }
    }

    /// One message there and one back.
    pub fn ping_pong(&mut self) {
        let (peer, [send, receive]) = self.ends();
        let (comm, Bytes { count, datatype, .. }) = (self.group.raw(), &self.message);
        let first = self.group.is_root();
        for sending in [first, !first] {
            // SAFETY: the buffers cover the message, and both calls block until they are done with them.
            unsafe {
                if sending {
                    ffi::MPI_Send(send, *count, *datatype, peer, DATA_TAG, comm);
                } else {
                    ffi::MPI_Recv(receive, *count, *datatype, peer, DATA_TAG, comm, ffi::RSMPI_STATUS_IGNORE);
                }
            }
        }
    }
}
