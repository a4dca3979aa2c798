//! The images that a command line names.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sinter_image::{Attachments, Preparer};
use sinter_plan::PlanFile;
use sinter_plan::serving::DECODED_IMAGE_BYTES;

#[derive(clap::Args)]
pub struct ImageArguments {
    /// A PNG, JPEG, WebP or GIF file for the prompt or the first message; repeatable
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
}

impl ImageArguments {
    /// With the text that stands in for each image.
    pub fn attach(&self, plan: &PlanFile, context: u32) -> Result<(Attachments, Vec<String>)> {
        let mut images = Attachments::new(plan.manifest().vision.as_ref().map(Preparer::new), context);
        let stand_ins = self.image.iter().map(|path| attach(path, &mut images).map(|(_, text)| text));
        stand_ins.collect::<Result<_>>().map(|stand_ins| (images, stand_ins))
    }
}

/// Returns the file, and the text that stands in for it.
pub fn attach(path: &Path, images: &mut Attachments) -> Result<(Vec<u8>, String)> {
    let mut attach = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(DECODED_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() <= DECODED_IMAGE_BYTES,
            "it is past the limit of {} MiB",
            DECODED_IMAGE_BYTES >> 20
        );
        let stand_in = images.attach(&bytes)?;
        Ok((bytes, stand_in))
    };
    attach().with_context(|| format!("cannot use {}", path.display()))
}
