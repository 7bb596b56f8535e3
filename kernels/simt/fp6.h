// FP6 codes with MANTISSA_BITS of 2 or 3, and the packed form "simt/1".
//
// A weight is padded with zeros to tiles of 16 rows by 128 columns, stored along K first. A tile is 12 words
// for each of 32 lanes, in three planes of 16 bytes a lane, so that a wave's loads are dense. Lane 4g + t
// holds rows g and g + 8, in four runs: run q is columns 32q + 8t to 32q + 8t + 7, in words 3q to 3q + 2.
//
// A run is four quads of four codes. Quad i has columns 2i and 2i + 1: those of row g in bytes 1 and 3, those
// of row g + 8 in bytes 0 and 2. In its byte a code has its sign in bit 7 and the rest in bits 4 to 0, which
// for e3m2 is the high byte of an f16. Quads 0 to 2 are the three words, and quad 3 is spread over their bits
// 6 and 5.

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 128, TILE_WORDS = 384, LANES = 32, RUNS = 4;
constexpr int EXPONENT_BIAS = MANTISSA_BITS == 2 ? 3 : 1;
constexpr f32 FP6_MAX = MANTISSA_BITS == 2 ? 28.0f : 7.5f;
constexpr u32 CODE_BITS = 0x9f9f9f9fu;

DEVICE u32 rotate_left(u32 x, int by) { return x << by | x >> (32 - by); }
DEVICE u32 select_bits(u32 mask, u32 set, u32 clear) { return (set & mask) | (clear & ~mask); }

// Bits 6 and 5 of each byte of the results hold anything.
DEVICE void split_run(const u32* words, u32 (&quads)[4]) {
    UNROLL for (int i = 0; i < 3; i++) quads[i] = words[i];
    quads[3] = select_bits(0x18181818u, words[2] >> 2,
                           select_bits(0x81818181u, rotate_left(words[0], 2), words[1] >> 4));
}

DEVICE void join_run(const u32 (&quads)[4], u32 (&words)[3]) {
    words[0] = select_bits(CODE_BITS, quads[0], rotate_left(quads[3], 30));
    words[1] = select_bits(CODE_BITS, quads[1], quads[3] << 4);
    words[2] = select_bits(CODE_BITS, quads[2], quads[3] << 2);
}

// Row g (half 0) or g + 8 (half 1) of a quad, as two 16-bit floats with `FLOAT_MANTISSA` bits of mantissa. A
// code's exponent lands in the low end of theirs, so they are its value times 2^(EXPONENT_BIAS − their bias),
// subnormals too.
template <int FLOAT_MANTISSA> DEVICE u32 widen_pair(u32 quad, int half) {
    constexpr int SHIFT = 8 + MANTISSA_BITS - FLOAT_MANTISSA;
    u32 high = half ? quad << 8 : quad;
    if (SHIFT == 0) return high & 0x9f009f00u;
    return (high & 0x80008000u) | ((half ? quad << (8 - SHIFT) : quad >> SHIFT) & (0x1f001f00u >> SHIFT));
}

constexpr f32 F16_CORRECTION = 1 << (15 - EXPONENT_BIAS);

struct LaneWords {
    u32 w[12];

    static DEVICE LaneWords load(const u32* tile, int lane) {
        LaneWords words;
        UNROLL for (int plane = 0; plane < 3; plane++) {
            auto four = Vec<u32, 4>::stream(tile + (plane * LANES + lane) * 4);
            UNROLL for (int i = 0; i < 4; i++) words.w[plane * 4 + i] = four.w[i];
        }
        return words;
    }
};
