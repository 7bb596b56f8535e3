//! One rank's call of a collective, and the arithmetic.
#![allow(missing_docs, reason = "the names are those of the headers")]

use crate::{Binary16, Brain16};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    U8,
    I32,
    F16,
    Bf16,
    F32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reduction {
    Sum,
    Min,
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    AllGather,
    Broadcast { root: usize },
}

#[derive(Clone, Copy)]
pub struct Call {
    pub collective: Collective,
    pub element: Element,
    pub count: usize,
    pub from: u64,
    pub to: u64,
    pub stream: usize,
}

impl Element {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
        }
    }

    fn read(self, bytes: &[u8]) -> f64 {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
        match self {
            Self::U8 | Self::I32 => (bits as i32).into(),
            Self::F16 => Binary16::decode(bits as u16),
            Self::Bf16 => Brain16::decode(bits as u16),
            Self::F32 => f32::from_bits(bits).into(),
        }
    }

    fn write(self, value: f64) -> impl Iterator<Item = u8> {
        let bits = match self {
            Self::U8 | Self::I32 => value as i64 as u32,
            Self::F16 => Binary16::encode(value).into(),
            Self::Bf16 => Brain16::encode(value).into(),
            Self::F32 => (value as f32).to_bits(),
        };
        bits.to_le_bytes().into_iter().take(self.bytes())
    }

    /// Computes in f64, and rounds once. There is at least one input.
    pub(crate) fn reduce(self, reduction: Reduction, inputs: &[&[u8]]) -> Vec<u8> {
        let combine = |a: f64, b| match reduction {
            Reduction::Sum => a + b,
            Reduction::Min => a.min(b),
            Reduction::Max => a.max(b),
        };
        let reduced = |at| {
            let values = inputs.iter().map(|input| self.read(&input[at..at + self.bytes()]));
            self.write(values.reduce(combine).expect("there is an input"))
        };
        (0..inputs[0].len()).step_by(self.bytes()).flat_map(reduced).collect()
    }
}
