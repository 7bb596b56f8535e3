//! Lists of tensors, in batches of one launch each.

use kernary_core::backend::{Problem, Slot};

/// These bound the time that a recipe takes to compile, and its workspace. Neither was tuned on a card.
const BATCH_TENSORS: usize = 32;
const BATCH_ELEMENTS: usize = 1 << 26;

/// The positions of the tensors in the parallel `lists`, in batches.
///
/// Tensors that are alike come together, so the batches of a model's many equal layers share their recipes.
pub(super) fn batches(p: &Problem, lists: &[Slot]) -> Vec<Vec<usize>> {
    let len = |index: usize| p.operands(lists[0])[index].layout.len();
    let mut order = Vec::from_iter(0..p.operands(lists[0]).len());
    order.sort_by_cached_key(|&index| {
        let members = lists.iter().filter_map(|&slot| p.operands(slot).get(index));
        members.map(|member| (member.layout.len(), member.layout.dtype())).collect::<Vec<_>>()
    });
    let (mut batches, mut elements) = (Vec::<Vec<usize>>::new(), 0usize);
    for index in order.into_iter().rev() {
        elements = elements.saturating_add(len(index));
        match batches.last_mut() {
            Some(batch) if batch.len() < BATCH_TENSORS && elements <= BATCH_ELEMENTS => batch.push(index),
            _ => {
                batches.push(vec![index]);
                elements = len(index);
            }
        }
    }
    batches
}
