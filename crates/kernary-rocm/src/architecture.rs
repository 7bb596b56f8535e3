//! The architectures, as data.

use kernary_core::{Error, Result};
use kernary_simt::Arch;

/// The architectures that [`target`](crate::target) knows by name, and that have kernels for their matrix cores.
pub const TARGETS: &[&str] = &["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"];

/// For each of [`TARGETS`]: its matrix cores, its wave width, the multiprocessors of a typical card (MI210, MI300X,
/// MI355X, RX 7900 XTX, RX 9070 XT) and a block's most shared memory in KiB. A real device reports its own.
/// On RDNA, HIP counts a pair of compute units as one multiprocessor.
const TYPICAL: [(MatrixCores, usize, usize, usize); TARGETS.len()] = [
    (MatrixCores::Cdna2, 64, 104, 64),
    (MatrixCores::Cdna3, 64, 304, 64),
    (MatrixCores::Cdna4, 64, 256, 160),
    (MatrixCores::Rdna3, 32, 48, 64),
    (MatrixCores::Rdna4, 32, 32, 64),
];

/// A generation of matrix instructions: MFMA on CDNA, WMMA on RDNA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MatrixCores {
    Cdna2,
    Cdna3,
    Cdna4,
    Rdna3,
    Rdna4,
}

pub(crate) struct Architecture {
    /// What the compiler is told: the name, and for a device its features, as in `gfx942:sramecc+:xnack-`.
    pub target_id: String,
    /// `None` unless it is one of [`TARGETS`].
    pub matrix_cores: Option<MatrixCores>,
    pub limits: Arch,
}

impl Architecture {
    pub fn new(target_id: &str, wave: usize, multiprocessors: usize, shared_bytes: usize) -> Self {
        let name = without_features(target_id);
        let limits = Arch {
            name: name.into(),
            wave,
            multiprocessors,
            shared_bytes,
            cluster_blocks: 1,
            has_cooperative_launch: false,
            // HIP documents no limit. This is CUDA's older one, which ported programs rely on.
            parameter_bytes: 4096,
            grid_threads: u32::MAX.into(),
            fp6_in_column_order: false,
        };
        Self { target_id: target_id.into(), matrix_cores: typical(name).map(|row| row.0), limits }
    }

    pub fn named(name: &str) -> Result<Self> {
        let (_, wave, multiprocessors, shared_kib) = typical(name).ok_or_else(|| {
            Error::invalid("target", format!("`name` is {name:?}, but must be one of {TARGETS:?}"))
        })?;
        Ok(Self::new(name, wave, multiprocessors, shared_kib << 10))
    }
}

fn typical(name: &str) -> Option<(MatrixCores, usize, usize, usize)> {
    TARGETS.iter().position(|known| *known == name).map(|index| TYPICAL[index])
}

pub(crate) fn without_features(target_id: &str) -> &str {
    target_id.split_once(':').map_or(target_id, |(name, _)| name)
}
