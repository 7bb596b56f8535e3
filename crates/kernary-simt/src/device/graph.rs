//! Graphs and timing.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use kernary_core::Result;
use kernary_core::backend::{Recording, Stream};

use super::{Context, Handle, Object, Runtime};

pub(super) struct Graph<R: Runtime> {
    context: Arc<Context<R>>,
    executable: Handle<Object>,
}

impl<R: Runtime> Graph<R> {
    /// Captures on a stream of its own, so that other threads can go on using the device's queue.
    pub fn capture(
        context: &Arc<Context<R>>,
        launches: &mut dyn FnMut(Stream) -> Result<()>,
    ) -> Result<Self> {
        let (_entered, runtime, mut graph) = (context.enter()?, context.runtime(), ptr::null_mut());
        // SAFETY: the stream and graph are made here, and destroyed here whatever fails.
        let executable = unsafe {
            let stream = runtime.create_stream()?;
            let captured = runtime
                .begin_capture(stream)
                .and_then(|()| {
                    launches(Stream::Raw(stream as u64)).and(runtime.end_capture(stream, &mut graph))
                })
                .and_then(|()| runtime.instantiate(graph));
            context.clean_up(|runtime| {
                runtime.destroy_stream(stream).and_then(|()| runtime.destroy_graph(graph))
            });
            captured?
        };
        Ok(Self { context: Arc::clone(context), executable: Handle(executable) })
    }
}

impl<R: Runtime> Recording for Graph<R> {
    unsafe fn replay(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the graph is live, and the caller vouches for the memory that it names.
        unsafe { self.context.runtime().replay(self.executable.0, self.context.queue()) }
    }
}

impl<R: Runtime> Drop for Graph<R> {
    fn drop(&mut self) {
        // SAFETY: this owns the graph.
        self.context.clean_up(|runtime| unsafe { runtime.destroy_executable(self.executable.0) });
    }
}

/// An event that lives while its device is entered.
struct Event<'a, R: Runtime>(&'a Context<R>, Object);

impl<'a, R: Runtime> Event<'a, R> {
    fn new(context: &'a Context<R>, _: &'a R::Entered) -> Result<Self> {
        // SAFETY: the device is entered.
        Ok(Self(context, unsafe { context.runtime().create_event()? }))
    }

    fn record(&self) -> Result<()> {
        // SAFETY: the event and the queue are live.
        unsafe { self.0.runtime().record(self.1, self.0.queue()) }
    }
}

impl<R: Runtime> Drop for Event<'_, R> {
    fn drop(&mut self) {
        // SAFETY: this owns the event.
        self.0.clean_up(|runtime| unsafe { runtime.destroy_event(self.1) });
    }
}

pub(super) fn time<R: Runtime>(
    context: &Context<R>,
    work: &mut dyn FnMut() -> Result<()>,
) -> Result<Duration> {
    let entered = context.enter()?;
    let (start, end) = (Event::new(context, &entered)?, Event::new(context, &entered)?);
    start.record()?;
    work()?;
    end.record()?;
    // SAFETY: both events are live and recorded.
    let milliseconds = unsafe { context.runtime().milliseconds_between(start.1, end.1)? };
    Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
}
