//! AMD GPUs, by target id: a processor, and optionally settings, as in `gfx906:sramecc+:xnack-`.

use sinter_kernels::{Dot, Fragments, Gpu};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Chip {
    pub processor: &'static str,
    pub family: Family,
    /// Those that the target id fixes. Code that leaves a setting open runs with either value.
    pub settings: Vec<(&'static str, bool)>,
    compute_units: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Family {
    /// Vega 20.
    Gcn,
    /// CDNA 1 and 2.
    Cdna,
    /// CDNA 3 and 4.
    Cdna3,
    Rdna2,
    Rdna3,
    Rdna4,
}

/// Processor, family, and compute units on a typical GPU.
const CHIPS: [(&str, Family, u32); 22] = [
    ("gfx906", Family::Gcn, 60),
    ("gfx908", Family::Cdna, 120),
    ("gfx90a", Family::Cdna, 104),
    ("gfx942", Family::Cdna3, 304),
    ("gfx950", Family::Cdna3, 256),
    ("gfx1030", Family::Rdna2, 60),
    ("gfx1031", Family::Rdna2, 40),
    ("gfx1032", Family::Rdna2, 32),
    ("gfx1033", Family::Rdna2, 8),
    ("gfx1034", Family::Rdna2, 16),
    ("gfx1035", Family::Rdna2, 12),
    ("gfx1036", Family::Rdna2, 2),
    ("gfx1100", Family::Rdna3, 96),
    ("gfx1101", Family::Rdna3, 60),
    ("gfx1102", Family::Rdna3, 32),
    ("gfx1103", Family::Rdna3, 12),
    ("gfx1150", Family::Rdna3, 16),
    ("gfx1151", Family::Rdna3, 40),
    ("gfx1152", Family::Rdna3, 8),
    ("gfx1153", Family::Rdna3, 4),
    ("gfx1200", Family::Rdna4, 32),
    ("gfx1201", Family::Rdna4, 64),
];

const SETTINGS: [&str; 2] = ["sramecc", "xnack"];

impl Chip {
    pub fn parse(id: &str) -> Result<Self, String> {
        let mut parts = id.split(':');
        let name = parts.next().unwrap_or_default();
        let Some((processor, family, compute_units)) = CHIPS.into_iter().find(|chip| chip.0 == name) else {
            return Err(format!("expected one of {}", CHIPS.map(|chip| chip.0).join(", ")));
        };
        let mut settings = Vec::new();
        for part in parts {
            let setting = part
                .strip_suffix(['+', '-'])
                .and_then(|name| SETTINGS.into_iter().find(|&known| known == name));
            match setting {
                _ if family >= Family::Rdna2 => return Err(format!("{processor} has no settings")),
                Some(name) if settings.iter().all(|&(other, _)| other != name) => {
                    settings.push((name, part.ends_with('+')));
                }
                _ => {
                    return Err(
                        "the settings are sramecc and xnack, each once and followed by + or -".to_owned()
                    );
                }
            }
        }
        settings.sort();
        Ok(Self { processor, family, settings, compute_units })
    }

    /// The target id, with its settings in their conventional order.
    #[cfg(feature = "llvm")]
    pub fn id(&self) -> String {
        let settings =
            self.settings.iter().map(|&(name, on)| format!(":{name}{}", if on { '+' } else { '-' }));
        self.processor.to_owned() + &settings.collect::<String>()
    }

    pub fn gpu(&self) -> Gpu {
        let wmma = match self.family {
            Family::Gcn | Family::Rdna2 => None,
            Family::Cdna | Family::Cdna3 => Some(Fragments::Quarters),
            Family::Rdna3 => Some(Fragments::Repeated),
            Family::Rdna4 => Some(Fragments::Halves),
        };
        Gpu {
            // A wave of 64 threads runs as two subgroups.
            subgroup: 32,
            local_bytes: 64 << 10,
            processors: self.compute_units,
            dot: if self.family >= Family::Rdna3 { Dot::Quads } else { Dot::SignedQuads },
            shuffles: true,
            atomics: true,
            exponentials: true,
            tensor_cores: wmma.is_some(),
            wgmma: wmma.is_some(),
            wmma,
            early_launch: false,
        }
    }
}
