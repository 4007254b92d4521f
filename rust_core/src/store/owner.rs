//! Who is alive. An owner holds a lock on a file of its own beside the store, which the system takes
//! away when the process ends, however it ends.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::journal::run::{is_id, new_id};
use crate::journal::{Error, Result, lock};

pub struct Owner {
    pub id: String,
    /// `None` for a store in memory, which nobody shares.
    folder: Option<PathBuf>,
    held: Mutex<Option<File>>,
}

impl Owner {
    pub fn new(store: Option<&Path>) -> Result<Owner> {
        let folder = store.map(|path| {
            let mut name = path.as_os_str().to_owned();
            name.push("-owners");
            PathBuf::from(name)
        });
        Ok(Owner { id: new_id()?, folder, held: Mutex::default() })
    }

    /// Takes the lock, before the first write. A store that is only read leaves no file.
    pub fn announce(&self) -> Result<()> {
        let (Some(folder), held @ None) = (&self.folder, &mut *lock(&self.held)) else { return Ok(()) };
        let failed =
            |error| Error::Store(format!("cannot keep a lock file in {}: {error}", folder.display()));
        *held = Some(self.lock_in(folder).map_err(failed)?);
        for entry in fs::read_dir(folder).map_err(failed)?.flatten() {
            // Clears away the files of the dead.
            self.is_alive(&entry.file_name().to_string_lossy());
        }
        Ok(())
    }

    /// Tries again if another owner tidied the folder or the file away before it was locked.
    fn lock_in(&self, folder: &Path) -> io::Result<File> {
        loop {
            match DirBuilder::new().mode(0o700).create(folder) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            match File::options().append(true).create(true).mode(0o600).open(folder.join(&self.id)) {
                Err(error) if error.kind() == ErrorKind::NotFound && !folder.is_symlink() => {}
                opened => {
                    let file = opened?;
                    file.lock()?;
                    if file.metadata()?.nlink() > 0 {
                        return Ok(file);
                    }
                }
            }
        }
    }

    /// When in doubt, an owner is alive.
    pub fn is_alive(&self, owner: &str) -> bool {
        // The name comes from the database, and must not lead out of the folder.
        let Some(folder) = self.folder.as_ref().filter(|_| is_id(owner) && owner != self.id) else {
            return owner == self.id;
        };
        let path = folder.join(owner);
        let file = match File::open(&path) {
            Ok(file) => file,
            Err(error) => return error.kind() != ErrorKind::NotFound,
        };
        if let Err(TryLockError::WouldBlock | TryLockError::Error(_)) = file.try_lock_shared() {
            return true;
        }
        let _ = fs::remove_file(path);
        false
    }

    /// Gives up every run at once.
    pub fn retire(&self) {
        if let (Some(folder), Some(_file)) = (&self.folder, lock(&self.held).take()) {
            let _ = fs::remove_file(folder.join(&self.id));
            let _ = fs::remove_dir(folder);
        }
    }

    /// In a forked child: closes the inherited descriptor, so that the lock lasts only as long as the parent.
    pub fn forget(&self) {
        lock(&self.held).take();
    }
}
