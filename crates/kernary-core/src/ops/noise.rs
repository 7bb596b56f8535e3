//! The noise behind stochastic rounding and sampling.

/// The finalizer of MurmurHash3.
#[inline]
fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// The noise that rounds one tensor of an optimizer's list to bf16 in step `t`, counted from 1.
///
/// For an element's position, the result gives the noise of the parameter, of `m`, of `v` and of `max_v`. Each
/// is added to the bits of a finite f32, whose low half is then dropped, so the value rounds away from zero with
/// the probability that leaves it unbiased. Every backend uses this same noise, and it needs no state.
///
/// ```
/// let [noise, ..] = kernary::ops::rounding_noise(7, 1, 0)(0);
/// let rounded = kernary::bf16::from_bits(((1.003f32.to_bits() + u32::from(noise)) >> 16) as u16);
/// assert!([1.0, 1.0078125].contains(&rounded.to_f32()));
/// ```
#[inline]
pub fn rounding_noise(seed: i64, t: i64, tensor: usize) -> impl Fn(usize) -> [u16; 4] + Copy + Send + Sync {
    let key = key(seed, t, tensor);
    move |element| {
        let first = mix(key.wrapping_add((element as u32).wrapping_mul(GOLDEN)));
        let second = mix(first.wrapping_add(GOLDEN));
        [first as u16, (first >> 16) as u16, second as u16, (second >> 16) as u16]
    }
}

#[inline]
pub(super) fn key(seed: i64, step: i64, item: usize) -> u32 {
    let words = [seed as u32, (seed >> 32) as u32, step as u32, item as u32];
    words.into_iter().fold(0, |key: u32, word| mix(key.wrapping_add(GOLDEN) ^ word))
}

const GOLDEN: u32 = 0x9e37_79b9;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_uniform_along_elements_steps_and_tensors() {
        const DRAWS: usize = 1 << 16;
        let axes: [fn(usize) -> [u16; 4]; 3] = [
            |i| rounding_noise(0, 1, 0)(i),
            |i| rounding_noise(0, i as i64, 0)(0),
            |i| rounding_noise(0, 1, i)(0),
        ];
        for (draw, lane) in axes.into_iter().flat_map(|draw| (0..4).map(move |lane| (draw, lane))) {
            let mut bins = [0usize; 16];
            (0..DRAWS).for_each(|i| bins[usize::from(draw(i)[lane] >> 12)] += 1);
            // Five standard deviations.
            assert!(bins.iter().all(|count| count.abs_diff(DRAWS / 16) < 310), "{bins:?}");
        }
    }
}
