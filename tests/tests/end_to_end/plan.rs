//! Compiles a model and runs it, through the libraries.

use std::path::Path;

use sinter_compiler::{
    CacheType, CpuCodegen, Model, Options, Projector, Report, compile, compile_with_drafter,
    compile_with_projector,
};
use sinter_runtime::{Engine, PAGE_POSITIONS, PlanFile, Span};
use sinter_tests::cases::Case;
use sinter_tests::drafting::Pair;
use sinter_tests::{File, Random};
use tempfile::TempDir;

/// One row for each position.
pub type Logits = Vec<Vec<f32>>;

#[derive(Clone, Copy, Debug)]
pub enum BackEnd {
    Native,
    Cranelift,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Simulated(&'static str),
}

impl BackEnd {
    pub const SM_90: Self = Self::Simulated("sim:sm_90");

    pub fn options_for(self, case: &Case) -> Options {
        let cache = match case.cache {
            "q8_0" => CacheType::Q8_0,
            "q4_0" => CacheType::Q4_0,
            _ => CacheType::F16,
        };
        Options { cache_k: cache, cache_v: cache, ..self.options(case.tokens) }
    }

    pub fn options(self, context: u32) -> Options {
        let (target, cpu_codegen) = match self {
            Self::Native => ("cpu", CpuCodegen::Auto),
            Self::Cranelift => ("cpu", CpuCodegen::Cranelift),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => ("cpu:x86-64-v3", CpuCodegen::Auto),
            Self::Simulated(target) => (target, CpuCodegen::Auto),
        };
        let targets = vec![target.parse().unwrap()];
        Options { targets, cpu_codegen, context: Some(context), ..Options::default() }
    }
}

pub struct Plan {
    pub file: PlanFile,
    _folder: TempDir,
}

impl Plan {
    pub fn new(model: &File, options: &Options) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self::beside(&model.write(folder.path()), folder, options)
    }

    /// Compiles a model that lies in `folder`.
    pub fn beside(model: &Path, folder: TempDir, options: &Options) -> Self {
        let path = folder.path().join("model.plan");
        compile(&Model::open(model).unwrap(), options, &path).unwrap_or_else(|error| panic!("{error}"));
        Self { file: PlanFile::open(path).unwrap(), _folder: folder }
    }

    pub fn with_projector(model: &File, projector: &File, options: &Options) -> Self {
        let (folder, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (path, main) =
            (folder.path().join("model.plan"), Model::open(model.write(folder.path())).unwrap());
        let mut projector =
            Projector::open(projector.write(other.path())).unwrap_or_else(|error| panic!("{error}"));
        compile_with_projector(&main, &mut projector, options, &path)
            .unwrap_or_else(|error| panic!("{error}"));
        Self { file: PlanFile::open(path).unwrap(), _folder: folder }
    }

    pub fn of_pair(pair: &Pair, options: &Options) -> Self {
        Self::try_pair(pair, options).unwrap_or_else(|error| panic!("{error}")).0
    }

    pub fn try_pair(pair: &Pair, options: &Options) -> sinter_compiler::Result<(Self, Report)> {
        let (folder, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (path, main) = (folder.path().join("model.plan"), Model::open(pair.target.write(folder.path()))?);
        let report = match &pair.drafter {
            Some(drafter) => {
                compile_with_drafter(&main, &Model::open(drafter.write(other.path()))?, options, &path)?
            }
            None => compile(&main, options, &path)?,
        };
        Ok((Self { file: PlanFile::open(path).unwrap(), _folder: folder }, report))
    }

    /// Has one thread, since tests run side by side.
    pub fn engine(&self) -> Engine {
        self.engine_with(sinter_runtime::Options { threads: Some(1), ..Default::default() })
    }

    /// Its simulated GPUs report races and reads of unwritten memory.
    pub fn strict_engine(&self) -> Engine {
        self.engine_with(sinter_runtime::Options {
            threads: Some(1),
            strict_simulation: true,
            ..Default::default()
        })
    }

    pub fn engine_with(&self, options: sinter_runtime::Options) -> Engine {
        Engine::load(&self.file, &options).unwrap_or_else(|error| panic!("{error}"))
    }
}

/// The logits of `ids[first..]`, fed `step` at a time to a sequence that holds the earlier ids.
pub fn run(engine: &mut Engine, ids: &[u32], first: usize, step: usize) -> Logits {
    let pages: Vec<u32> = (0..engine.pages()).collect();
    let mut rows = Vec::new();
    for (position, tokens) in (first as u32..).step_by(step).zip(ids[first..].chunks(step)) {
        rows.extend(run_step(
            engine,
            &[Span { tokens, position, pages: &pages, seat: Some(0), outputs: tokens.len() as u32 }],
        ));
    }
    rows
}

/// Puts ids in the KV cache for [`run`], without logits.
pub fn fill_cache(engine: &mut Engine, ids: &[u32]) {
    let (pages, step): (Vec<u32>, _) = ((0..engine.pages()).collect(), engine.limits().step_tokens as usize);
    for (position, tokens) in (0..).step_by(step).zip(ids.chunks(step)) {
        run_step(engine, &[Span { tokens, position, pages: &pages, seat: Some(0), outputs: 0 }]);
    }
}

/// The logits of each sequence, when all run together on shuffled pages. Steps take the sequences
/// in changing order, and range from one token of one sequence to many tokens of all.
pub fn run_together(engine: &mut Engine, sequences: &[Vec<u32>]) -> Vec<Logits> {
    let mut random = Random::new(4);
    let mut pages: Vec<u32> = (0..engine.pages()).collect();
    random.shuffle(&mut pages);
    let pages: Vec<&[u32]> =
        pages.chunks(engine.limits().context.div_ceil(PAGE_POSITIONS) as usize).collect();
    let mut logits = vec![Logits::new(); sequences.len()];
    let all = sequences.len();
    for (most_sequences, most_tokens) in [(all, 1), (2, 2), (all, 40), (1, 1), (3, 7)].into_iter().cycle() {
        let mut unfinished: Vec<_> = (0..all).filter(|&at| logits[at].len() < sequences[at].len()).collect();
        if unfinished.is_empty() {
            break;
        }
        random.shuffle(&mut unfinished);
        let (mut spans, mut owners) = (Vec::new(), Vec::new());
        for &at in unfinished.iter().take(most_sequences) {
            let room = engine.limits().step_tokens as usize - owners.len();
            let rest = &sequences[at][logits[at].len()..];
            let count = (random.between(1, most_tokens) as usize).min(rest.len()).min(room);
            let (tokens, position) = (&rest[..count], logits[at].len() as u32);
            spans.extend((count > 0).then_some(Span {
                tokens,
                position,
                pages: pages[at],
                seat: Some((all - 1 - at) as u32),
                outputs: count as u32,
            }));
            owners.extend(vec![at; count]);
        }
        for (owner, row) in owners.into_iter().zip(run_step(engine, &spans)) {
            logits[owner].push(row);
        }
    }
    logits
}

pub fn run_step(engine: &mut Engine, spans: &[Span]) -> Logits {
    let mut rows = Vec::new();
    let mut next = Some(engine.step(spans).unwrap_or_else(|error| panic!("{error}")));
    while let Some(logits) = next {
        rows.extend(logits.rows().map(<[f32]>::to_vec));
        next = logits.next_rows().unwrap_or_else(|error| panic!("{error}"));
    }
    assert_eq!(rows.len() as u32, spans.iter().map(|span| span.outputs).sum::<u32>());
    rows
}

#[track_caller]
pub fn assert_same_bits(actual: &Logits, expected: &Logits, what: &str) {
    let bits = |row: &[f32]| row.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    assert_eq!(actual.len(), expected.len(), "{what}");
    let differing = actual.iter().zip(expected).position(|(actual, expected)| bits(actual) != bits(expected));
    assert_eq!(differing, None, "{what}: the logits at a position differ");
}
