//! The architectures, as data.

use kernary_core::backend::{Profile, Rates};
use kernary_core::{Error, Evidence, Result};
use kernary_simt::Arch;
use kernary_simt::device::Version;

/// The architectures that are listed and checked. [`target_with`](crate::target_with) takes their relatives too.
pub const TARGETS: &[&str] = &["sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"];

/// The oldest compute capability that both CUDA 12 and 13 serve.
pub(crate) const OLDEST_CAPABILITY: u32 = 75;
/// From here on there are clusters, and a kernel may start while the one before it drains.
pub(crate) const HOPPER: u32 = 90;
/// From here on tensor cores take bf16 and the 16×8×16 shape.
pub(crate) const AMPERE: u32 = 80;
/// The first with FP8 tensor cores.
pub(crate) const ADA: u32 = 89;
/// Those whose `mma.sync` takes FP6 with block scales.
pub(crate) const WITH_SCALED_MMA: [u32; 2] = [120, 121];

/// The largest cluster that every whole card with clusters takes.
pub(crate) const MOST_CLUSTER_BLOCKS: usize = 8;

pub(crate) struct Architecture {
    /// Ten times the major version, plus the minor.
    pub capability: u32,
    pub limits: Arch,
    /// Of a card that is present.
    pub rates: Option<Rates>,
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
        Self { capability, limits, rates: None }
    }

    /// With the multiprocessors and shared memory of a typical card. A real device reports its own.
    pub fn named(name: &str) -> Result<Self> {
        let (name, count) = Arch::split_target_name(name)?;
        // A suffix only admits more instructions, and the compiler is given the one that the kernels need.
        let number = name.strip_prefix("sm").map(|rest| rest.strip_prefix('_').unwrap_or(rest));
        let capability =
            number.and_then(|number| number.trim_end_matches(['a', 'f']).parse().ok()).unwrap_or(0);
        let (multiprocessors, shared_kib) = match capability {
            75 => (40, 64),          // T4
            80 => (108, 163),        // A100
            86 | 88 => (82, 99),     // RTX 3090
            87 => (16, 163),         // Orin
            89 => (142, 99),         // L40S
            90 => (132, 227),        // H100
            100..=109 => (148, 227), // B200
            110..=119 => (20, 227),  // Thor
            120..=129 => (170, 99),  // RTX 5090
            _ => {
                let needed = "one of NVIDIA's architectures from sm_75 to sm_12x, such as sm_86 or sm_90";
                return Err(Error::invalid("target", format!("`name` is {name:?}, but must be {needed}")));
            }
        };
        Ok(Self::new(capability, count.unwrap_or(multiprocessors), shared_kib << 10, Version(13, 0)))
    }

    pub fn profile(&self) -> Profile {
        let is_hopper = self.capability == HOPPER;
        let mut profile =
            Profile::new(if is_hopper { Evidence::Hardware } else { Evidence::Compiled }, is_hopper);
        profile.rates = self.rates;
        profile
    }

    /// What a card with this peak clock and bandwidth reaches, at the shares of them that an H200 does.
    pub fn rates_at(&self, hertz: f64, bytes_a_second: f64) -> Rates {
        let cycles = 0.7 * hertz * self.limits.multiprocessors as f64;
        Rates::new(
            0.8 * bytes_a_second,
            operations_in_a_cycle(self.capability).map(|operations| operations * cycles),
            1.0 / 2.4e-6,
        )
    }
}

/// Of a multiprocessor: in f32, and in 16 bits with f32 sums.
pub(crate) fn operations_in_a_cycle(capability: u32) -> [f64; 2] {
    match capability {
        75 => [128.0, 768.0],
        80 => [128.0, 2048.0],
        87 => [256.0, 2048.0],
        90 => [256.0, 4096.0],
        100..=119 => [256.0, 8192.0],
        // GeForce cards do 512, and others of the same architecture 1024.
        _ => [256.0, 768.0],
    }
}

/// A multiprocessor's share of the memory's bandwidth, on the typical card of [`Architecture::named`].
pub(crate) fn bytes_in_a_cycle(capability: u32) -> f64 {
    match capability {
        80 => 12.0,
        87 => 8.0,
        89 => 2.2,
        90 => 13.0,
        100..=109 => 24.0,
        110..=119 => 7.0,
        120..=129 => 4.0,
        _ => 6.0,
    }
}
