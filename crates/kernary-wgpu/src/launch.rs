//! Turning built dispatches and a frame's addresses into jobs.

use std::sync::Arc;

use kernary_core::backend::{Frame, Kernel, Stream};
use kernary_core::{Error, Result};

use crate::capabilities::Capabilities;
use crate::dispatch::{Binding, Dispatch, Segment};
use crate::matrix::Home;
use crate::params::{self, Launch, MAX_SEGMENTS};
use crate::runtime::{Job, Pipeline, Runtime, Window, Windows};
use crate::shader::records;

/// The most lists that a dispatch has.
const MAX_LISTS: usize = 7;

pub(crate) struct Built {
    /// `None` for a named target.
    pub runtime: Option<Arc<Runtime>>,
    pub steps: Vec<Step>,
    pub scratch_bytes: usize,
}

#[allow(unsafe_code)]
impl Kernel for Built {
    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let (Some(runtime), Stream::Own) = (&self.runtime, frame.stream()) else {
            let message =
                format!("`stream` is {:?}, but must be the own queue of a wgpu device", frame.stream());
            return Err(Error::invalid("launch", message));
        };
        runtime.enqueue(|windows| {
            let mut jobs = Vec::new();
            self.steps.iter().try_for_each(|step| step.add_jobs(frame, windows, &mut jobs))?;
            Ok(jobs)
        })
    }
}

pub(crate) struct Step {
    dispatch: Dispatch,
    pipeline: Arc<Pipeline>,
    bindings: Vec<Binding>,
    workgroups_per_dimension: usize,
}

/// A segment with its addresses. Those with equal windows can share a job.
struct Placed {
    windows: [Option<Window>; MAX_LISTS],
    starts: [u32; MAX_LISTS],
    segment: Segment,
}

impl Step {
    pub fn new(dispatch: Dispatch, pipeline: Arc<Pipeline>, capabilities: &Capabilities) -> Self {
        let (bindings, workgroups_per_dimension) =
            (dispatch.bindings(capabilities), capabilities.workgroups_per_dimension);
        Self { dispatch, pipeline, bindings, workgroups_per_dimension }
    }

    fn add_jobs(&self, frame: &Frame<'_>, windows: &mut Windows<'_>, jobs: &mut Vec<Job>) -> Result<()> {
        if self.dispatch.segments.is_empty() {
            jobs.push(self.job(frame, windows, &[])?);
            return Ok(());
        }
        let place = |&segment: &Segment| self.place(frame, windows, segment);
        let mut placed = self.dispatch.segments.iter().map(place).collect::<Result<Vec<_>>>()?;
        placed.sort_by_key(|placed| placed.windows);
        for table in
            placed.chunk_by(|a, b| a.windows == b.windows).flat_map(|alike| alike.chunks(MAX_SEGMENTS))
        {
            jobs.push(self.job(frame, windows, table)?);
        }
        Ok(())
    }

    fn place(&self, frame: &Frame<'_>, windows: &Windows<'_>, segment: Segment) -> Result<Placed> {
        let mut placed = Placed { windows: [None; MAX_LISTS], starts: [0; MAX_LISTS], segment };
        for (list, (tensor, slot)) in self.dispatch.listed().enumerate() {
            let size = tensor.matrix.map_or(1, |matrix| matrix.dtype.size());
            let mem = frame.list(slot)[segment.tensor].advance(segment.start * size);
            let (window, offset) = windows.around(mem, segment.len * size)?;
            (placed.windows[list], placed.starts[list]) = (Some(window), (offset / size) as u32);
        }
        Ok(placed)
    }

    fn job(&self, frame: &Frame<'_>, windows: &mut Windows<'_>, table: &[Placed]) -> Result<Job> {
        let (mut views, mut bound) = (Vec::new(), Vec::new());
        let mut of_lists = table.iter().take(1).flat_map(|placed| placed.windows).flatten();
        for (tensor, binding) in self.dispatch.tensors.iter().zip(&self.bindings) {
            let Some(matrix) = tensor.matrix else {
                views.push(bytemuck::Zeroable::zeroed());
                continue;
            };
            let around = |mem: kernary_core::backend::Mem| {
                let (window, offset) = windows.around(mem.advance(matrix.offset), matrix.span_bytes())?;
                Ok::<_, Error>((Some(window), offset / matrix.dtype.size()))
            };
            let (window, start) = match matrix.home {
                _ if *binding == Binding::None => (None, 0),
                Home::Slot(slot) => around(frame.mem(slot))?,
                Home::Scratch => around(frame.scratch())?,
                Home::List(_) => (of_lists.next(), 0),
            };
            bound.extend(window.iter().cycle().take(binding.count()));
            // The stride of a single row may not fit, and is never used.
            let [start, stride, rows, width] =
                [start, matrix.stride, matrix.rows, matrix.width].map(|n| n as u32);
            views.push(records::Tensor { start, stride, rows, width });
        }
        if self.dispatch.may_fault {
            bound.push(windows.around(windows.fault, 0)?.0);
        }

        let workgroups = match table {
            [] => self.dispatch.workgroups,
            _ => table.iter().map(|placed| placed.segment.workgroups).sum(),
        };
        let launch = Launch { frame, views: &views, segments: &table_rows(table), workgroups };
        let rows = workgroups.div_ceil(self.workgroups_per_dimension);
        Ok(Job {
            storage: windows.bind(&self.pipeline, &bound)?,
            pipeline: Arc::clone(&self.pipeline),
            params: params::bytes(&self.dispatch, &launch),
            grid: [workgroups.div_ceil(rows) as u32, rows as u32],
            may_fault: self.dispatch.may_fault,
        })
    }
}

fn table_rows(table: &[Placed]) -> Vec<records::Segment> {
    let mut next_workgroup = 0;
    let row = |&Placed { segment, starts: [a, b, c, d, more_starts @ ..], .. }: &Placed| {
        let first_workgroup = next_workgroup;
        next_workgroup += segment.workgroups as u32;
        let [tensor, start, len, first_chunk] =
            [segment.tensor, segment.start, segment.len, segment.first_chunk].map(|n| n as u32);
        records::Segment {
            starts: [a, b, c, d],
            more_starts,
            first_workgroup,
            tensor,
            start,
            len,
            first_chunk,
        }
    };
    table.iter().map(row).collect()
}
