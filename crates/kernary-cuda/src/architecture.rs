//! The architectures, as data.

use kernary_simt::Arch;
use kernary_simt::device::Version;

/// The architectures that [`target_with`](crate::target_with) knows by name.
pub const TARGETS: &[&str] = &["sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"];

/// For each of [`TARGETS`]: its compute capability, the multiprocessors of a typical card (T4, A100, L40S, H100,
/// B200, RTX 5090) and a block's most shared memory in KiB. A real device reports its own.
const TYPICAL: [(u32, usize, usize); TARGETS.len()] =
    [(75, 40, 64), (80, 108, 163), (89, 142, 99), (90, 132, 227), (100, 148, 227), (120, 170, 99)];

/// The oldest compute capability that both CUDA 12 and 13 serve.
pub(crate) const OLDEST_CAPABILITY: u32 = 75;
/// From here on there are clusters, and a kernel may start while the one before it drains.
pub(crate) const HOPPER: u32 = 90;
/// From here on tensor cores take bf16 and the 16×8×16 shape.
pub(crate) const AMPERE: u32 = 80;

/// The largest cluster that every whole card with clusters takes.
pub(crate) const MOST_CLUSTER_BLOCKS: usize = 8;

pub(crate) struct Architecture {
    /// Ten times the major version, plus the minor.
    pub capability: u32,
    pub limits: Arch,
}

impl Architecture {
    /// `cuda_version` is the older of the driver's and the compiler's.
    pub fn new(capability: u32, multiprocessors: usize, shared_bytes: usize, cuda_version: Version) -> Self {
        let limits = Arch {
            name: format!("sm_{capability}"),
            wave: 32,
            multiprocessors,
            shared_bytes,
            // `st.async`, by which the norms' blocks talk, came with 12.1.
            cluster_blocks: if capability >= HOPPER && cuda_version >= Version(12, 1) {
                MOST_CLUSTER_BLOCKS
            } else {
                1
            },
            has_cooperative_launch: true,
            parameter_bytes: if cuda_version >= Version(12, 1) { 32764 } else { 4096 },
            grid_threads: u64::MAX,
            fp6_in_column_order: capability == HOPPER,
        };
        Self { capability, limits }
    }

    pub fn named(name: &str) -> Option<Self> {
        let (capability, multiprocessors, shared_kib) =
            TYPICAL[TARGETS.iter().position(|known| *known == name)?];
        Some(Self::new(capability, multiprocessors, shared_kib << 10, Version(13, 0)))
    }
}
