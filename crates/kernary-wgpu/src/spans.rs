//! The host side of `spans.wgsl`, for rows that may be too long for one team.

use kernary_core::Refusal;

use crate::dispatch::Dispatch;
use crate::recipe::Recipe;

const LAST_STAGE: usize = 3;
const PART_WORDS: usize = 3 * LAST_STAGE + 1;

#[derive(Clone, Copy)]
pub(crate) struct Spans {
    /// In the kernel's own unit.
    pub len: usize,
    /// In each row.
    pub count: usize,
}

impl Spans {
    pub fn new(row_len: usize, most: usize) -> Self {
        Self { len: row_len.min(most), count: row_len.div_ceil(most).max(1) }
    }

    /// Pushes the kernel, which has a team for each span of `rows`: for the last stage, and if rows are cut, first for
    /// each of `stages`.
    pub fn push(
        self,
        recipe: &mut Recipe,
        rows: usize,
        stages: impl IntoIterator<Item = usize>,
        kernel: impl Fn() -> Result<Dispatch, Refusal>,
    ) -> Result<(), Refusal> {
        let parts = (self.count > 1).then(|| recipe.scratch(rows.saturating_mul(self.count), PART_WORDS));
        for stage in stages.into_iter().filter(|_| parts.is_some()).chain([LAST_STAGE]) {
            recipe.push(
                (kernel()?.elements("span_parts", parts))
                    .count("spans", self.count)
                    .count("span_len", self.len)
                    .count("stage", stage),
            )?;
        }
        Ok(())
    }
}
