//! Reads an image file. All that its header and its frame can show is checked before any pixel is allocated.

use std::panic::{AssertUnwindSafe, catch_unwind};

use sinter_plan::serving::DECODED_IMAGE_BYTES;

use crate::Error;
use crate::formats::{self, Header};
use crate::pixels::{Pixels, Size};

const MOST_PIXELS: u64 = 1 << 26;
const LONGEST_EDGE: u32 = 1 << 15;

pub struct File<'a> {
    header: Header<'a>,
    /// EXIF's, from 1 to 8.
    orientation: u16,
}

impl<'a> File<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self, Error> {
        let header = guarded(|| formats::open(bytes))?;
        let [width, height] = header.size;
        let limit = match u64::from(width) * u64::from(height) {
            0 => return Err(Error::damaged("it has no pixels")),
            pixels if pixels > MOST_PIXELS => format!("{} megapixels", MOST_PIXELS / 1_000_000),
            _ if width.max(height) > LONGEST_EDGE => format!("{LONGEST_EDGE} along an edge"),
            pixels if pixels as usize * header.pixel_bytes > DECODED_IMAGE_BYTES => {
                format!("{} MiB", DECODED_IMAGE_BYTES >> 20)
            }
            _ => return Ok(Self { orientation: orientation(&header.exif).unwrap_or(1), header }),
        };
        Err(Error::TooLarge { width, height, limit })
    }

    /// Once it is upright.
    pub fn size(&self) -> Size {
        let [width, height] = self.header.size;
        if self.orientation > 4 { [height, width] } else { [width, height] }
    }

    pub fn decode(self) -> Result<Pixels, Error> {
        let (size, [width, height]) = (self.size(), self.header.size.map(|length| length as usize));
        let levels = guarded(self.header.decode)?;
        let channels = levels.len() / (width * height);
        if !(1..=4).contains(&channels) || levels.len() != channels * width * height {
            return Err(Error::damaged("its pixels do not fill it"));
        } else if (channels, self.orientation) == (3, 1) {
            return Ok(Pixels { size, rgb: levels });
        }
        let mut rgb = Vec::with_capacity(3 * width * height);
        for line in 0..size[1] as usize {
            for column in 0..size[0] as usize {
                let (x, y) = if self.orientation > 4 { (line, column) } else { (column, line) };
                let x = if matches!(self.orientation, 2 | 3 | 7 | 8) { width - 1 - x } else { x };
                let y = if matches!(self.orientation, 3 | 4 | 6 | 7) { height - 1 - y } else { y };
                rgb.extend(on_white(&levels[(y * width + x) * channels..][..channels]));
            }
        }
        Ok(Pixels { size, rgb })
    }
}

fn guarded<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| Error::damaged("its decoder failed"))?
}

/// Transparent pixels are usually stored as black, which would hide black text.
fn on_white(pixel: &[u8]) -> [u8; 3] {
    let (colour, alpha) = match *pixel {
        [grey] => return [grey; 3],
        [red, green, blue] => return [red, green, blue],
        [grey, alpha] => ([grey; 3], u32::from(alpha)),
        _ => ([pixel[0], pixel[1], pixel[2]], u32::from(pixel[3])),
    };
    colour.map(|level| ((u32::from(level) * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
}

/// EXIF data is a TIFF file, whose first directory has entries of 12 bytes.
fn orientation(exif: &[u8]) -> Option<u16> {
    const TAG: u32 = 0x112;
    let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    let number = |at: usize, bytes: usize| {
        let (digits, append) =
            (tiff.get(at..at + bytes)?.iter(), |sum: u32, &digit: &u8| sum << 8 | u32::from(digit));
        Some(if tiff.starts_with(b"MM") { digits.fold(0, append) } else { digits.rfold(0, append) })
    };
    let directory = number(4, 4)? as usize;
    let mut entries = (0..number(directory, 2)? as usize).map(|index| directory + 2 + 12 * index);
    let value = number(entries.find(|&entry| number(entry, 2) == Some(TAG))? + 8, 2)?;
    (1..=8).contains(&value).then_some(value as u16)
}
