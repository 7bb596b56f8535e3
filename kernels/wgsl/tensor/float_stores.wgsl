fn store_NAME(row: u32, column: u32, values: vec4f) { put_NAME(row, column, pack_FORMAT(values)); }
