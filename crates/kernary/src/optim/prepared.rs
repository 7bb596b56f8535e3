//! A step that is checked, built and given its scratch before any of it is queued.

use crate::backend::{Mem, Stream};
use crate::{DType, Device, Layout, Plan, Result, Tensor, View, ViewMut};

/// It is kept from step to step, since describing thousands of tensors costs more than updating them.
pub(super) struct PreparedStep {
    pub plans: Vec<Plan>,
    /// The caller's tensors that the plans point at.
    bound: Vec<(Mem, Layout)>,
    scratch: Scratch,
}

/// Enough for any one of some plans.
pub(super) struct Scratch(Tensor);

/// The caller's tensors for one step.
pub(super) struct Arguments<'a> {
    pub params: Vec<ViewMut<'a>>,
    pub grads: Vec<View<'a>>,
}

impl<'a> Arguments<'a> {
    pub fn new<'p: 'a, 'g: 'a>(
        params: impl IntoIterator<Item: Into<ViewMut<'p>>>,
        grads: impl IntoIterator<Item: Into<View<'g>>>,
    ) -> Self {
        Self {
            params: params.into_iter().map(Into::into).collect(),
            grads: grads.into_iter().map(Into::into).collect(),
        }
    }

    fn views(&self) -> impl Iterator<Item = View<'_>> {
        self.params.iter().map(ViewMut::view).chain(self.grads.iter().copied())
    }

    fn places(&self) -> impl Iterator<Item = (Mem, Layout)> {
        self.views().map(|view| (view.mem(), view.layout()))
    }
}

impl PreparedStep {
    pub fn new(device: &Device, plans: Vec<Plan>, arguments: &Arguments<'_>) -> Result<Self> {
        let scratch = Scratch::new(device, &plans)?;
        Ok(Self { plans, bound: arguments.places().collect(), scratch })
    }

    /// Whether `arguments` are the very tensors that the plans were made from.
    pub fn is_bound_to(&self, arguments: &Arguments<'_>) -> bool {
        arguments.params.len() == arguments.grads.len()
            && arguments.views().all(|view| view.device() == self.scratch.0.device())
            && arguments.places().eq(self.bound.iter().copied())
    }

    /// Queues every plan.
    ///
    /// # Safety
    /// The caller must hold borrows of all the plans' tensors, exclusive where they are written.
    #[allow(unsafe_code)]
    pub unsafe fn launch(&mut self) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.scratch.launch(&self.plans) }
    }
}

impl Scratch {
    pub fn new<'a>(device: &Device, plans: impl IntoIterator<Item = &'a Plan>) -> Result<Self> {
        let bytes = plans.into_iter().map(Plan::scratch_bytes).max().unwrap_or(0);
        device.zeros(Layout::new(DType::U8, &[bytes])?).map(Self)
    }

    /// Queues `plans` on the device's own queue.
    ///
    /// # Safety
    /// The caller must hold borrows of all their tensors, exclusive where they are written.
    #[allow(unsafe_code)]
    pub unsafe fn launch(&mut self, plans: &[Plan]) -> Result<()> {
        for plan in plans {
            // SAFETY: the borrows last until the work is queued, and later uses and frees of the tensors and
            // the scratch follow it on the device's own queue.
            unsafe { plan.launch(Stream::Own, Some(self.0.view_mut()))? };
        }
        Ok(())
    }
}
