//! The compiled part of the Python package. It runs the commands of `timecrypt-cli` without the GIL, and
//! `timecrypt/_database.py` gives them Python's names.

#![forbid(unsafe_code)]

mod calls;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;

use arrow_array::RecordBatch;
use arrow_pyarrow::{FromPyArrow, PyArrowType, ToPyArrow};
use pyo3::prelude::*;
use pyo3::types::PyIterator;
use timecrypt::{Client, Home, StoreAddress};
use timecrypt_cli::{Error, embedded};

use calls::{Noted, call, is_interrupted, stop_for};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyclass(frozen)]
struct Connection(Client);

#[pymethods]
impl Connection {
    #[new]
    fn new(py: Python<'_>, store: &str, home: Option<PathBuf>, passphrase: Option<String>) -> PyResult<Self> {
        let passphrase = passphrase.map(timecrypt::Zeroizing::new);
        let open = || {
            let ask = || passphrase.clone().map_or_else(embedded::passphrase, Ok);
            let home = Home::open_with(home.map_or_else(Home::default_folder, Ok)?, ask)?;
            Ok(Self(Client::interruptible(home, StoreAddress::parse(store)?, is_interrupted)))
        };
        Ok(call(py, open)?.0)
    }

    fn public_key(&self) -> String {
        self.0.home().public_key().to_string()
    }

    fn trust(&self, py: Python<'_>, owner: &str) -> PyResult<Noted<()>> {
        call(py, || Ok(self.0.home().trust(owner.parse()?)?))
    }

    fn tables(&self, py: Python<'_>) -> PyResult<Noted<Vec<String>>> {
        call(py, || self.0.open_tables()?.into_iter().map(|table| Ok(table?.name().to_owned())).collect())
    }

    fn create_view(&self, py: Python<'_>, policy: &str) -> PyResult<Noted<()>> {
        Ok(((), call(py, || Ok(self.0.create_view(&policy.parse()?)?))?.0))
    }

    fn run(&self, py: Python<'_>, words: Vec<String>) -> PyResult<Noted<()>> {
        call(py, || embedded::run(&self.0, &words))
    }

    fn audit(&self, py: Python<'_>, words: Vec<String>) -> PyResult<Noted<String>> {
        call(py, || embedded::audit(&self.0, &words))
    }

    /// Gives the rows that were added, skipped and deleted.
    fn write(&self, py: Python<'_>, words: Vec<String>, batches: Py<PyIterator>) -> PyResult<Noted<[u64; 3]>> {
        let next = || {
            let next = Python::attach(|py| {
                py.check_signals()?;
                batches.bind(py).clone().next().map(|batch| RecordBatch::from_pyarrow_bound(&batch?)).transpose()
            });
            next.map_err(stop_for).transpose()
        };
        call(py, || {
            let written = embedded::import(&self.0, &words, std::iter::from_fn(next))?;
            Ok([written.rows, written.skipped, written.deleted])
        })
    }

    fn query(&self, py: Python<'_>, words: Vec<String>) -> PyResult<Noted<Answer>> {
        call(py, || embedded::query(&self.0, &words).map(Answer))
    }

    fn read(&self, py: Python<'_>, words: Vec<String>) -> PyResult<Noted<Rows>> {
        call(py, || embedded::export(&self.0, &words).map(|batches| Rows(Mutex::new(batches))))
    }
}

#[pyclass(frozen)]
struct Answer(embedded::Answer);

#[pymethods]
impl Answer {
    fn schema<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.0.schema.to_pyarrow(py)
    }

    fn batches(&self) -> Vec<PyArrowType<RecordBatch>> {
        self.0.batches.iter().cloned().map(PyArrowType).collect()
    }

    fn as_of(&self) -> Option<String> {
        self.0.as_of.map(|time| time.to_string())
    }
}

#[pyclass(frozen)]
struct Rows(Mutex<embedded::Batches>);

impl Rows {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut embedded::Batches) -> timecrypt_cli::Result<T> + Send,
    ) -> PyResult<T> {
        let batches = || self.0.lock().map_err(|_| Error::failed("an earlier read of these rows broke off"));
        Ok(call(py, || work(&mut *batches()?))?.0)
    }
}

#[pymethods]
impl Rows {
    fn schema<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.with(py, |batches| Ok(batches.schema()))?.to_pyarrow(py)
    }

    fn next_batch(&self, py: Python<'_>) -> PyResult<Option<PyArrowType<RecordBatch>>> {
        Ok(self.with(py, embedded::Batches::next_batch)?.map(PyArrowType))
    }
}

/// The command `timecrypt`. Gives its exit status.
#[pyfunction]
fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
    py.detach(|| timecrypt_cli::main(words))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Answer, Connection, Rows, main};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
