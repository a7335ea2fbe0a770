//! The value of `--model`: a built-in name, or a Hugging Face config.json as a file or a folder.
//!
//! This file finds the config.json and names its model. `config` reads the shapes from its keys, with the
//! defaults in `families.csv`.

mod config;
#[cfg(test)]
mod tests;

use std::{
    ffi::OsStr,
    fs,
    io::Read,
    path::{self, Path},
};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use itertools::Itertools;
use serde_json::Value;

use crate::{
    files::{decoded, open_input},
    types::{Model, ModelConfig, ModelName, format_bytes, units::digits},
};

const FILE_NAME: &str = "config.json";
/// Most have 1 KiB, and a quantised model's a few MiB. The files beside it have gigabytes.
const LARGEST_BYTES: usize = 16 << 20;

/// Reads the flag's value. A built-in name wins over a file of that name, which `./NAME` still reaches.
pub fn parse(text: &str) -> Result<ModelConfig, String> {
    if let Ok(model) = Model::from_str(text, true) {
        return Ok(model.config());
    }
    let given = Path::new(text);
    if let Ok(false) = given.try_exists() {
        return Err(format!(
            "there is no such file or built-in model: give {}, or the path of a {FILE_NAME} or of its folder",
            Model::value_variants().iter().join(", ")
        ));
    }
    let file = if given.is_dir() { given.join(FILE_NAME) } else { given.to_owned() };
    let model = load(&file).map_err(|error| format!("cannot use {}: {error:#}", file.display()))?;
    let is_named_folder = given.is_dir() && given.file_name().is_some();
    let name = name_of(&path::absolute(&file).unwrap_or(file), is_named_folder, &model);
    Ok(ModelConfig { name: ModelName::new(&name), ..model })
}

fn load(file: &Path) -> Result<ModelConfig> {
    let metadata = fs::metadata(file)?;
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(
        metadata.len() <= LARGEST_BYTES as u64,
        "it has {}, and the limit is {}: give the model's {FILE_NAME}",
        format_bytes(metadata.len() as usize),
        format_bytes(LARGEST_BYTES)
    );
    read(open_input(file)?)
}

fn read(source: impl Read) -> Result<ModelConfig> {
    let mut text = String::new();
    decoded(source).read_to_string(&mut text).context("it is not text in UTF-8 or UTF-16")?;
    ensure!(!text.trim().is_empty(), "it is empty");
    match serde_json::from_str::<Value>(&text) {
        Ok(json) => config::read(&json),
        Err(error) if error.is_eof() => bail!("it ends too early, so its copy was cut short"),
        Err(_) if text.trim_start().starts_with('<') => bail!("it is a web page: download the raw file"),
        Err(error) => {
            let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default().trim();
            let start: String = line.chars().take(40).collect();
            bail!(
                "it is not valid JSON, which has no comments, trailing commas, NaN or Infinity ({error}: {start:?})"
            )
        }
    }
}

/// Any file but a config.json is named after itself. A config.json takes its folder's name if that is the model's: it
/// states the model's size or its family, or the user has given that folder, and it states no other size or family.
/// Otherwise the name is made of the family, which `model` is called so far, and the size.
fn name_of(file: &Path, is_named_folder: bool, model: &ModelConfig) -> String {
    if !file.ends_with(FILE_NAME) {
        return file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    }
    let folders =
        file.ancestors().skip(1).filter_map(Path::file_name).map(OsStr::to_string_lossy).collect_vec();
    // The hub's cache keeps its files in `models--OWNER--NAME/snapshots/COMMIT/`.
    if let Some((_, name)) =
        folders.iter().find_map(|folder| folder.strip_prefix("models--")?.split_once("--"))
    {
        return name.to_owned();
    }
    let family = model.name.as_str();
    let is_the_models = |folder: &str| {
        let has_family = names_family(folder, family);
        let has_other_family = config::model_types().any(|other| names_family(folder, other));
        // Names round freely: Gemma 2 2B has 2.6 billion.
        let has_size =
            stated_parameters(folder).map(|size| (0.7..1.5).contains(&(model.parameters() / size)));
        (has_family || !has_other_family) && has_size.unwrap_or(has_family || is_named_folder)
    };
    match folders.first().filter(|folder| is_the_models(&folder.to_lowercase())) {
        Some(folder) => folder.to_string(),
        None => format!("{family}-{}b", digits(model.parameters() / 1e9)),
    }
}

/// Whether a word of `name` ends with a `model_type` without its version, as in `tinyllama-v1` or `qwen2.5`.
fn names_family(name: &str, model_type: &str) -> bool {
    let is_break = |letter: char| !letter.is_alphabetic();
    let family = model_type.split(is_break).next().unwrap_or(model_type);
    name.split(is_break).any(|word| word.ends_with(family))
}

/// The size in a name such as `qwen3-0.6b-base` or `pythia-410m`.
fn stated_parameters(name: &str) -> Option<f64> {
    let size =
        |word: &str, suffix: char, unit: f64| Some(word.strip_suffix(suffix)?.parse::<f64>().ok()? * unit);
    name.split(['-', '_', ' ']).find_map(|word| size(word, 'b', 1e9).or(size(word, 'm', 1e6)))
}
