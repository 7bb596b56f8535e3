//! A launch's parameters.
//!
//! The source's `struct Params` is their only declaration. The host gives values by its fields' names and in their
//! order, and every entry point asserts the name, offset and kind of each, so a difference does not compile.

use std::cell::Cell;

use kernary_core::backend::{Frame, Slot};
use kernary_core::{DType, Result};

use crate::Source;
use crate::ops::Matrix;

/// The values of a struct in the source, written like those of a Rust struct. They may be numbers, arrays and
/// further `fields!`. An address is a `u64`, a `usize` takes 64 bits and a `bool` 32.
#[macro_export]
macro_rules! fields {
    ($($name:ident $(: $value:expr)?),+ $(,)?) => {{
        #[allow(non_camel_case_types, reason = "each field's type has the field's name")]
        #[derive(Clone, Copy)]
        struct Fields<$($name),+> {
            $($name: $name),+
        }

        #[allow(non_camel_case_types, reason = "as above")]
        impl<$($name: $crate::Param),+> $crate::Param for Fields<$($name),+> {
            const ALIGNMENT: usize = 1 << (0 $(| $name::ALIGNMENT)+).ilog2();

            fn describe(path: &str, struct_: &mut $crate::Description) {
                $(struct_.add::<$name>(&format!("{path}.{}", stringify!($name)));)+
            }

            fn write(&self, bytes: &mut Vec<u8>) {
                $($crate::Param::append_to(&self.$name, bytes);)+
            }
        }

        Fields { $($name $(: $value)?),+ }
    }};
}

/// A value that a kernel can be given.
pub trait Param: Copy + 'static {
    /// That of its type on the device.
    const ALIGNMENT: usize;

    /// Adds the numbers in it, given the way from `Params` to itself.
    fn describe(path: &str, struct_: &mut Description);

    /// Appends them.
    fn write(&self, bytes: &mut Vec<u8>);

    /// Its size on the device.
    fn bytes() -> usize {
        let mut struct_ = Description::default();
        struct_.add::<Self>(".any");
        struct_.bytes
    }

    /// Appends them, with the padding on either side.
    #[inline]
    fn append_to(&self, bytes: &mut Vec<u8>) {
        pad(bytes, Self::ALIGNMENT);
        self.write(bytes);
        pad(bytes, Self::ALIGNMENT);
    }
}

#[inline]
fn pad(bytes: &mut Vec<u8>, alignment: usize) {
    while !bytes.len().is_multiple_of(alignment) {
        bytes.push(0);
    }
}

macro_rules! numbers {
    ($($type:ty as $sent:ty: $device:literal,)*) => {$(
        impl Param for $type {
            const ALIGNMENT: usize = size_of::<$sent>();

            fn describe(path: &str, struct_: &mut Description) {
                struct_.assertions += &format!("HOST_SETS({}, {}, {}) ", &path[1..], struct_.bytes, $device);
                struct_.bytes += size_of::<$sent>();
            }

            #[inline]
            fn write(&self, bytes: &mut Vec<u8>) {
                bytes.extend_from_slice(&(*self as $sent).to_ne_bytes());
            }
        }
    )*};
}

numbers! {
    bool as u32: "u32",
    u8 as u8: "u8",
    u16 as u16: "u16",
    u32 as u32: "u32",
    u64 as u64: "u64",
    usize as u64: "u64",
    i64 as i64: "i64",
    f32 as f32: "f32",
    f64 as f64: "double",
}

impl<P: Param, const N: usize> Param for [P; N] {
    const ALIGNMENT: usize = P::ALIGNMENT;

    fn describe(path: &str, struct_: &mut Description) {
        struct_.add_array::<P>(path, N);
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        self.iter().for_each(|element| element.append_to(bytes));
    }
}

/// A value whose type in the source is declared `alignas(ALIGNMENT)`.
#[derive(Clone, Copy)]
pub struct Aligned<const ALIGNMENT: usize, P>(pub P);

impl<const ALIGNMENT: usize, P: Param> Param for Aligned<ALIGNMENT, P> {
    const ALIGNMENT: usize = ALIGNMENT;

    fn describe(path: &str, struct_: &mut Description) {
        P::describe(path, struct_);
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
    }
}

/// The layout that the host gives a struct.
#[derive(Default)]
pub struct Description {
    /// A use of the prelude's `HOST_SETS` for each number.
    assertions: String,
    bytes: usize,
    alignment: usize,
}

impl Description {
    /// Adds a field.
    pub fn add<P: Param>(&mut self, path: &str) {
        self.align(P::ALIGNMENT);
        P::describe(path, self);
        self.align(P::ALIGNMENT);
    }

    /// The first element stands for all.
    fn add_array<P: Param>(&mut self, path: &str, len: usize) {
        self.align(P::ALIGNMENT);
        let start = self.bytes;
        self.add::<P>(&format!("{path}[0]"));
        self.bytes = start + len * (self.bytes - start);
    }

    fn align(&mut self, alignment: usize) {
        self.bytes = self.bytes.next_multiple_of(alignment);
        self.alignment = self.alignment.max(alignment);
    }
}

type Part = Box<dyn Fn(&Args<'_>, &mut Vec<u8>) -> Result<()> + Send + Sync>;

/// How a launch's values become the source's `Params`, some fields at a time.
#[derive(Default)]
pub struct Params {
    description: Description,
    parts: Vec<Part>,
}

impl Params {
    /// The first [`fields!`].
    pub fn of<P: Param>(fields: impl Fn(&Args<'_>) -> P + Send + Sync + 'static) -> Self {
        Self::default().and(fields)
    }

    /// The next ones.
    pub fn and<P: Param>(self, fields: impl Fn(&Args<'_>) -> P + Send + Sync + 'static) -> Self {
        self.try_and(move |args| Ok(fields(args)))
    }

    /// The next ones, which take a call of the driver to make.
    pub fn try_and<P: Param>(
        mut self,
        fields: impl Fn(&Args<'_>) -> Result<P> + Send + Sync + 'static,
    ) -> Self {
        P::describe("", &mut self.description);
        self.parts.push(Box::new(move |args, bytes| fields(args).map(|fields| fields.write(bytes))));
        self
    }

    /// The next field, an array of `capacity` elements: one for each of `items`, and then zeros.
    pub(crate) fn array<I: Send + Sync + 'static, P: Param>(
        mut self,
        name: &str,
        capacity: usize,
        items: Vec<I>,
        element: impl Fn(&Args<'_>, &I) -> P + Send + Sync + 'static,
    ) -> Self {
        assert!(items.len() <= capacity, "{name} has no room for {} elements", items.len());
        self.description.add_array::<P>(&format!(".{name}"), capacity);
        let end = self.description.bytes;
        self.parts.push(Box::new(move |args, bytes| {
            items.iter().for_each(|item| element(args, item).append_to(bytes));
            bytes.resize(end, 0);
            Ok(())
        }));
        self
    }

    pub(crate) fn bytes(&self) -> usize {
        self.description.bytes.next_multiple_of(self.description.alignment.max(1))
    }

    /// Gives the prelude what it asserts.
    pub(crate) fn define(&self, source: Source) -> Source {
        source.number("PARAMS_BYTES", self.bytes()).define("PARAMS_FIELDS", &self.description.assertions)
    }

    /// Calls `launch` with the struct's bytes.
    pub(crate) fn pack(&self, args: &Args<'_>, launch: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        thread_local! {
            /// Reused, so that a launch does not allocate.
            static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
        }
        let mut bytes = BUFFER.try_with(Cell::take).unwrap_or_default();
        bytes.clear();
        self.parts.iter().try_for_each(|part| part(args, &mut bytes))?;
        bytes.resize(self.bytes(), 0);
        let launched = launch(&bytes);
        // A launch from a destructor may find the thread's buffer gone.
        let _ = BUFFER.try_with(|buffer| buffer.set(bytes));
        launched
    }
}

/// The prelude's `TypeCode`.
pub(crate) fn type_code(dtype: DType) -> u8 {
    let code = [DType::F32, DType::F16, DType::Bf16].iter().position(|&known| known == dtype);
    code.expect("core allows only these dtypes where a code is needed") as u8
}

/// A launch's values, in the forms that kernels take.
pub struct Args<'a> {
    pub(crate) frame: &'a Frame<'a>,
    pub(crate) fault: u64,
}

impl Args<'_> {
    /// The address in `slot`, or 0 if it is unset or there is none.
    pub fn address(&self, slot: impl Into<Option<Slot>>) -> u64 {
        slot.into().map_or(0, |slot| self.frame.mem(slot).address())
    }

    /// The address at `index` of the list in `slot`, or 0 if it has none.
    pub(crate) fn address_in(&self, slot: Slot, index: usize) -> u64 {
        self.frame.list(slot).get(index).map_or(0, |mem| mem.address())
    }

    /// The prelude's `Rows`, null if there is no matrix.
    pub(crate) fn rows<M: Into<Option<Matrix>>>(&self, matrix: M) -> impl Param + use<M> {
        let (data, stride) = matrix.into().map_or((0, 0), |it| (self.address(it.slot), it.rows.stride));
        fields! { data, stride }
    }

    pub(crate) fn scalar(&self, slot: Slot) -> f32 {
        self.frame.scalar(slot) as f32
    }

    /// The address of this byte of scratch.
    pub fn scratch(&self, offset: usize) -> u64 {
        self.frame.scratch().advance(offset).address()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_lie_as_in_c() {
        fn laid_out<P: Param>(value: P) -> (String, Vec<u8>) {
            let (mut description, mut bytes) = (Description::default(), Vec::new());
            description.add::<P>("");
            value.append_to(&mut bytes);
            assert_eq!(description.bytes, bytes.len());
            (description.assertions, bytes)
        }
        let pairs = [2u16, 3].map(|low| fields! { low, high: 4u8 });
        let (assertions, bytes) = laid_out(fields! { flag: 1u8, pairs, count: 5usize, last: true });
        assert_eq!(
            assertions,
            "HOST_SETS(flag, 0, u8) HOST_SETS(pairs[0].low, 2, u16) HOST_SETS(pairs[0].high, 4, u8) \
             HOST_SETS(count, 16, u64) HOST_SETS(last, 24, u32) "
        );
        assert_eq!(bytes[..10], [1, 0, 2, 0, 4, 0, 3, 0, 4, 0]);
        assert_eq!((bytes[16], bytes[24], bytes.len()), (5, 1, 32));
    }
}
