//! Events, which mark points in a GPU's streams, and CUDA graphs, which replay many launches as one.

use std::{any::Any, ptr, rc::Rc};

use anyhow::{Context as _, Result};
use cudarc::driver::sys::{self, CUevent, CUgraphExec, CUresult};

use super::{
    context::Context,
    driver::{self, cu},
    entry_points::cu_status,
};
use crate::device::{Event, Launch, Queue};

pub struct CudaEvent {
    context: Rc<Context>,
    event: CUevent,
}

impl CudaEvent {
    pub fn new(context: &Rc<Context>) -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { cu!(cuEventCreate(&mut event, 0))? };
        Ok(Self { context: Rc::clone(context), event })
    }
}

impl Event for CudaEvent {
    fn record(&self, queue: Queue) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cu!(cuEventRecord(self.event, self.context.stream(queue))) }
    }

    fn wait_in(&self, queue: Queue) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cu!(cuStreamWaitEvent(self.context.stream(queue), self.event, 0)) }
    }

    fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { cu_status!(cuEventQuery(self.event)) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => driver::checked("cuEventQuery", status).map(|()| true),
        }
    }

    fn seconds_since(&self, earlier: &dyn Event) -> Result<f64> {
        let earlier: &Self = (earlier as &dyn Any).downcast_ref().context("not a CUDA event")?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live.
        unsafe {
            cu!(cuEventSynchronize(self.event))?;
            cu!(cuEventElapsedTime(&mut milliseconds, earlier.event, self.event))?;
        }
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours; the driver defers this while it is pending.
        unsafe { cu_status!(cuEventDestroy_v2(self.event)) };
    }
}

/// Launches captured in a CUDA graph, so the host's launch rate does not limit them.
pub struct Graph {
    context: Rc<Context>,
    executable: CUgraphExec,
    /// They keep the operands alive.
    _launches: Vec<Rc<dyn Launch>>,
}

impl Graph {
    pub fn capture(context: &Rc<Context>, launches: Vec<Rc<dyn Launch>>) -> Result<Self> {
        let stream = context.stream(Queue::MAIN);
        let mut graph = ptr::null_mut();
        let mut executable = ptr::null_mut();
        // SAFETY: the stream is live, capture always ends, and the graph is destroyed after its last use.
        unsafe {
            cu!(cuStreamBeginCapture_v2(
                stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            ))?;
            let captured = launches.iter().try_for_each(|launch| launch.run(Queue::MAIN));
            captured.and(cu!(cuStreamEndCapture(stream, &mut graph)))?;
            let made = cu!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            made.and(cu!(cuGraphDestroy(graph)))?;
            cu!(cuGraphUpload(executable, stream))?;
        }
        Ok(Self { context: Rc::clone(context), executable, _launches: launches })
    }
}

impl Launch for Graph {
    fn run(&self, queue: Queue) -> Result<()> {
        // SAFETY: the graph and the memory that it uses are alive.
        unsafe { cu!(cuGraphLaunch(self.executable, self.context.stream(queue))) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours; the driver defers this while it runs.
        unsafe { cu_status!(cuGraphExecDestroy(self.executable)) };
    }
}
