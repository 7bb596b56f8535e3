//! Facts about the chips, from AMD's documents and apart from the backend's own table, which they check.

pub struct Chip {
    pub name: &'static str,
    pub wave: usize,
    /// The most LDS for one block.
    pub shared_kib: usize,
    /// What a matrix kernel must issue for f16, and for bf16.
    pub matrix_instructions: [&'static str; 2],
}

const WMMA: [&str; 2] = ["v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16"];

pub static CHIPS: [Chip; 5] = [
    // Its f16 instruction flushes subnormals.
    chip("gfx90a", 64, 64, ["v_mfma_f32_16x16x4f32", "v_mfma_f32_16x16x16bf16_1k"]),
    chip("gfx942", 64, 64, ["v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x16_bf16"]),
    chip("gfx950", 64, 160, ["v_mfma_f32_16x16x32_f16", "v_mfma_f32_16x16x32_bf16"]),
    chip("gfx1100", 32, 64, WMMA),
    chip("gfx1201", 32, 64, WMMA),
];

const fn chip(name: &'static str, wave: usize, shared_kib: usize, matrix: [&'static str; 2]) -> Chip {
    Chip { name, wave, shared_kib, matrix_instructions: matrix }
}
