//! Identities that an outside command or a PKCS #11 token locks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use timecrypt_testkit::gateway::home_for_server;
use timecrypt_testkit::{connect, program, text};

use crate::user::{Run, User};

const MODULE: &str = "/usr/lib/softhsm/libsofthsm2.so";

/// A home of the user that may run servers, with a table in its store. Commands run as that user.
struct Machine {
    user: User,
    home: TempDir,
}

impl Machine {
    fn new() -> Self {
        let user = User::new();
        user.pipe("time,n\n2025-01-01,7\n", "import t -").ok();
        Self { home: home_for_server(&user.store.owner), user }
    }

    fn path(&self, name: &str) -> String {
        self.home.path().join(name).display().to_string()
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.home.path()).uid(self.home.path().metadata().unwrap().uid());
        command.env("TIMECRYPT_HOME", self.home.path()).env("TIMECRYPT_STORE", &self.user.store.owner.url);
        command.env("SOFTHSM2_CONF", self.path("softhsm.conf")).env_remove("TIMECRYPT_PASSPHRASE_FILE");
        command
    }

    fn run(&self, words: &[&str]) -> Run {
        Run::new(self.command(program("timecrypt")).args(words), "")
    }

    fn shell(&self, script: &str) {
        Run::new(self.command("sh").args(["-ec", script]), "").ok();
    }

    fn identity(&self) -> String {
        fs::read_to_string(self.path("identity")).unwrap()
    }

    /// The file has no key in the clear, and serves the command and a gateway that nobody attends.
    fn assert_locked_and_working(&self) {
        assert!(!self.identity().contains("PRIVATE KEY"));
        assert_eq!(self.run(&["query", "t", "--stat=sum", "--format=csv"]).ok(), "n_sum\n7\n");
        let url = self.run(&["gateway", "--detach", "--port=0"]).ok();
        assert_eq!(text(&mut connect(url.trim()), "SELECT sum(n) FROM t"), "7");
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.run(&["gateway", "--stop"]);
    }
}

#[test]
fn a_key_command_locks_an_identity_for_the_command_and_the_gateway() {
    let machine = Machine::new();
    // It leaves an agent behind that holds its output open, and would swallow any input.
    machine.shell("echo 'cat; echo sesame; echo more; sleep 20 2> /dev/null &' > vault");
    machine.run(&["identity", "lock"]).says(2, &["--key-command"]);
    let start = Instant::now();
    machine
        .run(&["identity", "lock", "--key-command", &format!("sh {}", machine.path("vault"))])
        .says(0, &["earlier copies"]);
    assert!(!machine.identity().contains("sesame") && start.elapsed() < Duration::from_secs(20));
    Run::new(machine.command(program("timecrypt")).args(["import", "t", "-"]), "time,n\n2025-01-02,0\n")
        .says(0, &["1 row"]);
    machine.assert_locked_and_working();

    machine.run(&["passphrase", "--remove"]).ok();
    machine.shell("rm vault");
    assert_eq!(machine.run(&["whoami"]).ok(), machine.user.run("whoami").ok());
}

#[test]
fn a_key_command_that_hangs_fails_or_prints_rubbish_is_named_and_loses_nothing() {
    let machine = Machine::new();
    let (key, vault) = (machine.run(&["whoami"]).ok(), format!("exec sh {}", machine.path("vault")));
    let run = |script: &str, words: &[&str]| {
        machine.shell(&format!("cat > vault <<'END'\n{script}\nEND"));
        Run::new(machine.command(program("timecrypt")).args(words).env("TIMECRYPT_KEY_TIMEOUT", "3s"), "")
    };
    let faults = [
        ("exec sleep 600", "did not end within 3s"),
        ("echo sesame; echo 'vault is sealed' >&2; exit 3", "exit status: 3"),
        ("no-such-program", "exit status: 127"),
        ("true", "printed no secret"),
        (r"printf '\377\376'", "not text"),
        ("exec yes sesame", "more than any secret"),
    ];
    let (lock, plain) = (["identity", "lock", "--key-command", &vault], machine.identity());
    for (script, mention) in faults.into_iter().chain([("echo $$", "another secret each time")]) {
        run(script, &lock).says(1, &["cannot lock", mention]);
        assert_eq!(machine.identity(), plain);
    }
    machine.run(&["identity", "lock", "--key-command", "echo a\necho b"]).says(2, &["one line"]);

    run("echo sesame", &lock).ok();
    for (script, mention) in faults.into_iter().chain([("echo sesami", "another secret than it was locked with")]) {
        assert!(!run(script, &["whoami"]).says(1, &["its key command", mention]).err.contains("sesam"), "{script}");
    }
    assert_eq!(run("echo sesame", &["whoami"]).ok(), key);

    // Without its last line, the file takes the secret as a passphrase.
    machine.shell("sed -i '$d' identity; echo sesame > secret");
    let mut whoami = machine.command(program("timecrypt"));
    assert_eq!(Run::new(whoami.arg("whoami").env("TIMECRYPT_PASSPHRASE_FILE", "secret"), "").ok(), key);
}

#[test]
#[ignore = "only root can read another user's identity"]
fn another_users_key_command_is_not_run_needs_root() {
    let machine = Machine::new();
    machine.run(&["identity", "lock", "--key-command", &format!("touch {}; echo sesame", machine.path("ran"))]).ok();
    machine.shell("rm ran");
    Run::new(machine.user.command("whoami").env("TIMECRYPT_HOME", machine.home.path()), "").says(1, &["another user"]);
    assert!(!machine.home.path().join("ran").exists());
}

#[test]
#[ignore = "it takes Debian's SoftHSM"]
fn a_token_locks_an_identity_for_the_command_and_the_gateway_needs_softhsm() {
    let machine = Machine::new();
    let new_token =
        "rm -rf tokens; mkdir tokens; softhsm2-util --init-token --free --label 'the clinic' --pin 1234 --so-pin 5678";
    machine.shell(&format!("echo \"directories.tokendir = $PWD/tokens\" > softhsm.conf; echo 1234 > pin; {new_token}"));
    let uri =
        format!("pkcs11:token=the%20clinic;object=timecrypt?module-path={MODULE}&pin-source={}", machine.path("pin"));
    let lock = |uri: &str| machine.run(&["identity", "lock", "--pkcs11", uri]);
    let plain = machine.identity();
    lock(&uri.replace("clinic", "ward")).says(1, &["is not there"]);
    lock(&uri.replace(MODULE, "/dev/null")).says(1, &["cannot use the module"]);
    lock(&uri.replace("pin-source", "pin-value")).says(2, &["pin-value, which is not supported"]);
    lock(&uri.replace(";object=timecrypt", "")).says(2, &["has no object"]);
    assert_eq!(machine.identity(), plain);
    lock(&uri).ok();
    machine.assert_locked_and_working();
    // Each session of a gateway is a process that logs in.
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..4).for_each(|_| drop(machine.run(&["whoami"]).ok())));
        }
    });

    // A second identity shares the key, with its PIN from where a passphrase would come.
    let other = |words: &[&str]| {
        let mut command = machine.command(program("timecrypt"));
        Run::new(command.args(words).env("TIMECRYPT_HOME", "other").env("TIMECRYPT_PASSPHRASE_FILE", "pin"), "")
    };
    assert_eq!(other(&["keygen", "--pkcs11", uri.split('&').next().unwrap()]).ok(), other(&["whoami"]).ok());
    machine.run(&["whoami"]).ok();

    machine.shell("echo 4321 > pin");
    machine.run(&["whoami"]).says(1, &["refuses the PIN"]);
    machine.run(&["whoami"]).says(1, &["has refused the PIN", "not tried again"]);
    machine.shell(&format!("echo 1234 > pin; {new_token}"));
    machine.run(&["whoami"]).says(1, &["has no AES key"]);
    machine.shell("rm -r other");
    other(&["keygen", "--pkcs11", &uri]).ok();
    machine.run(&["whoami"]).says(1, &["another key than it was locked with"]);
}
