//! What the conformance suite cannot see. The tests that need an adapter are ignored unless asked for.

mod device;
mod limits;
mod stripes;
mod translation;

use std::sync::Arc;

use kernary_core::Device;

use crate::accelerator::Wgpu;
use crate::runtime::Runtime;

fn open(baseline: Option<wgpu::Limits>) -> (Device, Arc<Runtime>) {
    let accelerator = Wgpu::open(0, baseline, &Default::default()).unwrap();
    let runtime = Arc::clone(&accelerator.runtime);
    (Device::new(accelerator), runtime)
}
