//! Copies of the state that a sequence keeps in its state slot.

use crate::{Engine, Error, InputError, Result};

/// A copy in host memory of a sequence's sliding and recurrent state, from which that sequence or a
/// fork of it can go on. It is empty for models that have no such state, and works all the same.
///
/// It holds no pages, so it is of use only while some sequence still has the tokens that led to it.
pub struct Checkpoint {
    length: u32,
    bytes: Vec<u8>,
}

impl Checkpoint {
    /// Takes all the memory that it will need. It starts as the state of an empty sequence.
    pub fn new(engine: &Engine) -> Result<Self> {
        let size = engine.checkpoint_bytes() as usize;
        let mut bytes = Vec::new();
        let failure = Error::system(format!("allocate a checkpoint of {size} bytes"));
        bytes.try_reserve_exact(size).map_err(|error| failure(error.into()))?;
        // Anything but zero makes the system commit the pages now.
        bytes.resize(size, 1);
        Ok(Self { length: 0, bytes })
    }

    /// The positions that its sequence had.
    pub fn len(&self) -> u32 {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Makes it the state of an empty sequence.
    pub fn clear(&mut self) {
        self.length = 0;
    }

    /// Copies the state of a state slot whose sequence has `length` positions. A
    /// [`Sequence`](crate::Sequence) knows both, and has methods that pass them.
    pub fn save(&mut self, engine: &mut Engine, seat: Option<u32>, length: u32) -> Result<()> {
        self.check(engine, seat)?;
        self.clear();
        let (state, machine) = engine.state_and_machine()?;
        for (device, address, range) in seat.iter().flat_map(|&seat| state.runs(seat, length)) {
            let to = &mut self.bytes[range];
            if device > 0 {
                machine.gpus[device - 1].read(address, to)?;
                continue;
            }
            let from = machine.host.region(address.region).wrapping_add(address.offset as usize);
            // SAFETY: a state slot's run lies inside its cache, and no step is running.
            unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
        }
        self.length = length;
        Ok(())
    }

    /// Fills a state slot, whose next span then starts at [`len`](Self::len).
    pub fn load(&self, engine: &mut Engine, seat: Option<u32>) -> Result<()> {
        self.check(engine, seat)?;
        let (state, machine) = engine.state_and_machine()?;
        for (device, address, range) in seat.iter().flat_map(|&seat| state.runs(seat, self.length)) {
            let from = &self.bytes[range];
            if device > 0 {
                machine.gpus[device - 1].write(address, from)?;
                continue;
            }
            let to = machine.host.region(address.region).wrapping_add(address.offset as usize);
            // SAFETY: a state slot's run lies inside its cache, and no step is running.
            unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        }
        Ok(())
    }

    fn check(&self, engine: &Engine, seat: Option<u32>) -> Result<(), InputError> {
        let size = engine.checkpoint_bytes();
        assert_eq!(self.bytes.len() as u64, size, "a checkpoint serves the plan that it was made for");
        match engine.seats() {
            seats if seat.is_some_and(|seat| seat >= seats) => {
                Err(InputError::Seat { seats: seats as usize })
            }
            _ => Ok(()),
        }
    }
}
