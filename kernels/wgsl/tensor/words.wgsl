// Single elements of a tensor that is only read, or whose elements are words. The kernel keeps within bounds.

@group(0) @binding(BINDING) var<storage, read_write> NAME_words: array<u32>;

fn bits_NAME(row: u32, column: u32) -> u32 {
    let element = NAME.start + row * NAME.stride + column;
    const PER_WORD = 4u / SIZEu;
    return (NAME_words[element / PER_WORD] >> (element % PER_WORD * SIZEu * 8u)) & (~0u >> (32u - SIZEu * 8u));
}

fn set_bits_NAME(row: u32, column: u32, bits: u32) { NAME_words[NAME.start + row * NAME.stride + column] = bits; }
