//! How many rows of logits an output layer holds at a time.

/// The least default budget. Below it, splitting would cost more time than the memory is worth.
const SMALL_BUDGET: usize = 32 << 20;
/// By default a chunk need not exceed this; an f32 sum of the weight's gradient then keeps it accurate.
const LARGE_CHUNK: usize = 1 << 30;
/// Each chunk reads the weight twice and rewrites its gradient. From this many rows on, arithmetic hides that. On an H100,
/// 4096×1024×151936 takes 5.7 ms in one chunk, 5.9 in two and 6.2 in three.
const EFFICIENT_ROWS: usize = 2048;
/// GEMMs work in tiles of this many rows, and often in clusters of two.
const TILE_ROWS: usize = 128;
/// A 16-bit `dweight` is rounded once for each chunk. Up to this many, its error stays within twice that of one
/// rounding: a row's gradient arrives in a random chunk and is then rounded `(chunks + 1) / 2` times on average.
const MOST_ROUNDINGS: usize = 6;
/// Each chunk is several calls, all planned ahead.
const MAX_CHUNKS: usize = 16384;

/// What a problem needs in scratch, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub rows: usize,
    pub per_row: usize,
    /// Whatever does not depend on the size of a chunk.
    pub fixed: usize,
    /// For summing `dweight` in f32; 0 if it is f32 already or not wanted.
    pub accumulator: usize,
}

#[derive(Debug, PartialEq)]
pub(super) struct Chunking {
    pub rows: usize,
    pub uses_accumulator: bool,
}

impl Needs {
    /// The scratch for chunks of `rows`.
    fn bytes(&self, rows: usize) -> usize {
        self.per_row.saturating_mul(rows).saturating_add(self.fixed)
    }

    /// Beside what is fixed, a little under a quarter of the rows, which makes five chunks, unless those
    /// would be too small.
    pub fn default_budget(&self) -> usize {
        let share = self.per_row.saturating_mul(self.rows) / 64 * 15;
        // A product's workspace may take an eighth.
        let efficient =
            self.per_row.saturating_mul(self.rows.min(EFFICIENT_ROWS)).div_ceil(7).saturating_mul(8);
        let share = share.max(efficient.min(LARGE_CHUNK));
        let share = share.min(self.accumulator.saturating_add(LARGE_CHUNK)).saturating_add(self.fixed);
        share.max(SMALL_BUDGET).max(self.bytes(self.rows.min(TILE_ROWS)).max(self.least_budget()))
    }

    pub fn least_budget(&self) -> usize {
        self.bytes(self.rows.div_ceil(MAX_CHUNKS))
    }

    /// `None` if the budget is below the least.
    pub fn within(&self, budget: usize) -> Option<Chunking> {
        let plain = self.chunk_rows(budget)?;
        if self.accumulator > 0 && self.rows.div_ceil(plain) > MOST_ROUNDINGS {
            let beside = budget.checked_sub(self.accumulator).and_then(|rest| self.chunk_rows(rest));
            // It must not squeeze the chunks down to where the products are slow.
            if let Some(rows) = beside.filter(|&rows| 2 * rows >= plain || rows >= 4 * TILE_ROWS) {
                return Some(Chunking { rows, uses_accumulator: true });
            }
        }
        Some(Chunking { rows: plain, uses_accumulator: false })
    }

    /// The size, at least 1, of the fewest chunks that fit: as even as whole tiles allow.
    fn chunk_rows(&self, budget: usize) -> Option<usize> {
        if budget < self.least_budget() {
            return None;
        }
        let most = (budget - self.fixed).checked_div(self.per_row).unwrap_or(usize::MAX);
        if most >= self.rows {
            return Some(self.rows.max(1));
        }
        let even = self.rows.div_ceil(self.rows.div_ceil(most));
        [2 * TILE_ROWS, TILE_ROWS, 8, 1]
            .map(|tile| even.next_multiple_of(tile))
            .into_iter()
            .find(|&rows| rows <= most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LLAMA: Needs =
        Needs { rows: 8192, per_row: 2 * 128_256, fixed: 1024, accumulator: 4 * 4096 * 128_256 };

    fn by_default(needs: Needs) -> Chunking {
        needs.within(needs.default_budget()).unwrap()
    }

    #[test]
    fn the_default_is_five_chunks_unless_they_are_small_or_an_f32_sum_is_smaller() {
        for (all, rows) in [(512, 512), (4096, 2048), (8192, 2048), (16384, 3328)] {
            assert_eq!(by_default(Needs { rows: all, ..LLAMA }), Chunking { rows, uses_accumulator: false });
        }
        let long = by_default(Needs { rows: 1 << 17, ..LLAMA });
        assert!(long.uses_accumulator && long.rows * LLAMA.per_row <= LARGE_CHUNK, "{long:?}");
    }

    #[test]
    fn a_large_compacted_gradient_does_not_squeeze_the_default_chunks() {
        let (hidden, classes) = (8192, 32_000);
        for rows in [10000, 12000, 15000] {
            let needs = Needs {
                rows,
                per_row: 2 * (classes + hidden),
                fixed: 4 * rows * hidden,
                accumulator: 4 * classes * hidden,
            };
            assert_eq!(rows.div_ceil(by_default(needs).rows), 5);
        }
    }

    #[test]
    fn rows_that_take_no_memory_make_one_chunk() {
        let needs = Needs { rows: 1 << 30, per_row: 0, fixed: 50, accumulator: 0 };
        assert_eq!(needs.within(needs.least_budget()).unwrap().rows, needs.rows);
    }

    #[test]
    fn every_budget_from_the_least_on_is_kept() {
        let needs = Needs { rows: 1000, per_row: 100, fixed: 50, accumulator: 3000 };
        assert_eq!(needs.within(needs.least_budget() - 1), None);
        for budget in needs.least_budget()..110_000 {
            let Chunking { rows, uses_accumulator } = needs.within(budget).unwrap();
            assert!(needs.bytes(rows) + usize::from(uses_accumulator) * needs.accumulator <= budget);
        }
    }
}
