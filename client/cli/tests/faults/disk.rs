//! File systems of one test's own, which it may fill, or cut the power of.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use rustix::ioctl::{Setter, ioctl, opcode};
use tempfile::{NamedTempFile, TempDir};
use timecrypt_testkit::cluster::run;

pub struct Disk {
    folder: TempDir,
    image: Option<NamedTempFile>,
}

impl Disk {
    /// A small tmpfs.
    pub fn new(size: &str) -> Self {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        run(Command::new("mount").args(["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"]).arg(folder.path()));
        Self { folder, image: None }
    }

    /// An ext4 on a loop device.
    pub fn with_cache(bytes: u64) -> Self {
        let image = NamedTempFile::new_in("/tmp").unwrap();
        image.as_file().set_len(bytes).unwrap();
        run(Command::new("mkfs.ext4").args(["-q", "-i", "8192"]).arg(image.path()));
        let disk = Self { folder: tempfile::tempdir_in("/tmp").unwrap(), image: Some(image) };
        disk.mount_image();
        disk
    }

    fn mount_image(&self) {
        run(Command::new("mount").args(["-o", "loop"]).args([self.image.as_ref().unwrap().path(), self.path()]));
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The disk is full until the file is dropped.
    pub fn fill(&self) -> File {
        let mut ballast = tempfile::tempfile_in(self.path()).unwrap();
        let error = std::io::copy(&mut std::io::repeat(1), &mut ballast).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
        ballast
    }

    pub fn sync(&self) {
        run(Command::new("sync").arg("--file-system").arg(self.path()));
    }

    /// Discards all that has not been synced. No process may have a file of it open.
    pub fn lose_power(&self) {
        const SHUT_DOWN: rustix::ioctl::Opcode = opcode::read::<u32>(b'X', 125);
        const WITHOUT_FLUSHING: u32 = 2;
        let canary = self.path().join("canary");
        std::fs::write(&canary, "not synced").unwrap();
        // SAFETY: this is EXT4_IOC_SHUTDOWN, which reads one u32.
        unsafe { ioctl(File::open(self.path()).unwrap(), Setter::<SHUT_DOWN, u32>::new(WITHOUT_FLUSHING)) }.unwrap();
        timecrypt_testkit::cluster::wait_until("the disk is free", || {
            Command::new("umount").arg(self.path()).output().unwrap().status.success()
        });
        self.mount_image();
        assert_ne!(std::fs::read(&canary).unwrap_or_default(), b"not synced");
        let _ = std::fs::remove_file(canary);
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.path()).output();
    }
}
