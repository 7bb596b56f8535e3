// Writes some bytes of a word for the host, whose own transfers are of whole words.
//
// Host: p.bits, p.mask, p.word

@group(0) @binding(0) var<storage, read_write> words: array<u32>;

@compute @workgroup_size(1)
fn main() { words[p.word] = (words[p.word] & ~p.mask) | p.bits; }
