//! Runs a page in bash, with what `make up` and `make env` give a new user.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;
use timecrypt::{StoreAddress, admin};
use timecrypt_testkit::cluster::{self, Cluster};
use timecrypt_testkit::{program, variable};

use crate::page::{Action, Block, Page};
use crate::{root, shown};

/// Printed after each block that has ended as it should.
const DONE: &str = "--- the block is done ---\n";

const UP_GATEWAY: &str = r#"
gateway() { timecrypt gateway --folder "$HOME" "$@"; }
TIMECRYPT_GATEWAY=$(gateway --detach --port 0)
TIMECRYPT_GATEWAY_READER=$(gateway --url reader)
TIMECRYPT_GATEWAY_ADMIN=$(gateway --url postgres)
export TIMECRYPT_GATEWAY{,_READER,_ADMIN}
unset -f gateway
"#;

/// A cluster of its own, since pages make roles and databases.
struct Store {
    url: String,
    admin_url: String,
    _cluster: Cluster,
}

impl Store {
    fn new() -> Self {
        let cluster = Cluster::new(&Cluster::scratch(), "fsync = off");
        timecrypt_testkit::connect(&cluster.url()).batch_execute("CREATE DATABASE timecrypt").unwrap();
        let admin_url = format!("{}/timecrypt", cluster.url().rsplit_once('/').unwrap().0);
        let (address, password) = (StoreAddress::parse(&admin_url).unwrap(), admin::random_password().unwrap());
        admin::init(&address).unwrap();
        admin::add_user(&address, "dev", &password).unwrap();
        let url = format!("postgresql://dev:{password}@127.0.0.1:{}/timecrypt", cluster.port());
        Self { url, admin_url, _cluster: cluster }
    }
}

/// The reader's files. They belong to the user that may run servers, since a gateway is one.
struct Machine {
    /// `$HOME`, and the gateway's folder too, so that `scripts/test.sh` stops what a killed test has left.
    folder: TempDir,
    /// Journals go on tmpfs, and these should not outlive the page.
    runtime: TempDir,
}

impl Machine {
    fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("page-").tempdir_in(Cluster::scratch()).unwrap();
        let runtime = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let (work, server) = (folder.path().join("work"), PathBuf::from(variable("TIMECRYPT_TEST_STORE_FOLDER")));
        fs::create_dir(&work).unwrap();
        cluster::run(Command::new("cp").arg("-r").args([root().join("contrib"), work]));
        cluster::run(Command::new("chown").args(["-R", "--reference"]).args([&server, folder.path(), runtime.path()]));
        Self { folder, runtime }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self, name: impl AsRef<std::ffi::OsStr>) -> Command {
        let (owner, mut command) = (self.folder.path().metadata().unwrap(), Command::new(name));
        for (name, _) in std::env::vars_os() {
            if ["PG", "PSQL", "TIMECRYPT_", "XDG_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command.env("PATH", format!("{}:{}", variable("TIMECRYPT_TEST_BIN"), variable("PATH")));
        command.env("HOME", self.path("")).env("TMPDIR", self.path("")).env("XDG_RUNTIME_DIR", self.runtime.path());
        command.env("TIMECRYPT_HOME", self.path("home")).env("LC_ALL", "C.UTF-8").env("TZ", "UTC");
        command.uid(owner.uid()).gid(owner.gid()).current_dir(self.path("work")).stdin(Stdio::null());
        command
    }

    /// The lines of bash that run a block.
    fn script(&self, number: usize, block: &Block) -> String {
        let file = self.path(&format!("block-{number}"));
        fs::write(&file, &block.code).unwrap();
        chown(&file, Some(self.folder.path().metadata().unwrap().uid()), None).unwrap();
        let file = format!(r#""$HOME/block-{number}""#);
        let command = match &block.action {
            Action::Psql(url) => format!(r#"psql -Xq -v ON_ERROR_STOP=1 "${url}" < {file}"#),
            Action::File(name) => format!("cp {file} '{name}'"),
            _ => format!(". {file}"),
        };
        match block.status {
            0 => command,
            // Within a condition, bash would ignore `set -e`.
            status => format!("set +e; (set -e; {command}); ended=$?; set -e; [ $ended = {status} ] || exit $ended"),
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // The second is where a page's own `timecrypt gateway` runs.
        for folder in [self.path(""), self.path("home/gateway")] {
            let _ = self.command(program("timecrypt")).args(["gateway", "--stop", "--folder"]).arg(folder).output();
        }
    }
}

/// Gives what went otherwise than the page says.
pub fn run(page: Page) -> Vec<String> {
    let mut blocks = page.blocks;
    blocks.retain(|block| block.prints() || matches!(block.action, Action::File(_)));
    if blocks.is_empty() {
        return Vec::new();
    }
    let uses = |name: &str| {
        let connects = |block: &Block| matches!(block.action, Action::Psql(url) if url.contains(name));
        blocks.iter().any(|block| connects(block) || block.code.contains(name))
    };
    let (store, second, machine) = (Store::new(), uses("SECOND_STORE").then(Store::new), Machine::new());
    let mut script = String::from("trap 'kill $(jobs -p) 2> /dev/null || true' EXIT\ntimecrypt keygen\n");
    script += if uses("GATEWAY") || uses("timecrypt migrate") { UP_GATEWAY } else { "" };
    script += &format!("printf %s '{DONE}'\n");

    for (number, block) in blocks.iter().enumerate() {
        script += &format!("{}\nprintf %s '{DONE}'\n", machine.script(number, block));
    }
    // A pipe would stay open for as long as anything that the page has started.
    let output = File::create(machine.path("output")).unwrap();
    let mut bash = machine.command("timeout");
    bash.args(["600", "bash", "-euo", "pipefail", "-c", &script]).stdout(output.try_clone().unwrap()).stderr(output);
    bash.env("TIMECRYPT_STORE", &store.url).env("TIMECRYPT_STORE_ADMIN", &store.admin_url);
    let status = bash.envs(second.iter().map(|second| ("TIMECRYPT_SECOND_STORE", &second.url))).status().unwrap();

    let output = String::from_utf8_lossy(&fs::read(machine.path("output")).unwrap()).into_owned();
    let mut printed: Vec<_> = output.split(DONE).collect();
    let last = printed.pop().unwrap();
    assert!(!printed.is_empty(), "the set-up failed:\n{last}");
    let mut faults = Vec::new();
    for (block, printed) in blocks.iter().zip(&printed[1..]) {
        if let Some((place, _)) = block.shown.as_ref().filter(|(_, shown)| !shown::matches(shown, printed)) {
            faults.push(format!("{place}: the example printed this instead:\n{printed}"));
        }
    }
    if let Some(Block { place, status: expected, .. }) = blocks.get(printed.len() - 1) {
        faults.push(format!("{place}: the example ended with {status}, and should with {expected}:\n{last}"));
    }
    faults
}

#[test]
fn a_wrong_output_or_status_is_found() {
    let faults = |text: &str| run(Page::parse("page".into(), &text.replace('~', "\n```")).unwrap());
    let found = faults("~sql store\nSELECT 1 + 1 AS n~~text\nn\n---\n3\n(1 row)~~sh\nfalse\ntrue~");
    assert!(found[0].starts_with("page:5: the example printed") && found[1].starts_with("page:11: the example ended"));
    assert!(faults("~sh fails=4\ntrue~")[0].contains("and should with 4"));
}
