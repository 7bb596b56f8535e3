// Each thread keeps the greatest of its columns that is still left. A step takes the greatest of those, and then the
// workgroup looks again through the columns of the one thread that had it.
//
// Imports: ops/ranking
// Host: THREADS, p.k, p.rescans, indices, values, x

fn run(row: u32) {
    var own = greatest_of_thread(row);
    for (var place = 0u; place < p.k; place++) {
        let taken = greatest_of_all(own);
        let owner = ~taken.y % THREADS;
        if thread == 0u {
            set_bits_indices(row, place, ~taken.y);
            if HAS_VALUES { set_bits_values(row, place, bits_x(row, ~taken.y)); }
        }
        var left = vec2u();
        for (var turn = 0u; turn < p.rescans; turn++) {
            let column = (turn * THREADS + thread) * THREADS + owner;
            let entry = entry_at(row, min(column, x.width - 1u));
            if column < x.width && is_above(taken, entry) && is_above(entry, left) { left = entry; }
        }
        left = greatest_of_all(left);
        if thread == owner { own = left; }
    }
}
