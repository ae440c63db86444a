//! Runs the tests of the Python package against its wheel, which is installed in a new virtual environment.

use std::process::Command;

use timecrypt_testkit::{Store, variable};

#[test]
fn the_wheel_passes_its_tests() {
    let (store, folder) = (Store::new(), tempfile::tempdir().unwrap());
    let mut pytest = Command::new(variable("TIMECRYPT_TEST_PYTHON"));
    pytest.args(["-m", "pytest", "--quiet", "--tb=short", "-rs", "-p", "no:cacheprovider"]);
    pytest.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../python/tests")).current_dir(&folder);
    pytest.env("TIMECRYPT_HOME", store.owner.home()).env("TIMECRYPT_STORE", &store.owner.url);
    assert!(pytest.env("PYTHONDONTWRITEBYTECODE", "1").status().unwrap().success());
}
