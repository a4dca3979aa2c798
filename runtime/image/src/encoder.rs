//! Brings the rows of one piece at a time into an engine's buffer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use sinter_plan::IMAGE_ROWS;
use sinter_plan::serving::IMAGE_ROW_BYTES;
use sinter_runtime::{Engine, InputError, Patches, Result};

use crate::Piece;
use crate::patches::Cutter;

/// The state of one engine's image encoder.
#[derive(Default)]
pub struct Encoder {
    held: Option<blake3::Hash>,
    job: Option<Job>,
    /// The rows of recent pieces. The last was used last.
    copies: VecDeque<(blake3::Hash, Vec<u32>)>,
    encoded: u64,
}

struct Job {
    key: blake3::Hash,
    patches: Patches,
    next_stage: usize,
    longest_stage: Duration,
}

impl Encoder {
    pub fn holds(&self, piece: &Piece) -> bool {
        self.held == Some(piece.key)
    }

    pub fn has_begun(&self, piece: &Piece) -> bool {
        self.job.as_ref().is_some_and(|job| job.key == piece.key)
    }

    /// The pieces that it has encoded so far.
    pub fn encoded(&self) -> u64 {
        self.encoded
    }

    /// Puts back the rows of a piece, if it has a copy of them. That leaves any other piece's work as it is.
    pub fn restore(&mut self, engine: &mut Engine, piece: &Piece) -> Result<bool> {
        let index = self.copies.iter().position(|(key, _)| *key == piece.key);
        let Some((key, rows)) = index.and_then(|index| self.copies.remove(index)) else { return Ok(false) };
        self.held = None;
        engine.write_image_port(IMAGE_ROWS, &rows)?;
        self.held = Some(key);
        self.copies.push_back((key, rows));
        Ok(true)
    }

    /// Works on a piece until it [`holds`](Self::holds) it, or until one more stage might end after `time`.
    pub fn advance(&mut self, engine: &mut Engine, piece: &Piece, time: Duration) -> Result<()> {
        let (started, vision) = (Instant::now(), engine.vision().ok_or(InputError::NoImages)?);
        let stages = vision.stages.len();
        let mut job = match self.job.take().filter(|job| job.key == piece.key) {
            Some(job) => job,
            None => {
                let preparation = vision.preparation.clone();
                let cutter = Cutter::new(piece, &preparation);
                cutter.write(engine)?;
                Job { key: piece.key, patches: cutter.patches, next_stage: 0, longest_stage: Duration::ZERO }
            }
        };
        self.held = None;
        loop {
            let stage_started = Instant::now();
            engine.run_image_stage(&job.patches, job.next_stage)?;
            (job.next_stage, job.longest_stage) =
                (job.next_stage + 1, job.longest_stage.max(stage_started.elapsed()));
            if job.next_stage == stages {
                (self.held, self.encoded) = (Some(piece.key), self.encoded + 1);
                return self.keep_copy(engine, piece);
            } else if started.elapsed() + job.longest_stage > time {
                self.job = Some(job);
                return Ok(());
            }
        }
    }

    fn keep_copy(&mut self, engine: &mut Engine, piece: &Piece) -> Result<()> {
        let words = piece.rows * engine.image_port_columns(IMAGE_ROWS).unwrap_or(0);
        let Some(room) = (IMAGE_ROW_BYTES / size_of::<u32>()).checked_sub(words) else { return Ok(()) };
        while self.copies.iter().map(|(_, rows)| rows.len()).sum::<usize>() > room {
            self.copies.pop_front();
        }
        let rows = engine.read_image_rows(piece.rows)?;
        self.copies
            .push_back((piece.key, Vec::from_iter((0..piece.rows).map(|row| rows.words(row))).concat()));
        Ok(())
    }
}
