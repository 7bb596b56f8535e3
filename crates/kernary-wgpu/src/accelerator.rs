//! The backend's side of the `Accelerator` trait.
#![allow(unsafe_code, reason = "the trait is unsafe to implement")]

use std::sync::Arc;
use std::time::Duration;

use kernary_core::backend::{Accelerator, Allocation, DeviceInfo, DeviceKind, Mem, Profile};
use kernary_core::policy::Overrides;
use kernary_core::{Error, Evidence, Fault, Result, Target};

use crate::recipe::{Builder, Gpu};
use crate::runtime::{Context, Runtime, Setup};
use crate::{adapters, ops};

pub(crate) struct Wgpu {
    info: DeviceInfo,
    target: Target,
    pub runtime: Arc<Runtime>,
}

impl Wgpu {
    pub fn open(index: usize, setup: &Setup, overrides: &Overrides) -> Result<Self> {
        let (name, all) = (format!("wgpu:{index}"), adapters::all()?);
        let Some(adapter) = all.get(index) else {
            return Err(Error::unavailable(name, format!("this machine has {} adapters", all.len())));
        };
        Self::new(Context::open(&name, adapter, setup)?, adapter, setup, overrides)
    }

    pub fn new(
        context: Context,
        adapter: &wgpu::Adapter,
        setup: &Setup,
        overrides: &Overrides,
    ) -> Result<Self> {
        let name = context.name.clone();
        let limits = if setup.baseline.is_some() { "WebGPU's defaults" } else { "the adapter's" };
        let runtime = Arc::new(Runtime::new(context, setup)?);
        let mut capabilities = runtime.context.capabilities;
        capabilities.f16 &= runtime.probe()?;
        capabilities.cooperative &= capabilities.f16;

        let about = adapter.get_info();
        let profile = profile(&about);
        let mut info = DeviceInfo::new(&name, about.name, about.backend.to_str());
        if adapters::is_software(adapter) {
            info.kind = DeviceKind::Software;
        }
        let details = [
            ("driver", format!("{} {}", about.driver, about.driver_info)),
            ("limits", limits.into()),
            ("subgroups", capabilities.subgroups.to_string()),
            ("shader f16", capabilities.f16.to_string()),
            ("cooperative matrices", capabilities.cooperative.to_string()),
            ("max_buffer_size", capabilities.buffer_bytes.to_string()),
            ("max_storage_buffer_binding_size", capabilities.binding_bytes.to_string()),
        ];
        info.details = details.map(|(key, value)| (key.into(), value)).into();
        let target = ops::target(
            &name,
            &Gpu { capabilities, builder: Builder::Device(Arc::clone(&runtime)) },
            overrides,
        )?;
        Ok(Self { info, target: target.with_profile(profile), runtime })
    }
}

/// Vulkan has run on Hopper, which wgpu tells only by a card's name, and on lavapipe.
fn profile(adapter: &wgpu::AdapterInfo) -> Profile {
    let is_hopper = ["H100", "H200"].iter().any(|card| adapter.name.contains(card));
    match adapter.backend {
        wgpu::Backend::Vulkan if is_hopper => Profile::new(Evidence::Hardware, false),
        wgpu::Backend::Vulkan => Profile::new(Evidence::StandIn, false),
        _ => Profile::new(Evidence::Compiled, false),
    }
}

pub(crate) struct Memory {
    pub handle: u64,
    pub bytes: usize,
    pub runtime: Arc<Runtime>,
}

impl Allocation for Memory {
    fn handle(&self) -> u64 {
        self.handle
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.runtime.free(self.handle, self.bytes);
    }
}

// SAFETY: one batch orders all work, and wgpu keeps a shader within its bindings and a buffer alive while it is
// in use. Within a binding, the accessors of `shader::accessors` keep to the tensor.
unsafe impl Accelerator for Wgpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        let handle = self.runtime.alloc(bytes)?;
        Ok(Box::new(Memory { handle, bytes, runtime: Arc::clone(&self.runtime) }))
    }

    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        self.runtime.write(dst, src)
    }

    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        self.runtime.read(src, dst)
    }

    fn synchronize(&self) -> Result<()> {
        self.runtime.synchronize()
    }

    fn take_fault(&self) -> Option<Fault> {
        self.runtime.take_fault()
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.runtime.time(work)
    }
}
