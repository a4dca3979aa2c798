//! The weight formats. Each is one file, and one name in the list below.

use super::Scale::{Float, Stepped};
use super::Source::{Computed, Packed, Placed};
use super::codebook::{BIAS, Codebook, SIGN_BIT, even_signs, signed_levels};
use super::places::{six_bit_pairs, stacked, strided};
use super::{Decoder, Field, Format, Group, Integers, Steps};
use crate::lang::{Ptr, U8, Val};

pub mod i32;

macro_rules! formats {
    ($($name:ident,)*) => {
        $(mod $name;)*
        pub static ALL: &[&Format] = &[$(&$name::FORMAT),*];
    };
}

formats! {
    f32,
    f16,
    bf16,
    q4_0,
    q4_1,
    q5_0,
    q5_1,
    q8_0,
    q2_k,
    q3_k,
    q4_k,
    q5_k,
    q6_k,
    iq4_nl,
    iq4_xs,
    mxfp4,
    tq2_0,
    tq1_0,
    iq2_xxs,
    iq2_xs,
    iq2_s,
    iq3_xxs,
    iq3_s,
    iq1_s,
    iq1_m,
    nvfp4,
    q1_0,
    q2_0,
    f8_e4m3,
}
