//! The folder of one release.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};

use crate::scene::{MEMBERS, OWNERS, Scene};
use crate::server::{CURRENT, GATEWAY, Installation, STORE, Server, copy, psql};

pub struct Release {
    pub version: String,
    pub folder: PathBuf,
}

fn releases() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/upgrades/releases")
}

/// The output of one of the scripts that use `dump.sql`.
fn dump(scene: &Scene, database: &str, script: &str) -> String {
    psql(&scene.server.url(database), [include_str!("dump.sql"), script].concat()).ok()
}

/// All rows of the store, in a form that does not depend on the versions of PostgreSQL and TimescaleDB.
pub fn dump_store(scene: &Scene) -> String {
    dump(scene, "metrics", include_str!("dump_store.sql"))
}

impl Release {
    pub fn of(version: &str) -> Self {
        Self { version: version.to_owned(), folder: releases().join(version) }
    }

    /// Oldest first.
    pub fn all() -> Vec<Self> {
        let folders = fs::read_dir(releases()).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_dir());
        let mut all: Vec<_> = folders.map(|folder| Self::of(folder.file_name().to_str().unwrap())).collect();
        all.sort_by_key(|release| release.version.split('.').map(|n| n.parse().unwrap()).collect::<Vec<u32>>());
        assert!(!all.is_empty(), "no release has a folder");
        all
    }

    /// Installs its script. A real server ran that with the release's own library, and an update drops the
    /// functions whose code is gone. Here those get other code, since `CREATE FUNCTION` looks for it.
    pub fn offer(&self, installation: &Installation, extension: &str) {
        let script = fs::read_to_string(self.folder.join(format!("{extension}.sql"))).unwrap();
        let (present, is_symbol) = (installation.script(extension, CURRENT), |word: &&str| word.ends_with("_wrapper"));
        let symbols: Vec<_> = present.split('\'').filter(is_symbol).collect();
        let words =
            script.split('\'').map(|word| if is_symbol(&word) && !symbols.contains(&word) { symbols[0] } else { word });
        installation.install(extension, &self.version, &words.collect::<Vec<_>>().join("'"));
    }

    fn unzip(&self, name: &str) -> String {
        let mut text = String::new();
        GzDecoder::new(File::open(self.folder.join(name)).unwrap()).read_to_string(&mut text).unwrap();
        text
    }

    fn zip(&self, name: &str, text: &str) {
        let mut file = GzEncoder::new(File::create(self.folder.join(name)).unwrap(), Compression::best());
        file.write_all(text.as_bytes()).unwrap();
        file.finish().unwrap();
    }

    /// Makes the folder, which must not exist.
    pub fn save(&self, scene: &Scene) {
        fs::create_dir(&self.folder).unwrap();
        for extension in [STORE, GATEWAY] {
            let script = scene.server.installation.script(extension, CURRENT);
            fs::write(self.folder.join(format!("{extension}.sql")), script).unwrap();
        }
        self.zip("store.sql.gz", &dump_store(scene));
        self.zip("plain.sql.gz", &dump(scene, "postgres", "SELECT pg_temp.tables('public')"));
        let gateway = dump(scene, "gateway", include_str!("dump_gateway.sql"));
        let gateway = gateway.replace(scene.folder.path().to_str().unwrap(), "@CLIENTS@");
        fs::write(self.folder.join("gateway.sql"), gateway.replace(&scene.address.to_string(), "@ADDRESS@")).unwrap();
        copy(scene.folder.path(), &self.folder.join("clients"));
    }

    /// Everything as that release left it, on a server that has this build's libraries.
    pub fn restore(&self) -> Scene {
        let server = Server::new();
        for extension in [STORE, GATEWAY] {
            self.offer(&server.installation, extension);
        }
        let scene = Scene::new(server, &self.version);
        copy(&self.folder.join("clients"), scene.folder.path());
        scene.hand_over();
        MEMBERS.into_iter().for_each(|member| stamp(&scene.path(member).join("published")));
        scene.store("postgres", &self.unzip("store.sql.gz")).ok();
        scene.plain(&self.unzip("plain.sql.gz"));
        let gateway = fs::read_to_string(self.folder.join("gateway.sql")).unwrap();
        let gateway = gateway.replace("@CLIENTS@", scene.folder.path().to_str().unwrap());
        psql(&scene.server.url("gateway"), gateway.replace("@ADDRESS@", &scene.address.to_string())).ok();
        scene
    }

    /// The same after the steps that a user takes.
    pub fn upgrade(&self) -> Scene {
        let scene = self.install();
        OWNERS.into_iter().for_each(|who| drop(scene.run(who, "upgrade").ok()));
        scene
    }

    /// The same with the new extensions, and its tables as they were.
    pub fn install(&self) -> Scene {
        let scene = self.restore();
        assert!(scene.init("metrics").ok().starts_with(&format!("pg_timecrypt {CURRENT} on")));
        psql(&scene.server.url("gateway"), "ALTER EXTENSION timecrypt_fdw UPDATE").ok();
        scene
    }
}

/// A copy of this map counts as empty, but an upgrade leaves it in place. This makes the copy pass for the original.
fn stamp(map: &Path) {
    let (metadata, lock) = (map.metadata().unwrap(), map.with_extension("lock"));
    let words = [metadata.ino(), metadata.len(), metadata.ctime() as u64, metadata.ctime_nsec() as u64];
    let mut bytes = fs::read(&lock).unwrap();
    bytes[1..].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    fs::write(lock, bytes).unwrap();
}
