// One workgroup lists the kept rows: each thread counts a run of labels, learns how many come before its run, and
// writes its own.

var<workgroup> counts: array<u32, THREADS>;
var<workgroup> first_kept: u32;

fn keep(place: u32, row: u32, label: vec2u) {
    set_bits_rows(place, 0u, row);
    set_bits_kept_labels(place, 0u, label.x);
    set_bits_kept_labels(place, 1u, label.y);
}

fn run(workgroup: u32) {
    let capacity = rows.rows;
    let each = div_ceil(labels.rows, THREADS);
    let end = min((thread + 1u) * each, labels.rows);
    var own = 0u;
    for (var row = thread * each; row < end; row++) { own += u32(any(index_labels(row) != p.ignore_index)); }
    counts[thread] = own;
    if thread == 0u { first_kept = 0u; }
    workgroupBarrier();
    var place = 0u;
    var kept = 0u;
    for (var other = 0u; other < THREADS; other++) {
        kept += counts[other];
        place += select(0u, counts[other], other < thread);
    }

    let overflows = kept > capacity;
    if overflows && thread == 0u { report(TOO_MANY_KEPT, 0u, vec2(kept, 0u), capacity); }
    let invalid = vec2(~u32(all(p.ignore_index == vec2(~0u))), ~0u);
    for (var row = thread * each; row < end; row++) {
        let label = index_labels(row);
        let fits = any(label != p.ignore_index) && place < capacity;
        set_bits_places(row, 0u, select(capacity, place, fits));
        if !fits { continue; }
        if place == 0u { first_kept = row; }
        keep(place, row, select(label, invalid, overflows));
        place++;
    }
    workgroupBarrier();
    for (var spare = kept + thread; spare < capacity; spare += THREADS) { keep(spare, first_kept, p.ignore_index); }
}
