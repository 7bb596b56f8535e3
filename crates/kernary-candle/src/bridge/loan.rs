//! candle's tensors as kernary's views, for as long as their storage is locked.

use std::{fmt, ptr};

use candle_core::{CpuStorage, DType, Error, Result, Storage, StorageMutRef, StorageRef, Tensor};
use kernary::{Layout, View, ViewMut};

use super::{Backend, invalid};

/// The dtypes that both libraries have.
pub(super) const DTYPES: [(DType, kernary::DType); 6] = [
    (DType::F32, kernary::DType::F32),
    (DType::F16, kernary::DType::F16),
    (DType::BF16, kernary::DType::Bf16),
    (DType::I32, kernary::DType::I32),
    (DType::I64, kernary::DType::I64),
    (DType::U8, kernary::DType::U8),
];

/// A tensor, and its name in errors.
#[derive(Clone, Copy)]
pub(crate) struct Arg<'t> {
    pub(super) name: &'static str,
    pub(super) index: Option<usize>,
    pub(super) tensor: &'t Tensor,
}

impl<'t> Arg<'t> {
    pub fn new(name: &'static str, tensor: &'t Tensor) -> Self {
        Self { name, index: None, tensor }
    }

    pub fn list(name: &'static str, tensors: impl IntoIterator<Item = &'t Tensor>) -> Vec<Self> {
        Self::sparse_list(name, tensors.into_iter().map(Some))
    }

    /// The entries that are there, each under its index in the whole list.
    pub fn sparse_list(name: &'static str, tensors: impl Iterator<Item = Option<&'t Tensor>>) -> Vec<Self> {
        let arg =
            |(index, tensor): (usize, Option<_>)| Some(Self { name, index: Some(index), tensor: tensor? });
        tensors.enumerate().filter_map(arg).collect()
    }

    fn dtype(&self) -> Option<kernary::DType> {
        // candle's usual labels. Every class that a kernel can have has the same bits as an i32.
        let labels = (self.name == "labels").then_some((DType::U32, kernary::DType::I32));
        DTYPES
            .into_iter()
            .chain(labels)
            .find(|&(theirs, _)| theirs == self.tensor.dtype())
            .map(|(_, ours)| ours)
    }
}

impl fmt::Display for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Some(index) => write!(f, "`{}[{index}]`", self.name),
            None => write!(f, "`{}`", self.name),
        }
    }
}

/// A whole storage, of `len` elements.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub address: u64,
    pub len: usize,
}

/// `Some` of the expression for a storage of any dtype that [`Arg::dtype`] lets through.
macro_rules! each_dtype {
    ($kind:ident, $storage:expr, |$data:ident| $body:expr) => {
        each_dtype!($kind, $storage, |$data| $body, F32 F16 BF16 I32 I64 U8 U32)
    };
    ($kind:ident, $storage:expr, |$data:ident| $body:expr, $($dtype:ident)*) => {
        match $storage {
            $($kind::$dtype($data) => Some($body),)*
            _ => None,
        }
    };
}
#[cfg(feature = "cuda")]
pub(super) use each_dtype;

enum Lock<'t> {
    Read(StorageRef<'t>),
    Write(StorageMutRef<'t>),
}

/// Locks each storage once, and gives every argument's place among the locks.
///
/// They are taken in order of address, as candle's in-place ops take them, so that threads cannot deadlock.
fn lock<'t>(reads: &[Arg<'t>], writes: &[Arg<'t>]) -> (Vec<Lock<'t>>, Vec<usize>) {
    let mut wanted: Vec<_> = (reads.iter().chain(writes).enumerate())
        .map(|(position, arg)| (StorageRef::rwlock(&arg.tensor.storage_and_layout().0), position))
        .collect();
    wanted.sort_by_key(|&(storage, _)| ptr::from_ref(storage));
    let (mut locks, mut places) = (Vec::new(), vec![0; wanted.len()]);
    for users in wanted.chunk_by(|a, b| ptr::eq(a.0, b.0)) {
        users.iter().for_each(|&(_, position)| places[position] = locks.len());
        let (storage, is_written) = (users[0].0, users.iter().any(|&(_, position)| position >= reads.len()));
        locks.push(if is_written {
            Lock::Write(storage.write())
        } else {
            Lock::Read(storage.read_recursive())
        });
    }
    (locks, places)
}

fn host_buffer(lock: &mut Lock<'_>) -> Option<Buffer> {
    match lock {
        Lock::Read(storage) => {
            let Storage::Cpu(storage) = &**storage else { return None };
            each_dtype!(CpuStorage, storage, |data| Buffer {
                address: data.as_ptr().expose_provenance() as u64,
                len: data.len()
            })
        }
        Lock::Write(storage) => {
            let Storage::Cpu(storage) = &mut **storage else { return None };
            each_dtype!(CpuStorage, storage, |data| Buffer {
                address: data.as_mut_ptr().expose_provenance() as u64,
                len: data.len()
            })
        }
    }
}

impl Backend {
    /// Lends the tensors to `work`, which must either finish with them or queue its work on candle's stream.
    pub(super) fn lend<R>(
        &self,
        reads: &[Arg<'_>],
        writes: &[Arg<'_>],
        work: impl for<'v> FnOnce(Vec<View<'v>>, Vec<ViewMut<'v>>) -> Result<R>,
    ) -> Result<R> {
        let layouts = reads.iter().chain(writes).map(|arg| self.layout(arg)).collect::<Result<Vec<_>>>()?;
        let (mut locks, places) = lock(reads, writes);

        #[cfg(not(feature = "cuda"))]
        let buffers: Vec<_> = locks.iter_mut().map(host_buffer).collect();
        #[cfg(feature = "cuda")]
        let stream = self.candle.as_cuda_device().ok().map(|cuda| cuda.cuda_stream());
        // The guards are dropped after `work`, when they record its place in the stream.
        #[cfg(feature = "cuda")]
        let (buffers, _guards): (Vec<_>, Vec<_>) = (locks.iter_mut())
            .map(|lock| match (&stream, lock) {
                (None, lock) => (host_buffer(lock), None),
                (Some(stream), Lock::Read(storage)) => super::cuda::read(storage, stream).unzip(),
                (Some(stream), Lock::Write(storage)) => super::cuda::write(storage, stream).unzip(),
            })
            .unzip();

        let (mut read, mut written) = (Vec::new(), Vec::new());
        for ((arg, layout), place) in reads.iter().chain(writes).zip(layouts).zip(places) {
            let address =
                buffers[place].and_then(|buffer| start(arg.tensor, layout, buffer)).ok_or_else(|| {
                    invalid(self.op, format!("{arg} is {layout}, but its storage does not hold that much"))
                })?;
            // SAFETY: the elements lie within a storage of this device, which is locked until `work` returns,
            // for writing if any view writes. candle's later uses and its free follow on its stream.
            unsafe {
                if read.len() < reads.len() {
                    read.push(View::from_raw(&self.device, address, layout).map_err(Error::wrap)?);
                } else {
                    written.push(ViewMut::from_raw(&self.device, address, layout).map_err(Error::wrap)?);
                }
            }
        }
        work(read, written)
    }

    pub(super) fn layout(&self, arg: &Arg<'_>) -> Result<Layout> {
        let (tensor, needed) = (arg.tensor, self.candle.location());
        let found = tensor.device().location();
        if found != needed {
            return Err(invalid(self.op, format!("{arg} is on {found:?}, but must be on {needed:?}")));
        }
        let Some(dtype) = arg.dtype() else {
            let needed = if arg.name == "labels" { "u32, i32 or i64" } else { "f32, f16 or bf16" };
            return Err(invalid(
                self.op,
                format!("{arg} is {}, but must be {needed}", tensor.dtype().as_str()),
            ));
        };
        Layout::strided(dtype, tensor.dims(), tensor.stride())
            .map_err(|error| invalid(self.op, format!("{arg} has an unusable {error}")))
    }
}

/// The address of the tensor's first element, if all of them are within `buffer`.
fn start(tensor: &Tensor, layout: Layout, buffer: Buffer) -> Option<u64> {
    // An empty view may start past the end.
    let (offset, size) =
        (if layout.is_empty() { 0 } else { tensor.layout().start_offset() }, layout.dtype().size());
    let end = offset.checked_add(layout.span_bytes() / size)?;
    (end <= buffer.len).then(|| buffer.address + (offset * size) as u64)
}
