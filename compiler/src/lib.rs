//! Compiles GGUF language models to Sinter plans.
//!
//! ```text
//! GGUF metadata -> graph -> devices assigned -> fused -> schedule + memory map -> kernels -> code -> plan
//!        import        placement           passes        schedule, memory                      emit
//! ```
//!
//! `blueprint` runs the stages before `emit`. `report`, `inspect` and `verify` read what they decided.
//!
//! ```no_run
//! use sinter_compiler::{Model, Options, compile};
//!
//! let options = Options { context: Some(8192), sequences: 4, ..Options::default() };
//! let report = compile(&Model::open("model.gguf")?, &options, "model.plan")?;
//! println!("{report}");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blueprint;
mod cost;
mod decode;
mod emit;
mod error;
mod family;
mod fit;
#[doc(hidden)]
pub mod import;
mod inspect;
mod levels;
mod local;
mod lora;
mod memory;
mod models;
mod offload;
mod options;
mod passes;
mod placement;
mod projector;
mod report;
mod schedule;
mod speculation;
mod verify;
mod vision;
mod zeros;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use error::{Error, Result};
pub use import::ImportError;
#[doc(hidden)]
pub use inspect::{CodeForm, all_kernel_code, inspect, inspect_import, inspect_models, kernel_code};
#[doc(hidden)]
pub use local::{add_every_gpu, resolve_vendors};
#[doc(hidden)]
pub use lora::{Adapter, add_adapters};
#[doc(hidden)]
pub use models::{Companion, Models};
pub use options::{CacheType, Constraints, Options, Override, TargetSpec, Weights};
#[doc(hidden)]
pub use options::{FoundGpu, parse_bytes};
pub use passes::OPTIONAL_RULES;
pub use projector::Projector;
pub use report::{
    DeviceReport, EmbeddingReport, ExpertCacheReport, ImageReport, ModelReport, ProgramReport, Report,
    SpeculationReport, StreamingReport,
};
#[doc(inline)]
pub use sinter_codegen::CpuCodegen;
pub use sinter_gguf::Model;
pub use sinter_plan::{Limits, Pooling, SpecType};
pub use verify::{Difference, Verification, verify};

use blueprint::Blueprint;
use emit::Attachments;
use sinter_plan::PlanWriter;
use sinter_text::{SamplerSettings, Tokenizer, TokenizerError};

/// Compiles a model to a plan at `output`. The same input gives the same bytes, and a failure
/// leaves an earlier file at that path whole.
pub fn compile(model: &Model, options: &Options, output: impl AsRef<Path>) -> Result<Report> {
    compile_models(Models::only(model), options, output.as_ref())
}

/// [`compile`] with a draft model or a drafter's file, for speculative decoding.
pub fn compile_with_drafter(
    model: &Model,
    drafter: &Model,
    options: &Options,
    output: impl AsRef<Path>,
) -> Result<Report> {
    compile_models(Models { drafter: Some(drafter), ..Models::only(model) }, options, output.as_ref())
}

/// [`compile`] with an image encoder. Its tensors pass through a temporary file.
pub fn compile_with_projector(
    model: &Model,
    projector: &mut Projector,
    options: &Options,
    output: impl AsRef<Path>,
) -> Result<Report> {
    compile_models(
        Models { projector: Some(projector.rewrite()?), ..Models::only(model) },
        options,
        output.as_ref(),
    )
}

/// [`compile`] for a plan with several graphs.
#[doc(hidden)]
pub fn compile_models(models: Models, options: &Options, output: &Path) -> Result<Report> {
    if is_gguf(output) {
        return Err(Error::Refused(format!(
            "{} is a GGUF model, and would be overwritten",
            output.display()
        )));
    }
    let plan = PlanWriter::create(output)?;
    let Decided { blueprint, text, mut report } = decide(models, options)?;
    if options.weights != Weights::External {
        report.warnings.extend(models.iter().filter_map(zeros::warning));
    }
    let attachments = Attachments { text, inspection: inspect::record(&blueprint, &report).to_bytes() };
    let plan_bytes = emit::write_plan(plan, blueprint, &attachments, models, options)?;
    Ok(Report { plan_bytes: Some(plan_bytes), ..report })
}

/// Makes every decision of [`compile`], but lowers no code, reads no weights and writes nothing.
pub fn dry_run(model: &Model, options: &Options) -> Result<Report> {
    dry_run_models(Models::only(model), options)
}

/// [`dry_run`] for a plan with several graphs.
#[doc(hidden)]
pub fn dry_run_models(models: Models, options: &Options) -> Result<Report> {
    Ok(decide(models, options)?.report)
}

/// The tokenizer of a model, which need hold no tensors.
pub fn tokenizer(model: &Model) -> Result<Tokenizer> {
    Ok(Tokenizer::new(&import::text(model)?.ok_or(TokenizerError::NoVocabulary)?)?)
}

struct Decided {
    blueprint: Blueprint,
    /// The tokenizer and the chat template, as a plan stores them.
    text: Option<Vec<u8>>,
    report: Report,
}

fn decide(models: Models, options: &Options) -> Result<Decided> {
    let blueprint = Blueprint::new(models, options)?;
    let mut report = Report::new(&blueprint, options);
    let text = import::text(models.main)?;
    if let Some(text) = &text {
        // A tokenizer that cannot be built is refused now, not when the plan is run.
        report.warnings.extend_from_slice(Tokenizer::new(text)?.warnings());
        report
            .warnings
            .extend(blueprint.vision.iter().filter_map(|vision| vision::marker_warning(vision, text)));
        let unusable = SamplerSettings::with_keys(&text.sampling).1.into_iter().map(str::escape_debug);
        report.warnings.extend(
            unusable.map(|key| format!("general.sampling.{key} is unknown or out of range, and is not used")),
        );
    }
    Ok(Decided { blueprint, text: text.map(|text| text.to_bytes()), report })
}

fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"GGUF"
}
