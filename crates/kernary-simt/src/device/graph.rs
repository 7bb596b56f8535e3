//! Graphs.

use std::ptr;
use std::sync::Arc;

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
        // SAFETY: the caller vouches for the memory.
        unsafe { self.replay_on(Stream::Own) }
    }

    unsafe fn replay_on(&self, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the graph is live, and the caller vouches for the memory that it names.
        unsafe { self.context.runtime().replay(self.executable.0, self.context.stream(stream)) }
    }
}

impl<R: Runtime> Drop for Graph<R> {
    fn drop(&mut self) {
        // SAFETY: this owns the graph.
        self.context.clean_up(|runtime| unsafe { runtime.destroy_executable(self.executable.0) });
    }
}
