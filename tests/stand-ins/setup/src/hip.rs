//! The stand-in for AMD's HIP. Its crate lists the settings.

use crate::StandIn;

/// A target of each wave width: 64, then 32. The first is the usual choice.
pub const TARGETS: &[&str] = &["gfx942", "gfx1100"];

/// Cards of `target`, with or without rocBLAS.
pub fn stand_in(target: &str, rocblas: bool) -> StandIn {
    let mut file_names = vec!["libamdhip64.so", "libhiprtc.so"];
    file_names.extend(rocblas.then_some("librocblas.so"));
    StandIn::new("hip-stand-in", &file_names).with("HIP_STAND_IN_TARGET", target)
}
