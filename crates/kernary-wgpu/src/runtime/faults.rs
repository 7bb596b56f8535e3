//! Bringing faults to the host. A shader cannot write host memory, so each submission that may raise one ends by
//! moving the device's record into a buffer of its own.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use kernary_core::backend::Mem;
use kernary_core::{Fault, FaultKind, Result};
use wgpu::{Buffer, CommandEncoder};

use super::context::Download;
use super::{Context, Heap, lock};
use crate::shader::records;

const RECORD_BYTES: usize = size_of::<records::Fault>();

pub(super) struct Faults {
    pub mem: Mem,
    record: Buffer,
    /// Each with the number of its submission.
    reports: Mutex<VecDeque<(u64, Download)>>,
    first: Mutex<Option<Fault>>,
}

fn parse(bytes: &[u8]) -> Option<Fault> {
    let records::Fault { kind, row, limit, found, .. } = bytemuck::pod_read_unaligned(bytes);
    Some(Fault::new(FaultKind::from_code(kind)?, row.into(), bytemuck::cast(found), limit.into()))
}

impl Faults {
    pub fn new(context: &Context, heap: &mut Heap) -> Result<Self> {
        let mem = Mem::new(heap.alloc_alone(context, RECORD_BYTES)?);
        Ok(Self { mem, record: heap.locate(mem)?.0, reports: Mutex::default(), first: Mutex::default() })
    }

    pub fn new_report(&self, context: &Context) -> Result<Buffer> {
        context.buffer(RECORD_BYTES, Download::USAGE)
    }

    pub fn move_into(&self, report: &Buffer, encoder: &mut CommandEncoder) {
        encoder.copy_buffer_to_buffer(&self.record, 0, report, 0, None);
        encoder.clear_buffer(&self.record, 0, None);
    }

    /// Call it once `report` is submitted.
    pub fn expect(&self, context: &Context, submission: u64, report: Buffer) -> Result<()> {
        let report = Download::start(context, report)?;
        let mut reports = lock(&self.reports);
        // Otherwise they would pile up under a caller who never waits.
        self.read_arrived(&mut reports);
        reports.push_back((submission, report));
        Ok(())
    }

    fn note(&self, bytes: &[u8]) {
        let mut first = lock(&self.first);
        *first = first.or(parse(bytes));
    }

    /// A report fails only with the device, which the next wait says.
    fn read_arrived(&self, reports: &mut VecDeque<(u64, Download)>) {
        let is_done = |(_, report): &(u64, Download)| {
            !matches!(report.try_read(Duration::ZERO, |bytes| self.note(bytes)), Ok(None))
        };
        while reports.front().is_some_and(is_done) {
            reports.pop_front();
        }
    }

    /// Call it once submission `last` has finished. Another thread's poll may still be delivering its report.
    pub fn await_reports(&self, context: &Context, last: u64) -> Result<()> {
        loop {
            let mut reports = lock(&self.reports);
            self.read_arrived(&mut reports);
            if reports.front().is_none_or(|(submission, _)| *submission > last) {
                return Ok(());
            }
            drop(reports);
            context.glance()?;
            std::thread::yield_now();
        }
    }

    pub fn take(&self, context: &Context) -> Option<Fault> {
        if let Ok(mut reports) = self.reports.try_lock()
            && !reports.is_empty()
            && context.glance().is_ok()
        {
            self.read_arrived(&mut reports);
        }
        lock(&self.first).take()
    }
}
