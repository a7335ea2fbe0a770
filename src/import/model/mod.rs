//! The value of `--model`: a built-in name, or a Hugging Face config.json as a file or a folder.
//!
//! This file finds the config.json and names its model. `config` reads the shapes from its keys.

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
    types::{Model, ModelConfig, ModelName, format_bytes},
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
    load(&file).map_err(|error| format!("cannot use {}: {error:#}", file.display()))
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
    read(open_input(file)?, name_of(&path::absolute(file)?))
}

fn read(source: impl Read, name: ModelName) -> Result<ModelConfig> {
    let mut text = String::new();
    decoded(source).read_to_string(&mut text).context("it is not text in UTF-8 or UTF-16")?;
    ensure!(!text.trim().is_empty(), "it is empty");
    match serde_json::from_str::<Value>(&text) {
        Ok(json) => config::read(&json, name),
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

/// A config.json is named after its folder, and any other file after itself. The hub's cache keeps its files in
/// `models--OWNER--NAME/snapshots/COMMIT/`.
fn name_of(file: &Path) -> ModelName {
    let mut folders = file.ancestors().skip(1).filter_map(Path::file_name).map(OsStr::to_string_lossy);
    let cached = folders
        .clone()
        .find_map(|folder| Some(folder.strip_prefix("models--")?.split_once("--")?.1.to_owned().into()));
    let folder = cached.or_else(|| folders.next()).filter(|_| file.ends_with(FILE_NAME));
    ModelName::new(&folder.unwrap_or_else(|| file.file_stem().unwrap_or_default().to_string_lossy()))
}
