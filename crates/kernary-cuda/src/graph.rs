//! Graphs and timing.
#![allow(unsafe_code, reason = "the driver's C interface")]

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent, CUgraphExec, CUresult, CUstreamCaptureMode};
use kernary_core::backend::{Recording, Stream};
use kernary_core::{Error, Result};

use crate::context::{Context, Handle};
use crate::driver::{self, call};

pub(crate) struct Graph {
    context: Arc<Context>,
    executable: Handle<CUgraphExec>,
}

impl Graph {
    /// Captures on a stream of its own, so that other threads can go on using the device's queue.
    pub fn capture(context: &Arc<Context>, launches: &mut dyn FnMut(Stream) -> Result<()>) -> Result<Self> {
        let _entered = context.enter()?;
        let stream = context.new_stream()?;
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream and graph are made here, and destroyed here whatever fails.
        unsafe {
            let captured = call!(cuStreamBeginCapture_v2(
                stream,
                CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            ))
            .and_then(|()| {
                launches(Stream::Raw(stream as u64)).and(call!(cuStreamEndCapture(stream, &mut graph)))
            })
            .and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            context
                .clean_up(|| call!(cuStreamDestroy_v2(stream)).and_then(|()| call!(cuGraphDestroy(graph))));
            captured?;
        }
        Ok(Self { context: Arc::clone(context), executable: Handle(executable) })
    }
}

impl Recording for Graph {
    unsafe fn replay(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the graph is live, and the caller vouches for the memory that it names.
        unsafe { call!(cuGraphLaunch(self.executable.0, self.context.queue())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this owns the graph; the driver lets a replay in flight finish.
        self.context.clean_up(|| unsafe { call!(cuGraphExecDestroy(self.executable.0)) });
    }
}

struct Event<'a>(&'a Context, CUevent);

impl<'a> Event<'a> {
    fn new(context: &'a Context) -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuEventCreate(&mut event, 0))? };
        Ok(Self(context, event))
    }

    fn record(&self) -> Result<()> {
        // SAFETY: the event and the queue are live.
        unsafe { call!(cuEventRecord(self.1, self.0.queue())) }
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: this owns the event.
        self.0.clean_up(|| unsafe { call!(cuEventDestroy_v2(self.1)) });
    }
}

pub(crate) fn time(context: &Context, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
    // cudarc declares this function for some CUDA versions only, but every driver has it.
    const NAME: &str = "cuEventElapsedTime";
    type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;

    let _entered = context.enter()?;
    let (start, end, mut milliseconds) = (Event::new(context)?, Event::new(context)?, 0.0);
    start.record()?;
    work()?;
    end.record()?;
    // SAFETY: both events are live and recorded, and the signature is that of the driver's header.
    unsafe {
        call!(cuEventSynchronize(end.1))?;
        let elapsed = sys::culib()
            .get::<ElapsedTime>(NAME.as_bytes())
            .map_err(|e| Error::driver(NAME, e.to_string()))?;
        driver::check(NAME, elapsed(&mut milliseconds, start.1, end.1))?;
    }
    Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
}
