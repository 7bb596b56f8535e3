// Single elements of a written tensor whose elements share a word, perhaps with another thread's or tensor's.

@group(0) @binding(BINDING) var<storage, read_write> NAME_words: array<atomic<u32>>;
const NAME_ONES = (1u << (SIZEu * 8u)) - 1u;

fn bits_NAME(row: u32, column: u32) -> u32 {
    let byte = (NAME.start + row * NAME.stride + column) * SIZEu;
    return (atomicLoad(&NAME_words[byte / 4u]) >> (byte % 4u * 8u)) & NAME_ONES;
}

fn set_bits_NAME(row: u32, column: u32, bits: u32) {
    let byte = (NAME.start + row * NAME.stride + column) * SIZEu;
    atomicAnd(&NAME_words[byte / 4u], ~(NAME_ONES << (byte % 4u * 8u)));
    atomicOr(&NAME_words[byte / 4u], (bits & NAME_ONES) << (byte % 4u * 8u));
}
