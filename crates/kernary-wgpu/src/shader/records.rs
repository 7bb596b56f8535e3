//! The structs that both host and device read. Their WGSL is derived from the Rust.

use bytemuck::{Pod, Zeroable};

pub(crate) trait Record: Pod {
    const NAME: &str;

    fn declaration() -> String;
}

trait Field {
    const WGSL: &str;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Atomic(u32);

macro_rules! fields {
    ($($rust:ty => $wgsl:literal),*) => {$(
        impl Field for $rust {
            const WGSL: &str = $wgsl;
        }
    )*};
}

fields!(u32 => "u32", Atomic => "atomic<u32>", [u32; 2] => "vec2u", [u32; 3] => "vec3u", [u32; 4] => "vec4u");

macro_rules! records {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$about:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(C)]
            pub(crate) struct $name {
                $($(#[$about])* pub $field: $type,)*
            }

            impl Record for $name {
                const NAME: &str = stringify!($name);

                fn declaration() -> String {
                    let fields = [$(format!("{}: {}", stringify!($field), <$type>::WGSL)),*];
                    format!("struct {} {{ {} }}", Self::NAME, fields.join(", "))
                }
            }
        )*

        /// WGSL aligns vectors and Rust does not, so the fields must be in an order that needs no padding.
        #[test]
        fn both_sides_lay_records_out_alike() {
            $(
                let module = naga::front::wgsl::parse_str(&$name::declaration()).unwrap();
                let record = &module.types.iter().last().unwrap().1.inner;
                let naga::TypeInner::Struct { members, span } = record else { panic!("{record:?}") };
                let offsets = Vec::from_iter(members.iter().map(|member| member.offset as usize));
                assert_eq!(offsets, [$(std::mem::offset_of!($name, $field)),*]);
                assert_eq!(*span as usize, size_of::<$name>());
            )*
        }
    };
}

records! {
    /// Dense rows, in elements from the start of the binding.
    struct Tensor {
        start: u32,
        stride: u32,
        rows: u32,
        width: u32,
    }

    /// A row of the table in `list.wgsl`.
    struct Segment {
        /// Where it lies in the binding of each list.
        starts: [u32; 4],
        more_starts: [u32; 3],
        first_workgroup: u32,
        tensor: u32,
        start: u32,
        len: u32,
        first_chunk: u32,
    }

    /// What `fault.wgsl` reports.
    struct Fault {
        claimed: Atomic,
        kind: u32,
        row: u32,
        limit: u32,
        found: [u32; 2],
    }

    /// The parameters of `write_bytes.wgsl`.
    struct WriteBytes {
        word: u32,
        mask: u32,
        bits: u32,
    }

    /// The parameters of `probe.wgsl`.
    struct Probe {
        first_word: u32,
    }
}
