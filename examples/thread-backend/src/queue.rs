//! Jobs that run in order on another thread.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use kernary_core::backend::{Frame, Stream};
use kernary_core::{Error, Fault, Result};

#[derive(Clone)]
pub struct Queue {
    jobs: Sender<Box<dyn FnOnce() + Send>>,
    fault: Arc<Mutex<Option<Fault>>>,
}

impl Queue {
    /// The thread ends when the last clone is gone and its jobs are done.
    pub fn start() -> Self {
        let (jobs, pending) = channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(|| pending.into_iter().for_each(|job| job()));
        Self { jobs, fault: Arc::default() }
    }

    pub fn push(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        self.jobs.send(Box::new(job)).map_err(|_| Error::driver("push", "the device's thread has ended"))
    }

    /// Queues a kernel's work, and keeps the first fault.
    pub fn launch(&self, frame: &Frame, work: impl FnOnce() -> Option<Fault> + Send + 'static) -> Result<()> {
        if frame.stream() != Stream::Own {
            let message = format!("`stream` is {:?}, but must be `Stream::Own`", frame.stream());
            return Err(Error::invalid("launch", message));
        }
        let first = Arc::clone(&self.fault);
        self.push(move || {
            if let Some(fault) = work() {
                first.lock().unwrap().get_or_insert(fault);
            }
        })
    }

    pub fn wait(&self) -> Result<()> {
        let (reached, signal) = channel();
        self.push(move || _ = reached.send(()))?;
        signal.recv().map_err(|_| Error::driver("wait", "the device's thread has ended"))
    }

    pub fn take_fault(&self) -> Option<Fault> {
        self.fault.lock().unwrap().take()
    }
}
