//! Timing queued work, by the device's clock where it can be read.

use std::time::{Duration, Instant};

use kernary_core::Result;
use wgpu::{BufferUsages, Features};

use super::{Runtime, lock};

impl Runtime {
    pub fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.synchronize()?;
        let context = &self.context;
        if !context
            .device
            .features()
            .contains(Features::TIMESTAMP_QUERY | Features::TIMESTAMP_QUERY_INSIDE_ENCODERS)
        {
            let start = Instant::now();
            return work().and_then(|()| self.synchronize()).map(|()| start.elapsed());
        }
        let request = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        let stamps = context.checked("create_query_set", || context.device.create_query_set(&request))?;
        let ticks =
            context.buffer(size_of::<[u64; 2]>(), BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;

        let (first, resolved) = (stamps.clone(), ticks.clone());
        lock(&self.batch).rejuvenate();
        lock(&self.batch).encode(self, move |encoder| encoder.write_timestamp(&first, 0))?;
        work()?;
        lock(&self.batch).encode(self, move |encoder| {
            encoder.write_timestamp(&stamps, 1);
            encoder.resolve_query_set(&stamps, 0..2, &resolved, 0);
        })?;
        let download = self.download(ticks, 0, size_of::<[u64; 2]>())?;
        let [start, end]: [u64; 2] = download.read(context, bytemuck::pod_read_unaligned)?;
        let nanoseconds = end.saturating_sub(start) as f64 * f64::from(context.queue.get_timestamp_period());
        Ok(Duration::from_nanos(nanoseconds as u64))
    }
}
