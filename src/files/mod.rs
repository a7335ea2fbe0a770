//! Writing files without damage to what is there, and reading their text.
//!
//! A file that the user names is opened with [`open_input`], and no write then replaces it.
//!
//! Every write goes through [`write_atomically`]. It replaces a regular file in one step, behind any symbolic links and
//! with its mode kept, and it writes straight into anything else: a FIFO, a terminal, or one of the process's own
//! descriptors. `signals` keeps a signal from ending the process while a temporary file exists.

#[cfg(feature = "run")]
pub mod signals;

use std::{
    collections::BTreeSet,
    fs::{self, File, Metadata, OpenOptions, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{MetadataExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use tempfile::NamedTempFile;

use crate::error::usage;

/// The inputs that this process has opened.
fn inputs() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    static INPUTS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    INPUTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opens a file for reading, and keeps this process from writing to it under any of its names.
pub fn open_input(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    inputs().insert(path.to_owned());
    Ok(file)
}

/// Lets this process replace a file that it has read, since that is its own job's output.
pub fn release_input(path: &Path) {
    inputs().remove(path);
}

/// Fails if `path` leads to a regular file that is an input.
pub fn require_no_input(path: &Path) -> Result<()> {
    let Some(output) = fs::metadata(path).ok().filter(Metadata::is_file) else { return Ok(()) };
    match inputs().iter().find(|input| fs::metadata(input).is_ok_and(|input| is_same(&input, &output))) {
        Some(input) => {
            usage!("the output would overwrite the input {}: choose another file", input.display())
        }
        None => Ok(()),
    }
}

/// What a path leads to.
enum Target {
    /// A regular file, or a name for a new one. The path's last part is no link.
    Regular(PathBuf),
    /// Standard output or error. Opening it again would lose its position in a log.
    Standard(File),
    /// A FIFO, a device or another open descriptor.
    Stream,
}

impl Target {
    fn of(path: &Path) -> io::Result<Self> {
        match fs::metadata(path) {
            Ok(file) if file.is_dir() => return Err(io::Error::other("it is a folder")),
            Ok(file) => {
                let standard = duplicate_if_same(io::stdout().as_fd(), &file)
                    .or_else(|| duplicate_if_same(io::stderr().as_fd(), &file));
                if let Some(standard) = standard {
                    return Ok(Self::Standard(standard));
                } else if !file.is_file() {
                    return Ok(Self::Stream);
                }
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => return Err(error),
        }
        // A loop of links has already failed above.
        let mut path = path.to_owned();
        while let Ok(next) = fs::read_link(&path) {
            let folder = fs::canonicalize(folder_of(&path))?;
            if folder.starts_with("/proc") && folder.ends_with("fd") {
                return Ok(Self::Stream);
            }
            path = folder.join(next);
        }
        Ok(Self::Regular(path))
    }
}

fn duplicate_if_same(descriptor: BorrowedFd, file: &Metadata) -> Option<File> {
    let duplicate = File::from(descriptor.try_clone_to_owned().ok()?);
    is_same(&duplicate.metadata().ok()?, file).then_some(duplicate)
}

fn is_same(one: &Metadata, other: &Metadata) -> bool {
    one.dev() == other.dev() && one.ino() == other.ino()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether a second write to `path` would follow the first instead of replacing it.
pub fn is_stream(path: &Path) -> bool {
    matches!(Target::of(path), Ok(Target::Standard(_) | Target::Stream))
}

/// Writes `contents` to `path`. Readers of a regular file, on any host, see the old contents or all of the new.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    require_no_input(path)?;
    Ok(match Target::of(path)? {
        Target::Regular(path) => with_temporary(&path, |mut file| {
            file.write_all(contents)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            Ok(())
        }),
        Target::Standard(mut file) => allow_closed_pipe(file.write_all(contents)),
        Target::Stream => OpenOptions::new().append(true).open(path)?.write_all(contents),
    }?)
}

/// Fails where [`write_atomically`] could not begin, and changes no file. A stream is not opened, since its reader
/// would take the closing for the end.
pub fn require_writable(path: &Path) -> Result<()> {
    require_no_input(path)?;
    match Target::of(path)? {
        Target::Regular(path) => Ok(with_temporary(&path, NamedTempFile::close)?),
        Target::Standard(_) | Target::Stream => Ok(()),
    }
}

/// Gives `finish` an empty file beside `path`, with the mode and owner of the file that it is to replace.
fn with_temporary(path: &Path, finish: impl FnOnce(NamedTempFile) -> io::Result<()>) -> io::Result<()> {
    let folder = folder_of(path);
    if let Some(file) = folder.ancestors().find(|ancestor| ancestor.is_file()) {
        return Err(io::Error::other(format!("{} is a file, not a folder", file.display())));
    }
    fs::create_dir_all(folder)?;
    let old = fs::metadata(path).ok();
    if old.is_some() {
        // A rename needs only the folder's permission, so it would replace a read-only file.
        OpenOptions::new().write(true).open(path)?;
    }
    #[cfg(feature = "run")]
    let _deferred = signals::Deferred::begin();
    let mode = old.as_ref().map_or(Permissions::from_mode(0o666), Metadata::permissions);
    let file = tempfile::Builder::new().prefix(".tpbench-").permissions(mode).tempfile_in(folder)?;
    if let Some(old) = old {
        // Anyone may keep a group that they belong to, but only root may keep another's ownership.
        _ = fchown(&file, None, Some(old.gid()));
        _ = fchown(&file, Some(old.uid()), None);
        // This undoes the umask. It fails on file systems that have no modes.
        _ = file.as_file().set_permissions(old.permissions());
    }
    finish(file)
}

/// The text of `source` in UTF-8. It may be UTF-8, or UTF-16 with a byte-order mark.
pub fn decoded<R: Read>(source: R) -> DecodeReaderBytes<R, Vec<u8>> {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)
}

/// A reader that has gone away, such as `head`, is no error.
pub fn allow_closed_pipe(written: io::Result<()>) -> io::Result<()> {
    written.or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use std::{os::fd::AsRawFd, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn links_are_followed_and_modes_kept() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        symlink("second", at("first")).unwrap();
        symlink("new/file", at("second")).unwrap();
        write_atomically(&at("first"), b"through a dangling link").unwrap();
        for mode in [0o600, 0o666] {
            fs::set_permissions(at("new/file"), Permissions::from_mode(mode)).unwrap();
            write_atomically(&at("first"), b"again").unwrap();
            assert_eq!(fs::metadata(at("new/file")).unwrap().mode() & 0o777, mode);
        }
        assert_eq!(fs::read(at("new/file")).unwrap(), b"again");
        assert!(at("first").is_symlink() && at("second").is_symlink());
        assert_eq!(fs::read_dir(at("new")).unwrap().count(), 1);
    }

    #[test]
    fn a_folder_or_a_loop_of_links_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("loop");
        symlink("loop", &link).unwrap();
        assert!(write_atomically(&link, b"").is_err() && link.is_symlink());
        assert_eq!(require_writable(folder.path()).unwrap_err().to_string(), "it is a folder");
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn an_open_descriptor_is_appended_to() {
        let mut log = NamedTempFile::new().unwrap();
        log.write_all(b"earlier, ").unwrap();
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("descriptor");
        symlink(format!("/proc/self/fd/{}", log.as_raw_fd()), &link).unwrap();
        write_atomically(&link, b"later").unwrap();
        assert_eq!(fs::read(log.path()).unwrap(), b"earlier, later");
    }
}
