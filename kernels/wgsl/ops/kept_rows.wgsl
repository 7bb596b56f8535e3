// One workgroup lists the kept rows: each thread counts a run of labels, learns how many come before its run, and
// writes its own.
//
// Long lists come in windows, each dispatched twice. The first time it only fills its row of `totals`.
//
// Imports: fault
// Host: THREADS, TOO_MANY_KEPT
// Host: p.first, p.ignore_index, p.len, p.only_counts, p.window
// Host: kept_labels, labels, places, rows, totals

// How many of some rows are kept, and the first that is.
alias Kept = vec2u;
const NONE_KEPT = Kept(0u, NO_ROW);

var<workgroup> of_threads: array<Kept, THREADS>;

fn joined(a: Kept, b: Kept) -> Kept { return Kept(a.x + b.x, min(a.y, b.y)); }

fn before_window(window: u32) -> Kept {
    if window == 0u { return NONE_KEPT; }
    return Kept(bits_totals(window - 1u, 0u), bits_totals(window - 1u, 1u));
}

fn keep(place: u32, row: u32, label: vec2u) {
    set_bits_rows(place, 0u, row);
    set_bits_kept_labels(place, 0u, label.x);
    set_bits_kept_labels(place, 1u, label.y);
}

fn run(workgroup: u32) {
    let capacity = rows.rows;
    let each = div_ceil(min(p.len, labels.rows), THREADS);
    let first = p.first + thread * each;
    let end = min(first + each, min(p.first + p.len, labels.rows));
    var own = NONE_KEPT;
    // Iterations: div_ceil(p.len, THREADS)
    for (var row = first; row < end; row++) {
        own = joined(own, select(NONE_KEPT, Kept(1u, row), any(index_labels(row) != p.ignore_index)));
    }
    of_threads[thread] = own;
    workgroupBarrier();
    var kept = before_window(p.window);
    var place = kept.x;
    for (var other = 0u; other < THREADS; other++) {
        kept = joined(kept, of_threads[other]);
        place += select(0u, of_threads[other].x, other < thread);
    }
    if p.only_counts != 0u {
        if thread < 2u { set_bits_totals(p.window, thread, kept[thread]); }
        return;
    }
    if HAS_TOTALS { kept = before_window(totals.rows); }

    let overflows = kept.x > capacity;
    if overflows && thread == 0u { report(TOO_MANY_KEPT, 0u, vec2(kept.x, 0u), capacity); }
    let invalid = vec2(~u32(all(p.ignore_index == vec2(~0u))), ~0u);
    // Iterations: div_ceil(p.len, THREADS)
    for (var row = first; row < end; row++) {
        let label = index_labels(row);
        let fits = any(label != p.ignore_index) && place < capacity;
        set_bits_places(row, 0u, select(capacity, place, fits));
        if !fits { continue; }
        keep(place, row, select(label, invalid, overflows));
        place++;
    }
    // Iterations: div_ceil(p.len, THREADS)
    for (var spare = max(kept.x, p.first) + thread; spare < min(capacity, p.first + p.len); spare += THREADS) {
        keep(spare, select(kept.y, 0u, kept.x == 0u), p.ignore_index);
    }
}
