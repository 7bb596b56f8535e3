// Deals the elements of a matrix out to threads, TURNS vectors of VEC each. With ONE_ROW, choose has found
// every operand contiguous and joined its rows, which saves a division. With NARROW, vectors are under 16
// bytes, so a thread takes several to keep as much in flight, and all from one row, to divide only once.
// Guaranteed by choose: every row starts aligned to a vector.

struct Grid {
    i64 rows, width;
};

struct Place {
    i64 row, column, count;  // `count` is below VEC at the end of a row, and 0 past the last row

    static DEVICE Place of_thread(Grid grid, int turn) {
        if (NARROW) {
            u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x,
                per_row = (grid.width + TURNS * VEC - 1) / (TURNS * VEC);
            i64 row = ONE_ROW ? thread >= per_row : thread / per_row;
            return at(grid, row, (thread - row * per_row + turn * per_row) * VEC);
        }
        u64 vector = ((u64)blockIdx.x * TURNS + turn) * THREADS + threadIdx.x,
            per_row = (grid.width + VEC - 1) / VEC;
        i64 row = ONE_ROW ? 0 : vector / per_row;
        return at(grid, row, (vector - row * per_row) * VEC);
    }

    static DEVICE Place at(Grid grid, i64 row, i64 column) {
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
