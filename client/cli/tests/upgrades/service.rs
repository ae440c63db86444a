//! A `timecrypt gateway` of the scene's owner, which saves itself in the store or is rebuilt from there.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use tempfile::TempDir;
use timecrypt_testkit::program;

use crate::release::Release;
use crate::scene::Scene;
use crate::server::psql;
use crate::user::Run;

/// Its worker would change the tables that the scene has left as they are on purpose.
const SETTINGS: &str = "[postgresql]\nfsync = false\n'timecrypt.maintenance_interval' = 0\n";

struct Service<'a> {
    scene: &'a Scene,
    folder: TempDir,
}

impl<'a> Service<'a> {
    /// Gives the URL of its role `gateway` too.
    fn start(scene: &'a Scene) -> (Self, String) {
        scene.hand_over();
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        fs::write(folder.path().join("gateway.toml"), SETTINGS).unwrap();
        for path in [folder.path().join("gateway.toml"), folder.path().to_owned()] {
            chown(path, Some(scene.folder.path().metadata().unwrap().uid()), None).unwrap();
        }
        let service = Self { scene, folder };
        let url = service.run("--detach --port 0", "").ok().trim().to_owned();
        (service, url)
    }

    fn run(&self, flags: &str, input: &str) -> Run {
        let like = self.scene.command("owner", &format!("gateway --folder {} {flags}", self.folder.path().display()));
        let mut command = Command::new(program("timecrypt"));
        command.args(like.get_args()).envs(like.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env("TIMECRYPT_HOME", self.scene.path("gateway")).env("HOME", self.folder.path());
        command.env_remove("TIMECRYPT_SECOND_STORE").current_dir(self.folder.path());
        Run::new(command.uid(self.folder.path().metadata().unwrap().uid()), input)
    }
}

impl Drop for Service<'_> {
    fn drop(&mut self) {
        self.run("--stop", "");
    }
}

/// A part of each kind.
pub fn save(scene: &Scene) {
    let (service, url) = Service::start(scene);
    service.run("user add clerk --password-stdin", "test\n").ok();
    let schema = "CREATE TYPE mood AS ENUM ('calm'); CREATE SEQUENCE local.numbers START 7;
        CREATE FUNCTION euros(cents numeric) RETURNS numeric LANGUAGE sql RETURN round(cents / 100, 2);
        ALTER TABLE ledger ALTER cents SET DEFAULT 5; CREATE VIEW balance AS SELECT euros(sum(cents)) FROM ledger;
        CREATE TABLE local.notes (who text); ALTER TABLE local.notes ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON local.notes USING (who = user); GRANT USAGE ON SCHEMA local TO clerk; GRANT SELECT ON local.notes TO clerk";
    psql(&url, schema).ok();
    scene.write("users.csv", service.run("user list --format csv", "").ok());
}

#[test]
fn a_gateway_is_rebuilt_from_what_each_release_saved() {
    // Release 0.1.0 saved none.
    for release in &Release::all()[1..] {
        let scene = release.upgrade();
        let (service, url) = Service::start(&scene);
        assert_eq!(service.run("user list --format csv", "").ok().trim(), scene.read("users.csv"));
        let balance = "SELECT round(sum(cents) / 100, 2) AS euros FROM ledger";
        assert_eq!(psql(&url, "TABLE balance").ok(), scene.plain(balance));
        let others = "INSERT INTO local.notes VALUES ('clerk'), ('boss');
            SELECT 'calm'::mood, nextval('local.numbers'), pg_get_expr(adbin, adrelid) AS cents FROM pg_attrdef WHERE adrelid = 'ledger'::regclass";
        assert_eq!(psql(&url, others).ok(), "mood,nextval,cents\ncalm,7,5\n");
        let clerk = format!("postgresql://clerk:test@{}", url.split_once('@').unwrap().1);
        assert_eq!(psql(&clerk, "TABLE local.notes").ok(), "who\nclerk\n");
    }
}
