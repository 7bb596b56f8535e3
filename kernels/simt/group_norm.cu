// GroupNorm, and with BACKWARD its gradients. A cluster owns one group of one sample. Each channel is cut
// into `cuts` pieces, and a team of TEAM_THREADS takes a piece at a time, so it needs one weight and can sum
// that channel's gradients. Blocks centre on their own means and then merge, which takes one exchange and
// cannot cancel. Limited by memory bandwidth. Guaranteed by choose: tensors are contiguous and aligned to a
// vector, VEC divides a channel, and with ON_CHIP tensors start at a multiple of 16 bytes.
//
// Host defines: BACKWARD, BIAS_T, BLOCKS, CLUSTER, DBIAS_T, DWEIGHT_T, ONE_PIECE_EACH, ON_CHIP, T,
// Host defines: TEAM_THREADS, THREADS, VEC, WEIGHT_T.

#include "cluster.h"
#include "span.h"

struct Params {
    const T *x, *dy;
    T* out;
    const WEIGHT_T* weight;
    const BIAS_T* bias;
    DWEIGHT_T* dweight;
    DBIAS_T* dbias;
    f32* partials;  // for each piece: Σ dy·(x − its block's mean) and Σ dy
    f32* shifts;    // for each block: its mean less the group's, and ρ
    i64 samples, groups;
    i32 channels, channel_vectors, cuts, piece_vectors, block_pieces;  // `channels` is of one group
    f32 eps;
};

// Channels that are short, or not whole vectors of 16 bytes, are counted in elements, and enter and leave the chip as a
// Span. A result takes the place of its x.
constexpr bool STAGED = ON_CHIP && VEC == 1;

template <int ELEMENTS> struct Len {
    static constexpr int N = ELEMENTS;
};

struct Piece {
    int index, first, count;  // the index is within the group, and so are the vectors first..first + count
    f32 weight, bias;
};

// A block's part of a group. A thread meets the same vectors in every pass, so those take no barrier.
class Part {
    const Params& p;
    const i64 start;
    const int first_piece, end_piece, first_vector;
    Piece own;  // with ONE_PIECE_EACH, this thread's

    DEVICE int start_of(int piece) const {
        return piece / p.cuts * p.channel_vectors + piece % p.cuts * p.piece_vectors;
    }
    // The tensors start alike, so any one's part would lie alike in a buffer.
    template <class E> DEVICE Span<E> span(E* tensor, int buffer) const {
        return {tensor + element(first_vector), (u32)vectors * VEC, chip() + buffer * (vectors * VEC / WHOLE + 2)};
    }
    DEVICE T* held(int input, int vector) const {
        return (STAGED ? span(p.x, input).copy() : (T*)(chip() + input * vectors)) + (vector - first_vector) * VEC;
    }

    DEVICE Piece piece_at(int index) const {
        if (index >= end_piece) return {};
        int channel = index / p.cuts, offset = (index - channel * p.cuts) * p.piece_vectors;
        i64 parameter = (i64)(blockIdx.x / CLUSTER % (u32)p.groups) * p.channels + channel;
        return {index, channel * p.channel_vectors + offset,
                least(p.piece_vectors, p.channel_vectors - offset), p.weight ? read(p.weight + parameter) : 1,
                !BACKWARD && p.bias ? read(p.bias + parameter) : 0};
    }

  public:
    const int vectors;

    DEVICE Part(const Params& p)
        : p(p),
          start(row_of_cluster() * p.channels * p.channel_vectors),
          first_piece(least<int>(rank_in_cluster() * p.block_pieces, p.channels * p.cuts)),
          end_piece(least(first_piece + p.block_pieces, p.channels * p.cuts)),
          first_vector(start_of(first_piece)),
          vectors(start_of(end_piece) - first_vector) {}

    DEVICE i64 element(int vector) const { return (start + vector) * VEC; }
    template <int N> DEVICE Vec<T, N> x(int vector, Len<N>) const {
        return Vec<T, N>::load(ON_CHIP ? held(0, vector) : p.x + element(vector));
    }
    template <int N> DEVICE Vec<T, N> dy(int vector, Len<N>) const {
        return Vec<T, N>::load_if(BACKWARD, ON_CHIP ? held(1, vector) : p.dy + element(vector));
    }

    // Calls `visit(vector, len)` for this thread's share of a piece. With STAGED, most calls get 16 bytes.
    template <class Visit> DEVICE void each_vector(Piece piece, Visit visit) const {
        constexpr int RUN = STAGED ? WHOLE : 1;
        const int member = threadIdx.x % TEAM_THREADS;
        const int head = least<int>(piece.count, -(u32)(start + piece.first) % RUN);
        const int body = (u32)(piece.count - head) / RUN * RUN, first = piece.first + head;
        // Neighbouring teams start in different banks.
        const int turn = STAGED && body >= 8 * RUN ? piece.index * TEAM_THREADS % 8 * RUN : 0;
        UNROLL_BY(4) for (int v = member * RUN; v < body; v += TEAM_THREADS * RUN)
            visit(first + v + (v + turn < body ? turn : turn - body), Len<VEC * RUN>());
        if constexpr (STAGED)
            for (int edge = member; edge < piece.count - body; edge += TEAM_THREADS)
                visit(piece.first + edge + (edge < head ? 0 : body), Len<1>());
    }

    // Every thread makes the same number of calls, so that `visit` may reduce over its team. Spare pieces are
    // empty.
    template <class Visit> DEVICE void each_piece(Visit visit) const {
        if (ONE_PIECE_EACH) return visit(own);
        for (int base = first_piece; base < end_piece; base += THREADS / TEAM_THREADS)
            visit(piece_at(base + threadIdx.x / TEAM_THREADS));
    }

    DEVICE void load() {
        if (ONE_PIECE_EACH) own = piece_at(first_piece + threadIdx.x / TEAM_THREADS);
        if constexpr (STAGED) {
            Span<const T> x = span(p.x, 0), dy = span(p.dy, 1);
            x.start_load();
            if (BACKWARD) dy.start_load();
            x.finish_load();
            if (BACKWARD) dy.finish_load();
            finish_copies();
            __syncthreads();
        } else if constexpr (ON_CHIP) {
            each_piece([&](Piece piece) {
                each_vector(piece, [&](int v, auto) {
                    start_copy((Words4*)held(0, v), p.x + element(v));
                    if (BACKWARD) start_copy((Words4*)held(1, v), p.dy + element(v));
                });
            });
            finish_copies();
        }
    }

    template <int N> DEVICE void put(int vector, const f32 (&result)[N]) const {
        write(STAGED ? held(0, vector) : p.out + element(vector), result);
    }

    DEVICE void finish_puts() const {
        if (!STAGED) return;
        __syncthreads();
        span(p.out, 0).store();
    }

    DEVICE f32 mean(Reducer<THREADS>& reducer) const {
        f32 sum = 0;
        each_piece([&](Piece piece) {
            f32 halves[2] = {};
            each_vector(piece, [&](int v, auto len) {
                const auto data = x(v, len);
                UNROLL for (int i = 0; i < len.N; i++) halves[i % 2] += data[i];
            });
            sum += halves[0] + halves[1];
        });
        return reducer.sum(sum) / fmaxf((f32)vectors * VEC, 1);
    }
};

DEVICE bool sums_channels(const Params& p) { return BACKWARD && (p.dweight || p.dbias); }

// The sums of c², a·c and a, for c = x − mean and a = dy · weight.
enum { SQUARES, A_TIMES_C, A_ALONE };
struct Moments {
    f32 count, mean, sums[BACKWARD ? 3 : 1];
};

DEVICE Moments moments_of(const Params& p, const Part& part) {
    Reducer<THREADS> reducer;
    Moments own = {(f32)part.vectors * VEC, part.mean(reducer), {}};
    part.each_piece([&](Piece piece) {
        f32 squares = 0, gradients[2] = {};
        part.each_vector(piece, [&](int v, auto len) {
            const auto x = part.x(v, len), dy = part.dy(v, len);
            UNROLL for (int i = 0; i < len.N; i++) {
                f32 c = x[i] - own.mean;
                squares += c * c;
                gradients[0] += dy[i] * c;
                gradients[1] += dy[i];
            }
        });
        own.sums[SQUARES] += squares;
#if BACKWARD
        own.sums[A_TIMES_C] += piece.weight * gradients[0];
        own.sums[A_ALONE] += piece.weight * gradients[1];
        Reducer<TEAM_THREADS, THREADS>().sum(gradients);
        if (sums_channels(p) && piece.count > 0 && threadIdx.x % TEAM_THREADS == 0)
            write(p.partials + 2 * (row_of_cluster() * p.channels * p.cuts + piece.index), gradients);
#endif
    });
    reducer.sum(own.sums);
    return own;
}

DEVICE Moments merge(const Moments* blocks) {
    if (CLUSTER == 1) return blocks[0];
    Moments all = {};
    UNROLL for (int rank = 0; rank < CLUSTER; rank++) {
        all.count += blocks[rank].count;
        all.mean += blocks[rank].count * (blocks[rank].mean - blocks[0].mean);
    }
    all.mean = blocks[0].mean + all.mean / all.count;
    UNROLL for (int rank = 0; rank < CLUSTER; rank++) {
        f32 shift = blocks[rank].count > 0 ? blocks[rank].mean - all.mean : 0;
        all.sums[SQUARES] += blocks[rank].sums[SQUARES] + blocks[rank].count * shift * shift;
#if BACKWARD
        all.sums[A_TIMES_C] += blocks[rank].sums[A_TIMES_C] + shift * blocks[rank].sums[A_ALONE];
        all.sums[A_ALONE] += blocks[rank].sums[A_ALONE];
#endif
    }
    return all;
}

KERNEL(group_norm, THREADS, BLOCKS) {
    Part part(p);
    await_earlier_kernels();
    begin_cluster();
    part.load();
    const Moments own = moments_of(p, part), all = merge(exchange(own));
    const f32 rho = rsqrtf(all.sums[SQUARES] / all.count + p.eps);
#if BACKWARD
    if (sums_channels(p) && threadIdx.x == 0) write(p.shifts + 2ll * blockIdx.x, {own.mean - all.mean, rho});
    const f32 along = -all.sums[A_TIMES_C] * rho / all.count * rho * rho,
              level = -all.sums[A_ALONE] / all.count * rho;
#endif
    part.each_piece([&](Piece piece) {
        const f32 gain = rho * piece.weight;
        part.each_vector(piece, [&](int v, auto len) {
            const auto x = part.x(v, len);
            f32 out[len.N];
#if BACKWARD
            const auto dy = part.dy(v, len);
            UNROLL for (int i = 0; i < len.N; i++) out[i] = (x[i] - all.mean) * along + (dy[i] * gain + level);
#else
            UNROLL for (int i = 0; i < len.N; i++) out[i] = (x[i] - all.mean) * gain + piece.bias;
#endif
            part.put(v, out);
        });
    });
    part.finish_puts();
}

// One block adds up a channel's pieces over all samples.
KERNEL(sum_channels, 128, 1) {
    const int group = blockIdx.x / p.channels, first_piece = blockIdx.x % p.channels * p.cuts;
    await_earlier_kernels();
    LongSum dweight, dbias;
    UNROLL_BY(2) for (i64 term = threadIdx.x; term < p.samples * p.cuts; term += 128) {
        const i64 row = term / p.cuts * p.groups + group;
        const int piece = first_piece + term % p.cuts;
        auto sums = Vec<f32, 2>::load(p.partials + 2 * (row * p.channels * p.cuts + piece));
        auto block = Vec<f32, 2>::load(p.shifts + 2 * (row * CLUSTER + piece / p.block_pieces));
        dweight.add((sums[0] + block[0] * sums[1]) * block[1]);
        dbias.add(sums[1]);
    }
    f32 sums[2] = {dweight.total, dbias.total};
    Reducer<128>().sum(sums);
    if (threadIdx.x == 0 && p.dweight) write(p.dweight + blockIdx.x, sums[0]);
    if (threadIdx.x == 0 && p.dbias) write(p.dbias + blockIdx.x, sums[1]);
}
