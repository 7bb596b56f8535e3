//! The environment variables, which the crate's documentation lists.

use std::time::Duration;

use crate::chip::{Chip, Release};
use crate::status::{INVALID_VALUE, Result, refuse};

#[derive(Clone)]
pub(crate) struct Settings {
    /// One for each device.
    pub chips: Vec<Chip>,
    pub release: Release,
    pub memory_bytes: usize,
    pub compiler: String,
    pub timeout: Duration,
    pub injections: Vec<Injection>,
    /// rocBLAS's own `ROCBLAS_USE_HIPBLASLT`, if it is set.
    pub uses_hipblaslt: Option<bool>,
}

/// A failure to come.
#[derive(Clone)]
pub(crate) struct Injection {
    pub function: String,
    /// Which call of the function fails, counting from 1.
    pub call: u64,
    pub status: i32,
}

impl Settings {
    /// `variable` gives the value for a name.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let setting = |name, default: &str| {
            let name = format!("HIP_STAND_IN_{name}");
            let value = variable(&name).filter(|value| !value.is_empty()).unwrap_or_else(|| default.into());
            Setting { name, value }
        };
        Ok(Self {
            chips: setting("TARGET", "gfx942").parse("gfx942, gfx90a,gfx1100 or none", chips)?,
            release: setting("VERSION", "7.0").parse("6.3", release)?,
            memory_bytes: setting("MEMORY_MIB", "4096")
                .parse("4096", |text| text.parse::<usize>().ok()?.checked_mul(1 << 20))?,
            uses_hipblaslt: variable("ROCBLAS_USE_HIPBLASLT").map(|value| value.starts_with('1')),
            compiler: setting("CXX", "g++").value,
            timeout: setting("TIMEOUT_MS", "20000")
                .parse("500", |text| text.parse().ok().filter(|&ms| ms > 0).map(Duration::from_millis))?,
            injections: setting("FAIL", "")
                .parse("hipMalloc:3:2", |text| text.split_terminator(',').map(injection).collect())?,
        })
    }

    pub fn has_pools(&self) -> bool {
        self.release >= (6, 2)
    }
}

struct Setting {
    name: String,
    value: String,
}

impl Setting {
    fn parse<T>(self, example: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let Self { name, value } = self;
        let Some(parsed) = parse(&value) else {
            refuse!(INVALID_VALUE, "{name} is {value:?}, but must be like {example}");
        };
        Ok(parsed)
    }
}

fn chips(text: &str) -> Option<Vec<Chip>> {
    match text {
        "none" => Some(Vec::new()),
        _ if text.contains(',') => text.split_terminator(',').map(Chip::parse).collect(),
        _ => Some(vec![Chip::parse(text)?; 2]),
    }
}

fn release(text: &str) -> Option<Release> {
    let (major, minor) = text.split_once('.')?;
    let number = |part: &str| part.parse().ok().filter(|number| (0..100).contains(number));
    number(major).zip(number(minor))
}

fn injection(text: &str) -> Option<Injection> {
    let [function, call, status] = text.split(':').collect::<Vec<_>>()[..] else { return None };
    Some(Injection { function: function.into(), call: call.parse().ok()?, status: status.parse().ok()? })
}
