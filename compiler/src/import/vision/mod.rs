//! Turns a projector's file into the graph of its image encoder.
//!
//! [`Projector`] has what the keys say. The graph reads the tensors as `crate::projector` rewrites them: without
//! the `v.` of their names, with `proj.` for `mm.`, and in shapes that the kernels take.

mod encoder;
mod heads;
mod projector;

use sinter_gguf::Model;
use sinter_ir::Type;

pub use self::projector::{ImageTokens, Kind, Projector, padded_columns, padded_head};
use super::hyperparameters::Hyperparameters;
use super::{ImportOptions, Imported, Importer, Result};

/// What stands in the place of an architecture's name in its keys.
pub const KEYS: &str = "clip.vision";

/// Returns the width of its rows too.
pub fn import(model: &Model, projector: &Projector, model_index: u32) -> Result<(Imported, u32)> {
    let read = Default::default();
    let keys = Hyperparameters::new(model.metadata(), KEYS, &read)?;
    let mut importer =
        Importer::of_encoder(model, keys, ImportOptions { model_index, ..Default::default() })?;
    let states = encoder::build(&mut importer, projector)?;
    let rows = heads::build(&mut importer, projector, &states)?;
    let Type::Activation(activation) = *importer.ty(rows) else {
        unreachable!("a head yields an activation")
    };
    let imported = importer.finish(rows)?;
    Ok((Imported { architecture: projector.name.to_owned(), warning: None, ..imported }, activation.width))
}
