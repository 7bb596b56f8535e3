//! A step that is checked, built and given its scratch before any of it is queued.

use super::{Optimizer, Settings};
use crate::backend::{Mem, Stream};
use crate::optim::Config;
use crate::optim::step::Stages;
use crate::{DType, Device, Layout, Plan, Result, Tensor, View, ViewMut};

/// It is kept from step to step, since describing thousands of tensors costs more than updating them.
pub(super) struct Prepared<C> {
    pub stages: Stages,
    pub scratch: Scratch,
    /// Those that the plans were made with.
    settings: Settings<C>,
    /// The caller's tensors that the plans point at.
    bound: Vec<(Mem, Layout)>,
}

/// Enough for any one of some plans.
pub(super) struct Scratch(Tensor);

fn tensors<'a>(params: &'a [ViewMut<'_>], grads: &[View<'a>]) -> impl Iterator<Item = View<'a>> {
    params.iter().map(ViewMut::view).chain(grads.iter().copied())
}

fn place(view: View<'_>) -> (Mem, Layout) {
    (view.mem(), view.layout())
}

impl<C: Config> Optimizer<C> {
    /// Readies `stages`, which were planned on `params` and `grads` with the present settings.
    pub(super) fn prepare(
        &self,
        stages: Stages,
        params: &[ViewMut<'_>],
        grads: &[View<'_>],
    ) -> Result<Prepared<C>> {
        let plans = stages.prepare.iter().chain(&stages.measure).chain(&stages.update);
        let scratch = Scratch::new(self.params.device(), plans)?;
        let bound = tensors(params, grads).map(place).collect();
        Ok(Prepared { stages, scratch, settings: self.settings.clone(), bound })
    }

    /// The last step with the present learning rates, if it was on these very tensors and nothing else has changed.
    pub(super) fn reuse(&mut self, params: &[ViewMut<'_>], grads: &[View<'_>]) -> Option<Prepared<C>> {
        let mut last = self.prepared.take()?;
        for plans in [&mut last.stages.measure, &mut last.stages.update] {
            for (plan, part) in
                plans.iter_mut().filter(|plan| plan.op() == C::OP).zip(&self.params.groups.parts)
            {
                let lr = *self.settings.configs[part.group].lr_mut();
                plan.set_scalar(C::slots().lr, lr).ok()?;
                *last.settings.configs[part.group].lr_mut() = lr;
            }
        }
        let is_bound = params.len() == grads.len()
            && tensors(params, grads).all(|view| view.device() == self.params.device())
            && tensors(params, grads).map(place).eq(last.bound.iter().copied());
        (is_bound && last.settings == self.settings).then_some(last)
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
    pub unsafe fn launch<'a>(&mut self, plans: impl IntoIterator<Item = &'a Plan>) -> Result<()> {
        for plan in plans {
            // SAFETY: the borrows last until the work is queued, and later uses and frees of the tensors and
            // the scratch follow it on the device's own queue.
            unsafe { plan.launch(Stream::Own, Some(self.0.view_mut()))? };
        }
        Ok(())
    }
}
