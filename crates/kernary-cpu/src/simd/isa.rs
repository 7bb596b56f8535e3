//! The instruction sets, and compiling a function for each.

#[cfg(target_arch = "x86_64")]
use fearless_simd::{Avx2, Avx512, Level};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    /// What the compiler may assume of the target: SSE2 on x86-64, NEON on AArch64.
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Isa {
    /// Those of every processor, best first.
    pub(crate) const NAMES: &[&str] = &["avx512", "avx2", "portable"];

    /// Those of this one, best first.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let found = [
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx512().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx2().map(Self::Avx2),
            Some(Self::Portable),
        ];
        found.into_iter().flatten()
    }

    pub(crate) fn best() -> Self {
        Self::all().next().unwrap_or(Self::Portable)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
        }
    }
}

/// Compiles functions once for each instruction set. In their bodies `V` is that set's [`Vector`](super::Vector), and
/// callers pass an [`Isa`] ahead of the arguments shown. What a body calls must be `#[inline(always)]` to share its set.
/// A closure shares it only if it is written in the body itself, and a very long one must be marked to be inlined.
///
/// This is not `fearless_simd::dispatch!`, which would compile SSE4.2 too, and lend no set to a closure.
macro_rules! vectorized {
    ($($(#[$meta:meta])* $vis:vis fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$meta])*
        #[inline]
        #[allow(dead_code, clippy::too_many_arguments, reason = "not every body uses `V`, and each gains a token")]
        $vis fn $name(isa: $crate::simd::Isa, $($arg: $type),*) $(-> $result)? {
            #[cfg(target_arch = "x86_64")]
            fearless_simd::kernel!(fn avx512(_token: Avx512 $(, $arg: $type)*) $(-> $result)? {
                type V = $crate::simd::Floats<fearless_simd::Avx512>;
                $body
            });
            #[cfg(target_arch = "x86_64")]
            fearless_simd::kernel!(fn avx2(_token: Avx2 $(, $arg: $type)*) $(-> $result)? {
                type V = $crate::simd::Floats<fearless_simd::Avx2>;
                $body
            });
            #[inline(never)]
            fn portable($($arg: $type),*) $(-> $result)? {
                type V = $crate::simd::Portable;
                $body
            }
            match isa {
                #[cfg(target_arch = "x86_64")]
                $crate::simd::Isa::Avx512(token) => avx512(token, $($arg),*),
                #[cfg(target_arch = "x86_64")]
                $crate::simd::Isa::Avx2(token) => avx2(token, $($arg),*),
                $crate::simd::Isa::Portable => portable($($arg),*),
            }
        }
    )*};
}
pub(crate) use vectorized;

/// Compiles a loop once for each value of a condition that it tests, so that the cheap case does not lose its
/// registers to the dear one.
macro_rules! specialized {
    ($condition:expr, $body:expr) => {
        if $condition { $body } else { $body }
    };
}
pub(crate) use specialized;
