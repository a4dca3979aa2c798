//! Chooses among the GGUF files of a repository by their names.

use std::collections::BTreeMap;

const DEFAULT_QUANT: &str = "Q4_K_M";
/// For a repository without the default.
const FALLBACK_QUANT: &str = "Q8_0";

/// What the names of files for speculative decoding start with.
const DRAFTER_PREFIXES: [&str; 5] = ["mtp-", "dflash-", "dflash2-", "eagle3-", "dspark-"];

/// So many are compared with each other, or named in a refusal.
const MOST_CHOICES: usize = 100;

/// No single model answers to a quant.
#[derive(Debug)]
pub(crate) struct Miss {
    pub is_ambiguous: bool,
    quant: Option<String>,
    choices: Vec<String>,
}

/// The files of the model that `quant` names, in the order of their shards. A quant is any part of
/// a file's name between separators, or its whole path. Without one, a repository's only model will also do.
pub(crate) fn choose(files: &[String], quant: Option<&str>) -> Result<Vec<String>, Miss> {
    let exact = quant.filter(|quant| files.iter().any(|file| file == quant));
    if let Some(name) = exact.and_then(|file| file.strip_suffix(".gguf")) {
        let (stem, shards) = stem_and_shards(name);
        return Ok(shard_names(stem, shards));
    }
    match choose_model(files, quant) {
        Err(miss) if quant.is_none() && !miss.is_ambiguous => {
            choose_model(files, Some(FALLBACK_QUANT)).or(Err(miss))
        }
        outcome => outcome,
    }
}

/// A projector of that quant, or else the first of the usual types. An encoder gains little by being small.
pub(crate) fn choose_projector<'a>(files: &'a [String], quant: Option<&str>) -> Option<&'a str> {
    let stems = files.iter().filter_map(|file| Some((&**file, file.strip_suffix(".gguf")?)));
    let projectors = Vec::from_iter(stems.filter(|(_, stem)| stem.to_lowercase().contains("mmproj")));
    let named = |quant: &str| {
        projectors.iter().find(|(_, stem)| is_named(stem, quant.to_lowercase().trim_end_matches(".gguf")))
    };
    let chosen = quant.into_iter().chain(["F16", "BF16", FALLBACK_QUANT]).find_map(named);
    chosen.or(projectors.first()).map(|&(file, _)| file)
}

fn choose_model(files: &[String], quant: Option<&str>) -> Result<Vec<String>, Miss> {
    let models = models(files);
    let wanted = quant.unwrap_or(DEFAULT_QUANT).to_lowercase();
    let wanted = wanted.trim_end_matches(".gguf");
    let all: Vec<&str> = models.keys().copied().collect();
    let mut matches: Vec<&str> = all.iter().copied().filter(|stem| is_named(stem, wanted)).collect();
    if matches.is_empty() && quant.is_none() && all.len() == 1 {
        matches.clone_from(&all);
    }
    // A variant such as UD-Q4_K_M yields to the plain file whose name it extends.
    let variant_of = |stem: &str, plain: &str| {
        stem != plain && words(plain).all(|word| words(stem).any(|own| own == word))
    };
    let is_too_vague = matches.len() > MOST_CHOICES;
    matches.truncate(MOST_CHOICES);
    let plain: Vec<&str> =
        matches.iter().copied().filter(|stem| !matches.iter().any(|other| variant_of(stem, other))).collect();
    if let ([stem], false) = (&plain[..], is_too_vague) {
        return Ok(shard_names(stem, models[stem]));
    }
    let is_ambiguous = !matches.is_empty();
    let choices =
        distinguishing_parts(if is_ambiguous { &matches } else { &all[..all.len().min(MOST_CHOICES)] });
    Err(Miss { is_ambiguous, quant: quant.map(str::to_owned), choices })
}

impl Miss {
    /// `conversions` are the quants that can be made from the repository's safetensors.
    pub fn explain(&self, conversions: &[&str]) -> String {
        let quant = self.quant.as_deref().unwrap_or(DEFAULT_QUANT);
        let (choices, conversions) = (self.choices.join(", "), conversions.join(" or "));
        match (self.is_ambiguous, choices.is_empty(), conversions.is_empty()) {
            (true, ..) => format!("several files match {quant}; put one of these after the colon: {choices}"),
            (_, true, true) => "there are no GGUF files and no safetensors".to_owned(),
            (_, true, false) => {
                format!("there are only safetensors, which convert to {conversions}, not {quant}")
            }
            (_, false, true) => format!("there is no {quant} file; the choices are {choices}"),
            (_, false, false) => {
                format!(
                    "there is no {quant} file; the choices are {choices}, and by conversion {conversions}"
                )
            }
        }
    }
}

/// For each model, its path without shard number or extension, and its number of shards if it is
/// split. A model that is offered both ways counts as whole.
fn models(files: &[String]) -> BTreeMap<&str, Option<u32>> {
    let mut models = BTreeMap::new();
    for name in files.iter().filter_map(|file| file.strip_suffix(".gguf")) {
        let lowercase = name.to_lowercase();
        let base = lowercase.rsplit('/').next().unwrap_or_default();
        if base.contains("mmproj")
            || base.starts_with("imatrix")
            || base.ends_with("imatrix") && !has_digit_quant(base)
            || DRAFTER_PREFIXES.iter().any(|prefix| base.starts_with(prefix))
        {
            continue;
        }
        let (stem, shards) = stem_and_shards(name);
        models.entry(stem).and_modify(|known| *known = shards.min(*known)).or_insert(shards);
    }
    models
}

/// Tells a model that was quantized with an importance matrix from the matrix itself.
fn has_digit_quant(name: &str) -> bool {
    name.as_bytes().windows(3).any(|part| matches!(part, [b'q', b'1'..=b'8', b'_']))
}

fn stem_and_shards(name: &str) -> (&str, Option<u32>) {
    split_name(name).map_or((name, None), |(stem, count)| (stem, Some(count)))
}

/// Takes `STEM-00001-of-00004` apart.
fn split_name(name: &str) -> Option<(&str, u32)> {
    let (rest, count) = name.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let count = count.parse().ok().filter(|&parsed| parsed > 0 && is_number(count) && is_number(number))?;
    Some((stem, count))
}

fn shard_names(stem: &str, shards: Option<u32>) -> Vec<String> {
    match shards {
        None => vec![format!("{stem}.gguf")],
        Some(count) => (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect(),
    }
}

/// An underscore does not end a quant, or Q4_K would also name Q4_K_M.
fn is_named(stem: &str, wanted: &str) -> bool {
    let stem = stem.to_lowercase().replace("fp16", "f16");
    let wanted = wanted.replace("fp16", "f16");
    stem.match_indices(&wanted).any(|(start, _)| {
        let (before, after) =
            (stem[..start].chars().next_back(), stem[start + wanted.len()..].chars().next());
        before.is_none_or(|edge| "-._/".contains(edge)) && after.is_none_or(|edge| "-./".contains(edge))
    })
}

fn words(stem: &str) -> impl Iterator<Item = &str> {
    stem.split(['-', '.', '/'])
}

/// The file names without the words that all of them start with.
fn distinguishing_parts(stems: &[&str]) -> Vec<String> {
    let names: Vec<&str> = stems.iter().map(|stem| stem.rsplit('/').next().unwrap_or(stem)).collect();
    let Some(first) = names.first() else { return Vec::new() };
    let word_starts = first.rmatch_indices(['-', '.']).map(|(index, _)| index + 1);
    let shared =
        word_starts.into_iter().find(|&end| names.iter().all(|name| name.starts_with(&first[..end])));
    names.iter().map(|name| name[shared.unwrap_or(0)..].to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(files: &[&str], quant: Option<&str>) -> String {
        let files: Vec<String> = files.iter().map(|&file| file.to_owned()).collect();
        choose(&files, quant).map_or_else(|miss| miss.explain(&[]), |shards| shards.join(" "))
    }

    #[test]
    fn a_quant_matches_whole_and_in_any_case() {
        let files =
            ["m-BF16.gguf", "m.fp16.gguf", "m-IQ4_XS.gguf", "m-Q4_K.gguf", "m-q4_k_m.gguf", "README.md"];
        assert_eq!(chosen(&files, None), "m-q4_k_m.gguf");
        assert_eq!(chosen(&files, Some("q4_k")), "m-Q4_K.gguf");
        assert_eq!(chosen(&files, Some("F16")), "m.fp16.gguf");
        assert_eq!(chosen(&files, Some("m-BF16.gguf")), "m-BF16.gguf");
        assert!(chosen(&files, Some("Q4_XS")).starts_with("there is no Q4_XS file"));
    }

    #[test]
    fn a_split_model_gives_every_shard_even_an_unlisted_one() {
        let files = ["UD-Q2_K_XL/m-UD-Q2_K_XL-00002-of-00002.gguf", "m-Q8_0.gguf"];
        assert_eq!(
            chosen(&files, Some("Q2_K_XL")),
            "UD-Q2_K_XL/m-UD-Q2_K_XL-00001-of-00002.gguf UD-Q2_K_XL/m-UD-Q2_K_XL-00002-of-00002.gguf"
        );
        assert_eq!(chosen(&["m-00001-of-00002.gguf", "m.gguf"], None), "m.gguf");
    }

    #[test]
    fn the_only_model_is_the_default_and_companions_are_no_models() {
        assert_eq!(chosen(&["m-Q8_0.gguf", "mmproj-Q4_K_M.gguf", "m-imatrix.gguf"], None), "m-Q8_0.gguf");
        assert_eq!(chosen(&["m-Q8_0.gguf", "m-Q4_K_M-imatrix.gguf"], None), "m-Q4_K_M-imatrix.gguf");
        assert_eq!(
            chosen(&["m-Q6_K.gguf", "m-F16.gguf"], None),
            "there is no Q4_K_M file; the choices are F16, Q6_K"
        );
        assert_eq!(chosen(&["m-Q8_0.gguf", "m-F16.gguf"], None), "m-Q8_0.gguf");
    }

    #[test]
    fn a_projector_has_the_quant_of_its_model_or_is_f16() {
        let files = ["m-Q4_K_M.gguf", "mmproj-BF16.gguf", "mmproj-m-Q8_0.gguf", "mmproj-m-f16.gguf"]
            .map(String::from);
        assert_eq!(choose_projector(&files, Some("Q8_0")), Some("mmproj-m-Q8_0.gguf"));
        assert_eq!(choose_projector(&files, Some("Q4_K_M")), Some("mmproj-m-f16.gguf"));
        assert_eq!(choose_projector(&files, Some("mmproj-BF16.gguf")), Some("mmproj-BF16.gguf"));
        assert_eq!(choose_projector(&files[..1], None), None);
    }

    #[test]
    fn a_drafter_is_chosen_only_by_its_whole_path() {
        for prefix in DRAFTER_PREFIXES {
            let drafter = format!("drafts/{}m-Q4_K_M.gguf", prefix.to_uppercase());
            let files = ["m-MXFP4.gguf", &drafter];
            assert_eq!(chosen(&files, None), "m-MXFP4.gguf");
            assert!(chosen(&files, Some("Q4_K_M")).starts_with("there is no Q4_K_M file"));
            assert_eq!(chosen(&files, Some(&drafter)), drafter);
        }
    }

    #[test]
    fn the_path_of_a_shard_names_its_model() {
        let shards = ["a/m-00001-of-00002.gguf", "a/m-00002-of-00002.gguf"];
        assert_eq!(chosen(&[shards[0], shards[1], "m.gguf"], Some(shards[0])), shards.join(" "));
    }

    #[test]
    fn a_variant_yields_but_different_models_need_a_choice() {
        assert_eq!(chosen(&["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"], None), "m-Q4_K_M.gguf");
        let sizes = ["m-1B-Q4_K_M.gguf", "m-3B-Q4_K_M.gguf"];
        assert!(chosen(&sizes, None).ends_with("after the colon: 1B-Q4_K_M, 3B-Q4_K_M"));
        assert_eq!(chosen(&sizes, Some("3B-Q4_K_M")), "m-3B-Q4_K_M.gguf");
    }
}
