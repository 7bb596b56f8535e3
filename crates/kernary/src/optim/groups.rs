//! How parameters are dealt out to the calls of a step.

use crate::DType;

/// Which group each parameter is in, and which part of it.
pub(super) struct Groups {
    pub of_param: Vec<usize>,
    pub count: usize,
    /// One for each group, in order, then one more for each group that has state in a second dtype.
    pub parts: Vec<Part>,
    part_of_param: Vec<usize>,
}

/// The parameters of one call, which takes one set of hyperparameters and one dtype of state.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Part {
    pub group: usize,
    pub dtype: DType,
}

impl Groups {
    /// Each parameter comes with its group, which is below `count`, and the dtype of its state.
    pub fn new(count: usize, params: &[Part]) -> Self {
        let mut parts: Vec<_> = (0..count).map(|group| Part { group, dtype: DType::F32 }).collect();
        params.iter().rev().for_each(|&param| parts[param.group] = param);
        let mut second_parts = vec![None; count];
        let part_of = |&param: &Part| {
            if parts[param.group] == param {
                return param.group;
            }
            *second_parts[param.group].get_or_insert_with(|| {
                parts.push(param);
                parts.len() - 1
            })
        };
        let part_of_param = params.iter().map(part_of).collect();
        Self { of_param: params.iter().map(|param| param.group).collect(), count, parts, part_of_param }
    }

    /// Deals an item for each parameter out to the parts.
    pub fn split<T>(&self, items: impl IntoIterator<Item: Into<T>>) -> Vec<Vec<T>> {
        let mut parts: Vec<_> = self.parts.iter().map(|_| Vec::new()).collect();
        self.part_of_param.iter().zip(items).for_each(|(&part, item)| parts[part].push(item.into()));
        parts
    }

    /// The inverse of [`split`](Self::split).
    pub fn merge<T>(&self, parts: Vec<Vec<T>>) -> Vec<T> {
        let mut parts: Vec<_> = parts.into_iter().map(Vec::into_iter).collect();
        self.part_of_param.iter().filter_map(|&part| parts[part].next()).collect()
    }

    /// How many parameters each part has.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.split::<()>(std::iter::repeat(())).into_iter().map(|members| members.len())
    }
}
