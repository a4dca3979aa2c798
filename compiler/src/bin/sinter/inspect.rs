//! `sinter inspect` and `sinter diff`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use sinter_codegen::Form;
use sinter_compiler::CodeForm;
use sinter_flags::files;
use sinter_inspect::{Inspection, Layers, Profile, Selection, Stage, json_text};
use sinter_plan::PlanFile;

use crate::arguments::Choices;
use crate::input::Input;
use crate::job::Job;
use crate::{print, read_at_most};

const LARGEST_PROFILE_MIB: u64 = 16;

#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    input: Input,
    /// Show the graph of this entry point [default: logits]
    #[arg(long, value_name = "NAME")]
    entry_point: Option<String>,
    /// The stage to show [default: fused; a summary if nothing else is asked for]
    #[arg(long, value_enum)]
    stage: Option<StageName>,
    /// [default: by the extension of -o, or text]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Show one layer only, counted from 0
    #[arg(long, value_name = "N")]
    layer: Option<u32>,
    /// Do not fold identical layers into one
    #[arg(long, conflicts_with = "layer")]
    all_layers: bool,
    /// Show only the program that runs a step of N tokens
    #[arg(long, value_name = "N")]
    tokens: Option<u32>,
    /// List the kernels
    #[arg(long, conflicts_with_all = ["stage", "format", "layer", "all_layers", "tokens", "profile", "kernel"])]
    kernels: bool,
    /// Print a kernel's code. NAME is the kernel, DEVICE:KERNEL, or a value that it computes
    #[arg(long, value_name = "NAME", conflicts_with_all = ["stage", "format", "layer", "all_layers", "profile"])]
    kernel: Option<String>,
    /// The form of that code
    #[arg(long, value_enum, default_value = "ir", requires = "kernel")]
    code: CodeName,
    /// The output of `sinter-run profile --json`, to lay over the graph of an HTML page
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Write to a file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    choices: Choices,
}

#[derive(Args)]
pub struct Diff {
    #[arg(value_name = "A.plan")]
    old: PathBuf,
    #[arg(value_name = "B.plan")]
    new: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum StageName {
    Imported,
    Fused,
    Placed,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
    Dot,
    Svg,
    Html,
}

#[derive(Clone, Copy, ValueEnum)]
enum CodeName {
    /// The kernel IR
    Ir,
    /// Cranelift's IR
    Clif,
    /// LLVM's IR
    Llvm,
    /// Assembly, which for an NVIDIA GPU is PTX
    #[value(alias = "ptx")]
    Asm,
}

impl Inspect {
    pub fn run(&self) -> Result<()> {
        self.output.as_deref().map(files::refuse_to_overwrite).transpose()?;
        let extension = self.output.as_ref().and_then(|output| output.extension()?.to_str());
        let format = self.format.or_else(|| Format::from_str(extension?, true).ok());
        ensure!(self.profile.is_none() || format == Some(Format::Html), "--profile needs --format html");
        let mut inspection = self.open(format)?;
        if let Some(name) = &self.entry_point {
            inspection.show(name)?;
        }
        let text = self.render(&inspection, format)?;
        match &self.output {
            Some(output) => files::write_all(&[(output.clone(), text.into_bytes())]),
            None => print(&text),
        }
    }

    fn open(&self, format: Option<Format>) -> Result<Inspection> {
        let (path, options) = (&self.input.path()?, self.choices.options());
        if files::is_plan(path) {
            ensure!(
                self.choices.are_default(),
                "{} is a plan, whose targets and limits are already fixed",
                path.display()
            );
            return open_plan(path);
        }
        let job = Job::open(&self.input, &self.choices)?.adapted()?;
        Ok(match self.stage {
            Some(StageName::Imported) if format != Some(Format::Html) && self.entry_point.is_none() => {
                sinter_compiler::inspect_import(&job.main, &options)?
            }
            _ => sinter_compiler::inspect_models(job.models(), &options)?,
        })
    }

    fn render(&self, inspection: &Inspection, format: Option<Format>) -> Result<String> {
        if self.kernels {
            return Ok(inspection.kernel_list());
        }
        if let Some(name) = &self.kernel {
            let form = match self.code {
                CodeName::Ir => CodeForm::KernelIr,
                CodeName::Clif => CodeForm::Lowered(Form::Clif),
                CodeName::Llvm => CodeForm::Lowered(Form::LlvmIr),
                CodeName::Asm => CodeForm::Lowered(Form::Assembly),
            };
            return Ok(sinter_compiler::kernel_code(inspection, name, self.tokens, form)?);
        }
        let stage = match self.stage {
            Some(StageName::Imported) => Stage::Imported,
            Some(StageName::Fused) | None => Stage::Fused,
            Some(StageName::Placed) => Stage::Placed,
        };
        let layers =
            self.layer.map_or(if self.all_layers { Layers::All } else { Layers::Folded }, Layers::Only);
        let selection = Selection { stage, layers, tokens: self.tokens };
        Ok(match format {
            None if self.stage.is_none() && layers == Layers::Folded && self.tokens.is_none() => {
                inspection.summary()
            }
            None | Some(Format::Text) => inspection.text(selection)?,
            Some(Format::Json) => json_text(&inspection.json(selection)?) + "\n",
            Some(Format::Dot) => inspection.dot(selection)?,
            Some(Format::Svg) => inspection.svg(selection)?,
            Some(Format::Html) => {
                let read = |path: &PathBuf| {
                    read_profile(path, inspection)
                        .map_err(|error| anyhow!("cannot use {}: {error}", path.display()))
                };
                let profile = self.profile.as_ref().map(read).transpose()?;
                inspection.html(selection, &sinter_compiler::all_kernel_code(inspection), profile.as_ref())?
            }
        })
    }
}

impl Diff {
    pub fn run(&self) -> Result<()> {
        print(&open_plan(&self.old)?.diff(&open_plan(&self.new)?))
    }
}

fn open_plan(path: &Path) -> Result<Inspection> {
    Ok(Inspection::of_plan(&PlanFile::open(path)?)?)
}

fn read_profile(path: &Path, inspection: &Inspection) -> Result<Profile> {
    Ok(Profile::parse(&read_at_most(path, LARGEST_PROFILE_MIB)?, inspection)?)
}
