//! What sets one optimizer apart from another.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backend::OpDef;
use crate::ops::families;
use crate::{Call, Output, Result};

/// The hyperparameters of one group, whose type picks the formula of an [`Optimizer`](super::Optimizer).
#[expect(private_bounds, reason = "the trait is sealed")]
pub trait Config: Copy + Debug + PartialEq + Rule {}

pub(super) trait Rule: Sized {
    /// The op of a step.
    const OP: &'static OpDef;

    /// A group in a state file. It is a stored format, so it does not follow changes to the API.
    type Record: Serialize + DeserializeOwned;

    /// The op with these hyperparameters, on empty lists.
    fn call<'a>(&self, step: Output<'a>) -> Call<'a>;

    fn lr_mut(&mut self) -> &mut f64;

    fn clipping_norm(&self) -> Option<f64>;

    fn to_record(&self) -> Result<Self::Record>;

    fn from_record(record: &Self::Record) -> Result<Self>;

    fn slots() -> &'static families::Optimizer {
        families::Optimizer::of(Self::OP)
    }
}
