//! The decoder of each format. Of an animation, each gives the first frame.

use std::io::Cursor;

use image_webp::WebPDecoder;
use sinter_plan::serving::DECODED_IMAGE_BYTES;
use zune_core::bytestream::ZCursor;
use zune_core::options::DecoderOptions;
use zune_jpeg::JpegDecoder;
use zune_png::PngDecoder;

use crate::Error;
use crate::pixels::Size;

pub struct Header<'a> {
    pub size: Size,
    /// While it is decoded.
    pub pixel_bytes: usize,
    pub exif: Vec<u8>,
    /// Gives a byte for each channel of each pixel: grey or RGB, and then any alpha.
    pub decode: Box<dyn FnOnce() -> Result<Vec<u8>, Error> + 'a>,
}

pub fn open(bytes: &[u8]) -> Result<Header<'_>, Error> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => png(bytes),
        [0xff, 0xd8, ..] => jpeg(bytes),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => webp(bytes),
        [b'G', b'I', b'F', b'8', ..] => gif(bytes),
        _ => Err(Error::Format),
    }
}

fn png(bytes: &[u8]) -> Result<Header<'_>, Error> {
    let (bare, exif) = bare_png(bytes).ok_or_else(cut_off)?;
    let mut decoder =
        PngDecoder::new_with_options(ZCursor::new(bare), any_size().png_set_strip_to_8bit(true));
    decoder.decode_headers().map_err(Error::damaged)?;
    let (info, colours) = decoder.info().zip(decoder.colorspace()).ok_or_else(cut_off)?;
    Ok(Header {
        size: [info.width as u32, info.height as u32],
        pixel_bytes: colours.num_components() * decoder.depth().map_or(1, |depth| depth.size_of()),
        exif: exif.to_vec(),
        decode: Box::new(move || decoder.decode_raw().map_err(Error::damaged)),
    })
}

/// A file with only the chunks of its pixels, since a text or a profile may inflate to any size. Then its EXIF data.
fn bare_png(bytes: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let (signature, mut rest) = bytes.split_at_checked(8)?;
    let (mut bare, mut exif) = (signature.to_vec(), &[][..]);
    while !rest.get(4..)?.starts_with(b"IEND") {
        let chunk = rest.split_off(..12 + u32::from_be_bytes(*rest.first_chunk()?) as usize)?;
        match &chunk[4..8] {
            b"IHDR" | b"PLTE" | b"tRNS" | b"IDAT" => bare.extend(chunk),
            b"eXIf" => exif = &chunk[8..],
            _ => {}
        }
    }
    bare.extend(rest.get(..12)?);
    Some((bare, exif))
}

fn jpeg(bytes: &[u8]) -> Result<Header<'_>, Error> {
    if !is_whole_jpeg(bytes) {
        return Err(cut_off());
    }
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), any_size().set_strict_mode(false));
    decoder.decode_headers().map_err(Error::damaged)?;
    let (width, height) = decoder.dimensions().ok_or_else(cut_off)?;
    Ok(Header {
        size: [width as u32, height as u32],
        pixel_bytes: 3,
        exif: decoder.exif().cloned().unwrap_or_default(),
        decode: Box::new(move || decoder.decode().map_err(Error::damaged)),
    })
}

/// The decoder would fill the rest of a file that was cut off with grey. The segments before the first scan are
/// skipped, since one may hold a whole thumbnail.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const SCAN: u8 = 0xda;
    const END: [u8; 2] = [0xff, 0xd9];
    let mut rest = &bytes[2..];
    loop {
        let skipped = match *rest {
            [0xff, SCAN, ..] => return rest.windows(2).rev().any(|marker| marker == END),
            [0xff, 0xc0..=0xfe, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            [] => return false,
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
}

fn webp(bytes: &[u8]) -> Result<Header<'_>, Error> {
    if u32::from_le_bytes([4, 5, 6, 7].map(|at| bytes[at])) as usize + 8 > bytes.len() {
        return Err(cut_off());
    }
    let mut decoder = WebPDecoder::new(Cursor::new(bytes)).map_err(Error::damaged)?;
    decoder.set_memory_limit(bytes.len());
    Ok(Header {
        size: decoder.dimensions().into(),
        pixel_bytes: 4,
        exif: decoder.exif_metadata().ok().flatten().unwrap_or_default(),
        decode: Box::new(move || {
            let mut levels = vec![0; decoder.output_buffer_size().unwrap_or(0)];
            decoder.read_image(&mut levels).map(|()| levels).map_err(Error::damaged)
        }),
    })
}

fn gif(bytes: &[u8]) -> Result<Header<'_>, Error> {
    let mut options = gif::DecodeOptions::new();
    options.set_color_output(gif::ColorOutput::RGBA);
    options.set_memory_limit(gif::MemoryLimit::Bytes(
        (DECODED_IMAGE_BYTES as u64).try_into().expect("it is not zero"),
    ));
    let mut decoder = options.read_info(bytes).map_err(Error::damaged)?;
    let frame = decoder.next_frame_info().map_err(Error::damaged)?.ok_or_else(cut_off)?;
    Ok(Header {
        size: [frame.width, frame.height].map(u32::from),
        pixel_bytes: 4,
        exif: Vec::new(),
        decode: Box::new(move || {
            let mut levels = vec![0; decoder.buffer_size()];
            decoder.read_into_buffer(&mut levels).map(|()| levels).map_err(Error::damaged)
        }),
    })
}

/// The caller has limits of its own.
fn any_size() -> DecoderOptions {
    DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX)
}

fn cut_off() -> Error {
    Error::damaged("it ends too early")
}
