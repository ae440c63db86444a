"""The tests run against the installed wheel, on the store that `client/cli/tests/python.rs` prepares."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import psycopg
import pytest

import timecrypt


@pytest.fixture
def db():
    return timecrypt.connect()


@pytest.fixture
def name():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def sql():
    """The owner's role on the store, with a schema for plaintext tables."""
    with psycopg.connect(os.environ["TIMECRYPT_STORE"], autocommit=True, options="-c timezone=UTC") as connection:
        connection.execute("CREATE SCHEMA IF NOT EXISTS AUTHORIZATION current_user")
        yield connection


@pytest.fixture
def cli(tmp_path):
    """Runs the command that the wheel has installed."""

    def run(*words, home=None, status=0, input=b""):
        environment = os.environ | ({"TIMECRYPT_HOME": str(home)} if home else {})
        command = [Path(sys.executable).with_name("timecrypt"), *map(str, words)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, input=input, capture_output=True)
        assert done.returncode == status, done.stderr.decode()
        return done.stderr if status else done.stdout

    return run


@pytest.fixture
def reader_home(db, cli, tmp_path):
    """That of another identity, which trusts the owner."""
    cli("keygen", home=tmp_path / "reader")
    timecrypt.connect(home=tmp_path / "reader").trust(db.public_key)
    return tmp_path / "reader"
