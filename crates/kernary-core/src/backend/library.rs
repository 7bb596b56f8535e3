//! Loading a vendor's library at run time.
#![allow(unsafe_code, reason = "loading a library runs its code")]

use std::env;
use std::path::{Path, PathBuf};

/// A shared library. It stays loaded for the life of the process, since its code may be running until the end.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Library {
    library: &'static libloading::Library,
    path: PathBuf,
}

impl Library {
    /// Loads the library, or says why it does not load. A bare name is left to the system's loader.
    ///
    /// # Safety
    /// The library's initializers must have no preconditions.
    pub unsafe fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the caller vouches for the initializers, and the library is never unloaded.
        match unsafe { libloading::Library::new(path) } {
            Ok(library) => Ok(Self { library: Box::leak(Box::new(library)), path: path.into() }),
            Err(error) => {
                let cause =
                    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
                Err(format!("{} does not load: {cause}", path.display()))
            }
        }
    }

    /// The user's own choices: `KERNARY_LIBRARY_PATH`, then the executable's folder.
    pub fn preferred_folders() -> Vec<PathBuf> {
        let beside_executable = env::current_exe().ok().and_then(|path| path.parent().map(Path::to_owned));
        crate::env::library_path().into_iter().chain(beside_executable).collect()
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The symbol `name`, or a reason that reads on from the library's path.
    ///
    /// # Safety
    /// `T` must be the type of a pointer to the symbol.
    pub unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T, String> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.library.get::<T>(name) }.map(|symbol| *symbol).map_err(|_| format!("lacks {name}"))
    }

    /// Whether it is a test's imitation of the vendor's library, which exports `kernary_stand_in` to say so.
    pub fn is_stand_in(&self) -> bool {
        // SAFETY: the address is not used.
        unsafe { self.symbol::<*const ()>("kernary_stand_in") }.is_ok()
    }
}

/// Declares a table of C functions, with a `load` that fills it from a [`Library`] or names the missing one.
///
/// The declarations must be those of the library's header.
#[doc(hidden)]
#[macro_export]
macro_rules! c_functions {
    ($visibility:vis $table:ident { $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        $visibility struct $table {
            $($visibility $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            /// Each function's name, with its arguments and result as they are written, to check against a header.
            #[allow(dead_code)]
            $visibility const SIGNATURES: &[(&str, &[&str], &str)] =
                &[$((stringify!($name), &[$(stringify!($argument)),*], stringify!($result))),*];

            $visibility fn load(library: &$crate::backend::Library) -> ::std::result::Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the field is a function pointer, and whoever calls it vouches for its signature.
                    $name: unsafe { library.symbol(stringify!($name)) }?,
                )*})
            }
        }
    };
}
