// Joins the splits of a pass of attention. A thread takes a quad of a row.
//
// Imports: ops/attention_result
// Host: QUADS, THREADS, p.rows, p.splits, partials

fn run(workgroup: u32) {
    let item = workgroup * THREADS + thread;
    let count = select(p.group * p.queries, p.keys, OWNS_KEYS);
    let number = item / QUADS;
    if number >= p.rows { return; }
    let unit = number / count;
    let row = number % count;
    var sums = sums_of_sink(unit, row);
    for (var split = 0u; split < p.splits; split++) {
        let part = load_partials(number * p.splits + split, item % QUADS * 4u);
        let softmax = load_partials(number * p.splits + split, 4u * QUADS);
        sums = joined(sums, Sums(part, softmax.x, softmax.y));
    }
    write_quad(unit, row, item % QUADS, sums);
}
