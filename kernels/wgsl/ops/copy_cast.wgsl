// A cast, or with no source a fill.
//
// Imports: ops/copy
// Host: p.value, dst, src

// A signalling NaN is made quiet, or rounding could take it for an infinity.
fn converted(words: vec4u) -> vec4u {
    if !HAS_SRC { return pack_as_dst(vec4(p.value)); }
    let x = unpack_as_src(words);
    return pack_as_dst(select(x, vec4(from_bits(NAN_BITS)), are_nans(x)));
}
