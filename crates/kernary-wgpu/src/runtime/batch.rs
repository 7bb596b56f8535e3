//! Work that is queued but not yet submitted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kernary_core::Result;
use wgpu::{BindGroup, Buffer, BufferUsages, CommandEncoder};

use super::{Context, Pipeline, Pipelines, Runtime};
use crate::capabilities::GRANULE;

/// The most that one dispatch's parameters may take.
pub(crate) const MAX_PARAMS_BYTES: usize = 16 << 10;
/// Room for a batch's parameters and small uploads.
const STAGED_BYTES: usize = 1 << 20;
const MAX_COMMANDS: usize = 1024;
/// A launch submits the batch if the last submission is this old, so that the device starts while the host goes on.
const MAX_AGE: Duration = Duration::from_millis(1);
/// After a wait the device is idle, so the age starts here, and doubles with each submission.
const FIRST_AGE: Duration = Duration::from_micros(60);

/// One dispatch, ready to encode.
pub(crate) struct Job {
    pub pipeline: Arc<Pipeline>,
    pub storage: BindGroup,
    pub params: Vec<u8>,
    pub grid: [u32; 2],
    pub may_fault: bool,
}

enum Command {
    Dispatch { job: Job, params_offset: u32 },
    Other(Box<dyn FnOnce(&mut CommandEncoder) + Send>),
}

pub(super) struct Batch {
    commands: Vec<Command>,
    staged: Vec<u8>,
    /// Receives `staged` at each submission, after the one before has read it.
    buffer: Buffer,
    params: BindGroup,
    last_submission: Instant,
    age_limit: Duration,
    pub submissions: u64,
    /// Whether a dispatch that may fault has been queued since a report was last sent for.
    owes_report: bool,
}

impl Batch {
    pub fn new(context: &Context, pipelines: &Pipelines) -> Result<Self> {
        let bound_as = if context.capabilities.params_in_storage {
            BufferUsages::STORAGE
        } else {
            BufferUsages::UNIFORM
        };
        let usage = bound_as | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = context.buffer(STAGED_BYTES + MAX_PARAMS_BYTES, usage)?;
        let size = wgpu::BufferSize::new(MAX_PARAMS_BYTES as u64);
        let resource =
            wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: &buffer, offset: 0, size });
        let entries = &[wgpu::BindGroupEntry { binding: 0, resource }];
        let request = wgpu::BindGroupDescriptor { label: None, layout: &pipelines.params_layout, entries };
        let params = context.checked("create_bind_group", || context.device.create_bind_group(&request))?;
        let (commands, staged, last_submission) = (Vec::new(), Vec::new(), Instant::now());
        Ok(Self {
            commands,
            staged,
            buffer,
            params,
            last_submission,
            age_limit: MAX_AGE,
            submissions: 0,
            owes_report: false,
        })
    }

    /// Makes room for one command and its bytes, and returns their offset in the buffer.
    fn stage(&mut self, runtime: &Runtime, bytes: &[u8]) -> Result<usize> {
        if self.commands.len() >= MAX_COMMANDS || self.staged.len() + bytes.len() > STAGED_BYTES {
            self.submit(runtime)?;
        }
        let offset = self.staged.len();
        self.staged.extend(bytes);
        self.staged.resize(self.staged.len().next_multiple_of(GRANULE), 0);
        Ok(offset)
    }

    pub fn dispatch(&mut self, runtime: &Runtime, job: Job) -> Result<()> {
        let params_offset = self.stage(runtime, &job.params)? as u32;
        self.owes_report |= job.may_fault;
        self.commands.push(Command::Dispatch { job, params_offset });
        Ok(())
    }

    pub fn encode(
        &mut self,
        runtime: &Runtime,
        command: impl FnOnce(&mut CommandEncoder) + Send + 'static,
    ) -> Result<()> {
        self.stage(runtime, &[])?;
        self.commands.push(Command::Other(Box::new(command)));
        Ok(())
    }

    /// Queues a copy of whole words from the host.
    pub fn upload(&mut self, runtime: &Runtime, to: Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        if bytes.len() > STAGED_BYTES / 4 {
            // wgpu runs its own copy ahead of the next submission, so earlier work must go first.
            self.submit(runtime)?;
            let Context { queue, .. } = &runtime.context;
            runtime.context.checked("write_buffer", || queue.write_buffer(&to, offset, bytes))?;
            return runtime.context.vital("submit", || _ = queue.submit([]));
        }
        let (start, from, len) =
            (self.stage(runtime, bytes)? as u64, self.buffer.clone(), bytes.len() as u64);
        let copy =
            move |encoder: &mut CommandEncoder| encoder.copy_buffer_to_buffer(&from, start, &to, offset, len);
        self.commands.push(Command::Other(Box::new(copy)));
        Ok(())
    }

    /// Gives the batch its full time to gather work.
    pub fn rejuvenate(&mut self) {
        (self.last_submission, self.age_limit) = (Instant::now(), MAX_AGE);
    }

    pub fn submit_if_old(&mut self, runtime: &Runtime) -> Result<()> {
        if self.last_submission.elapsed() >= self.age_limit { self.submit(runtime) } else { Ok(()) }
    }

    pub fn submit_if_it_may_fault(&mut self, runtime: &Runtime) -> Result<()> {
        if self.owes_report { self.submit(runtime) } else { Ok(()) }
    }

    /// Work that was accepted must not fail for want of memory for a report, so the fault then stays on the device.
    pub fn submit(&mut self, runtime: &Runtime) -> Result<()> {
        let report = self.owes_report.then(|| runtime.faults.new_report(&runtime.context));
        self.submit_with(runtime, report.and_then(Result::ok))
    }

    /// Before a wait, which must bring any fault.
    pub fn submit_and_report(&mut self, runtime: &Runtime) -> Result<()> {
        self.submit(runtime)?;
        if self.owes_report {
            runtime.context.wait()?;
            self.submit_with(runtime, Some(runtime.faults.new_report(&runtime.context)?))?;
        }
        self.age_limit = FIRST_AGE;
        Ok(())
    }

    fn submit_with(&mut self, runtime: &Runtime, report: Option<Buffer>) -> Result<()> {
        let context = &runtime.context;
        if self.commands.is_empty() && report.is_none() {
            return context.require_alive();
        }
        self.owes_report &= report.is_none();
        context.vital("submit", || {
            let mut encoder = context.device.create_command_encoder(&Default::default());
            self.encode_all(&mut encoder);
            report.iter().for_each(|report| runtime.faults.move_into(report, &mut encoder));
            context.queue.write_buffer(&self.buffer, 0, &self.staged);
            context.queue.submit([encoder.finish()]);
            self.staged.clear();
        })?;
        self.submissions += 1;
        (self.last_submission, self.age_limit) = (Instant::now(), MAX_AGE.min(2 * self.age_limit));
        report.map_or(Ok(()), |report| runtime.faults.expect(context, self.submissions, report))
    }

    /// Neighbouring dispatches share a pass.
    fn encode_all(&mut self, encoder: &mut CommandEncoder) {
        let mut open = None;
        for command in self.commands.drain(..) {
            match command {
                Command::Dispatch { job, params_offset } => {
                    let pass = open.get_or_insert_with(|| {
                        encoder.begin_compute_pass(&Default::default()).forget_lifetime()
                    });
                    pass.set_pipeline(&job.pipeline.raw);
                    pass.set_bind_group(0, &job.storage, &[]);
                    pass.set_bind_group(1, &self.params, &[params_offset]);
                    pass.dispatch_workgroups(job.grid[0], job.grid[1], 1);
                }
                Command::Other(command) => {
                    open = None;
                    command(encoder);
                }
            }
        }
    }
}
