//! The part of cuBLASLt that a matrix product needs. Its matrices are column-major.
#![allow(unsafe_code, reason = "cuBLASLt's C interface")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::CUstream;
use kernary_core::backend::MAX_ALIGNMENT;
use kernary_core::{DType, Error, Refusal, Result, c_functions};
use kernary_simt::blas::Stored;
use kernary_simt::device::{Handle, Object};
use once_cell::sync::Lazy;

use crate::library::Component;

const COMPONENT: Component =
    Component { stem: "cublasLt", windows_suffix: "", package: "nvidia-cublas", companions: None };

// The values of cublasLt.h and library_types.h.
const STATUS_ALLOC_FAILED: c_int = 3;
const COMPUTE_32F: c_int = 68;
const DESC_POINTER_MODE: c_int = 2;
const DESC_TRANSA: c_int = 3;
const DESC_TRANSB: c_int = 4;
const DESC_EPILOGUE: c_int = 7;
/// The bias, and the scales of A and B.
const DESC_POINTERS: [c_int; 3] = [8, 17, 18];
const DESC_FAST_ACCUM: c_int = 25;
const DESC_SCALE_MODES: [c_int; 2] = [31, 32];
const SCALE_OUTER_VECTOR: c_int = 3;
const EPILOGUE_BIAS: u32 = 4;
const LAYOUT_BATCH_COUNT: c_int = 5;
const LAYOUT_BATCH_STRIDE: c_int = 6;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
const PREF_MIN_ALIGNMENTS: [c_int; 4] = [5, 6, 7, 8];
const REDUCTION_IN_COMPUTE_TYPE: u32 = 2;

/// What NVIDIA recommends for Hopper. A product asks for only as much as its algorithm uses.
const MOST_WORKSPACE_BYTES: usize = 32 << 20;
pub(crate) const WORKSPACE_ALIGNMENT: usize = 256;
/// The first version that takes [`Description::has_scale_vectors`], which it does on sm_90 alone.
pub(crate) const VERSION_WITH_SCALE_VECTORS: usize = 120_900;

type Destroy = unsafe extern "C" fn(Object) -> c_int;
type SetAttribute = unsafe extern "C" fn(Object, c_int, *const c_void, usize) -> c_int;

#[repr(C)]
#[derive(Default)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    state: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

c_functions!(Api {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtGetStatusString(c_int) -> *const c_char;
    fn cublasLtCreate(*mut Object) -> c_int;
    fn cublasLtDestroy(Object) -> c_int;
    fn cublasLtMatmulDescCreate(*mut Object, c_int, c_int) -> c_int;
    fn cublasLtMatmulDescSetAttribute(Object, c_int, *const c_void, usize) -> c_int;
    fn cublasLtMatmulDescDestroy(Object) -> c_int;
    fn cublasLtMatrixLayoutCreate(*mut Object, c_int, u64, u64, i64) -> c_int;
    fn cublasLtMatrixLayoutSetAttribute(Object, c_int, *const c_void, usize) -> c_int;
    fn cublasLtMatrixLayoutDestroy(Object) -> c_int;
    fn cublasLtMatmulPreferenceCreate(*mut Object) -> c_int;
    fn cublasLtMatmulPreferenceSetAttribute(Object, c_int, *const c_void, usize) -> c_int;
    fn cublasLtMatmulPreferenceDestroy(Object) -> c_int;
    fn cublasLtMatmulAlgoGetHeuristic(
        Object, Object, Object, Object, Object, Object, Object, c_int, *mut Heuristic, *mut c_int,
    ) -> c_int;
    fn cublasLtMatmul(
        Object, Object, *const f32, u64, Object, u64, Object, *const f32, u64, Object, u64, Object,
        *const [u64; 8], u64, usize, CUstream,
    ) -> c_int;
});

fn api() -> Result<&'static Api> {
    static API: Lazy<Result<Api, String>> = Lazy::new(|| COMPONENT.load(|library| Api::load(&library)));
    API.as_ref().map_err(|reason| Error::unavailable("cuBLASLt", reason))
}

/// Loads the library and gives its version, or says what to install.
pub(crate) fn version() -> Result<usize, Refusal> {
    let api = api().map_err(|error| Refusal::new(format!("cannot be used: {error}")))?;
    // SAFETY: the call takes nothing.
    Ok(unsafe { (api.cublasLtGetVersion)() })
}

fn check(call: &'static str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: cuBLASLt returns a static string for every status.
    let text = unsafe { CStr::from_ptr((api()?.cublasLtGetStatusString)(status)) };
    Err(Error::vendor(call, text.to_string_lossy(), status == STATUS_ALLOC_FAILED))
}

/// An object of cuBLASLt's, with the function that destroys it.
struct Owned(Handle<Object>, Destroy);

impl Owned {
    fn new(destroy: Destroy, create: impl FnOnce(*mut Object) -> c_int) -> Result<Self> {
        let mut object = ptr::null_mut();
        check("creating a cuBLASLt object", create(&mut object))?;
        Ok(Self(Handle(object), destroy))
    }

    fn raw(&self) -> Object {
        self.0.0
    }

    /// # Safety
    /// `setter` must be that of this object's type.
    unsafe fn set<T>(&self, setter: SetAttribute, attribute: c_int, value: T) -> Result<()> {
        // SAFETY: the value is live and its size is given, which cuBLASLt checks against the attribute's.
        check("setting a cuBLASLt attribute", unsafe {
            setter(self.raw(), attribute, (&raw const value).cast(), size_of::<T>())
        })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the object's one owner.
        unsafe { (self.1)(self.raw()) };
    }
}

/// The library's state for the context that is current when it is made.
pub(crate) struct Instance(Owned);

impl Instance {
    pub fn new() -> Result<Self> {
        let api = api()?;
        // SAFETY: the function writes one handle.
        Owned::new(api.cublasLtDestroy, |out| unsafe { (api.cublasLtCreate)(out) }).map(Self)
    }
}

/// As `cudaDataType` numbers it.
fn data_type(dtype: DType) -> Result<c_int> {
    let known = [(DType::F32, 0), (DType::F16, 2), (DType::Bf16, 14), (DType::E4m3, 28), (DType::E5m2, 29)];
    let found = known.into_iter().find_map(|(known, number)| (known == dtype).then_some(number));
    found.ok_or_else(|| Error::driver("cuBLASLt", format!("it has no type for {dtype}")))
}

/// `D = alpha · A·B + beta · C`, with a bias for each row of D if it has one.
pub(crate) struct Description {
    pub matrices: [Stored; 4],
    pub scalars_on_device: bool,
    pub workspace_limit: usize,
    pub has_bias: bool,
    /// Whether FP8 is summed in the tensor cores alone.
    pub is_fast: bool,
    /// Whether FP8 has a scale for each row of D and one for each column.
    pub has_scale_vectors: bool,
    /// How many products there are, and for each matrix the elements from one to the next.
    pub batch: Option<(i32, [i64; 4])>,
}

impl Description {
    pub fn plain(matrices: [Stored; 4]) -> Self {
        Self {
            matrices,
            scalars_on_device: false,
            workspace_limit: usize::MAX,
            has_bias: false,
            is_fast: false,
            has_scale_vectors: false,
            batch: None,
        }
    }
}

/// Where a launch finds what a [`Description`] names.
pub(crate) struct Addresses {
    pub matrices: [u64; 4],
    /// Alpha and beta.
    pub scalars: [*const f32; 2],
    /// The bias and the scales of A and B, each 0 if there is none.
    pub epilogue: [u64; 3],
    /// Of [`Matmul::scratch_bytes`], at any alignment.
    pub scratch: u64,
}

/// A product with its algorithm chosen.
pub(crate) struct Matmul {
    api: &'static Api,
    /// It holds the addresses of the epilogue, so launches take turns.
    operation: Mutex<Owned>,
    layouts: [Owned; 4],
    heuristic: Heuristic,
}

impl Matmul {
    pub fn new(instance: &Instance, description: &Description) -> Result<Self> {
        let (api, matrices @ [a, b, c, d]) = (api()?, description.matrices);
        let (mut heuristic, mut found, scale_type) = (Heuristic::default(), 0, data_type(DType::F32)?);
        // SAFETY: every object is live and goes to functions of its own type; there is room for one result.
        unsafe {
            let operation = Owned::new(api.cublasLtMatmulDescDestroy, |out| {
                (api.cublasLtMatmulDescCreate)(out, COMPUTE_32F, scale_type)
            })?;
            let set = api.cublasLtMatmulDescSetAttribute;
            operation.set(set, DESC_POINTER_MODE, c_int::from(description.scalars_on_device))?;
            operation.set(set, DESC_TRANSA, c_int::from(a.is_transposed))?;
            operation.set(set, DESC_TRANSB, c_int::from(b.is_transposed))?;
            if description.has_bias {
                operation.set(set, DESC_EPILOGUE, EPILOGUE_BIAS)?;
                // The heuristic reads only its alignment.
                operation.set(set, DESC_POINTERS[0], MAX_ALIGNMENT as u64)?;
            }
            if description.is_fast {
                operation.set(set, DESC_FAST_ACCUM, 1i8)?;
            }
            if description.has_scale_vectors {
                for (mode, &pointer) in DESC_SCALE_MODES.into_iter().zip(&DESC_POINTERS[1..]) {
                    operation.set(set, mode, SCALE_OUTER_VECTOR)?;
                    operation.set(set, pointer, WORKSPACE_ALIGNMENT as u64)?;
                }
            }

            let preference = Owned::new(api.cublasLtMatmulPreferenceDestroy, |out| {
                (api.cublasLtMatmulPreferenceCreate)(out)
            })?;
            let (prefer, workspace) = (api.cublasLtMatmulPreferenceSetAttribute, description.workspace_limit);
            preference.set(prefer, PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE_BYTES.min(workspace) as u64)?;
            // The other ways to split K round partial sums to the output's type.
            preference.set(prefer, PREF_REDUCTION_SCHEME_MASK, REDUCTION_IN_COMPUTE_TYPE)?;
            for (attribute, matrix) in PREF_MIN_ALIGNMENTS.into_iter().zip(matrices) {
                preference.set(prefer, attribute, matrix.alignment as u32)?;
            }

            let layout = |m: Stored| {
                let (data_type, rows, columns) = (data_type(m.dtype)?, m.rows as u64, m.columns as u64);
                Owned::new(api.cublasLtMatrixLayoutDestroy, |out| {
                    (api.cublasLtMatrixLayoutCreate)(out, data_type, rows, columns, m.leading as i64)
                })
            };
            let layouts = [layout(a)?, layout(b)?, layout(c)?, layout(d)?];
            if let Some((count, strides)) = description.batch {
                for (layout, stride) in layouts.iter().zip(strides) {
                    layout.set(api.cublasLtMatrixLayoutSetAttribute, LAYOUT_BATCH_COUNT, count)?;
                    layout.set(api.cublasLtMatrixLayoutSetAttribute, LAYOUT_BATCH_STRIDE, stride)?;
                }
            }
            let [a, b, c, d] = layouts.each_ref().map(Owned::raw);
            let status = (api.cublasLtMatmulAlgoGetHeuristic)(
                instance.0.raw(),
                operation.raw(),
                a,
                b,
                c,
                d,
                preference.raw(),
                1,
                &mut heuristic,
                &mut found,
            );
            check("cublasLtMatmulAlgoGetHeuristic", status)?;
            if found == 0 {
                return Err(Error::driver("cublasLtMatmulAlgoGetHeuristic", "no algorithm fits"));
            }
            Ok(Self { api, operation: operation.into(), layouts, heuristic })
        }
    }

    /// The workspace, with room to align it.
    pub fn scratch_bytes(&self) -> usize {
        match self.heuristic.workspace_bytes {
            0 => 0,
            bytes => bytes + WORKSPACE_ALIGNMENT,
        }
    }

    /// # Safety
    /// The addresses must hold what `new` was told, and the instance's context must be current.
    pub unsafe fn launch(&self, instance: &Instance, addresses: Addresses, stream: CUstream) -> Result<()> {
        let Addresses { matrices: [a, b, c, d], scalars: [alpha, beta], epilogue, scratch } = addresses;
        let [a_layout, b_layout, c_layout, d_layout] = self.layouts.each_ref().map(Owned::raw);
        let operation = self.operation.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the objects are live, and the caller vouches for the memory.
        let status = unsafe {
            for (attribute, address) in DESC_POINTERS.into_iter().zip(epilogue).filter(|&(_, at)| at != 0) {
                operation.set(self.api.cublasLtMatmulDescSetAttribute, attribute, address)?;
            }
            (self.api.cublasLtMatmul)(
                instance.0.raw(),
                operation.raw(),
                alpha,
                a,
                a_layout,
                b,
                b_layout,
                beta,
                c,
                c_layout,
                d,
                d_layout,
                &self.heuristic.algorithm,
                scratch.next_multiple_of(WORKSPACE_ALIGNMENT as u64),
                self.heuristic.workspace_bytes,
                stream,
            )
        };
        check("cublasLtMatmul", status)
    }
}
