//! The architectures, as data.

use kernary_core::backend::Profile;
use kernary_core::{Error, Evidence, Result};
use kernary_simt::Arch;

/// The architectures that are listed and checked. [`target`](crate::target) takes their relatives too.
pub const TARGETS: &[&str] = &["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"];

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
    /// `None` if there are no kernels for them.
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
        Self { target_id: target_id.into(), matrix_cores: typical(name).and_then(|row| row.0), limits }
    }

    pub fn named(name: &str) -> Result<Self> {
        let (name, count) = Arch::split_target_name(name)?;
        let (_, wave, multiprocessors, shared_kib) = typical(name).ok_or_else(|| {
            let needed = "one of AMD's architectures from gfx900 to gfx12xx, such as gfx942 or gfx1151";
            Error::invalid("target", format!("`name` is {name:?}, but must be {needed}"))
        })?;
        Ok(Self::new(name, wave, count.unwrap_or(multiprocessors), shared_kib << 10))
    }

    pub fn profile(&self) -> Profile {
        let is_imitated = TARGETS.contains(&&*self.limits.name);
        Profile::new(if is_imitated { Evidence::StandIn } else { Evidence::Compiled }, false)
    }
}

/// The matrix cores, the wave width, the multiprocessors of a typical card, and a block's most shared memory in KiB. A
/// real device reports all but the first. On RDNA, HIP counts a pair of compute units as one multiprocessor.
fn typical(name: &str) -> Option<(Option<MatrixCores>, usize, usize, usize)> {
    // The major version, then a digit each for the minor and the stepping.
    let family = name.strip_prefix("gfx")?.strip_suffix(|stepping: char| stepping.is_ascii_hexdigit())?;
    Some(match family {
        "90" if name == "gfx90a" => (Some(MatrixCores::Cdna2), 64, 104, 64), // MI210
        "90" => (None, 64, 60, 64),                                          // MI50
        "94" => (Some(MatrixCores::Cdna3), 64, 304, 64),                     // MI300X
        "95" => (Some(MatrixCores::Cdna4), 64, 256, 160),                    // MI355X
        "110" => (Some(MatrixCores::Rdna3), 32, 48, 64),                     // RX 7900 XTX
        "115" => (Some(MatrixCores::Rdna3), 32, 20, 64),                     // Radeon 8060S
        "120" => (Some(MatrixCores::Rdna4), 32, 32, 64),                     // RX 9070 XT
        // The first two have no matrix cores, and the last has other instructions for them.
        "101" | "103" | "125" => (None, 32, 40, 64), // RX 6900 XT
        _ => return None,
    })
}

pub(crate) fn without_features(target_id: &str) -> &str {
    target_id.split_once(':').map_or(target_id, |(name, _)| name)
}
