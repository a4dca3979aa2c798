//! A loaded plan, and calls of its entry points.

use std::ops::Range;

use sinter_plan::{
    Capacity, Command, Embedding, IMAGE, LOGITS, Limits, PlanFile, RowCount, StepCounts, Vision,
};

use crate::entry_point::{EntryPoint, Part};
use crate::image::Encoder;
use crate::inputs::StepInputs;
use crate::machine::Machine;
use crate::offload::Offloader;
use crate::profile::Profile;
use crate::state::SlottedState;
use crate::{
    Batch, Drafting, InputError, KernelTime, OffloadCounts, Options, Patches, Probe, Result, Rows, Span,
};

/// A plan with its weights, KV cache and threads, ready to run steps.
///
/// All memory is taken at load. The thread that calls [`step`](Self::step) shares in the work.
pub struct Engine {
    /// The first yields the logits.
    entry_points: Vec<EntryPoint>,
    machine: Machine,
    inputs: StepInputs,
    encoder: Option<Encoder>,
    state: SlottedState,
    capacity: Capacity,
    drafting: Option<Drafting>,
    vocabulary: u32,
    runs_only_on_gpus: bool,
    profile: Option<Profile>,
}

impl Engine {
    /// Checks the processor, drivers, GPUs and free memory, and only then moves weights.
    ///
    /// A plan holds machine code: load only plans that you would trust as programs.
    pub fn load(plan: &PlanFile, options: &Options) -> Result<Self> {
        Self::load_with_progress(plan, options, &|_, _| {})
    }

    /// As [`load`](Self::load), calling `progress(done, total)` with bytes of weights, from any thread.
    pub fn load_with_progress(
        plan: &PlanFile,
        options: &Options,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<Self> {
        let suited = options.for_local_gpus(plan)?;
        let plan = suited.as_ref().unwrap_or(plan);
        let manifest = plan.manifest();
        let capacity = options.capacity(plan)?;
        let drafting = options.speculation.resolve(manifest)?;
        let mut machine = Machine::load(plan, options, progress)?;
        let mut entry_points = Vec::new();
        for described in manifest.entry_points.iter().filter(|described| described.name != IMAGE) {
            let mut entry_point = EntryPoint::load(described, capacity, &mut machine)?;
            let decode = StepCounts { tokens: 1, outputs: 1, spans: 1 };
            entry_point.pipeline(1, Part::Whole).prepare(decode, &mut machine)?;
            entry_points.push(entry_point);
        }
        let encoder = Encoder::load(manifest, &mut machine)?;
        let state = SlottedState::new(&manifest.devices, drafting.map_or(0, |drafting| drafting.max_drafts));
        let state_slots = state.slots(capacity.limits);
        let largest_vocabulary = entry_points.iter().filter_map(|each| each.vocabulary).max().unwrap_or(0);
        let inputs = StepInputs::new(manifest, capacity, largest_vocabulary, state_slots);
        let vocabulary = manifest.model.vocabulary;
        let runs_only_on_gpus = manifest.commands().all(|command| matches!(command, Command::Launch { .. }));
        Ok(Self {
            entry_points,
            machine,
            inputs,
            encoder,
            state,
            capacity,
            drafting,
            vocabulary,
            runs_only_on_gpus,
            profile: None,
        })
    }

    /// The plan's limits, lowered by the options.
    pub fn limits(&self) -> Limits {
        self.capacity.limits
    }

    /// The length of a row of logits.
    pub fn vocabulary(&self) -> u32 {
        self.vocabulary
    }

    /// The pages of the KV pool, each of [`PAGE_POSITIONS`](crate::PAGE_POSITIONS) positions. They are
    /// enough for every sequence to fill its context, unless `--kv-tokens` or
    /// [`Options::kv_tokens`] asked for fewer.
    pub fn pages(&self) -> u32 {
        self.capacity.kv_pages
    }

    /// The number of state slots: one for each sequence if the model has sliding windows or recurrent
    /// state, which lie outside the pages, and otherwise none.
    pub fn seats(&self) -> u32 {
        self.state.slots(self.capacity.limits)
    }

    /// Threads that run host code; 1 where the host runs none.
    pub fn threads(&self) -> u32 {
        self.machine.host.threads()
    }

    /// What has become of the host's weights that GPUs cache or stream, unless the plan has none.
    pub fn offload_counts(&self) -> Option<OffloadCounts> {
        let counts = self.machine.offloaders.iter().flatten().map(Offloader::counts);
        counts.reduce(|sum, each| sum.zip(each, u64::saturating_add))
    }

    /// What makes it slower than the plan expects.
    pub fn warnings(&self) -> Vec<String> {
        let staged = |reason| {
            format!(
                "the host's weights are not pinned, so the driver stages their copies to the GPU, which is slower: {reason}"
            )
        };
        self.machine.host.pin_refusal().map(staged).into_iter().collect()
    }

    /// Times every launch from now on. That slows steps, most of all on a GPU.
    pub fn start_profile(&mut self) {
        self.profile = Some(Profile::default());
    }

    /// Stops timing, and returns the kernels that ran, the costliest first.
    pub fn finish_profile(&mut self) -> Vec<KernelTime> {
        self.profile.take().map_or_else(Vec::new, |profile| profile.finish(&self.machine.devices))
    }

    /// The size of a [`Checkpoint`](crate::Checkpoint).
    #[doc(hidden)]
    pub fn checkpoint_bytes(&self) -> u64 {
        self.slotted_state().checkpoint_bytes
    }

    pub(crate) fn slotted_state(&self) -> &SlottedState {
        &self.state
    }

    /// The devices are idle.
    pub(crate) fn state_and_machine(&mut self) -> Result<(&SlottedState, &mut Machine)> {
        self.machine.wait()?;
        Ok((&self.state, &mut self.machine))
    }
}

/// A step in parts, for Sinter's own crates: `begin`, then any of `write` and `call`, then `read` or `wait`.
/// Work for a GPU is only queued until then, so the caller can do its own meanwhile.
#[doc(hidden)]
impl Engine {
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// For each GPU that takes weights from the host, its name and the bytes a second of its link.
    pub fn links(&self) -> Vec<(&str, f64)> {
        let offloading = self.machine.offloaders.iter().zip(&self.machine.gpus);
        offloading
            .filter_map(|(offloader, gpu)| Some((gpu.name(), offloader.as_ref()?.link_bandwidth())))
            .collect()
    }

    /// Present for a plan that embeds or ranks texts.
    pub fn embedding(&self) -> Option<Embedding> {
        self.inputs.embedding()
    }

    /// The columns of an input that the caller writes, or of an output.
    pub fn port_columns(&self, entry_point: &str, port: &str) -> Option<usize> {
        let ports = &self.entry_points[self.entry_point(entry_point).ok()?].ports;
        ports.iter().find(|own| own.name == port).map(|port| port.columns)
    }

    pub fn drafting(&self) -> Option<Drafting> {
        self.drafting
    }

    /// The bound on the token ids of an entry point that reads some.
    pub fn vocabulary_of(&self, entry_point: &str) -> Option<u32> {
        self.entry_points[self.entry_point(entry_point).ok()?].vocabulary
    }

    /// Whether a call returns as soon as its work is queued.
    pub fn runs_only_on_gpus(&self) -> bool {
        self.runs_only_on_gpus
    }

    pub fn has_entry_point(&self, name: &str) -> bool {
        self.entry_point(name).is_ok()
    }

    /// Whether a state slot that has been written up to `peak` positions can go on from `length`.
    pub fn can_rewind(&self, peak: u32, length: u32) -> bool {
        self.state.still_holds(length, peak)
    }

    /// Starts a step, with its first [`Capacity::outputs`] outputs selected.
    pub fn begin(&mut self, batch: Batch) -> Result<()> {
        self.inputs.fill(batch)?;
        self.machine.stage_step(self.inputs.words())
    }

    /// Fills the start of an input. Floats are given by their bits.
    pub fn write(&mut self, entry_point: &str, input: &str, words: &[u32]) -> Result<()> {
        let index = self.entry_point(entry_point)?;
        let entry_point = &mut self.entry_points[index];
        let port = entry_point.port(input, true)?;
        entry_point.ports[port].write(words, self.inputs.step_number(), &mut self.machine)
    }

    /// Runs an entry point over the step's batch, for the selected outputs.
    pub fn call(&mut self, entry_point: &str) -> Result<()> {
        let index = self.entry_point(entry_point)?;
        self.inputs.check_ids(self.entry_points[index].vocabulary)?;
        self.run(index, if self.inputs.selected().is_empty() { Part::Body } else { Part::Whole })
    }

    /// Selects the step's next outputs, if it has more, and runs the head of the latest call for them.
    pub fn call_for_next_outputs(&mut self, entry_point: &str) -> Result<bool> {
        let index = self.entry_point(entry_point)?;
        if !self.inputs.select_next_outputs() {
            return Ok(false);
        }
        self.machine.stage_step(self.inputs.words())?;
        self.run(index, Part::Head).map(|()| true)
    }

    /// Waits for the calls so far, and lends rows of an output.
    pub fn read(&mut self, entry_point: &str, output: &str, rows: Range<usize>) -> Result<Rows<'_>> {
        let entry_point = &self.entry_points[self.entry_point(entry_point)?];
        let port = &entry_point.ports[entry_point.port(output, false)?];
        let tokens = self.inputs.counts().tokens;
        let count =
            if port.rows == RowCount::Tokens { tokens as usize } else { self.inputs.selected().len() };
        if rows.start > rows.end || rows.end > count || tokens > entry_point.max_tokens() {
            return Err(InputError::Port(format!("{output} has {count} rows, and not {rows:?}")).into());
        }
        let program = entry_point.program_for(tokens);
        port.fetch(program, rows.clone(), &mut self.machine)?;
        Ok(port.fetched(program, rows, &self.machine))
    }

    /// Waits for the calls so far.
    pub fn wait(&mut self) -> Result<()> {
        self.machine.wait()
    }

    /// Sets up a step as [`begin`](Self::begin) does, for running its launches one by one.
    pub fn probe(&mut self, spans: &[Span]) -> Result<Probe<'_>> {
        self.begin(Batch::new(spans))?;
        Probe::new(&mut self.machine, &self.inputs)
    }

    pub(crate) fn inputs(&self) -> &StepInputs {
        &self.inputs
    }

    /// The selected rows of logits, once they have been [read](Self::read).
    pub(crate) fn fetched_logits(&self) -> Rows<'_> {
        let main = &self.entry_points[0];
        let port = main.port(LOGITS, false).expect("a checked manifest has logits");
        let program = main.program_for(self.inputs.counts().tokens);
        main.ports[port].fetched(program, 0..self.inputs.selected().len(), &self.machine)
    }

    fn entry_point(&self, name: &str) -> Result<usize, InputError> {
        let index = self.entry_points.iter().position(|entry_point| entry_point.name == name);
        index.ok_or_else(|| match self.embedding() {
            Some(embedding) if name == LOGITS => InputError::NoLogits(embedding.pooling),
            _ => InputError::Port(format!("this plan has no entry point named {name}")),
        })
    }

    fn run(&mut self, entry_point: usize, part: Part) -> Result<()> {
        let (entry_point, tokens) = (&mut self.entry_points[entry_point], self.inputs.counts().tokens);
        if tokens > entry_point.max_tokens() {
            return Err(
                InputError::StepTokens { tokens: tokens as usize, most: entry_point.max_tokens() }.into()
            );
        }
        let pipeline = entry_point.pipeline(tokens, part);
        let started = pipeline.start(&self.inputs, &mut self.machine, self.profile.as_mut());
        let checked = started.and_then(|()| self.machine.host.check_weights());
        checked.inspect_err(|_| drop(self.machine.wait()))
    }
}

/// The image encoder, for Sinter's own crates: write its inputs, and then run each stage in turn. The rows stay
/// on their device until the next image is encoded.
#[doc(hidden)]
impl Engine {
    pub fn vision(&self) -> Option<&Vision> {
        self.encoder.as_ref().map(|encoder| &encoder.vision)
    }

    pub fn image_port_columns(&self, port: &str) -> Option<usize> {
        self.encoder.as_ref()?.ports.iter().find(|own| own.name == port).map(|port| port.columns)
    }

    /// Fills the start of an input, or puts back rows that were [read](Self::read_image_rows).
    pub fn write_image_port(&mut self, port: &str, words: &[u32]) -> Result<()> {
        self.encoder.as_mut().ok_or(InputError::NoImages)?.write(port, words, &mut self.machine)
    }

    /// Returns when the stage has ended.
    pub fn run_image_stage(&mut self, patches: &Patches, stage: usize) -> Result<()> {
        let encoder = self.encoder.as_mut().ok_or(InputError::NoImages)?;
        encoder.run(patches, stage, &mut self.machine, self.profile.as_mut())
    }

    pub fn read_image_rows(&mut self, rows: usize) -> Result<Rows<'_>> {
        self.encoder.as_ref().ok_or(InputError::NoImages)?.read(rows, &mut self.machine)
    }
}
