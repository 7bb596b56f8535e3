//! Opening a CUDA device.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::*;
use kernary_core::backend::{DeviceInfo, DeviceKind, bundled};
use kernary_core::policy::Overrides;
use kernary_core::{Error, Result};
use kernary_simt::device::GpuAccelerator;

use crate::architecture::{Architecture, OLDEST_CAPABILITY};
use crate::runtime::Cuda;
use crate::{driver, nvrtc, occupancy};

pub(crate) fn open(ordinal: usize, overrides: &Overrides) -> Result<GpuAccelerator<Cuda>> {
    let context = Arc::new(Cuda::open(ordinal)?);
    let cuda = context.runtime();
    let major = cuda.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let capability = (10 * major + cuda.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32;
    if capability < OLDEST_CAPABILITY {
        let reason =
            format!("{} is sm_{capability}, but sm_{OLDEST_CAPABILITY} or later is needed", cuda.model()?);
        return Err(Error::unavailable(&context.name, reason));
    }
    let (compiler, driver_version) = (nvrtc::get(), cuda.driver_version);
    let mut architecture = Architecture::new(
        capability,
        cuda.multiprocessors,
        cuda.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        compiler.as_ref().map_or(driver_version, |compiler| compiler.version.min(driver_version)),
    );
    let mut info = DeviceInfo::new(&context.name, cuda.model()?, &architecture.limits.name);
    if driver::library().is_some_and(|library| library.is_stand_in()) {
        info.kind = DeviceKind::StandIn;
    }
    info.memory_bytes = Some(context.memory_bytes as u64);
    info.details.push(("driver".into(), format!("CUDA {driver_version}")));
    info.details.extend(compiler.iter().map(|compiler| ("nvrtc".into(), compiler.to_string())));
    info.details.push(("compile for".into(), architecture.limits.target_name()));
    let lack = compiler.and_then(|compiler| compiler.require_support(capability)).err();
    info.handicap = lack.filter(|_| !bundled::serves(&info.architecture)).map(|error| error.to_string());
    architecture.rates = peaks(cuda).map(|(hertz, bytes)| architecture.rates_at(hertz, bytes));
    architecture.limits.has_cooperative_launch = cuda.attribute(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0;
    architecture.limits.cluster_blocks = occupancy::cluster_blocks(&context, &architecture.limits)?;
    Ok(GpuAccelerator {
        target: crate::kernels(&context.name, architecture, Some(Arc::clone(&context)), overrides)?,
        context,
        info,
    })
}

/// Cycles and bytes in a second, if the driver tells.
fn peaks(cuda: &Cuda) -> Option<(f64, f64)> {
    let read =
        |attribute| cuda.attribute(attribute).ok().filter(|&value| value > 0).map(|value| value as f64);
    let (kilohertz, memory_kilohertz) =
        (read(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?, read(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?);
    // Memory moves data on both edges of its clock.
    let bytes_a_cycle = 2.0 * read(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8.0;
    Some((1e3 * kilohertz, 1e3 * memory_kilohertz * bytes_a_cycle))
}
