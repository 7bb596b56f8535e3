//! Whether paired timings differ by more than their noise.
//!
//! This is a sign test, which assumes nothing about how the times are distributed: interruptions make that anything
//! but normal.

/// Pairs of timings in a comparison.
pub const PAIRS: usize = 32;
/// A difference must show in all pairs but these. Fair coins agree that well once in 50,000 tries.
const DISSENTERS: usize = 4;
/// And by at least this factor, since equal code differs a little with where it and its data lie.
const LEAST_RATIO: f64 = 1.03;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Same,
    Slower,
    Faster,
}

/// Of the second time in each pair from the first.
pub struct Difference {
    /// The median of each side.
    pub times: [f64; 2],
    /// The median of the pairs' ratios.
    pub ratio: f64,
    /// The factor that the ratio, or its inverse, must exceed.
    pub noise: f64,
}

impl Difference {
    pub fn of(pairs: &[[f64; 2]; PAIRS]) -> Self {
        let sorted = |value: fn([f64; 2]) -> f64| {
            let mut values = pairs.map(value);
            values.sort_by(f64::total_cmp);
            values
        };
        let ratios = sorted(|[first, second]| second / first);
        let ratio = ratios[PAIRS / 2];
        // How far the pairs reach from their median towards no difference.
        let spread =
            if ratio >= 1.0 { ratio / ratios[DISSENTERS] } else { ratios[PAIRS - 1 - DISSENTERS] / ratio };
        let times = [sorted(|pair| pair[0]), sorted(|pair| pair[1])].map(|times| times[PAIRS / 2]);
        Self { times, ratio, noise: spread * LEAST_RATIO }
    }

    pub fn verdict(&self) -> Verdict {
        match self.ratio {
            ratio if ratio > self.noise => Verdict::Slower,
            ratio if ratio < 1.0 / self.noise => Verdict::Faster,
            _ => Verdict::Same,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1000 comparisons get `verdict`, on a machine that drifts, jitters and at times stalls.
    fn count(verdict: Verdict, ratio: f64, jitter: f64, stalls: f64) -> usize {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut pair = || {
            let drift = 1.0 + rng.f64();
            [1.0, ratio].map(|time| {
                let stall = if rng.f64() < stalls { 20.0 * rng.f64() } else { 0.0 };
                drift * time * (1.0 + jitter * rng.f64()) + stall
            })
        };
        (0..1000).filter(|_| Difference::of(&[(); PAIRS].map(|()| pair())).verdict() == verdict).count()
    }

    #[test]
    fn equal_times_are_the_same_however_busy_the_machine() {
        for (jitter, stalls) in [(0.0, 0.0), (0.02, 0.0), (1.0, 0.1), (0.5, 0.5)] {
            assert_eq!(count(Verdict::Same, 1.0, jitter, stalls), 1000);
        }
    }

    #[test]
    fn a_difference_is_flagged_only_beyond_the_noise() {
        assert_eq!(count(Verdict::Slower, 1.06, 0.02, 0.0), 1000);
        assert_eq!(count(Verdict::Faster, 1.0 / 1.06, 0.02, 0.0), 1000);
        assert!(count(Verdict::Slower, 2.0, 0.5, 0.02) > 990);
        assert!(count(Verdict::Same, 1.06, 1.0, 0.0) > 990);
        assert_eq!(count(Verdict::Same, 1.02, 0.0, 0.0), 1000);
    }
}
