//! GLM 5: as DeepSeek V3.2, but a layer may take the positions that an earlier one chose.

use sinter_ir::ValueId;

use super::deepseek32;
use crate::import::blocks::{Cues, Indexer, RopeLayout, own_or_shared};
use crate::import::{Importer, Result};

/// Early files of GLM 5.2 do not list the layers that choose, and only this context tells them from GLM 5.1.
const SHARING_CONTEXT: u32 = 1 << 20;

pub fn build(model: &mut Importer) -> Result<ValueId> {
    deepseek32::build_with(model, positions)
}

fn positions(model: &mut Importer, cues: Cues) -> Result<ValueId> {
    let layer = model.keys.layer;
    let usually_chooses = model.trained_context < SHARING_CONTEXT || layer < 2 || layer % 4 == 2;
    own_or_shared(model, usually_chooses, |model| {
        Indexer::read(model)?.by_position(model, cues, RopeLayout::Adjacent)
    })
}
