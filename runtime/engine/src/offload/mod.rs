//! Runs the host's experts and dense matrices on a GPU, from copies that it caches or streams.
//!
//! ```text
//! GPU    route, download | the cache's |    | wave 0 | wave 1 |          | add
//! link                         | wave 0     | wave 1 | for later steps ..
//! host                dispatch | its own experts ............... | upload
//! ```
//!
//! A layer's routing depends on all earlier layers, so their waves have ended when it is dispatched.

mod counts;
mod slots;
mod split;

use std::cmp::Reverse;
use std::ops::Range;
use std::time::{Duration, Instant};

use sinter_plan::offload::{ABSENT, IN_OTHER_WAVE, Offload, TABLE_UNIT_BYTES, WeightGroup, table_words};
use sinter_plan::{Address, Dispatch, HostInput, Manifest, Region, StepCounts};

pub use self::counts::OffloadCounts;
use self::slots::Slots;
use self::split::{LinkTime, Split};
use crate::gpu::{Event, Gpu, Link, Segment};
use crate::host::Host;
use crate::profile::{Activity, Profile};
use crate::{Error, Result};

/// What an upload for the present step costs beyond its bytes: the calls, the repacking, and a further wave.
const WAVE_SECONDS: f64 = 45e-6;

/// A staged copy holds up the step, so filling the cache by them gets only one part in this many of the time.
const STAGED_FILL_PAUSE: f64 = 8.0;

/// One GPU's part.
pub(crate) struct Offloader {
    /// Its place in the plan's devices.
    device: usize,
    groups: Vec<Group>,
    pool: u64,
    wave_bytes: u64,
    link: Link,
    split: Split,
    /// In pinned memory, an expert table for each wave.
    tables: *mut i32,
    /// For each wave: its weights have arrived, and its launches have ended.
    waves: Vec<[Event; 2]>,
    /// The same for a prefetch, and for the launches before it.
    prefetch: [Event; 2],
    /// For each expert of the latest dispatch, its rows.
    rows: Vec<u32>,
    hits: Vec<u32>,
    misses: Vec<u32>,
    /// The group whose `misses` the host has computed, until the cache has been offered them.
    unoffered: Option<usize>,
    counts: OffloadCounts,
}

/// The launches of a dispatch, in one step.
pub(crate) struct Wave<'a> {
    pub launches: &'a mut Segment,
    pub counts: StepCounts,
    pub profile: Option<&'a mut Profile>,
}

struct Group {
    weights: WeightGroup,
    slots: Slots,
    /// In pinned memory, the expert table of its slots.
    table: *mut i32,
    /// Marks the arrival of the latest experts in its slots, for which the next step must wait.
    filled: Event,
    is_filling: bool,
}

impl Offloader {
    /// # Safety
    /// The host must be the manifest's, and outlive the work of the GPU's queues.
    pub unsafe fn new(
        manifest: &Manifest,
        (device, offload): (usize, &Offload),
        gpu: &mut Gpu,
        host: &Host,
        host_share: Option<f64>,
    ) -> Result<Self> {
        let address = |buffer| gpu.address(Address { region: Region::Cache(buffer), offset: 0 });
        let staging_bytes = manifest.devices[device].caches[offload.staging as usize].page_bytes;
        let (pool, staging) = (address(offload.pool), (address(offload.staging), staging_bytes));
        let weights = (host.region(Region::Weights).cast_const(), manifest.devices[0].weights_bytes);
        // SAFETY: the caller's promise, and a checked manifest's groups lie in the weights.
        let link = unsafe { Link::new(gpu, weights, staging, host.pin_refusal().is_none()) }?;

        let most = |of: fn(&WeightGroup) -> u32| offload.groups.iter().map(of).max().unwrap_or(1) as usize;
        let (waves, experts) =
            (most(|group| group.members.div_ceil(group.wave)), most(|group| table_words(group.members)));
        let mut events = || Ok([gpu.create_event()?, gpu.create_event()?]);
        let (prefetch, waves) = (events()?, (0..waves).map(|_| events()).collect::<Result<Vec<_>>>()?);
        let tables =
            gpu.allocate_pinned((4 * (waves.len() + offload.groups.len()) * experts) as u64)?.cast::<i32>();
        let group = |(index, weights): (usize, &WeightGroup)| {
            let table = tables.wrapping_add((waves.len() + index) * experts);
            let slots = Slots::new(weights.members, weights.slots);
            Ok(Group {
                weights: weights.clone(),
                slots,
                table,
                filled: gpu.create_event()?,
                is_filling: false,
            })
        };
        Ok(Self {
            device,
            groups: offload.groups.iter().enumerate().map(group).collect::<Result<_>>()?,
            pool,
            wave_bytes: offload.wave_bytes,
            link,
            split: Split::new(offload, host_share),
            tables,
            waves,
            prefetch,
            rows: Vec::with_capacity(experts),
            hits: Vec::with_capacity(experts),
            misses: Vec::with_capacity(experts),
            unoffered: None,
            counts: OffloadCounts::default(),
        })
    }

    pub fn counts(&self) -> OffloadCounts {
        OffloadCounts { link_bytes: self.link.sent_bytes, ..self.counts }
    }

    pub fn link_bandwidth(&self) -> f64 {
        self.link.bandwidth
    }

    pub fn host_took(&mut self, time: Duration) {
        self.split.host_took(time);
    }

    pub fn prefetch(&mut self, gpu: &mut Gpu, group: u32, buffer: u32) -> Result<()> {
        let ([arrived, vacated], to) =
            (self.prefetch, gpu.address(Address { region: Region::Cache(buffer), offset: 0 }));
        gpu.record(vacated)?;
        self.link.send(gpu, (&self.groups[group as usize].weights, &[0]), to, (Some(vacated), Some(arrived)))
    }

    pub fn await_prefetch(&mut self, gpu: &mut Gpu, profile: Option<&mut Profile>) -> Result<()> {
        gpu.follow(self.prefetch[0])?;
        profile.map_or(Ok(()), |profile| time_wait(gpu, self.device, profile))
    }

    /// Queues a wave of all that a layer has in the cache. That needs no routing on the host, so the GPU
    /// computes the hits while the host learns of the misses.
    pub fn run_cached(&mut self, gpu: &mut Gpu, dispatch: &Dispatch, wave: &mut Wave) -> Result<()> {
        let group = &mut self.groups[dispatch.group as usize];
        if group.slots.is_empty() {
            return Ok(());
        }
        if std::mem::take(&mut group.is_filling) {
            gpu.follow(group.filled)?;
        }
        // SAFETY: the table is the group's own, and its last upload ended with an earlier call.
        let table = unsafe {
            std::slice::from_raw_parts_mut(group.table, table_words(group.weights.members) as usize)
        };
        table.fill(ABSENT);
        group.slots.each().for_each(|(slot, expert)| table[expert as usize] = entry(group.offset(slot)));
        // SAFETY: as above.
        unsafe { upload_table(gpu, dispatch, table) }?;
        wave.run(gpu, self.device)
    }

    /// Divides the misses, and queues the GPU's. The routing must have arrived. Returns whether the host has any.
    pub fn dispatch(
        &mut self,
        gpu: &mut Gpu,
        host: &Host,
        dispatch: &Dispatch,
        wave: &mut Wave,
    ) -> Result<bool> {
        let (index, scratch) = (dispatch.group as usize, host.region(Region::Scratch));
        let (rows, used) = (dispatch.rows.of(wave.counts), dispatch.used as usize);
        let has_run = !self.groups[index].slots.is_empty();
        // SAFETY: a checked manifest's routing is aligned and inside the scratch, which nothing writes now.
        let routing = unsafe {
            std::slice::from_raw_parts(
                scratch.add(dispatch.routing as usize).cast::<u32>(),
                2 * used * rows as usize,
            )
        };
        self.look_up(index, routing.chunks(2 * used).map(|row| &row[..used]), gpu)?;

        let (weights, link) = (&self.groups[index].weights, &self.link);
        let link = LinkTime {
            delay: link.backlog() + WAVE_SECONDS,
            each: link.seconds(weights),
            copy: dispatch
                .host_input
                .map_or(0.0, |input| f64::from(rows) * input.row_bytes as f64 / link.bandwidth),
            overlaps: link.is_pinned,
        };
        let uploads = match dispatch.host_table {
            Some(_) => self.split.uploads(
                weights,
                rows,
                self.misses.iter().map(|&expert| self.rows[expert as usize]),
                link,
            ),
            None => self.misses.len(),
        };
        if let Some(offset) = dispatch.host_table {
            // SAFETY: as for the routing, and no thread of the host is at work.
            let table = unsafe {
                std::slice::from_raw_parts_mut(
                    scratch.add(offset as usize).cast::<i32>(),
                    table_words(weights.members) as usize,
                )
            };
            table.fill(ABSENT);
            self.misses[uploads..].iter().for_each(|&expert| table[expert as usize] = 0);
        }
        if let Some(HostInput { from_offset, to_offset, row_bytes }) = dispatch.host_input
            && (uploads < self.misses.len() || dispatch.host_sum.is_none())
        {
            let from = Address { region: Region::Scratch, offset: from_offset };
            // SAFETY: the rows are inside the host's scratch, which is pinned, and the host waits for the fence.
            unsafe {
                gpu.queue_download(scratch.add(to_offset as usize), from, u64::from(rows) * row_bytes)
            }?;
            gpu.set_fence()?;
        }
        self.counts.hits += self.hits.len() as u64;
        self.counts.uploads += uploads as u64;
        self.counts.on_host += (self.misses.len() - uploads) as u64;

        let admitted = self.admit(gpu, index, true, |_, done| done < uploads)?;
        self.misses[admitted..uploads].sort_unstable();
        if std::mem::take(&mut self.groups[index].is_filling) {
            gpu.follow(self.groups[index].filled)?;
        }
        // The sum needs a table even where the GPU has nothing.
        let fewest = usize::from(uploads > 0 || !has_run);
        let waves = (uploads - admitted).div_ceil(self.groups[index].weights.wave as usize).max(fewest);
        for number in 0..waves {
            self.start_wave(gpu, dispatch, number, admitted..uploads)?;
            if uploads > 0 {
                wave.run(gpu, self.device)?;
            }
            if number + 2 < waves {
                gpu.record(self.waves[number][1])?;
            }
        }
        self.misses.drain(..uploads);
        // When the link is free depends on the clock, and a fixed share promises the same bits in each run.
        self.unoffered = (!self.split.is_fixed()).then_some(index);
        Ok(!self.misses.is_empty())
    }

    /// While the link is idle, it brings experts that the host has just computed to the cache.
    pub fn fill_cache(&mut self, gpu: &mut Gpu) -> Result<()> {
        let Some(index) = self.unoffered.take() else { return Ok(()) };
        let seconds = self.link.seconds(&self.groups[index].weights);
        let has_time = |link: &Link, done| link.backlog() < seconds && (link.is_pinned || done == 0);
        let admitted = self.admit(gpu, index, false, has_time)?;
        if !self.link.is_pinned {
            self.link.occupy(admitted as f64 * STAGED_FILL_PAUSE * seconds);
        }
        Ok(())
    }

    /// Sorts a step's experts into hits and misses, the busiest miss first.
    fn look_up<'a>(
        &mut self,
        group: usize,
        routing: impl ExactSizeIterator<Item = &'a [u32]>,
        gpu: &Gpu,
    ) -> Result<()> {
        let Group { weights, slots, .. } = &mut self.groups[group];
        self.rows.clear();
        self.rows.resize(weights.members as usize, 0);
        let tokens = routing.len() as u32;
        for &expert in routing.flatten() {
            let fault = || Error::Driver {
                device: gpu.name().into(),
                message: format!("a routing names expert {expert} of {}", weights.members),
            };
            *self.rows.get_mut(expert as usize).ok_or_else(fault)? += 1;
        }
        let used = (0..weights.members).filter(|&expert| self.rows[expert as usize] > 0);
        slots.touch(tokens, &self.rows);
        self.hits.clear();
        self.misses.clear();
        used.for_each(|expert| {
            if slots.find(expert).is_some() { &mut self.hits } else { &mut self.misses }.push(expert)
        });
        // Floats that are not negative are in the order of their bits.
        let rank =
            |&expert: &u32| Reverse((self.rows[expert as usize], slots.count(expert).to_bits(), expert));
        self.misses.sort_unstable_by_key(rank);
        Ok(())
    }

    /// Sends the first misses to slots, while there are any to have and `goes_on`. Returns their number.
    fn admit(
        &mut self,
        gpu: &mut Gpu,
        group: usize,
        are_needed: bool,
        goes_on: impl Fn(&Link, usize) -> bool,
    ) -> Result<usize> {
        let (group, mut done) = (&mut self.groups[group], 0);
        while let Some(&expert) = self.misses.get(done)
            && goes_on(&self.link, done)
            && let Some(slot) = group.slots.admit(expert, are_needed)
        {
            self.link.send(gpu, (&group.weights, &[expert]), self.pool + group.offset(slot), (None, None))?;
            done += 1;
        }
        if done > 0 {
            group.is_filling = true;
            gpu.on_weights_queue(|gpu| gpu.record(group.filled))?;
        }
        Ok(done)
    }

    /// Queues a wave's weights and its table. The misses before `streamed` have got slots, and join the first.
    fn start_wave(
        &mut self,
        gpu: &mut Gpu,
        dispatch: &Dispatch,
        number: usize,
        streamed: Range<usize>,
    ) -> Result<()> {
        let group = &self.groups[dispatch.group as usize];
        let words = table_words(group.weights.members) as usize;
        // SAFETY: there is a table for each wave, and the uploads of the last dispatch's have ended.
        let table = unsafe { std::slice::from_raw_parts_mut(self.tables.add(number * words), words) };
        table.fill(ABSENT);
        self.hits
            .iter()
            .chain(&self.misses[..streamed.end])
            .for_each(|&expert| table[expert as usize] = IN_OTHER_WAVE);
        for &expert in self.misses[..streamed.start].iter().filter(|_| number == 0) {
            table[expert as usize] = entry(group.offset(group.slots.find(expert).expect("it was admitted")));
        }
        if let Some(members) = self.misses[streamed].chunks(group.weights.wave as usize).nth(number) {
            let start = (number % 2) as u64 * self.wave_bytes;
            for (index, &expert) in (0..).zip(members) {
                table[expert as usize] = entry(start + index * group.weights.member_bytes);
            }
            let (vacated, arrived) =
                (number.checked_sub(2).map(|earlier| self.waves[earlier][1]), self.waves[number][0]);
            self.link.send(gpu, (&group.weights, members), self.pool + start, (vacated, Some(arrived)))?;
            gpu.follow(arrived)?;
        }
        // SAFETY: the table is next written in a later dispatch.
        unsafe { upload_table(gpu, dispatch, table) }
    }
}

/// In an expert table, for an offset in the pool.
fn entry(offset: u64) -> i32 {
    (offset / TABLE_UNIT_BYTES) as i32
}

/// # Safety
/// The table must be pinned, and stay unchanged until the GPU has it.
unsafe fn upload_table(gpu: &mut Gpu, dispatch: &Dispatch, table: &[i32]) -> Result<()> {
    let to = Address { region: Region::Scratch, offset: dispatch.table };
    // SAFETY: the caller's promise.
    unsafe { gpu.queue_upload(to, table.as_ptr().cast(), size_of_val(table) as u64) }
}

fn time_wait(gpu: &mut Gpu, device: usize, profile: &mut Profile) -> Result<()> {
    let start = Instant::now();
    gpu.synchronize()?;
    profile.add(device, Activity::AwaitWeights, start.elapsed());
    Ok(())
}

impl Wave<'_> {
    fn run(&mut self, gpu: &mut Gpu, device: usize) -> Result<()> {
        let Some(profile) = &mut self.profile else { return self.launches.run(gpu, self.counts) };
        time_wait(gpu, device, profile)?;
        self.launches.run_timed(gpu, self.counts, profile)
    }
}

impl Group {
    /// Of a slot in the pool.
    fn offset(&self, slot: u32) -> u64 {
        self.weights.slots_offset + u64::from(slot) * self.weights.member_bytes
    }
}
