//! What the user is told when a command stops: what happened, then what would settle it.

use std::{fmt, io};

use timecrypt::ErrorKind;

/// The exit status of a command that did not succeed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// Whoever read standard output has seen enough, as `head` does.
    PipeClosed = 0,
    Failed = 1,
    Usage = 2,
    NotVerified = 3,
    NotGranted = 4,
}

/// Boxed, because every cell of an import passes through a `Result`.
#[derive(Debug, Clone)]
pub struct Error(Box<Report>);

#[derive(Debug, Clone)]
pub struct Report {
    pub status: Status,
    pub message: String,
    pub details: Vec<String>,
    pub hint: Option<String>,
    /// The library's error, if that is a table's failed verification.
    pub unverified: Option<timecrypt::Error>,
    /// Whether the store did not answer.
    pub is_outage: bool,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    #[cold]
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self(Box::new(Report {
            status,
            message: message.into(),
            details: Vec::new(),
            hint: None,
            unverified: None,
            is_outage: false,
        }))
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Status::Failed, message)
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Status::Usage, message)
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.0.details.push(detail.into());
        self
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    /// Says where the error is, in front of its message.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.message);
        self
    }

    /// Goes through all of `outcomes`, and shows each failure but the one that is to set the exit
    /// status. One that did not verify matters most.
    pub fn gravest(outcomes: impl Iterator<Item = Result<()>>) -> Result<()> {
        let mut failures: Vec<_> = outcomes.filter_map(Result::err).collect();
        failures.sort_by_key(|error| error.status == Status::NotVerified);
        let last = failures.pop();
        failures.iter().for_each(Self::tell);
        last.map_or(Ok(()), Err)
    }

    /// Shows it, and has the home count a failed verification for `timecrypt status`.
    pub fn tell(&self) {
        crate::terminal::say(self);
        if let (Some(error), Ok(home)) = (&self.unverified, timecrypt::Home::default_folder()) {
            // A home that cannot be written must not hide the error itself.
            let _ = timecrypt::Health::in_home(home).note_failure(error);
        }
    }

    /// A failure to write results.
    pub fn output(error: io::Error) -> Self {
        let closed = error.kind() == io::ErrorKind::BrokenPipe;
        let status = if closed { Status::PipeClosed } else { Status::Failed };
        Self::new(status, format!("cannot write the output: {error}"))
    }
}

impl std::ops::Deref for Error {
    type Target = Report;

    fn deref(&self) -> &Report {
        &self.0
    }
}

impl From<timecrypt::Error> for Error {
    fn from(error: timecrypt::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Unverified => Status::NotVerified,
            ErrorKind::NotGranted => Status::NotGranted,
            ErrorKind::Usage => Status::Usage,
            _ => Status::Failed,
        };
        let confirm = (error.kind() == ErrorKind::Unconfirmed).then_some("To accept that, add --confirm.");
        let (details, hint) =
            (error.detail().map(String::from).into_iter().collect(), confirm.or(error.hint()).map(String::from));
        let message = error.message().into();
        let is_outage = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Interrupted);
        let unverified = Some(error).filter(|error| status == Status::NotVerified && error.table().is_some());
        Self(Box::new(Report { status, message, details, hint, unverified, is_outage }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use crate::terminal::printable;
        write!(f, "error: {}", printable(&self.message))?;
        for detail in &self.details {
            write!(f, "\n  {}", printable(detail))?;
        }
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {}", printable(hint)))
    }
}
