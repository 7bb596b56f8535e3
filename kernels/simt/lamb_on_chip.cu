// LAMB in one pass. The blocks take the chunks in turn, and each keeps the u of its last few in SLOTS of shared
// memory until every chunk of their tensor has posted its sums. So only the parameters are read twice, often from L2:
// 28 to 32 bytes a parameter. A tensor too large for the slots gets a second pass at the end. The sums are added in
// the order of lamb.cu. Limited by memory bandwidth.
//
// All blocks run at once, by a cooperative launch. They cannot deadlock: a block waits only for tensors that end
// before its next chunk, so the one whose next chunk is lowest never waits.
//
// Host defines: BLOCKS, CHUNK, SLOTS.

#include "lamb.h"

// No arithmetic gives these bits.
constexpr u64 NOT_POSTED = ~0ull;

DEVICE volatile u64& post_of(const Params& p, u32 chunk) { return ((volatile u64*)p.partials)[chunk]; }
DEVICE u32 end_of(const Entry& tensor) { return tensor.first_chunk + chunks_of(tensor); }
DEVICE u32 all_chunks(const Params& p) { return end_of(p.table[p.tensors - 1]); }

KERNEL(lamb_clear, THREADS, 1) {
    await_earlier_kernels();
    if (is_skipped(p)) return;
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index < all_chunks(p)) post_of(p, index) = NOT_POSTED;
    // That of an empty tensor stays so.
    if (index < p.tensors) p.ratios[index] = 1;
}

struct Block {
    const Params& p;
    Reducer<THREADS> reducer;
    // The tensor whose ratio was needed last, and its step size.
    int sized = -1;
    f32 size;

    static DEVICE bool is_held(const Entry& tensor) { return chunks_of(tensor) <= SLOTS * gridDim.x; }

    // Only the thread that writes a piece reads it.
    template <class P> static DEVICE f32* held(Tensor tensor, P piece) {
        extern __shared__ Words4 dynamic_shared[];
        return (f32*)dynamic_shared + tensor.chunk / gridDim.x % SLOTS * CHUNK + (u32)piece.index % CHUNK;
    }

    DEVICE void begin(Tensor tensor) {
        f32 squares[2];
        advance_moments(p, tensor.step(p), tensor, reducer, squares,
                        [&](auto piece, const f32(&u)[VEC]) { write(held(tensor, piece), u); });
        if (threadIdx.x > 0) return;
        post_of(p, tensor.chunk) = (u64)__float_as_uint(squares[1]) << 32 | __float_as_uint(squares[0]);
    }

    // Waits for the whole tensor's sums.
    DEVICE void find_size(Tensor tensor) {
        if (sized == tensor.position) return;
        constexpr int AT_ONCE = 4;
        const u32 end = end_of(tensor.entry);
        LongSum params, updates;
        for (u32 first = tensor.entry.first_chunk + threadIdx.x; first < end; first += AT_ONCE * THREADS) {
            u64 posts[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                posts[i] = first + i * THREADS < end ? post_of(p, first + i * THREADS) : 0;
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                if (first + i * THREADS >= end) break;
                while (posts[i] == NOT_POSTED) posts[i] = post_of(p, first + i * THREADS);
                params.add(__uint_as_float(posts[i]));
                updates.add(__uint_as_float(posts[i] >> 32));
            }
        }
        f32 squares[2] = {params.total, updates.total};
        reducer.sum(squares);
        const f32 ratio = trust_ratio(p, squares);
        if (threadIdx.x == 0 && tensor.entry.first_chunk % gridDim.x == blockIdx.x) p.ratios[tensor.position] = ratio;
        sized = tensor.position, size = tensor.step(p).lr * ratio;
    }

    DEVICE void finish(Tensor tensor) {
        find_size(tensor);
        auto load = [&](auto piece) { return piece.load(tensor.entry.param); };
        each_piece<CHUNK / THREADS / VEC>(tensor.entry, tensor.chunk, load, [&](auto piece, auto old) {
            const auto u = Vec<f32, VEC>::load(held(tensor, piece));
            f32 param[VEC];
            UNROLL for (int i = 0; i < VEC; i++) param[i] = old[i] - size * u[i];
            store_state(p, tensor.step(p), tensor, piece, PARAM, param);
        });
    }
};

KERNEL(lamb_on_chip, THREADS, BLOCKS) {
    await_earlier_kernels();
    if (is_skipped(p)) return;
    Block block{p};
    const u32 chunks = all_chunks(p), stride = gridDim.x;
    // The block's first and last chunk of a tensor that is not held.
    u32 first_left = chunks, last_left = 0;
    for (u32 next = blockIdx.x, oldest = next; oldest < chunks;) {
        const Tensor tensor = Tensor::of(p, oldest);
        const bool must_finish = next >= chunks || next == oldest + SLOTS * stride;
        // Sums that were due half a turn before its last chunk have come, and the sooner the parameters are read
        // again, the likelier they are in L2.
        const bool may_finish = oldest < next && end_of(tensor.entry) + stride + stride / 2 <= next;
        if (must_finish || may_finish) {
            if (block.is_held(tensor.entry)) block.finish(tensor);
            else first_left = least(first_left, oldest), last_left = oldest;
            oldest += stride;
        } else {
            block.begin(Tensor::of(p, next));
            next += stride;
        }
    }
    for (u32 chunk = first_left; chunk <= last_left; chunk += stride) {
        const Tensor tensor = Tensor::of(p, chunk);
        if (block.is_held(tensor.entry)) continue;
        block.find_size(tensor);
        update_from_moments(p, tensor.step(p), tensor, block.size);
    }
}
