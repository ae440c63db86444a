//! The scripts behind `make`.

use std::process::Command;

use timecrypt_testkit::variable;

#[test]
fn the_path_that_make_env_sets_does_not_move_the_private_postgresql() {
    let prefix = |path: String| {
        let mut bash = Command::new("bash");
        bash.args(["-c", r#". scripts/common.sh; find_postgres; echo "$BIN""#]).env("PATH", path);
        crate::user::Run::new(bash.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")), "").ok()
    };
    let (bin, path) = (variable("TIMECRYPT_TEST_BIN"), variable("PATH"));
    assert_eq!([prefix(format!("{bin}:{path}")), prefix(path)], [format!("{bin}\n"), format!("{bin}\n")]);
}
