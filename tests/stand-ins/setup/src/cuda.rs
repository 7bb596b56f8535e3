//! The stand-in for NVIDIA's driver. Its crate lists the settings.

use crate::StandIn;

/// Two cards, with NVRTC and NCCL. It builds the stand-in, and panics if that fails.
pub fn stand_in() -> StandIn {
    let stand_in =
        StandIn::new("cuda-stand-in", &["libcuda.so", "libcuda.so.1", "libnvrtc.so.13", "libnccl.so.2"]);
    // The driver is asked of the system's loader first.
    let folder = stand_in.folder().unwrap_or_else(|error| panic!("{error:#}"));
    stand_in.with("LD_LIBRARY_PATH", folder)
}
