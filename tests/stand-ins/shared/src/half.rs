//! 16-bit floats.

/// A 16-bit binary format, by the width of its fraction.
#[derive(Clone, Copy)]
pub struct Half<const FRACTION: u32>;

/// IEEE 754 binary16.
pub type Binary16 = Half<10>;
/// bfloat16.
pub type Brain16 = Half<7>;

impl<const FRACTION: u32> Half<FRACTION> {
    const INFINITY: u16 = 0x7fff >> FRACTION << FRACTION;
    /// That of the smallest normal number.
    const MIN_EXPONENT: i32 = 2 - (1 << (14 - FRACTION));

    /// The exact value.
    pub fn decode(bits: u16) -> f64 {
        let magnitude = bits & 0x7fff;
        let binade = (magnitude >> FRACTION).saturating_sub(1);
        let steps = f64::from(magnitude - (binade << FRACTION));
        let value = match magnitude {
            _ if magnitude < Self::INFINITY => steps * Self::step(binade.into()),
            _ if magnitude == Self::INFINITY => f64::INFINITY,
            _ => f64::NAN,
        };
        if bits == magnitude { value } else { -value }
    }

    /// Rounds to nearest, with ties to even.
    pub fn encode(value: f64) -> u16 {
        if value.is_nan() {
            return 0x7fff;
        }
        let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
        let binade = (exponent - Self::MIN_EXPONENT).clamp(0, 255);
        // Adding 2^52 leaves no fraction, so the sum is rounded as wanted. A carry moves into the next binade.
        let steps = (value.abs() / Self::step(binade)).min(1e9) + power_of_two(52) - power_of_two(52);
        let magnitude = (((binade as u32) << FRACTION) + steps as u32).min(Self::INFINITY.into());
        magnitude as u16 | u16::from(value.is_sign_negative()) << 15
    }

    /// The spacing of numbers in a binade, counted from the lowest normal one.
    fn step(binade: i32) -> f64 {
        power_of_two(Self::MIN_EXPONENT + binade - FRACTION as i32)
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
