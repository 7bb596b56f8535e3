//! Opening a ROCm device.

use std::sync::Arc;

use kernary_core::backend::{DeviceInfo, DeviceKind, bundled};
use kernary_core::policy::Overrides;
use kernary_core::{Error, Result};
use kernary_simt::device::GpuAccelerator;

use crate::architecture::Architecture;
use crate::runtime::Rocm;
use crate::{Guest, hip, hiprtc};

pub(crate) fn open(
    ordinal: usize,
    overrides: &Overrides,
    guest: Option<Guest>,
) -> Result<GpuAccelerator<Rocm>> {
    let context = Arc::new(Rocm::open(ordinal)?);
    let (name, rocm) = (&context.name, context.runtime());
    let wave = rocm.attribute(hip::hipDeviceAttributeWarpSize)?;
    if wave != 32 && wave != 64 {
        return Err(Error::unavailable(
            name,
            format!("its waves have {wave} lanes, but 32 or 64 are needed"),
        ));
    }
    let mut architecture = Architecture::new(
        &rocm.target_id()?,
        wave,
        rocm.attribute(hip::hipDeviceAttributeMultiprocessorCount)?,
        rocm.attribute(hip::hipDeviceAttributeMaxSharedMemoryPerBlock)?,
    );
    let mut info = DeviceInfo::new(name, rocm.model()?, &architecture.limits.name);
    if rocm.hip.library.is_stand_in() {
        info.kind = DeviceKind::StandIn;
    }
    info.memory_bytes = Some(context.memory_bytes as u64);
    info.details.push(("target".into(), architecture.target_id.clone()));
    info.details.push(("hip".into(), rocm.hip.to_string()));
    let support = hiprtc::get().map(|compiler| {
        info.details.push(("hiprtc".into(), compiler.to_string()));
        compiler.require_support(&architecture.target_id)
    });
    // A release whose compiler does not know the architecture has no rocBLAS kernels for it, and rocBLAS would abort.
    if matches!(support, Ok(Err(_))) {
        architecture.matrix_cores = None;
    }
    info.details.push(("compile for".into(), architecture.limits.target_name()));
    let lack = support.flatten().err();
    info.handicap = lack.filter(|_| !bundled::serves(&info.architecture)).map(|error| error.to_string());
    let target = crate::kernels(name, architecture, Some(Arc::clone(&context)), overrides, guest)?;
    Ok(GpuAccelerator { context, info, target })
}
