//! How parameters are sorted into the calls of a step.

use crate::DType;

/// The dtype in which a parameter is updated, and its moments are kept. If that is not its own, it has a master weight.
pub fn state_dtype(param: DType, pure_bf16: bool) -> DType {
    if pure_bf16 && param == DType::Bf16 { DType::Bf16 } else { DType::F32 }
}

/// Which group each parameter is in, and which part of it.
#[derive(Debug)]
pub struct Groups {
    pub(crate) count: usize,
    /// One for each group, in order, then one more for each group that has state in a second dtype.
    pub(crate) parts: Vec<Part>,
    pub(super) part_of_param: Vec<usize>,
}

/// The parameters of one call, which takes one set of hyperparameters and one dtype of state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Part {
    pub group: usize,
    pub dtype: DType,
}

impl Groups {
    /// Each parameter comes with its group, which is below `count`, and its [`state_dtype`].
    pub fn new(count: usize, params: &[(usize, DType)]) -> Self {
        let params = params.iter().map(|&(group, dtype)| Part { group, dtype });
        let mut parts: Vec<_> = (0..count).map(|group| Part { group, dtype: DType::F32 }).collect();
        params.clone().rev().for_each(|param| parts[param.group] = param);
        let mut second_parts = vec![None; count];
        let part_of = |param: Part| {
            if parts[param.group] == param {
                return param.group;
            }
            *second_parts[param.group].get_or_insert_with(|| {
                parts.push(param);
                parts.len() - 1
            })
        };
        Self { count, part_of_param: params.map(part_of).collect(), parts }
    }

    /// How many calls a step makes.
    pub fn parts(&self) -> usize {
        self.parts.len()
    }

    pub(super) fn sizes(&self) -> Vec<usize> {
        let mut sizes = vec![0; self.parts.len()];
        self.part_of_param.iter().for_each(|&part| sizes[part] += 1);
        sizes
    }

    pub(crate) fn of_params(&self) -> Vec<usize> {
        self.part_of_param.iter().map(|&part| self.parts[part].group).collect()
    }

    /// The parameters, part by part. Trust ratios and sums of squares are in this order.
    pub fn order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.part_of_param.len()).collect();
        order.sort_by_key(|&param| self.part_of_param[param]);
        order
    }
}
