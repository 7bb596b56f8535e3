// Packs and unpacks. A block takes a tile, and a thread one run of one lane.
//
// Host defines: BLOCK_SCALES.

#include "fault.h"
#include "fp6.h"

struct Params {
    Rows<u8> codes;
    Rows<u8> block_scales;  // Null if there are none, or if an unpacking does not want them.
    u32* packed;
    Fault* fault;
    i64 n, k;
};

constexpr int THREADS = LANES * RUNS;
constexpr FaultKind BAD_BLOCK_SCALE = FaultKind(7);

DEVICE u32* word_of_run(const Params& p, i64 tile, int i) {
    int lane = threadIdx.x % LANES, word = threadIdx.x / LANES * 3 + i;
    return p.packed + tile * TILE_WORDS + (word / 4 * LANES + lane) * 4 + word % 4;
}

DEVICE void load_run(const Params& p, i64 tile, u32 (&quads)[4]) {
    u32 words[3];
    UNROLL for (int i = 0; i < 3; i++) words[i] = *word_of_run(p, tile, i);
    split_run(words, quads);
}

DEVICE i64 tiles_across(const Params& p) { return (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS; }

// Calls visit(quad, shift, row, column) for each code of the run that lies inside the weight.
template <class Visit> DEVICE void each_code(const Params& p, Visit visit) {
    i64 across = tiles_across(p);
    i64 top = blockIdx.x / across * TILE_ROWS + threadIdx.x % LANES / 4;
    i64 left = blockIdx.x % across * TILE_COLUMNS + threadIdx.x / LANES * 32;
    UNROLL for (int quad = 0; quad < 4; quad++)
        UNROLL for (int byte = 0; byte < 4; byte++) {
            i64 row = top + (byte % 2 ? 0 : 8), column = left + quad_column(threadIdx.x % 4, quad) + byte / 2;
            if (row < p.n && column < p.k) visit(quad, 8 * byte, row, column);
        }
}

// The first threads each take the scales of one row as well.
DEVICE u32& own_scales(const Params& p) {
    return p.packed[(i64)blockIdx.x * TILE_WORDS + scale_word(threadIdx.x)];
}

// Calls visit(shift, row, block) for each of those that lies inside the weight.
template <class Visit> DEVICE void each_scale(const Params& p, Visit visit) {
    i64 across = tiles_across(p), row = blockIdx.x / across * TILE_ROWS + threadIdx.x;
    UNROLL for (int run = 0; run < RUNS; run++) {
        i64 block = blockIdx.x % across * RUNS + run;
        if (row < p.n && block * 32 < p.k) visit(8 * run, row, block);
    }
}

KERNEL(pack, THREADS, 1) {
    await_earlier_kernels();
    u32 quads[4] = {}, words[3], bad_code = 0;
    i64 bad_row = 0;
    each_code(p, [&](int quad, int shift, i64 row, i64 column) {
        u32 code = p.codes[row][column];
        if (code > 63) bad_code = code, bad_row = row;
        quads[quad] |= ((code & 32) << 2 | (code & 31)) << shift;
    });
    if (bad_code) report(p.fault, BAD_CODE, bad_row, bad_code);
    join_run(quads, words);
    UNROLL for (int i = 0; i < 3; i++) *word_of_run(p, blockIdx.x, i) = words[i];

    if (!BLOCK_SCALES || threadIdx.x >= TILE_ROWS) return;
    u32 scales = 0;
    i64 nan_row = -1;
    each_scale(p, [&](int shift, i64 row, i64 block) {
        u32 scale = p.block_scales[row][block];
        if (scale == 255) nan_row = row;
        scales |= least(scale, 254u) << shift;
    });
    if (nan_row >= 0) report(p.fault, BAD_BLOCK_SCALE, nan_row);
    own_scales(p) = scales;
}

#if BLOCK_SCALES

struct ScaleRange {
    u32 low, high;

    static DEVICE ScaleRange empty() { return {255, 0}; }
    DEVICE void include(ScaleRange other) {
        low = least(low, other.low), high = high > other.high ? high : other.high;
    }
};

// Follows `pack`, and writes the words after the tiles. Here a block takes a whole row of tiles.
KERNEL(find_ranges, THREADS, 1) {
    await_earlier_kernels();
    const i64 across = tiles_across(p), first = blockIdx.x * across;
    const int g = threadIdx.x % LANES / 4, run = threadIdx.x / LANES;
    ScaleRange ranges[2] = {ScaleRange::empty(), ScaleRange::empty()};
    for (i64 tile = first; tile < first + across; tile++) {
        u32 quads[4];
        load_run(p, tile, quads);
        const u32 any = quads[0] | quads[1] | quads[2] | quads[3];
        UNROLL for (int half = 0; half < 2; half++) {
            const u32 scale = p.packed[tile * TILE_WORDS + scale_word(g + 8 * half)] >> 8 * run & 255;
            if (any & (half ? 0x001f001fu : 0x1f001f00u)) ranges[half].include({scale, scale});
        }
    }

    __shared__ ScaleRange shares[4 * RUNS][TILE_ROWS];
    UNROLL for (int half = 0; half < 2; half++)
        shares[run * 4 + threadIdx.x % 4][g + 8 * half] = ranges[half];
    __syncthreads();
    if (threadIdx.x >= TILE_ROWS) return;
    ScaleRange range = ScaleRange::empty();
    UNROLL for (int other = 0; other < 4 * RUNS; other++) range.include(shares[other][threadIdx.x]);
    u32* row_words = p.packed + gridDim.x * across * TILE_WORDS;
    row_words[(i64)blockIdx.x * TILE_ROWS + threadIdx.x] = range.high | least(range.low, range.high) << 8;
}

#endif

KERNEL(unpack, THREADS, 1) {
    await_earlier_kernels();
    u32 quads[4];
    load_run(p, blockIdx.x, quads);
    each_code(p, [&](int quad, int shift, i64 row, i64 column) {
        p.codes[row][column] = (quads[quad] >> shift >> 2 & 32) | (quads[quad] >> shift & 31);
    });
    if (BLOCK_SCALES && p.block_scales.data && threadIdx.x < TILE_ROWS)
        each_scale(p, [&](int shift, i64 row, i64 block) {
            p.block_scales[row][block] = own_scales(p) >> shift;
        });
}
