//! From a GGUF to logits, on every back end. `docs/testing.md` has the overview.

/// Makes one test for each back end of a function that takes a [`BackEnd`](plan::BackEnd).
macro_rules! on_every_back_end {
    ($($function:ident),+) => {$(
        mod $function {
            use crate::plan::BackEnd;

            #[test]
            fn on_this_cpu() {
                super::$function(BackEnd::Native);
            }

            #[test]
            fn through_cranelift() {
                super::$function(BackEnd::Cranelift);
            }

            #[test]
            fn on_a_simulated_gpu() {
                super::$function(BackEnd::SM_90);
            }
        }
    )+};
}

mod accuracy;
mod artifacts;
mod batch_sizes;
mod changing_files;
mod commands;
mod core;
mod crowd;
mod decoders;
mod determinism;
mod drafters;
mod embedding;
mod embedding_routes;
#[cfg(feature = "llvm")]
mod emitted_code;
mod entry_points;
mod families;
mod file_variants;
mod folder;
#[cfg(target_arch = "x86_64")]
mod frozen;
mod full_disk;
mod generation;
mod image_routes;
mod images;
mod judge;
mod largest_sums;
#[cfg(all(feature = "llvm", target_arch = "x86_64"))]
mod local_gpus;
mod lora;
mod model_keys;
mod odd_models;
mod offload;
mod one_command;
mod perplexity;
mod placement;
mod plan;
mod prefix_reuse;
mod random_shapes;
mod released;
mod server;
mod serving;
mod sparse_attention;
mod speculation;
#[cfg(target_arch = "x86_64")]
mod stand_in;
#[cfg(feature = "llvm")]
mod with_ptxas;
