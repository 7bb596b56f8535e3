@group(0) @binding(BINDING) var<storage, read_write> NAME_quads: array<QuadSIZE>;

fn quad_of_NAME(element: u32) -> vec4u { return words_of_quadSIZE(NAME_quads[element / 4u]); }
fn set_quad_of_NAME(element: u32, words: vec4u) { NAME_quads[element / 4u] = quadSIZE_of(words); }
