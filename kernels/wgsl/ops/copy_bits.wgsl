fn converted(words: vec4u) -> vec4u { return words; }
