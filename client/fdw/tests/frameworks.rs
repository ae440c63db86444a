//! Django, SQLAlchemy with Alembic, and pandas, with nothing changed but the URL.

use crate::twin::Twin;
use std::process::Command;
use timecrypt_testkit::{Database, variable};

/// Runs a file of `frameworks/` on plaintext TimescaleDB and on a gateway, and gives what that has stored.
fn run(file: &str) -> String {
    let (twin, plain) = (Twin::empty(), Database::new("TIMECRYPT_TEST_GATEWAY"));
    plain.admin().batch_execute("CREATE EXTENSION timescaledb").unwrap();
    for url in [plain.admin_url(), twin.gateway.url.clone()] {
        let mut pytest = Command::new(variable("TIMECRYPT_TEST_PYTEST"));
        pytest
            .args(["--quiet", "--tb=short", "-p", "no:cacheprovider", file])
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/frameworks"));
        let output = pytest.env("DATABASE_URL", &url).env("PYTHONDONTWRITEBYTECODE", "1").output().unwrap();
        assert!(output.status.success(), "on {url}: {}", String::from_utf8_lossy(&output.stdout));
    }
    twin.stored()
}

#[test]
fn django() {
    assert_eq!(run("test_django.py"), "plant_reading(id, time, #sensor_id, level, checked)");
}

#[test]
fn sqlalchemy_and_alembic() {
    assert_eq!(run("test_sqlalchemy.py"), "usage(#meter, time, tariff, kwh, billed)");
}

#[test]
fn pandas() {
    assert_eq!(run("test_pandas.py"), "rooms(time, #room, celsius)");
}
