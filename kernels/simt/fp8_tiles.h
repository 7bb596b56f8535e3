// Makes matrices, scales them and casts them to FP8, as they lie and transposed. Limited by memory bandwidth.
//
// `sample` measures every 256th row, `cast` reads everything once with a scale guessed from that, and `recast` does so
// again only if the guess was too small. A thread owns a patch of 8 by 8, which it transposes in registers, and a block
// a tile of 128 by 128, so whole cache lines are written both ways. With two scales, the last output has its own.
// Guaranteed by choose: every row is whole vectors of 8, and aligned to them.
//
// Host defines: BLOCKS, FIRST_HEADROOM, FIRST_MANTISSA, INPUTS, LAST_HEADROOM, LAST_MANTISSA, LEAST_FIELD, OUTPUTS.
// Host defines: PARTS, SAMPLE_STEP, SCALES, T, WAVE.

#pragma once

#include "prelude.h"

// The including file defines an element of each output.
DEVICE void produce(const f32 (&in)[INPUTS], f32 (&out)[OUTPUTS]);

struct Part {
    Rows<const T> inputs[3];
    Rows<u8> codes[3], transposed[3];  // null if not wanted
    i64 rows, width, padded_rows;
    u32 first_tile, tiles_across;
};

struct Params {
    f32 *sampled, *measured;  // an exponent for each block and scale
    f32* scales[2];
    u32 samples, tiles, count;
    Part parts[PARTS];
};

constexpr int PATCH = 8, TILE = 128, THREADS = 256;
constexpr int ROWS_AT_ONCE = INPUTS * sizeof(T) <= 2 ? 8 : INPUTS * sizeof(T) <= 6 ? 4 : 2;
// The exponent field of a value that is not finite, which no headroom brings back into range.
constexpr int SPOILED = 1000;

DEVICE constexpr int scale_of(int output) { return output == OUTPUTS - 1 ? SCALES - 1 : 0; }
DEVICE constexpr int mantissa_of(int scale) { return scale ? LAST_MANTISSA : FIRST_MANTISSA; }

// The bits of the greatest magnitude that each scale must hold. As integers, NaN is above all.
struct Peaks {
    u32 bits[SCALES] = {};

    DEVICE void add(int scale, f32 x) {
        const u32 own = __float_as_uint(x) & 0x7fffffffu;
        bits[scale] = own > bits[scale] ? own : bits[scale];
    }

    // Each format's largest value is 1.75 times a power of two, so a mantissa above that counts as the next exponent.
    DEVICE void store(f32* to) const {
        f32 fields[SCALES];
        UNROLL for (int s = 0; s < SCALES; s++) fields[s] = bits[s] >= 0x7f800000u ? SPOILED : (bits[s] + 0x1fffffu) >> 23;
        Reducer<THREADS>().reduce(fields, [](f32 a, f32 b) { return fmaxf(a, b); });
        if (threadIdx.x == 0)
            UNROLL for (int s = 0; s < SCALES; s++) to[blockIdx.x * SCALES + s] = fields[s];
    }
};

// The exponent field of each scale.
struct Scales {
    int fields[SCALES];

    DEVICE Scales() {
        UNROLL for (int s = 0; s < SCALES; s++) fields[s] = LEAST_FIELD;
    }

    // Each run of TEAM threads reads all the exponents. It says whether a scale grew.
    template <int TEAM> DEVICE bool cover(const f32* exponents, u32 count, bool with_headroom) {
        f32 greatest[SCALES] = {};
        for (u32 i = threadIdx.x % TEAM; i < count; i += TEAM)
            UNROLL for (int s = 0; s < SCALES; s++) greatest[s] = fmaxf(greatest[s], exponents[(u64)i * SCALES + s]);
        Reducer<TEAM, THREADS>().reduce(greatest, [](f32 a, f32 b) { return fmaxf(a, b); });
        bool has_grown = false;
        UNROLL for (int s = 0; s < SCALES; s++) {
            const int room = !with_headroom ? 0 : s ? LAST_HEADROOM : FIRST_HEADROOM;
            const int needed = (int)greatest[s] + room - (mantissa_of(s) == 3 ? 8 : 15);
            if (needed > fields[s]) fields[s] = needed, has_grown = true;
        }
        return has_grown;
    }

    DEVICE f32 value(int s) const { return fields[s] > 254 ? NOT_A_NUMBER : __uint_as_float(fields[s] << 23); }
    DEVICE f32 inverse(int s) const { return fields[s] > 254 ? NOT_A_NUMBER : __uint_as_float((254 - fields[s]) << 23); }
};

struct Loaded {
    Vec<T, PATCH> vectors[INPUTS];

    DEVICE void load(const Part& part, i64 row, i64 column) {
        UNROLL for (int i = 0; i < INPUTS; i++)
            vectors[i] = Vec<T, PATCH>::load_if(row < part.rows, part.inputs[i][row] + column);
    }

    DEVICE void make(f32 (&values)[OUTPUTS][PATCH], Peaks& peaks) const {
        UNROLL for (int c = 0; c < PATCH; c++) {
            f32 in[INPUTS], out[OUTPUTS];
            UNROLL for (int i = 0; i < INPUTS; i++) in[i] = vectors[i][c];
            produce(in, out);
            UNROLL for (int o = 0; o < OUTPUTS; o++) values[o][c] = out[o];
        }
        UNROLL for (int o = 0; o < OUTPUTS; o++) {
            round_to<T>(values[o]);
            UNROLL for (int c = 0; c < PATCH; c++) peaks.add(scale_of(o), values[o][c]);
        }
    }
};

// Four rows of four bytes become four columns.
DEVICE void transpose_bytes(u32 a, u32 b, u32 c, u32 d, u32 (&columns)[4]) {
    const u32 ab_low = pick_bytes(a, b, 0x5140), ab_high = pick_bytes(a, b, 0x7362);
    const u32 cd_low = pick_bytes(c, d, 0x5140), cd_high = pick_bytes(c, d, 0x7362);
    columns[0] = pick_bytes(ab_low, cd_low, 0x5410), columns[1] = pick_bytes(ab_low, cd_low, 0x7632);
    columns[2] = pick_bytes(ab_high, cd_high, 0x5410), columns[3] = pick_bytes(ab_high, cd_high, 0x7632);
}

DEVICE void store_transposed(Rows<u8> to, i64 row, i64 column, const Vec<u8, PATCH> (&patch)[PATCH]) {
    UNROLL for (int half = 0; half < 2; half++) {
        u32 upper[4], lower[4];
        transpose_bytes(patch[0].w[half], patch[1].w[half], patch[2].w[half], patch[3].w[half], upper);
        transpose_bytes(patch[4].w[half], patch[5].w[half], patch[6].w[half], patch[7].w[half], lower);
        UNROLL for (int c = 0; c < 4; c++) Vec<u8, PATCH>{{upper[c], lower[c]}}.store(to[column + 4 * half + c] + row);
    }
}

DEVICE void cast_tile(const Params& p, u32 tile, const Scales& scales, Peaks& peaks) {
    u32 index = 0;
    UNROLL for (u32 i = 1; i < PARTS; i++) index += i < p.count && tile >= p.parts[i].first_tile;
    const Part& part = p.parts[index];
    // 32 neighbouring threads are 8 patches across and 4 down, which is whole sectors in both layouts.
    const u32 own = tile - part.first_tile, down = own / part.tiles_across, t = threadIdx.x;
    const i64 column = (i64)(own - down * part.tiles_across) * TILE + (t % 8 + t / 32 % 2 * 8) * PATCH;
    const i64 top = (i64)down * TILE + (t / 8 % 4 + t / 64 * 4) * PATCH;
    if (column >= part.width || top >= part.padded_rows) return;

    Vec<u8, PATCH> patches[OUTPUTS][PATCH] = {};
    UNROLL for (int first = 0; first < PATCH; first += ROWS_AT_ONCE) {
        Loaded loaded[ROWS_AT_ONCE];
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) loaded[r].load(part, top + first + r, column);
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
            if (top + first + r >= part.rows) continue;
            f32 values[OUTPUTS][PATCH];
            loaded[r].make(values, peaks);
            UNROLL for (int o = 0; o < OUTPUTS; o++) {
                const f32 by = scales.inverse(scale_of(o));
                Vec<u8, PATCH>& codes = patches[o][first + r];
                UNROLL for (int half = 0; half < 2; half++) {
                    const f32* x = values[o] + 4 * half;
                    codes.w[half] = round_to_fp8_pair(x[0] * by, x[1] * by, mantissa_of(scale_of(o))) |
                                    round_to_fp8_pair(x[2] * by, x[3] * by, mantissa_of(scale_of(o))) << 16;
                }
                if (part.codes[o].data) codes.store(part.codes[o][top + first + r] + column);
            }
        }
    }
    UNROLL for (int o = 0; o < OUTPUTS; o++)
        if (part.transposed[o].data) store_transposed(part.transposed[o], top, column, patches[o]);
}

KERNEL(fp8_sample, THREADS, 1) {
    await_earlier_kernels();
    Peaks peaks;
    for (u32 index = 0; index < p.count; index++) {
        const Part& part = p.parts[index];
        const u64 across = part.width / PATCH, vectors = part.rows / SAMPLE_STEP * across;
        for (u64 i = blockIdx.x * THREADS + threadIdx.x; i < vectors; i += gridDim.x * THREADS) {
            Loaded loaded;
            f32 values[OUTPUTS][PATCH];
            loaded.load(part, (i / across + 1) * SAMPLE_STEP - 1, i % across * PATCH);
            loaded.make(values, peaks);
        }
    }
    peaks.store(p.sampled);
}

KERNEL(fp8_cast, THREADS, BLOCKS_IF_CHEAP(BLOCKS)) {
    await_earlier_kernels();
    Scales scales;
    Peaks peaks;
    scales.cover<WAVE>(p.sampled, p.samples, true);
    cast_tile(p, blockIdx.x, scales, peaks);
    peaks.store(p.measured);
}

KERNEL(fp8_recast, THREADS, BLOCKS_IF_CHEAP(2)) {
    await_earlier_kernels();
    Scales scales;
    Peaks unused;
    scales.cover<WAVE>(p.sampled, p.samples, true);
    const bool has_overflowed = scales.cover<THREADS>(p.measured, p.tiles, false);
    if (blockIdx.x == 0 && threadIdx.x == 0)
        UNROLL for (int s = 0; s < SCALES; s++) *p.scales[s] = scales.value(s);
    if (has_overflowed)
        for (u32 tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) cast_tile(p, tile, scales, unused);
}
