fn load_NAME(row: u32, column: u32) -> vec4f { return unpack_FORMAT(fetch_NAME(row, column)); }
fn round_as_NAME(values: vec4f) -> vec4f { return round_FORMAT(values); }
fn unpack_as_NAME(words: vec4u) -> vec4f { return unpack_FORMAT(words); }
fn pack_as_NAME(values: vec4f) -> vec4u { return pack_FORMAT(values); }
