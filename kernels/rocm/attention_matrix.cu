// Attention on matrix cores. Operands are staged element by element, so that and not the cores limits it.
//
// Host defines: ROWS, T, WAVE.

#include "../simt/attention_tiles.h"
#include "matrix_core.h"

// A block's ROWS by 64 sums, as squares of 16 by 16 that are dealt out to the waves.
class MatrixSums {
  public:
    static constexpr int BLOCK = 256;

    template <class Left, class Right>
    DEVICE void add(int k, Left a_at, bool a_k_is_dense, Right b_at, bool b_k_is_dense) {
        const auto a = stage_of(0), b = stage_of(1);
        UNROLL_BY(1) for (int first_k = 0; first_k < k; first_k += DEPTH) {
            stage<ROWS>(a, a_at, a_k_is_dense, first_k, k);
            stage<64>(b, b_at, b_k_is_dense, first_k, k);
            __syncthreads();
            UNROLL for (int column = 0; column < DEPTH; column += GROUPS * 8) {
                const auto operand = [column](const T* line) {
                    return Operand::of([&](int group) { return Share::load(line + column + group * 8); });
                };
                const Operand columns = operand(b[left() + left_row()]);
                UNROLL for (int i = 0; i < OWN; i++)
                    multiply_add(sums[i], columns, operand(a[top(i) % ROWS + right_row()]));
            }
            __syncthreads();
        }
    }

    template <class Visit> DEVICE void for_each(Visit visit) {
        UNROLL for (int i = 0; i < OWN; i++)
            UNROLL for (int j = 0; j < SUMS; j++) {
                f32 sum = sums[i][j];
                if (top(i) < ROWS) visit(sum, top(i) + right_row(), left() + first_sum_row() + j);
                sums[i][j] = sum;
            }
    }

  private:
    static constexpr int DEPTH = 32, WAVES_DOWN = BLOCK / WAVE / 4, OWN = (ROWS / 16 + WAVES_DOWN - 1) / WAVES_DOWN;
    Sums sums[OWN] = {};

    static DEVICE int top(int i) { return (i * WAVES_DOWN + wave_in_block() / 4) * 16; }
    static DEVICE int left() { return wave_in_block() % 4 * 16; }

    // The padding moves each line to other banks.
    static DEVICE auto stage_of(int operand) -> T (*)[DEPTH + 8] {
        __shared__ __attribute__((aligned(16))) T stages[2][64][DEPTH + 8];
        return stages[operand];
    }

    template <int LINES, class Element>
    static DEVICE void stage(T (*to)[DEPTH + 8], Element element, bool k_is_dense, int first_k, int k) {
        UNROLL for (int pass = 0; pass < LINES * DEPTH / BLOCK; pass++) {
            const int i = pass * BLOCK + threadIdx.x;
            const int line = k_is_dense ? i / DEPTH : i % LINES, step = k_is_dense ? i % DEPTH : i / LINES;
            const f32 value = element(line, least(first_k + step, k - 1));
            write(&to[line][step], first_k + step < k ? value : 0);
        }
    }
};

KERNEL(attention, MatrixSums::BLOCK, 1) { attend<MatrixSums>(p); }
