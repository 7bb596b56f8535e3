// With the keys sorted, a thread writes the lists for one place, and finds one expert's end by bisection.
//
// Imports: prelude
// Host: THREADS, p.each, choices, ends, keys, places, tokens

fn run(workgroup: u32) {
    let i = workgroup * THREADS + thread;
    if i < keys.rows {
        let choice = bits_keys(i, 1u);
        set_bits_choices(i, 0u, choice);
        set_bits_tokens(i, 0u, choice / p.each);
        set_bits_places(choice, 0u, i);
    }
    var end = 0u;
    for (var bit = 0u; bit < 31u; bit++) {
        let further = end + (0x40000000u >> bit);
        if further <= keys.rows && bits_keys(further - 1u, 0u) <= i { end = further; }
    }
    if i < ends.rows { set_bits_ends(i, 0u, end); }
}
