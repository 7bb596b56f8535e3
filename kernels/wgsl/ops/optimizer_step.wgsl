// What a step works out once from values that live on the device: the columns of `coefficients`. The first row
// is for the call's count of steps, and there is one more for each tensor if they have counts of their own.
//
// Imports: ops/noise
// Host: coefficients

const GRAD_FACTOR = 0u;
const LEARNING_RATE = 1u;
const M_FACTOR = 2u;
const V_FACTOR = 3u;
const IS_SKIPPED = 4u;
const NOISE_KEY = 5u;

fn is_skipped() -> bool { return bits_coefficients(0u, IS_SKIPPED) != 0u; }
