//! The generations of card, as data. They take the same graphs.

use std::ffi::c_int;

/// The architectures that [`target`](crate::target) knows by name.
pub const TARGETS: &[&str] = &[GENERATIONS[0].name, GENERATIONS[1].name];

const GENERATIONS: [Generation; 2] = [
    Generation { name: "gaudi2", model: "Intel Gaudi 2", device_type: 4 },
    Generation { name: "gaudi3", model: "Intel Gaudi 3", device_type: 5 },
];

#[derive(Clone, Copy)]
pub(crate) struct Generation {
    pub name: &'static str,
    pub model: &'static str,
    /// Its `synDeviceType`.
    pub device_type: c_int,
}

impl Generation {
    pub fn named(name: &str) -> Option<Self> {
        GENERATIONS.into_iter().find(|generation| generation.name == name)
    }

    pub fn of(device_type: u64) -> Option<Self> {
        GENERATIONS.into_iter().find(|generation| generation.device_type as u64 == device_type)
    }
}
