//! Saving a report so that the file is whole at every moment.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{Report, Run};
use crate::error::usage;

/// Replaces `path` in one step: readers on any host see the old contents or all of the new.
pub fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace(path, |file| file.write_all(contents))
}

fn replace(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    if let Some(file) = folder.ancestors().find(|ancestor| ancestor.is_file()) {
        return Err(io::Error::other(format!("{} is a file, not a folder", file.display())));
    }
    fs::create_dir_all(folder)?;
    let file = tempfile::Builder::new()
        .prefix(".tpbench-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)?;
    let mut buffered = BufWriter::with_capacity(1 << 16, file.as_file());
    write(&mut buffered)?;
    buffered.into_inner()?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// The place of a run's report.
#[derive(Clone)]
pub struct Store {
    path: PathBuf,
}

impl Store {
    /// `output`, or a file under `results/` whose name no other run has.
    pub fn new(output: Option<&Path>, run: &Run) -> Self {
        let default = || {
            let started = run.started.strftime("%Y%m%d-%H%M%S");
            PathBuf::from(format!("results/tpbench-{started}-{}.json", &run.id[..8]))
        };
        Self { path: output.map_or_else(default, Path::to_owned) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Refuses to be one of a command's inputs.
    pub fn spare<'a>(&self, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
        let own = fs::canonicalize(&self.path).ok();
        match inputs.into_iter().find(|input| own.is_some() && fs::canonicalize(input).ok() == own) {
            Some(input) => usage!("--output would overwrite {}: choose another file", input.display()),
            None => Ok(()),
        }
    }

    pub fn save(&self, report: &Report) -> Result<()> {
        let save = || {
            // A rename would replace a link or a device node rather than write through it.
            let target = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
            if target == Path::new("/dev/null") {
                return Ok(());
            }
            ensure!(target.is_file() || !target.exists(), "it is not a regular file");
            Ok(replace(&target, |file| {
                serde_json::to_writer_pretty(&mut *file, report)?;
                writeln!(file)
            })?)
        };
        save().with_context(|| {
            format!("cannot write the report to {} (choose another file with --output)", self.path.display())
        })
    }
}
