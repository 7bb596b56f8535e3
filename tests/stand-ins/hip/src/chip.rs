//! The architectures that a device can have.

/// A ROCm release: major and minor.
pub(crate) type Release = (i32, i32);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Chip {
    pub name: String,
    /// 9 for CDNA and its forerunners, 10 and up for RDNA.
    pub generation: u32,
}

/// Targets with the first release whose compiler knows them.
const COMPILABLE: [(&str, Release); 11] = [
    ("gfx906", (5, 0)),
    ("gfx908", (5, 0)),
    ("gfx90a", (5, 0)),
    ("gfx942", (6, 0)),
    ("gfx950", (7, 0)),
    ("gfx1030", (5, 0)),
    ("gfx1100", (5, 5)),
    ("gfx1101", (5, 5)),
    ("gfx1151", (6, 1)),
    ("gfx1200", (6, 3)),
    ("gfx1201", (6, 3)),
];

impl Chip {
    /// Takes a name such as `gfx942`, with or without features after a colon.
    pub fn parse(target: &str) -> Option<Self> {
        let name = target.split(':').next()?;
        let number = name.strip_prefix("gfx")?;
        let generation = number.get(..number.len().checked_sub(2)?)?.parse().ok()?;
        Some(Self { name: name.into(), generation })
    }

    /// The name as a device reports it.
    pub fn target_id(&self) -> String {
        let features = if self.generation == 9 { ":sramecc+:xnack-" } else { "" };
        format!("{}{features}", self.name)
    }

    pub fn wave(&self) -> usize {
        if self.generation < 10 { 64 } else { 32 }
    }

    pub fn shared_bytes(&self) -> usize {
        if self.name == "gfx950" { 160 << 10 } else { 64 << 10 }
    }

    /// As HIP counts them on a large card: compute units on CDNA, pairs of them on RDNA.
    pub fn multiprocessors(&self) -> usize {
        match &*self.name {
            "gfx90a" => 110,
            "gfx942" => 304,
            "gfx950" => 256,
            "gfx1100" => 48,
            _ => 32,
        }
    }

    /// Whether rocBLAS tries hipBLASLt first, unless `ROCBLAS_USE_HIPBLASLT` says otherwise.
    pub fn prefers_hipblaslt(&self) -> bool {
        ["gfx950", "gfx1200", "gfx1201"].contains(&&*self.name)
    }

    /// Whether matrix instructions on 16-bit inputs take and give zero for a subnormal number.
    pub fn flushes_matrix_subnormals(&self) -> bool {
        self.name == "gfx90a"
    }
}

/// The names of the targets that `release` compiles for.
pub(crate) fn known_to(release: Release) -> impl Iterator<Item = &'static str> {
    COMPILABLE.into_iter().filter(move |&(_, first)| first <= release).map(|(name, _)| name)
}
