//! Turns files into images, within a fixed amount of memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sinter_plan::Vision;
use sinter_plan::serving::IMAGE_PIXEL_BYTES;

use crate::decode::File;
use crate::sizing::Layout;
use crate::{Error, Image};

/// One image is decoded at a time, whatever its plan.
static DECODING: Mutex<()> = Mutex::new(());

pub struct Preparer {
    vision: Vision,
    /// Every image in use, and others while there is room, by the hash of its file. A conversation sends its
    /// images again with each turn. The last was used last.
    images: Mutex<VecDeque<(blake3::Hash, Arc<Image>)>>,
}

impl Preparer {
    pub fn new(vision: &Vision) -> Arc<Self> {
        Arc::new(Self { vision: vision.clone(), images: Mutex::default() })
    }

    /// `admit` may refuse it by its tokens, before it is decoded.
    pub fn prepare(
        &self,
        bytes: &[u8],
        admit: impl FnOnce(usize) -> Result<(), Error>,
    ) -> Result<Arc<Image>, Error> {
        let (key, preparation) = (blake3::hash(bytes), &self.vision.preparation);
        if let Some(image) = self.find(key) {
            return admit(image.rows()).map(|()| image);
        }
        let file = File::open(bytes)?;
        let layout = Layout::new(file.size(), preparation);
        admit(layout.pieces() * layout.rows(preparation))?;

        let _alone = lock(&DECODING);
        if let Some(image) = self.find(key) {
            return Ok(image);
        }
        self.make_room(layout.bytes())?;
        let image = Arc::new(Image::new(file.decode()?, layout, preparation, self.vision.is_bidirectional));
        lock(&self.images).push_back((key, image.clone()));
        Ok(image)
    }

    fn find(&self, key: blake3::Hash) -> Option<Arc<Image>> {
        let mut images = lock(&self.images);
        let index = images.iter().rposition(|(own, _)| *own == key)?;
        let (_, image) = images.remove(index)?;
        images.push_back((key, image.clone()));
        Some(image)
    }

    fn make_room(&self, bytes: usize) -> Result<(), Error> {
        let mut images = lock(&self.images);
        let mut total = bytes + images.iter().map(|(_, image)| image.bytes()).sum::<usize>();
        images.retain(|(_, image)| {
            let leaves = total > IMAGE_PIXEL_BYTES && Arc::strong_count(image) == 1;
            total -= if leaves { image.bytes() } else { 0 };
            !leaves
        });
        if total > IMAGE_PIXEL_BYTES { Err(Error::MemoryFull) } else { Ok(()) }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
