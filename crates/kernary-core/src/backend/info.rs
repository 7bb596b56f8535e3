//! What a device says about itself.

/// What a device is.
///
/// ```
/// let cpu = kernary::open("cpu")?;
/// assert_eq!((cpu.info().name.as_str(), cpu.info().kind), ("cpu", kernary::backend::DeviceKind::Hardware));
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that opens it: a backend's name, then a colon and an index if it can have several.
    pub name: String,
    /// The product's name.
    pub model: String,
    /// The architecture that kernels are chosen and compiled for.
    pub architecture: String,
    /// Whether it is the real thing.
    pub kind: DeviceKind,
    /// Total memory, if known.
    pub memory_bytes: Option<u64>,
    /// Facts for a bug report, such as the versions and paths of vendor libraries.
    pub details: Vec<(String, String)>,
    /// Why the device should not be picked automatically although it opens, such as a missing compiler.
    pub handicap: Option<String>,
}

impl DeviceInfo {
    /// The required facts. Set the other fields afterwards.
    pub fn new(name: impl Into<String>, model: impl Into<String>, architecture: impl Into<String>) -> Self {
        let (name, model, architecture) = (name.into(), model.into(), architecture.into());
        let kind = DeviceKind::Hardware;
        Self { name, model, architecture, kind, memory_bytes: None, details: Vec::new(), handicap: None }
    }
}

/// What runs a device's kernels. Only hardware is ever picked automatically.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The processor that the backend was written for.
    Hardware,
    /// A real driver that runs GPU code on the CPU, such as lavapipe.
    Software,
    /// A test's imitation of the vendor's library. Its timings mean nothing.
    StandIn,
}
