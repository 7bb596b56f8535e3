//! What sets one optimizer apart from another.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backend::{OpDef, Slot};
use crate::{Call, Input, Output, Result};

/// The hyperparameters of one group, whose type picks the formula of an [`Optimizer`](super::Optimizer).
#[expect(private_bounds, reason = "the trait is sealed")]
pub trait Config: Copy + Debug + PartialEq + Rule {}

pub(super) trait Rule: Sized {
    /// The op of a step. Every optimizer's op gives the same names to the slots that they have in common.
    const OP: &'static OpDef;

    /// A group in a state file. It is a stored format, so it does not follow changes to the API.
    type Record: Serialize + DeserializeOwned;

    /// The op with these hyperparameters.
    fn call<'a>(&self, required: Required<'a>) -> Call<'a>;

    fn lr_mut(&mut self) -> &mut f64;

    fn clipping_norm(&self) -> Option<f64>;

    fn to_record(&self) -> Result<Self::Record>;

    fn from_record(record: &Self::Record) -> Result<Self>;

    fn slot(name: &str) -> Slot {
        Self::OP.slot(name).expect("the optimizer's op has this slot")
    }
}

/// The tensors that every step takes.
pub(super) struct Required<'a> {
    pub params: Vec<Output<'a>>,
    pub grads: Vec<Input<'a>>,
    pub m: Vec<Output<'a>>,
    pub v: Vec<Output<'a>>,
    pub step: Output<'a>,
}
