//! The bytes that a strided tensor occupies, compared without visiting each of its rows.

use std::ops::Range;

use crate::Layout;

/// Runs of bytes at regular intervals. It is exact unless the layout overlaps itself, and then may hold more.
pub(crate) struct Region {
    start: u64,
    end: u64,
    run: u64,
    /// Innermost first. Each stride clears all that it repeats.
    repeats: Vec<Repeat>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Repeat {
    stride: u64,
    count: u64,
}

impl Region {
    pub fn new(start: u64, layout: Layout) -> Self {
        let end = start + layout.span_bytes() as u64;
        if layout.is_contiguous() || layout.packing().is_some() {
            return Self { start, end, run: end - start, repeats: Vec::new() };
        }
        let size = layout.dtype().size() as u64;
        let mut dims: Vec<_> = (layout.strides().iter().zip(layout.shape()))
            .filter(|(_, len)| **len > 1)
            .map(|(&stride, &len)| Repeat { stride: stride as u64 * size, count: len as u64 })
            .collect();
        dims.sort();
        let (mut run, mut span, mut repeats) = (size, size, Vec::<Repeat>::new());
        for dim @ Repeat { stride, count } in dims {
            let reach = (count - 1) * stride;
            match repeats.last_mut() {
                Some(inner) if stride % inner.stride == 0 && stride / inner.stride <= inner.count => {
                    inner.count += reach / inner.stride
                }
                Some(_) if stride >= span => repeats.push(dim),
                None if stride > span => repeats.push(dim),
                _ => (run, repeats) = (span + reach, Vec::new()),
            }
            span += reach;
        }
        Self { start, end, run, repeats }
    }

    /// Adds the region to `parts`. Rows that are written a chunk at a time stay one part.
    pub fn join(self, parts: &mut Vec<Self>) {
        match parts.last_mut() {
            Some(last) if last.end == self.start && last.repeats.is_empty() && self.repeats.is_empty() => {
                (last.end, last.run) = (self.end, last.run + self.run)
            }
            _ => parts.push(self),
        }
    }

    /// Between its start and its end, the region is the same after a shift by this much.
    fn period(&self) -> u64 {
        self.repeats.last().map_or(1, |outermost| outermost.stride)
    }

    /// What lies from `at` on of the first run that ends after it.
    fn run_from(&self, at: u64) -> Option<Range<u64>> {
        self.run_among(&self.repeats, self.start, at)
    }

    fn run_among(&self, repeats: &[Repeat], start: u64, at: u64) -> Option<Range<u64>> {
        let Some((outer, inner)) = repeats.split_last() else {
            return Some(at.max(start)..start + self.run).filter(|run| !run.is_empty());
        };
        let mut nearest = (at.saturating_sub(start) / outer.stride..outer.count).take(2);
        nearest.find_map(|index| self.run_among(inner, start + index * outer.stride, at))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let mut at = self.start.max(other.start);
        let limit = at.saturating_add(common_multiple(self.period(), other.period()));
        while at < limit
            && let Some(ours) = self.run_from(at)
            && let Some(theirs) = other.run_from(ours.start)
        {
            if theirs.start < ours.end {
                return true;
            }
            at = theirs.start;
        }
        false
    }

    /// Whether each byte lies in one of `parts`. The last are tried first.
    pub fn is_covered_by(&self, parts: &[Self]) -> bool {
        let mut at = self.start;
        loop {
            // The parts that cover one whole period cover all that follows, until one of them ends.
            let (from, mut period, mut first_end) = (at, self.period(), u64::MAX);
            while at - from < period {
                let Some(Range { start, .. }) = self.run_from(at) else { return true };
                let mut near = parts.iter().rev().filter(|part| (part.start..part.end).contains(&start));
                let cover = near
                    .find_map(|part| Some((part, part.run_from(start).filter(|run| run.start == start)?)));
                let Some((part, run)) = cover else { return false };
                (at, period, first_end) =
                    (run.end, common_multiple(period, part.period()), first_end.min(part.end));
            }
            at = at.max(first_end);
        }
    }
}

fn common_multiple(a: u64, b: u64) -> u64 {
    if a.max(b).is_multiple_of(a.min(b)) { a.max(b) } else { a.saturating_mul(b) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType::U8;

    /// Every small matrix, and some tensors of rank 3, with a bit for each byte.
    fn samples() -> Vec<(Region, u128, bool)> {
        let mut all = Vec::new();
        for code in 0..3 * 2 * 3 * 3 * 3 * 4 * 2 {
            let mut rest = code;
            let mut pick = |among: &[usize]| {
                let picked = among[rest % among.len()];
                rest /= among.len();
                picked
            };
            let (start, shape) = (pick(&[0, 1, 4]), [pick(&[1, 3]), pick(&[1, 2, 5]), pick(&[1, 2, 3])]);
            let strides = [pick(&[8, 13, 24]), pick(&[0, 3, 4, 6]), pick(&[1, 2])];
            let layout = Layout::strided(U8, &shape, &strides).unwrap();
            let bits = shape.iter().zip(strides).fold(1 << start, |bits: u128, (&len, stride)| {
                (0..len).fold(0, |sum, index| sum | bits << (index * stride))
            });
            all.push((Region::new(start as u64, layout), bits, !layout.may_overlap_itself()));
        }
        all
    }

    #[test]
    fn overlap_is_never_missed_and_exact_for_outputs() {
        let all = samples();
        for (a, a_bits, a_is_exact) in &all {
            for (b, b_bits, b_is_exact) in &all {
                let (found, expected) = (a.overlaps(b), a_bits & b_bits != 0);
                assert!(found == expected || found && !(a_is_exact & b_is_exact), "{a_bits:b} {b_bits:b}");
            }
        }
    }

    #[test]
    fn cover_is_exact() {
        let exact =
            || samples().into_iter().filter(|sample| sample.2).map(|(region, bits, _)| (region, bits));
        let (parts, part_bits): (Vec<_>, Vec<_>) = exact().unzip();
        for (region, bits) in exact() {
            for (some, their_bits) in parts.windows(5).zip(part_bits.windows(5)) {
                let left = their_bits.iter().fold(bits, |left, part| left & !part);
                assert_eq!(region.is_covered_by(some), left == 0, "{bits:b} {their_bits:?}");
            }
        }
    }

    #[test]
    fn the_number_of_rows_costs_nothing() {
        let columns =
            |first, count| Region::new(first, Layout::strided(U8, &[1 << 40, count], &[8, 1]).unwrap());
        assert!(!columns(0, 3).overlaps(&columns(3, 5)));
        assert!(columns(0, 8).is_covered_by(&[columns(0, 3), columns(3, 5)]));
    }
}
