//! Fused training and inference kernels, on a device picked at run time.

mod backends;
mod devices;

pub use devices::{Probe, best, open, probe, target, target_names};
pub use kernary_core::{
    Call, DType, Device, Element, Error, Fault, FaultKind, Graph, Input, Layout, Output, Plan, Refusal,
    Result, Rows, Support, Target, Tensor, View, ViewMut, backend, bf16, f16, ops,
};
