//! Events: places in the device's queue, which keep time.

use std::ops::Deref;
use std::time::Duration;

use kernary_core::Result;
use kernary_core::backend::Mark;

use super::{Context, Handle, Object, Runtime};

/// `C` borrows or shares the device.
pub(super) struct Event<R: Runtime, C: Deref<Target = Context<R>>> {
    context: C,
    handle: Handle<Object>,
}

impl<R: Runtime, C: Deref<Target = Context<R>>> Event<R, C> {
    fn new(context: C) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: the device is entered.
        Ok(Self { handle: Handle(unsafe { context.runtime().create_event()? }), context })
    }

    /// At the present end of the queue.
    pub fn recorded(context: C) -> Result<Self> {
        let event = Self::new(context)?;
        event.record().map(|()| event)
    }

    fn record(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event and the queue are live.
        unsafe { self.context.runtime().record(self.handle.0, self.context.queue()) }
    }
}

impl<R: Runtime, C: Deref<Target = Context<R>> + Send> Mark for Event<R, C> {
    fn is_reached(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is live.
        unsafe { self.context.runtime().is_reached(self.handle.0) }
    }
}

impl<R: Runtime, C: Deref<Target = Context<R>>> Drop for Event<R, C> {
    fn drop(&mut self) {
        // SAFETY: this owns the event.
        self.context.clean_up(|runtime| unsafe { runtime.destroy_event(self.handle.0) });
    }
}

pub(super) fn time<R: Runtime>(
    context: &Context<R>,
    work: &mut dyn FnMut() -> Result<()>,
) -> Result<Duration> {
    let _entered = context.enter()?;
    let (start, end) = (Event::new(context)?, Event::new(context)?);
    start.record()?;
    work()?;
    end.record()?;
    // SAFETY: both events are live and recorded.
    let milliseconds =
        context.wait_with(|runtime| unsafe { runtime.milliseconds_between(start.handle.0, end.handle.0) })?;
    Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
}
