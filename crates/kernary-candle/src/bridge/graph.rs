//! A finished result as a node of candle's autograd.
//!
//! candle's custom ops see only the storage of up to three tensors. So an op runs first, on whatever it needs, and
//! the custom op merely hands its result over.

use std::mem;

use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Storage, StorageRef, Tensor};
use kernary::backend::Slot;

use super::{Backend, invalid};

/// A gradient for each input. candle panics unless every input that is tracked gets one.
pub(super) type Gradients = [Option<Tensor>; 3];

/// Makes `result`, which nothing else may refer to, a function of up to three `inputs`, the first of them given.
///
/// `backward` receives the backend, the result and its gradient.
pub(crate) fn record(
    backend: Backend,
    result: Tensor,
    (first, second, third): (&Tensor, Option<&Tensor>, Option<&Tensor>),
    backward: impl Fn(&Backend, &Tensor, &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let (second, third) = (second.unwrap_or(first), third.unwrap_or(first));
    if ![first, second, third].into_iter().any(Tensor::track_op) {
        return Ok(result);
    }
    first.apply_op3(second, third, Node { backend, result, backward })
}

/// Refuses a tensor whose gradient would be lost without a word.
pub(crate) fn require_constant(op: &'static str, slot: Slot, tensor: Option<&Tensor>) -> Result<()> {
    if tensor.is_some_and(Tensor::track_op) {
        return Err(invalid(op, format!("{slot} depends on a variable, but gets no gradient; detach it")));
    }
    Ok(())
}

struct Node<F> {
    backend: Backend,
    /// Emptied by the forward pass.
    result: Tensor,
    backward: F,
}

impl<F> Node<F> {
    fn take(&self) -> (Storage, Shape) {
        let lock = StorageRef::rwlock(&self.result.storage_and_layout().0);
        let storage = mem::replace(&mut *lock.write(), Storage::Cpu(CpuStorage::U8(Vec::new())));
        (storage, self.result.shape().clone())
    }
}

impl<F: Fn(&Backend, &Tensor, &Tensor) -> Result<Gradients>> CustomOp3 for Node<F> {
    fn name(&self) -> &'static str {
        self.backend.op
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (Storage::Cpu(storage), shape) = self.take() else {
            unreachable!("a result is where its inputs are")
        };
        Ok((storage, shape))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let (Storage::Cuda(storage), shape) = self.take() else {
            unreachable!("a result is where its inputs are")
        };
        Ok((storage, shape))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.backward)(&self.backend, result, gradient).map(Into::into)
    }
}
