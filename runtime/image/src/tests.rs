use std::fs;
use std::path::Path;

use sinter_plan::vision::{Filter, Positions, Preparation, Sizing};

use crate::Error;
use crate::decode::File;
use crate::pixels::Pixels;
use crate::sizing::Layout;

/// Each file there shows 32 by 16 pixels: black in the upper left quarter, and white elsewhere.
fn samples() -> impl Iterator<Item = (String, Vec<u8>)> {
    let files =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("samples")).unwrap().map(Result::unwrap);
    files.map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
}

#[test]
fn every_format_depth_and_orientation_gives_the_same_pixels() {
    assert!(samples().count() > 20);
    for (name, bytes) in samples() {
        let pixels =
            File::open(&bytes).and_then(File::decode).unwrap_or_else(|error| panic!("{name}: {error}"));
        let expected = (0..32 * 16).flat_map(|at| [if at % 32 < 16 && at / 32 < 8 { 0 } else { 255 }; 3]);
        let is_near = pixels.rgb.iter().zip(expected).all(|(level, expected)| level.abs_diff(expected) < 8);
        assert!(pixels.size == [32, 16] && is_near, "{name}");
    }
}

#[test]
fn a_file_that_is_cut_off_or_too_large_is_refused_by_its_header() {
    for (name, mut bytes) in samples() {
        if name.ends_with(".gif") {
            assert!(File::open(&bytes[..bytes.len() - 8]).and_then(File::decode).is_err());
            let size = bytes.windows(4).rposition(|size| size == [32, 0, 16, 0]).unwrap();
            bytes[size..][..4].copy_from_slice(&[0x10, 0x27, 0x10, 0x27]);
            let refusal = File::open(&bytes).err().unwrap().to_string();
            assert_eq!(refusal, "the image has 10000 x 10000 pixels, past the limit of 67 megapixels");
        } else {
            (0..bytes.len()).for_each(|length| assert!(File::open(&bytes[..length]).is_err(), "{name}"));
        }
    }
    assert_eq!(File::open(b"BM and so on").err(), Some(Error::Format));
}

#[test]
fn resizing_gives_the_levels_of_pillow() {
    let levels = [0, 255, 30, 200, 90, 10, 140];
    let cases: [(Filter, &[u8]); 3] = [
        (Filter::Bilinear, &[116, 126, 74]),
        (Filter::Bicubic, &[0, 150, 223, 33, 145, 181, 85, 15, 66, 148]),
        (Filter::Lanczos, &[95, 140, 146, 54, 95]),
    ];
    for (filter, expected) in cases {
        let (grey, length) = (
            |levels: &[u8]| Vec::from_iter(levels.iter().flat_map(|&level| [level; 3])),
            expected.len() as u32,
        );
        for (from, to) in [([7, 1], [length, 1]), ([1, 7], [1, length])] {
            assert_eq!(Pixels { size: from, rgb: grey(&levels) }.resized(to, filter).rgb, grey(expected));
        }
    }
}

#[test]
fn no_shape_has_more_cells_than_the_plan_has_room_for() {
    let area = |least, most| Sizing::Area { least, most, rounds_to_even: true };
    let lengths = [1, 2, 27, 28, 29, 100, 1000, 4001, 32_768];
    for sizing in [
        area(8, 8),
        area(1, 1),
        area(8, 4096),
        Sizing::Edge { longest: 100 },
        Sizing::Tiles { side: 56, across: 4 },
    ] {
        let preparation = Preparation {
            sizing,
            filter: Filter::Bicubic,
            pads: false,
            patch: 14,
            merge: 2,
            mean: [0.5; 3],
            deviation: [0.5; 3],
            positions: Positions::None,
            turns: Vec::new(),
            window: None,
            has_line_breaks: false,
            markers: Default::default(),
        };
        for size in lengths.into_iter().flat_map(|width| lengths.map(|height| [width, height])) {
            let layout = Layout::new(size, &preparation);
            let fits = (1..=preparation.most_cells() as usize).contains(&layout.rows(&preparation));
            assert!(fits && layout.pieces() <= 17, "{sizing:?} {size:?}: {layout:?}");
        }
    }
}
