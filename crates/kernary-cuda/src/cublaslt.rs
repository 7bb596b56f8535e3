//! The part of cuBLASLt that a matrix product needs. Its matrices are column-major.
#![allow(unsafe_code, reason = "cuBLASLt's C interface")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use cudarc::driver::sys::CUstream;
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
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
const PREF_MIN_ALIGNMENTS: [c_int; 4] = [5, 6, 7, 8];
const REDUCTION_IN_COMPUTE_TYPE: u32 = 2;

/// What NVIDIA recommends for Hopper. A product asks for only as much as its algorithm uses.
const MOST_WORKSPACE_BYTES: usize = 32 << 20;
pub(crate) const WORKSPACE_ALIGNMENT: usize = 256;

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
pub(crate) fn version() -> Result<usize> {
    // SAFETY: the call takes nothing.
    Ok(unsafe { (api()?.cublasLtGetVersion)() })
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

/// The dtypes of `cudaDataType` that products take.
#[derive(Clone, Copy)]
pub(crate) enum DataType {
    F32 = 0,
    F16 = 2,
    Bf16 = 14,
}

impl DataType {
    pub fn of(dtype: DType) -> Result<Self, Refusal> {
        let known = [(DType::F32, Self::F32), (DType::F16, Self::F16), (DType::Bf16, Self::Bf16)];
        let found = known.into_iter().find_map(|(known, data_type)| (known == dtype).then_some(data_type));
        found.ok_or_else(|| Refusal::new(format!("needs f32, f16 or bf16, got {dtype}")))
    }
}

/// `C = alpha · A·B + beta · C` with its algorithm chosen.
pub(crate) struct Matmul {
    api: &'static Api,
    operation: Owned,
    layouts: [Owned; 3],
    heuristic: Heuristic,
}

impl Matmul {
    pub fn new(
        instance: &Instance,
        [a, b, c]: [Stored; 3],
        [operands, result]: [DataType; 2],
        scalars_on_device: bool,
        workspace_limit: usize,
    ) -> Result<Self> {
        let api = api()?;
        let (mut heuristic, mut found) = (Heuristic::default(), 0);
        // SAFETY: every object is live and goes to functions of its own type; there is room for one result.
        unsafe {
            let operation = Owned::new(api.cublasLtMatmulDescDestroy, |out| {
                (api.cublasLtMatmulDescCreate)(out, COMPUTE_32F, DataType::F32 as c_int)
            })?;
            operation.set(
                api.cublasLtMatmulDescSetAttribute,
                DESC_POINTER_MODE,
                c_int::from(scalars_on_device),
            )?;
            operation.set(api.cublasLtMatmulDescSetAttribute, DESC_TRANSA, c_int::from(a.is_transposed))?;
            operation.set(api.cublasLtMatmulDescSetAttribute, DESC_TRANSB, c_int::from(b.is_transposed))?;

            let preference = Owned::new(api.cublasLtMatmulPreferenceDestroy, |out| {
                (api.cublasLtMatmulPreferenceCreate)(out)
            })?;
            let prefer = api.cublasLtMatmulPreferenceSetAttribute;
            preference.set(
                prefer,
                PREF_MAX_WORKSPACE_BYTES,
                MOST_WORKSPACE_BYTES.min(workspace_limit) as u64,
            )?;
            // The other ways to split K round partial sums to the output's type.
            preference.set(prefer, PREF_REDUCTION_SCHEME_MASK, REDUCTION_IN_COMPUTE_TYPE)?;
            for (attribute, matrix) in PREF_MIN_ALIGNMENTS.into_iter().zip([a, b, c, c]) {
                preference.set(prefer, attribute, matrix.alignment as u32)?;
            }

            let layout = |m: Stored, data_type: DataType| {
                Owned::new(api.cublasLtMatrixLayoutDestroy, |out| {
                    (api.cublasLtMatrixLayoutCreate)(
                        out,
                        data_type as c_int,
                        m.rows as u64,
                        m.columns as u64,
                        m.leading as i64,
                    )
                })
            };
            let layouts = [layout(a, operands)?, layout(b, operands)?, layout(c, result)?];
            let [a, b, c] = layouts.each_ref().map(Owned::raw);
            let status = (api.cublasLtMatmulAlgoGetHeuristic)(
                instance.0.raw(),
                operation.raw(),
                a,
                b,
                c,
                c,
                preference.raw(),
                1,
                &mut heuristic,
                &mut found,
            );
            check("cublasLtMatmulAlgoGetHeuristic", status)?;
            if found == 0 {
                return Err(Error::driver("cublasLtMatmulAlgoGetHeuristic", "no algorithm fits"));
            }
            Ok(Self { api, operation, layouts, heuristic })
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.heuristic.workspace_bytes
    }

    /// # Safety
    /// The addresses must hold the matrices and scalars where `new` was told,
    /// `workspace` must be aligned and large
    /// enough, and the instance's context must be current.
    pub unsafe fn launch(
        &self,
        instance: &Instance,
        [a, b, c]: [u64; 3],
        [alpha, beta]: [*const f32; 2],
        workspace: u64,
        stream: CUstream,
    ) -> Result<()> {
        let [a_layout, b_layout, c_layout] = self.layouts.each_ref().map(Owned::raw);
        // SAFETY: the objects are live, and the caller vouches for the memory.
        let status = unsafe {
            (self.api.cublasLtMatmul)(
                instance.0.raw(),
                self.operation.raw(),
                alpha,
                a,
                a_layout,
                b,
                b_layout,
                beta,
                c,
                c_layout,
                c,
                c_layout,
                &self.heuristic.algorithm,
                workspace,
                self.workspace_bytes(),
                stream,
            )
        };
        check("cublasLtMatmul", status)
    }
}
