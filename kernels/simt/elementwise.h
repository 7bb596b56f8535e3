// Deals the elements of a matrix out to threads, one vector of VEC each. With ONE_ROW, choose has found every
// operand contiguous and joined its rows, which saves a division.
// Guaranteed by choose: every row starts aligned to a vector.

struct Grid {
    i64 rows, width;
};

struct Place {
    i64 row, column, count;  // `count` is below VEC at the end of a row, and 0 past the last row

    // For a kernel whose threads take `turns` vectors each, this is vector number `turn`.
    static DEVICE Place of_thread(Grid grid, int turn = 0, int turns = 1) {
        u64 vector = ((u64)blockIdx.x * turns + turn) * THREADS + threadIdx.x,
            per_row = (grid.width + VEC - 1) / VEC;
        i64 row = ONE_ROW ? 0 : vector / per_row, column = (vector - row * per_row) * VEC;
        return {row, column,
                row < grid.rows && column < grid.width ? least<i64>(grid.width - column, VEC) : 0};
    }

    template <class E> DEVICE Vec<E, VEC> load(Rows<const E> from) const {
        return count == VEC ? Vec<E, VEC>::load(from[row] + column)
                            : Vec<E, VEC>::gather(from[row] + column, count);
    }

    template <class E> DEVICE void store(Rows<E> to, const Vec<E, VEC>& vector) const {
        if (count == VEC) vector.store(to[row] + column);
        else vector.scatter(to[row] + column, count);
    }

    template <class E> DEVICE void store(Rows<E> to, const f32 (&values)[VEC]) const {
        store(to, Vec<E, VEC>::round(values));
    }
};
