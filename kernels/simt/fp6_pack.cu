// Packs and unpacks. A block takes a tile, and a thread one run of one lane.

struct Params {
    Rows<u8> codes;
    u32* packed;
    Fault* fault;
    i64 n, k;
};

constexpr int THREADS = LANES * RUNS;

DEVICE u32* word_of_run(const Params& p, int i) {
    int lane = threadIdx.x % LANES, word = threadIdx.x / LANES * 3 + i;
    return p.packed + (i64)blockIdx.x * TILE_WORDS + (word / 4 * LANES + lane) * 4 + word % 4;
}

// Calls visit(quad, shift, row, column) for each code of the run that lies inside the weight.
template <class Visit> DEVICE void each_code(const Params& p, Visit visit) {
    i64 across = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS;
    i64 top = blockIdx.x / across * TILE_ROWS + threadIdx.x % LANES / 4;
    i64 left = blockIdx.x % across * TILE_COLUMNS + threadIdx.x / LANES * 32 + threadIdx.x % 4 * 8;
    UNROLL for (int quad = 0; quad < 4; quad++)
        UNROLL for (int byte = 0; byte < 4; byte++) {
            i64 row = top + (byte % 2 ? 0 : 8), column = left + 2 * quad + byte / 2;
            if (row < p.n && column < p.k) visit(quad, 8 * byte, row, column);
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
    UNROLL for (int i = 0; i < 3; i++) *word_of_run(p, i) = words[i];
}

KERNEL(unpack, THREADS, 1) {
    await_earlier_kernels();
    u32 words[3], quads[4];
    UNROLL for (int i = 0; i < 3; i++) words[i] = *word_of_run(p, i);
    split_run(words, quads);
    each_code(p, [&](int quad, int shift, i64 row, i64 column) {
        p.codes[row][column] = (quads[quad] >> shift >> 2 & 32) | (quads[quad] >> shift & 31);
    });
}
