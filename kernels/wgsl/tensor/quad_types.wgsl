// A quad in memory, by the size of an element.

alias Quad1 = u32;
alias Quad2 = vec2u;
alias Quad4 = vec4u;

fn words_of_quad1(quad: Quad1) -> vec4u { return vec4(quad, 0u, 0u, 0u); }
fn words_of_quad2(quad: Quad2) -> vec4u { return vec4(quad, 0u, 0u); }
fn words_of_quad4(quad: Quad4) -> vec4u { return quad; }
fn quad1_of(words: vec4u) -> Quad1 { return words.x; }
fn quad2_of(words: vec4u) -> Quad2 { return words.xy; }
fn quad4_of(words: vec4u) -> Quad4 { return words; }
