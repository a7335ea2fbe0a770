//! A disk cache that thousands of ranks can share, and that costs nothing but time when it fails.
//!
//! Entries are named by a hash of all that they depend on, appear by rename, and carry a checksum,
//! so there are no locks and a damaged entry is just a miss. All ranks read, and few write.

use std::{
    env, fs,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
};

use sha2::{Digest, Sha256};

use crate::files::write_atomically;

const CHECKSUM_BYTES: usize = 32;

static MAY_WRITE: AtomicBool = AtomicBool::new(true);

/// Sets whether this rank stores entries. Thousands of ranks that create files in one folder take turns.
pub fn allow_writing(allowed: bool) {
    MAY_WRITE.store(allowed, Ordering::Relaxed);
}

/// The place of one cached value.
pub struct Entry(Option<PathBuf>);

/// `TPBENCH_CACHE`, or `tpbench` in the user's cache folder. An empty value turns caching off.
fn folder() -> Option<PathBuf> {
    if let Some(folder) = env::var_os("TPBENCH_CACHE") {
        return (!folder.is_empty()).then(|| folder.into());
    }
    let user = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(user.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("tpbench"))
}

/// A name that changes whenever one of `parts` does.
pub fn fingerprint<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part.as_ref().len().to_le_bytes());
        hash.update(part);
    }
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Entry {
    /// The entry of this `kind` that depends on exactly `key`.
    pub fn new(kind: &str, key: &[String]) -> Self {
        Self(folder().map(|folder| folder.join(kind).join(fingerprint(key))))
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let bytes = fs::read(self.0.as_ref()?).ok()?;
        let (checksum, value) = bytes.split_at_checked(CHECKSUM_BYTES)?;
        (Sha256::digest(value)[..] == *checksum).then(|| value.to_vec())
    }

    /// Stores a value, unless that is left to another rank or the disk refuses.
    pub fn write(&self, value: &[u8]) {
        let is_due = || MAY_WRITE.load(Ordering::Relaxed) && self.read().as_deref() != Some(value);
        let Some(path) = self.0.as_ref().filter(|_| is_due()) else { return };
        if let Err(error) = write_atomically(path, &[&Sha256::digest(value)[..], value].concat()) {
            tracing::debug!("not caching {}: {error}", path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_writers_never_expose_a_partial_entry() {
        let folder = tempfile::tempdir().unwrap();
        let entry = Entry(Some(folder.path().join("kernels/entry")));
        std::thread::scope(|scope| {
            for writer in 0..8 {
                let entry = &entry;
                scope.spawn(move || {
                    entry.write(&[writer; 100_000]);
                    let value = entry.read().unwrap();
                    assert_eq!(value, [value[0]; 100_000]);
                });
            }
        });
        assert_eq!(fs::read_dir(folder.path().join("kernels")).unwrap().count(), 1);
    }

    #[test]
    fn a_damaged_entry_is_a_miss_and_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("entry");
        let entry = Entry(Some(path.clone()));
        entry.write(b"cubin");
        let whole = fs::read(&path).unwrap();
        fs::write(&path, &whole[..whole.len() - 1]).unwrap();
        assert_eq!(entry.read(), None);
        entry.write(b"cubin");
        assert_eq!(entry.read().unwrap(), b"cubin");
    }

    #[test]
    fn an_unwritable_folder_only_loses_the_entry() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let entry = Entry(Some(file.path().join("entry")));
        entry.write(b"cubin");
        assert_eq!(entry.read(), None);
    }
}
