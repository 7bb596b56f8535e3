//! The part of rocBLAS that a matrix product needs. Its matrices are column-major.
#![allow(unsafe_code, reason = "rocBLAS's C interface")]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::{env, fs};

use kernary_core::{DType, Error, Result, c_functions};
use kernary_simt::blas::Stored;
use kernary_simt::device::{Handle, Object};
use once_cell::sync::Lazy;

use crate::architecture::{MatrixCores, TARGETS};
use crate::hip::{self, Address};
use crate::library::{c_constants, load_beside, mapped};
use crate::runtime::made;

c_functions!(pub(crate) Api {
    fn rocblas_status_to_string(c_int) -> *const c_char;
    fn rocblas_initialize() -> ();
    fn rocblas_create_handle(*mut Object) -> c_int;
    fn rocblas_destroy_handle(Object) -> c_int;
    fn rocblas_set_atomics_mode(Object, c_int) -> c_int;
    fn rocblas_set_stream(Object, Object) -> c_int;
    fn rocblas_set_workspace(Object, Address, usize) -> c_int;
    fn rocblas_gemm_ex(
        Object, c_int, c_int, c_int, c_int, c_int,
        Address, Address, c_int, c_int, Address, c_int, c_int,
        Address, Address, c_int, c_int, Address, c_int, c_int,
        c_int, c_int, c_int, c_uint,
    ) -> c_int;
});

c_constants! {
    rocblas_status_success: c_int = 0;
    rocblas_status_memory_error: c_int = 5;
    rocblas_atomics_not_allowed: c_int = 0;
    rocblas_operation_none: c_int = 111;
    rocblas_operation_transpose: c_int = 112;
    rocblas_datatype_f16_r: c_int = 150;
    rocblas_datatype_f32_r: c_int = 151;
    rocblas_datatype_bf16_r: c_int = 168;
    rocblas_gemm_algo_standard: c_int = 0;
    rocblas_gemm_flags_none: c_uint = 0;
}

/// Loads the library, or says what to install.
fn get() -> Result<&'static Api> {
    static API: Lazy<Result<Api>> = Lazy::new(|| {
        let hip = hip::get()?;
        let versions: &[i32] = match hip.version.0 {
            5 => &[3, 0],
            6 => &[4],
            _ => &[5],
        };
        load_beside(&hip.library, "rocblas", versions, |library| Api::load(&library)).map_err(|reason| {
            Error::unavailable("rocBLAS", format!("{reason}. Install it from ROCm {}", hip.version))
        })
    });
    API.as_ref().map_err(Error::clone)
}

/// Loads the library, and fails if it was built without kernels for `architecture`, since it would end the process.
pub(crate) fn require_kernels(architecture: &str) -> Result<()> {
    get()?;
    let beside = || Some(mapped("rocblas")?.with_file_name("rocblas"));
    let folder =
        env::var_os("ROCBLAS_TENSILE_LIBPATH").map(PathBuf::from).or_else(beside).unwrap_or_default();
    // Packages differ in their folders, but each file of kernels has its architecture in its name. Where none is found,
    // only the architectures of every usual build are trusted.
    let names = names_under(&folder, 3);
    let has = |part: &str| names.iter().any(|name| name.contains(part));
    if has(architecture) || !has("gfx") && TARGETS.contains(&architecture) {
        return Ok(());
    }
    let reason = format!(
        "{} has no kernels for {architecture}. Install a build that has, or name their folder in ROCBLAS_TENSILE_LIBPATH",
        folder.display()
    );
    Err(Error::unavailable("rocBLAS", reason))
}

fn names_under(folder: &Path, depth: usize) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        names.push(entry.file_name().to_string_lossy().into_owned());
        if depth > 1 {
            names.extend(names_under(&entry.path(), depth - 1));
        }
    }
    names
}

/// Whether a new handle would offer its products to hipBLASLt first. No call turns that off, and hipBLASLt is neither
/// given the handle's mode for atomics nor loaded by `rocblas_initialize`.
pub(crate) fn may_use_hipblaslt(cores: MatrixCores) -> bool {
    match env::var_os("ROCBLAS_USE_HIPBLASLT") {
        Some(value) => value.as_encoded_bytes().starts_with(b"1"),
        None => matches!(cores, MatrixCores::Cdna4 | MatrixCores::Rdna4),
    }
}

macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($name), ($api.$name)($($argument),*))
    };
}

impl Api {
    fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == rocblas_status_success {
            return Ok(());
        }
        // SAFETY: rocBLAS returns a static string for every status.
        let text = unsafe { CStr::from_ptr((self.rocblas_status_to_string)(status)) };
        Err(Error::vendor(call, text.to_string_lossy(), status == rocblas_status_memory_error))
    }
}

/// The library's state for the device that is current when it is made. One thread may use it at a time.
pub(crate) struct Instance {
    api: &'static Api,
    handle: Handle<Object>,
}

impl Instance {
    pub fn new() -> Result<Self> {
        let api = get()?;
        // SAFETY: rocBLAS writes one handle, which then goes to its own functions.
        unsafe {
            // Otherwise the first product of each kind would load its kernels, in the middle of a launch.
            (api.rocblas_initialize)();
            let instance = Self { api, handle: Handle(made(|out| call!(api, rocblas_create_handle(out)))?) };
            call!(api, rocblas_set_atomics_mode(instance.handle.0, rocblas_atomics_not_allowed))?;
            // This frees the workspace that the handle came with, which the first launch would otherwise do.
            call!(api, rocblas_set_workspace(instance.handle.0, null_mut(), 0))?;
            Ok(instance)
        }
    }

    /// Queues `C = alpha · A·B + beta · C`.
    ///
    /// # Safety
    /// The addresses must hold the matrices, the workspace must be live and not empty (or rocBLAS allocates one),
    /// and the instance's device must be current.
    pub unsafe fn multiply(
        &mut self,
        [(a, a_at), (b, b_at), (c, c_at)]: [(Stored, Address); 3],
        [mut alpha, mut beta]: [f32; 2],
        (workspace, workspace_bytes): (Address, usize),
        stream: Object,
    ) -> Result<()> {
        let (api, handle, k) = (self.api, self.handle.0, if a.is_transposed { a.rows } else { a.columns });
        let [m, n, k, a_leading, b_leading, c_leading] =
            [c.rows, c.columns, k, a.leading, b.leading, c.leading].map(|size| size as c_int);
        let [a_type, b_type, c_type] = [data_type(a.dtype)?, data_type(b.dtype)?, data_type(c.dtype)?];
        // SAFETY: the handle is live, the scalars are read before the call returns, and the caller vouches for the rest.
        unsafe {
            call!(api, rocblas_set_stream(handle, stream))?;
            call!(api, rocblas_set_workspace(handle, workspace, workspace_bytes))?;
            call!(
                api,
                rocblas_gemm_ex(
                    handle,
                    operation(a),
                    operation(b),
                    m,
                    n,
                    k,
                    (&raw mut alpha).cast(),
                    a_at,
                    a_type,
                    a_leading,
                    b_at,
                    b_type,
                    b_leading,
                    (&raw mut beta).cast(),
                    c_at,
                    c_type,
                    c_leading,
                    c_at,
                    c_type,
                    c_leading,
                    rocblas_datatype_f32_r,
                    rocblas_gemm_algo_standard,
                    0,
                    rocblas_gemm_flags_none,
                )
            )
        }
    }

    /// Lets go of the last product's stream, which must be done before that is destroyed: rocBLAS looks at its old
    /// stream when it is given a new one, and ROCm 7 does not check that a stream still exists.
    pub fn leave_stream(&mut self) -> Result<()> {
        // SAFETY: the handle is live, and the null stream always is.
        unsafe { call!(self.api, rocblas_set_stream(self.handle.0, null_mut())) }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner.
        unsafe { (self.api.rocblas_destroy_handle)(self.handle.0) };
    }
}

fn operation(matrix: Stored) -> c_int {
    if matrix.is_transposed { rocblas_operation_transpose } else { rocblas_operation_none }
}

fn data_type(dtype: DType) -> Result<c_int> {
    let known = [
        (DType::F32, rocblas_datatype_f32_r),
        (DType::F16, rocblas_datatype_f16_r),
        (DType::Bf16, rocblas_datatype_bf16_r),
    ];
    let code = known.into_iter().find_map(|(known, code)| (known == dtype).then_some(code));
    code.ok_or_else(|| Error::driver("rocblas_gemm_ex", format!("takes f32, f16 or bf16, got {dtype}")))
}
