//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// Brain floating point: the upper half of an `f32`.
    BF16,
    /// Bytes.
    U8,
    /// Unsigned 32-bit integers.
    U32,
    /// Signed 32-bit integers.
    I32,
    /// Signed 64-bit integers.
    I64,
}

impl DType {
    /// The types that operators compute in.
    pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether this is one of [`DType::FLOATS`].
    pub fn is_float(self) -> bool {
        Self::FLOATS.contains(&self)
    }

    /// The lower-case name, such as `bf16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::U8 => "u8",
            Self::U32 => "u32",
            Self::I32 => "i32",
            Self::I64 => "i64",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod + Send + Sync + fmt::Debug + PartialOrd + sealed::Sealed {
    /// The matching run-time type.
    const DTYPE: DType;
}

/// A floating-point [`Element`].
pub trait Real: Element + num_traits::Float {
    /// The same value as an `f32`, exactly.
    fn widen(self) -> f32;
    /// The nearest value, ties to even.
    fn round_from(value: f32) -> Self;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32 => F32, f16 => F16, bf16 => BF16, u8 => U8, u32 => U32, i32 => I32, i64 => I64);

macro_rules! reals {
    ($($rust:ty => $round:expr),*) => {$(
        impl Real for $rust {
            #[inline(always)]
            fn widen(self) -> f32 {
                self.into()
            }
            #[inline(always)]
            fn round_from(value: f32) -> Self {
                $round(value)
            }
        }
    )*};
}
reals!(f32 => std::convert::identity, f16 => f16::from_f32, bf16 => bf16::from_f32);

/// Evaluates `$body` with `$T` standing for the [`Real`] type of `$dtype`.
///
/// Any other dtype gives an error that names `$argument`, so `$body` is a [`Result`](crate::Result).
#[macro_export]
macro_rules! with_real {
    ($argument:expr, $dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => {
                type $T = f32;
                $body
            }
            $crate::DType::F16 => {
                type $T = $crate::f16;
                $body
            }
            $crate::DType::BF16 => {
                type $T = $crate::bf16;
                $body
            }
            other => Err($crate::Error::dtype($argument, "f32, f16 or bf16", other)),
        }
    };
}
