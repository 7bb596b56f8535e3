// The FP6 product for many tokens: the dense kernel's tile, with weights decoded in registers on their way to
// shared memory, once for every TILE tokens. Limited by the matrix cores.

// Feeds the rows of the weight from `top` on. A step is two runs of a packed tile, and a thread takes one
// lane's.
class WeightPanel {
    const int lane = threadIdx.x % LANES, tile = threadIdx.x / LANES;
    const u32* source;
    u32 words[6];

  public:
    // Tiles past the end repeat the last one.
    DEVICE WeightPanel(const Params& p, i64 top) {
        const i64 row_tile = least(top / TILE_ROWS + tile, (p.n - 1) / TILE_ROWS);
        source = p.weight + row_tile * ((p.k + TILE_COLUMNS - 1) / TILE_COLUMNS) * TILE_WORDS + lane * 4;
    }

    // The packed form is padded with zeros.
    DEVICE bool needs_guards() const {
        return false;
    }
    DEVICE void fetch_guarded(i64 k, i64) { fetch(k); }

    DEVICE void fetch(i64 k) {
        const u64 step = (u64)k / STEP;
        const u32* packed = source + step / 2 * TILE_WORDS;
        UNROLL for (int i = 0; i < 6; i += 2) {
            const u32 word = step % 2 * 6 + i;
            const auto two = Vec<u32, 2>::load(packed + word / 4 * LANES * 4 + word % 4);
            words[i] = two.w[0], words[i + 1] = two.w[1];
        }
    }

    DEVICE void stage(Stage& to) const {
        const int row = tile * TILE_ROWS + lane / 4, column = lane % 4 * 8;
        UNROLL for (int run = 0; run < 2; run++) {
            u32 quads[4];
            split_run(words + 3 * run, quads);
            UNROLL for (int half = 0; half < 2; half++)
                decode_run(quads, half).store(to.at(row + 8 * half, run * 32 + column));
        }
    }
};

KERNEL(fp6_gemm, THREADS, RESIDENT_BLOCKS) {
    TileProduct tile(blockIdx.x, p.m, p.n);
    tile.add(Panel<true>(p.x.data, p.x.stride, tile.top, p.m), WeightPanel(p, tile.left), 0, p.k);

    UNROLL for (int j = 0; j < tile.ACROSS; j++) {
        const i64 channel = tile.column(j), channels = p.n - channel;
        const auto scales = load_up_to<SUMS>(p.scales + channel, channels);
        const auto bias = p.bias ? load_up_to<SUMS>(p.bias + channel, channels) : Vec<BIAS_T, SUMS>{};
        UNROLL for (int i = 0; i < tile.DOWN; i++) {
            f32 results[SUMS];
            UNROLL for (int e = 0; e < SUMS; e++) results[e] = tile.sums[i][j][e] * scales[e] + bias[e];
            if (tile.row(i) < p.m) write_up_to(p.y[tile.row(i)] + channel, results, channels);
        }
    }
}
