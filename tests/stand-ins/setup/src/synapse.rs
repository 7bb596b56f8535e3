//! The stand-in for Intel's Synapse. Its crate lists the settings.

use crate::StandIn;

/// The cards that it can pose as. The first is the usual choice.
pub const TARGETS: &[&str] = &["gaudi2", "gaudi3"];

/// One card of `target`.
pub fn stand_in(target: &str) -> StandIn {
    StandIn::new("synapse-stand-in", &["libSynapse.so"])
        .with("SYNAPSE_STAND_IN_TARGET", target)
        // Like Synapse, it has no vector kernels unless this is set.
        .with("GC_KERNEL_PATH", "stand-in")
}
