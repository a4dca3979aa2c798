//! The supported projectors, and what each does to an image before its encoder sees it.

use sinter_gguf::Model;
use sinter_plan::vision::{Filter, Positions, Preparation, Sizing};

use super::KEYS;
use crate::import::hyperparameters::{Hyperparameters, limits};
use crate::import::{ImportError, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    SmolVlm,
    Gemma3,
    Gemma4,
    Mistral3,
    Qwen25,
    /// Qwen 3 VL and Qwen 3.5.
    Qwen3,
}

/// The values of `clip.projector_type`, with the markers around an image.
const KINDS: [(&str, Kind, [&str; 2]); 6] = [
    ("gemma3", Kind::Gemma3, ["<start_of_image>", "<end_of_image>"]),
    ("gemma4v", Kind::Gemma4, ["<|image>", "<image|>"]),
    ("idefics3", Kind::SmolVlm, ["<fake_token_around_image><global-img>", "<fake_token_around_image>"]),
    ("pixtral", Kind::Mistral3, ["", "[IMG_END]"]),
    ("qwen2.5vl_merger", Kind::Qwen25, ["<|vision_start|>", "<|vision_end|>"]),
    ("qwen3vl_merger", Kind::Qwen3, ["<|vision_start|>", "<|vision_end|>"]),
];

const MOST_PIXELS: u32 = 1 << 14;
const MOST_PATCHES: u32 = 1 << 16;
/// The widths of Gemma 4 E2B and E4B, which read an image from left to right as they do text.
const CAUSAL_GEMMA_WIDTHS: [u64; 2] = [1536, 2560];

/// The user's bounds on the tokens of an image, where a projector has a choice.
#[derive(Clone, Copy, Debug)]
pub struct ImageTokens {
    pub least: Option<u32>,
    pub most: Option<u32>,
    /// It bounds the projector's own default.
    pub room: u32,
}

#[derive(Clone, Debug)]
pub struct Projector {
    pub name: &'static str,
    pub kind: Kind,
    pub width: u32,
    pub heads: u32,
    pub key_heads: u32,
    pub head_size: u32,
    /// In its feed-forward blocks, in place of GELU.
    pub uses_silu: bool,
    /// Every so many layers, one sees past the windows.
    pub window_period: Option<u32>,
    pub sees_ahead: [bool; 2],
    pub preparation: Preparation,
}

/// Kernels take heads in vectors of 16 numbers.
pub fn padded_head(size: u32) -> u32 {
    size.next_multiple_of(16)
}

/// And the columns of a matrix in groups of 32.
pub fn padded_columns(columns: u32) -> u32 {
    columns.next_multiple_of(32)
}

impl ImageTokens {
    pub const USUAL: Self = Self { least: None, most: None, room: u32::MAX };

    fn most_or(self, usual: u32) -> u32 {
        self.most.unwrap_or(usual.min(self.room).max(self.least.unwrap_or(1)))
    }
}

impl Projector {
    pub fn read(model: &Model, tokens: ImageTokens) -> Result<Self> {
        let (metadata, read) = (model.metadata(), Default::default());
        let stated: Option<&str> =
            metadata.get("clip.vision.projector_type")?.or(metadata.get("clip.projector_type")?);
        let Some(&(name, kind, markers)) = KINDS.iter().find(|(name, ..)| Some(*name) == stated) else {
            let (stated, known) =
                (stated.unwrap_or_default().escape_debug(), KINDS.map(|(name, ..)| name).join(", "));
            return Err(ImportError::Unsupported(format!(
                "a projector of type \"{stated}\", which is none of {known},"
            )));
        };
        let keys = Hyperparameters::new(metadata, KEYS, &read)?;
        let width = keys.required_count("embedding_length", limits::WIDTH)?;
        let heads = keys.required_count("attention.head_count", limits::HEADS)?;
        let head_size = keys.count("attention.head_dim", limits::HEAD_SIZE)?.unwrap_or(width / heads);
        if !(4..=limits::HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(4) {
            return Err(ImportError::Unsupported(format!("an image encoder with heads of {head_size}")));
        }
        let channels = |key: &str| {
            let numbers: Vec<f32> = metadata.require(&keys.full_name(key))?;
            let lacking =
                || ImportError::Inconsistent(format!("`{}` needs three numbers", keys.full_name(key)));
            numbers.first_chunk::<3>().copied().ok_or_else(lacking)
        };
        let preparation = Preparation {
            sizing: Sizing::Square { side: 0 },
            filter: Filter::Bicubic,
            pads: false,
            patch: keys.required_count("patch_size", 64)?,
            merge: 1,
            mean: channels("image_mean")?,
            deviation: channels("image_std")?,
            positions: Positions::None,
            turns: Vec::new(),
            window: None,
            has_line_breaks: false,
            markers: markers.map(String::from),
        };
        let is_on = |key| metadata.get(key).map(|is_on| is_on == Some(true));
        let uses_silu = is_on("clip.use_silu")?;
        if !uses_silu && !is_on("clip.use_gelu")? && kind != Kind::Gemma4 {
            return Err(ImportError::Unsupported("an image encoder with neither GELU nor SiLU".into()));
        }
        let key_heads = keys.count("attention.head_count_kv", limits::HEADS)?.unwrap_or(heads);
        let mut projector = Self {
            name,
            kind,
            width,
            heads,
            key_heads,
            head_size,
            uses_silu,
            window_period: None,
            sees_ahead: [false; 2],
            preparation,
        };
        match kind {
            Kind::SmolVlm | Kind::Gemma3 => projector.read_siglip(keys, tokens)?,
            Kind::Gemma4 => projector.read_gemma4(model, keys, tokens)?,
            Kind::Mistral3 => projector.read_mistral3(keys, tokens)?,
            Kind::Qwen25 | Kind::Qwen3 => projector.read_qwen(model, keys, tokens)?,
        }
        if !projector.preparation.is_sound() || projector.most_patches() > MOST_PATCHES {
            return Err(ImportError::Inconsistent(format!(
                "its images would be sized as {:?}, which is impossible or past {MOST_PATCHES} patches; \
                 see --image-min-tokens and --image-max-tokens",
                projector.preparation.sizing
            )));
        }
        Ok(projector)
    }

    pub fn most_patches(&self) -> u32 {
        self.preparation.most_cells().saturating_mul(self.preparation.merge.pow(2))
    }

    /// Of one piece. The tallest image has a line break for nearly every cell.
    pub fn most_rows(&self) -> u32 {
        let cells = self.preparation.most_cells();
        match (self.preparation.has_line_breaks, self.preparation.sizing) {
            (false, _) => cells,
            (true, Sizing::Edge { .. }) => cells + cells.isqrt() - 1,
            (true, _) => 2 * cells - 1,
        }
    }

    pub fn most_windows(&self) -> u32 {
        self.preparation.window.map_or(1, |side| self.preparation.most_cells().div_ceil(side))
    }

    pub fn is_windowed(&self, layer: u32) -> bool {
        self.window_period.is_some_and(|period| !(layer + 1).is_multiple_of(period))
    }

    /// How many numbers of a head its rope turns as two halves, if it does not turn adjacent pairs.
    pub fn halved(&self) -> Option<u32> {
        match self.kind {
            Kind::Qwen25 | Kind::Qwen3 => Some(self.head_size),
            Kind::Gemma4 => Some(self.head_size / 2),
            _ => None,
        }
    }

    fn read_siglip(&mut self, keys: Hyperparameters, tokens: ImageTokens) -> Result<()> {
        let (own, side) = (&mut self.preparation, keys.required_count("image_size", MOST_PIXELS)?);
        (own.merge, own.positions) =
            (keys.count("projector.scale_factor", 8)?.unwrap_or(4), Positions::Raster);
        if self.kind == Kind::Gemma3 {
            (own.sizing, own.filter, own.pads) = (Sizing::Square { side }, Filter::Bilinear, true);
            self.sees_ahead = [true; 2];
            return Ok(());
        }
        // A square image has the most tiles, and one more for the whole.
        let tiles = tokens.most_or(u32::MAX) / (side / own.cell()).pow(2).max(1);
        let usual = keys.count("preproc_image_size", MOST_PIXELS)?.unwrap_or(side).div_ceil(side);
        let across = tiles.saturating_sub(1).isqrt().clamp(1, usual);
        (own.sizing, own.filter) = (Sizing::Tiles { side, across }, Filter::Lanczos);
        Ok(())
    }

    fn read_gemma4(&mut self, model: &Model, keys: Hyperparameters, tokens: ImageTokens) -> Result<()> {
        let own = &mut self.preparation;
        own.merge = keys.count("projector.scale_factor", 8)?.unwrap_or(3);
        own.sizing = area(tokens, [70, 1120], false);
        // The encoder doubles a pixel and subtracts one.
        own.deviation = own.deviation.map(|deviation| deviation / 2.0);
        own.mean = std::array::from_fn(|channel| own.mean[channel] + own.deviation[channel]);
        own.positions = Positions::Axes { columns: rows_of(model, "v.position_embd.weight")? as u32 };
        own.turns = turns(self.head_size, 100.0, [[1.0, 0.0], [0.0, 1.0]]);
        self.sees_ahead[0] = !CAUSAL_GEMMA_WIDTHS.contains(&rows_of(model, "mm.input_projection.weight")?);
        Ok(())
    }

    fn read_mistral3(&mut self, keys: Hyperparameters, tokens: ImageTokens) -> Result<()> {
        let own = &mut self.preparation;
        own.merge = keys.count("spatial_merge_size", 8)?.filter(|&merge| merge > 1).ok_or_else(|| {
            ImportError::Unsupported("the projector of Pixtral 12B, which merges no patches,".into())
        })?;
        (own.sizing, own.pads) = match keys.count("preproc_image_size", MOST_PIXELS)? {
            Some(edge) => {
                let allowed = tokens.most_or(u32::MAX).isqrt().saturating_mul(own.cell());
                (Sizing::Edge { longest: edge.min(allowed) }, false)
            }
            None => (area(tokens, [8, 1024], false), true),
        };
        own.has_line_breaks = true;
        // Lines have the even frequencies of a whole head, and columns the odd ones.
        let odd = 10_000f32.powf(-2.0 / self.head_size as f32);
        own.turns = turns(self.head_size, 10_000.0, [[0.0, 1.0], [odd, 0.0]]);
        Ok(())
    }

    fn read_qwen(&mut self, model: &Model, keys: Hyperparameters, tokens: ImageTokens) -> Result<()> {
        let own = &mut self.preparation;
        own.merge = keys.count("spatial_merge_size", 8)?.unwrap_or(2);
        let cells =
            |key| keys.count(key, u32::MAX).map(|pixels| pixels.map(|pixels| pixels / own.cell().pow(2)));
        let usual =
            [cells("image_min_pixels")?.unwrap_or(8), cells("image_max_pixels")?.unwrap_or(4096).min(4096)];
        own.sizing = area(tokens, usual, true);
        own.turns = turns(self.head_size, 10_000.0, [[0.0, 1.0], [1.0, 0.0]]);
        if self.kind == Kind::Qwen3 {
            own.positions =
                Positions::Interpolated { side: rows_of(model, "v.position_embd.weight")?.isqrt() as u32 };
        } else {
            own.window = Some(keys.count("window_size", MOST_PIXELS)?.unwrap_or(112) / own.cell());
            self.window_period = Some(keys.required_count("n_wa_pattern", limits::LAYERS)?);
        }
        Ok(())
    }
}

fn area(tokens: ImageTokens, [least, most]: [u32; 2], rounds_to_even: bool) -> Sizing {
    let most = tokens.most_or(most);
    Sizing::Area { least: tokens.least.unwrap_or(least.min(most)), most, rounds_to_even }
}

/// Each half of a head's pairs has falling frequencies, along one of these directions.
fn turns(head_size: u32, base: f32, directions: [[f32; 2]; 2]) -> Vec<[f32; 2]> {
    let pairs = head_size / 4;
    let half = |direction: [f32; 2]| {
        (0..pairs).map(move |pair| direction.map(|share| share * base.powf(-(pair as f32) / pairs as f32)))
    };
    directions.into_iter().flat_map(half).collect()
}

fn rows_of(model: &Model, name: &str) -> Result<u64> {
    let tensor = model.tensor(name).ok_or_else(|| ImportError::MissingTensor(name.into()))?;
    Ok(tensor.dimensions.get(1).copied().unwrap_or(1))
}
