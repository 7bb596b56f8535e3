//! What the stand-in poses as. The crate's documentation lists the variables.

use std::env;
use std::ffi::c_int;
use std::str::FromStr;

use crate::abi::{DEVICE_GAUDI2, DEVICE_GAUDI3};

pub struct Card {
    pub name: &'static str,
    pub device_type: c_int,
    pub alignment: u64,
    pub sram_bytes: u32,
    pub vector_cores: u32,
    /// Whether arithmetic takes and gives zero for a subnormal f32 or bf16. In Intel's model of the arithmetic
    /// (`fs_fma.cpp`) Gaudi 2 always does, and Gaudi 3 has a switch. It is off here, so that tests see both.
    pub flushes_subnormals: bool,
}

const GAUDI2: Card = Card {
    name: "GAUDI2",
    device_type: DEVICE_GAUDI2,
    alignment: 128,
    sram_bytes: 48 << 20,
    vector_cores: 24,
    flushes_subnormals: true,
};
const GAUDI3: Card = Card {
    name: "GAUDI3",
    device_type: DEVICE_GAUDI3,
    alignment: 256,
    sram_bytes: 96 << 20,
    vector_cores: 64,
    flushes_subnormals: false,
};

pub struct Settings {
    pub card: Card,
    pub version: String,
    pub cards: u32,
    pub memory: u64,
    pub fp32_limited: bool,
    pub saturates: bool,
    pub without: Vec<String>,
    pub has_vector_kernels: bool,
    /// A function, which of its calls fails, and with what status.
    pub failure: Option<(String, u64, c_int)>,
}

impl Settings {
    pub fn from_environment() -> Self {
        Self::read(|name| env::var(name).ok())
    }

    /// The calls for a thread's last error came with 1.21. An export cannot be hidden, so before that they say nothing.
    pub fn keeps_last_error(&self) -> bool {
        self.is_at_least([1, 21])
    }

    pub fn is_at_least(&self, release: [u32; 2]) -> bool {
        self.version.split('.').map_while(|part| part.parse::<u32>().ok()).ge(release)
    }

    /// Panics on a malformed value: the test that set it must not pass.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let own = |name: &str| variable(&format!("SYNAPSE_STAND_IN_{name}"));
        Self {
            card: match own("TARGET").as_deref() {
                None | Some("gaudi2") => GAUDI2,
                Some("gaudi3") => GAUDI3,
                Some(other) => panic!("the stand-in's target is {other:?}, but must be gaudi2 or gaudi3"),
            },
            version: own("VERSION").unwrap_or("1.21.0".into()),
            cards: own("CARDS").map_or(1, |text| number(&text)),
            memory: own("MEMORY").map_or(4 << 30, |text| number(&text)),
            fp32_limited: own("FP32_LIMITED").is_some(),
            saturates: own("SATURATES").is_some(),
            without: own("WITHOUT").unwrap_or_default().split_terminator(',').map(String::from).collect(),
            has_vector_kernels: variable("GC_KERNEL_PATH").is_some(),
            failure: own("FAIL").map(|text| match text.split(':').collect::<Vec<_>>()[..] {
                [function, nth, status] => (function.into(), number(nth), number(status)),
                _ => panic!("the stand-in's failure is {text:?}, but must be function:n:status"),
            }),
        }
    }
}

fn number<T: FromStr>(text: &str) -> T {
    text.parse().unwrap_or_else(|_| panic!("a setting of the stand-in has {text:?} where it needs a number"))
}
