//! Joins an image encoder to a language model: what each needs of the other, and the encoder's stages.

use sinter_gguf::Model;
use sinter_ir::{Angles, Graph, Op};
use sinter_plan::vision::Stage;
use sinter_plan::{Capacity, Limits, StepLayout, Vision};
use sinter_text::{EncodeOptions, TextModel, Tokenizer};

use crate::import::vision::{self, ImageTokens, Projector};
use crate::import::{ImageInput, ImportError, ImportOptions, Imported, import};
use crate::models::verified;
use crate::placement::HOST;
use crate::schedule::{Action, Program};
use crate::{Error, Models, Options, Result, Weights};

pub struct Encoder {
    pub imported: Imported,
    projector: Projector,
    width: u32,
}

impl Encoder {
    /// `context` is that of the language model.
    pub fn new(models: Models, options: &Options, context: u32) -> Result<Option<Self>> {
        let Some(model) = models.projector else { return Ok(None) };
        if options.weights == Weights::External {
            return Err(Error::Refused(
                "--mmproj puts the projector's weights in the plan, so it does not go with --weights external".into(),
            ));
        }
        let tokens = ImageTokens {
            least: options.image_min_tokens,
            most: options.image_max_tokens,
            room: context / 2,
        };
        let in_projector = |cause| Error::Refused(format!("in the projector: {cause}"));
        let projector = Projector::read(model, tokens).map_err(in_projector)?;
        let index = models.iter().count() as u32 - 1;
        let (imported, width) = vision::import(model, &projector, index).map_err(in_projector)?;
        Ok(Some(Self { imported: verified(imported)?, projector, width }))
    }

    /// The language model again, now with rows of images among its embeddings, and the capacity that it then needs.
    pub fn join(
        &self,
        model: &Model,
        options: &Options,
        mut capacity: Capacity,
    ) -> Result<(Imported, Capacity)> {
        let (rows, sees_ahead) = (self.projector.most_rows(), self.projector.sees_ahead);
        self.check_width(model)?;
        let images = Some(ImageInput { rows, width: self.width, sees_ahead });
        let imported = verified(import(model, &ImportOptions { images, ..options.for_import(0) })?)?;
        capacity.has_axes = has_sections(&imported.graph);
        if sees_ahead.contains(&true) {
            // A whole image must fit a step, beside a token of each other sequence.
            let limits = &mut capacity.limits;
            limits.step_tokens = limits.step_tokens.max(rows + limits.sequences - 1);
        }
        Ok((imported, capacity))
    }

    pub fn capacity(&self) -> Capacity {
        let patches = self.projector.most_patches();
        let limits =
            Limits { context: patches, sequences: self.projector.most_windows(), step_tokens: patches };
        Capacity { outputs: self.projector.most_rows(), ..Capacity::of(limits) }
    }

    /// A stage is one launch on the host, or what GPUs do of one layer.
    pub fn describe(&self, program: &Program) -> Vision {
        let (capacity, graph) = (self.capacity(), &program.graph);
        let place = |action: &Action| {
            let node = graph.node(action.node());
            (node.layer, node.device == HOST && !node.is_transfer())
        };
        let places = Vec::from_iter(program.actions().map(place));
        let stages = places.chunk_by(|before, after| before == after && !before.1).map(|stage| Stage {
            commands: stage.len() as u32,
            is_windowed: stage[0].0.is_some_and(|layer| self.projector.is_windowed(layer)),
        });
        Vision {
            limits: capacity.limits,
            rows: capacity.outputs,
            step: StepLayout::new(capacity),
            stages: stages.collect(),
            is_bidirectional: self.projector.sees_ahead.contains(&true),
            preparation: self.projector.preparation.clone(),
        }
    }

    fn check_width(&self, model: &Model) -> Result<(), ImportError> {
        let architecture: &str = model.metadata().require("general.architecture")?;
        let count = |key| {
            model.metadata().get::<u32>(&format!("{architecture}.{key}")).map(Option::unwrap_or_default)
        };
        let wanted =
            count("embedding_length")?.saturating_mul(count("n_deepstack_layers")?.saturating_add(1));
        if wanted == self.width {
            return Ok(());
        }
        Err(ImportError::Inconsistent(format!(
            "it takes rows of {wanted} numbers for an image, and the projector gives {}, so that is another model's",
            self.width
        )))
    }
}

/// A model of the right width may still not be the one that its projector was trained with.
pub fn marker_warning(vision: &Vision, text: &TextModel) -> Option<String> {
    let (marker, options) =
        (&vision.preparation.markers[1], EncodeOptions { add_special: false, parse_special: true });
    let is_token = Tokenizer::new(text).ok()?.encode(marker, options).len() == 1;
    (!is_token).then(|| format!("the model has no token {marker}, so the projector may be another model's"))
}

fn has_sections(graph: &Graph) -> bool {
    graph.operations().any(|operation| matches!(operation.op, Op::Angles(Angles { sections: Some(_), .. })))
}
