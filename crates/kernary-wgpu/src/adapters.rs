//! Finding adapters.

use kernary_core::{Error, Result};
use once_cell::sync::Lazy;
use wgpu::{Adapter, DeviceType};

static ADAPTERS: Lazy<Vec<Adapter>> = Lazy::new(|| {
    let mut settings = wgpu::InstanceDescriptor::new_without_display_handle();
    // A debug build would otherwise load the driver's validation layers. `WGPU_VALIDATION=1` still does.
    settings.flags = wgpu::InstanceFlags::empty();
    let settings = settings.with_env();
    let backends = settings.backends & wgpu::Backends::PRIMARY & wgpu::Instance::enabled_backend_features();
    if backends.is_empty() {
        return Vec::new();
    }
    let mut adapters = pollster::block_on(wgpu::Instance::new(settings).enumerate_adapters(backends));
    adapters.sort_by_key(|adapter| rank(adapter.get_info().device_type));
    adapters
});

fn rank(kind: DeviceType) -> u8 {
    match kind {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    }
}

/// Best first.
pub(crate) fn all() -> Result<&'static [Adapter]> {
    if ADAPTERS.is_empty() {
        let reason = "no Vulkan, Metal or DX12 adapter was found; on Linux, install the Vulkan loader \
                      (libvulkan1) and the GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU";
        return Err(Error::unavailable("wgpu", reason));
    }
    Ok(&ADAPTERS)
}

pub(crate) fn is_software(adapter: &Adapter) -> bool {
    adapter.get_info().device_type == DeviceType::Cpu
}
