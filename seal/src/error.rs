//! Errors, in the form that PostgreSQL gives them: a message, a detail and a hint.

use std::fmt;
use std::path::Path;
use timecrypt_core::codec::FormatError;

const UPGRADE: &str = "If a newer release wrote it, upgrade timecrypt.";

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The store's answer is not what was written: it is damaged, incomplete, old or forged.
    Unverified,
    /// This identity lacks the keys, or its role on the store the privileges.
    NotGranted,
    /// The call makes no sense, whatever is stored.
    Usage,
    /// A value does not fit its column.
    BadValue,
    /// A statistic is too large for its type.
    Overflow,
    /// There is no such table, column or identity.
    NotFound,
    /// A table, column or identity of this name exists.
    AlreadyExists,
    /// A row has the stream and time of a stored row, and other values; or one to be changed is not there.
    Conflict,
    /// Two rows would have the same unique key.
    Duplicate,
    /// Another writer changed what a change had read. Nothing was written: read again, and try again.
    Concurrent,
    /// It would reveal more than it says. The detail explains, and the call can be confirmed.
    Unconfirmed,
    /// A member of a cohort has not published a bucket.
    Incomplete,
    /// It needs points, or finer buckets than are kept, of a range that has been downsampled.
    Decayed,
    /// The answer is older than its reader allows.
    Stale,
    /// An oblivious client cannot do it without showing a store what it asks.
    NotOblivious,
    /// The table has an earlier format, and its owner has to upgrade it.
    NeedsUpgrade,
    /// A documented limit was passed.
    Limit,
    /// The store cannot be reached or is busy. Trying again may help.
    Unavailable,
    /// The store refused for another reason.
    Store,
    /// A batch was sent, and whether it took effect is not known.
    InDoubt,
    /// The interrupt hook asked to stop.
    Interrupted,
    /// Something on this machine failed, such as a file.
    Local,
}

/// An error. It never holds a key.
#[derive(Debug, Clone)]
pub struct Error(Box<Report>);

#[derive(Debug, Clone)]
struct Report {
    kind: ErrorKind,
    message: String,
    detail: Option<String>,
    hint: Option<String>,
    sqlstate: Option<String>,
    table: Option<String>,
    is_temporary: bool,
}

/// The result of anything in this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error with a message in lower case and without a full stop.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Report {
            kind,
            message: message.into(),
            detail: None,
            hint: None,
            sqlstate: None,
            table: None,
            is_temporary: false,
        }))
    }

    /// Adds the facts behind the message, in whole sentences.
    #[must_use]
    pub fn with_detail(mut self, detail: impl Into<String>) -> Self {
        self.0.detail = Some(detail.into());
        self
    }

    /// Adds what to do about it, in whole sentences.
    #[must_use]
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What went wrong, in one line.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The facts behind the message.
    pub fn detail(&self) -> Option<&str> {
        self.0.detail.as_deref()
    }

    /// What to do about it.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    /// The SQLSTATE with which the store refused, if it did. Only the store vouches for it.
    pub fn sqlstate(&self) -> Option<&str> {
        self.0.sqlstate.as_deref()
    }

    #[doc(hidden)]
    pub fn with_sqlstate(mut self, code: &str) -> Self {
        self.0.sqlstate = Some(printable(code));
        self
    }

    /// The table that was being read, if that is known.
    pub fn table(&self) -> Option<&str> {
        self.0.table.as_deref()
    }

    #[doc(hidden)]
    pub fn in_table(mut self, name: &str) -> Self {
        self.0.table.get_or_insert_with(|| name.to_owned());
        self
    }

    /// What a log says of a failed verification, and what to do. The detail may name a stream, and is left out.
    #[doc(hidden)]
    pub fn alarm(&self) -> (String, String) {
        let table = self.table().map(|name| format!(" for the table {:?}", printable(name))).unwrap_or_default();
        let hint = "Its data is damaged, forged or restored from an older backup. No wrong answer was given. \
                    Run `timecrypt audit` with the table's name to see what is affected. \
                    Further failures are only counted, until an audit passes.";
        (format!("the store's answer did not verify{table}"), hint.to_owned())
    }

    /// Says what it is about, in front of its message.
    #[doc(hidden)]
    pub fn about(mut self, subject: fmt::Arguments<'_>) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    /// Whether the same call may succeed later, with no change at this client.
    #[cfg(feature = "internals")]
    pub fn is_temporary(&self) -> bool {
        self.0.is_temporary || self.kind() == ErrorKind::Unavailable
    }

    /// Marks a refusal that someone else can lift, so that a live writer keeps its rows.
    #[doc(hidden)]
    pub fn temporary(mut self) -> Self {
        self.0.is_temporary = true;
        self
    }

    /// Says to upgrade. The kind stays, since anyone can claim a newer format.
    #[doc(hidden)]
    pub fn perhaps_newer(self) -> Self {
        self.with_hint(UPGRADE)
    }

    /// For the text of a key, in which the digit of its format follows `stem`.
    #[doc(hidden)]
    pub fn unless_newer(self, text: &str, stem: &str) -> Self {
        let is_newer = text.strip_prefix(stem).is_some_and(|rest| rest.starts_with(|c| ('2'..='9').contains(&c)));
        if is_newer { Self::usage("the key has a newer format").with_hint("Upgrade timecrypt.") } else { self }
    }

    /// What an audit reports of it.
    #[doc(hidden)]
    pub fn as_fault(&self) -> String {
        let upgrade = self.hint().filter(|hint| *hint == UPGRADE);
        self.detail().into_iter().chain(upgrade).collect::<Vec<_>>().join(" ")
    }

    #[doc(hidden)]
    pub fn may_pass(&self) -> bool {
        self.0.is_temporary || matches!(self.kind(), ErrorKind::Unavailable | ErrorKind::InDoubt)
    }

    #[cold]
    #[doc(hidden)]
    pub fn unverified(detail: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unverified, "the store's answer did not verify").with_detail(detail)
    }

    #[doc(hidden)]
    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    #[doc(hidden)]
    pub fn limit(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Limit, message)
    }

    #[doc(hidden)]
    pub fn file(path: &Path, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Local, format!("cannot use {}: {cause}", path.display()))
    }
}

/// Fails as [`ErrorKind::Unverified`] unless `condition` holds.
#[inline]
pub fn verify(condition: bool, detail: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::unverified(detail)) }
}

/// The message and the detail. The hint is left to the caller.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        self.detail().map_or(Ok(()), |detail| write!(f, ". {detail}"))
    }
}

impl std::error::Error for Error {}

/// Bytes that do not decode came from the store, unless the caller says otherwise.
#[doc(hidden)]
impl From<FormatError> for Error {
    fn from(cause: FormatError) -> Self {
        let error = Self::unverified(format!("A value is malformed: {cause}."));
        match cause {
            FormatError::Version { found, known } if found > known => error.perhaps_newer(),
            _ => error,
        }
    }
}

#[doc(hidden)]
impl From<openssl::error::ErrorStack> for Error {
    fn from(cause: openssl::error::ErrorStack) -> Self {
        Self::new(ErrorKind::Local, format!("OpenSSL failed: {cause}"))
    }
}

/// Makes text from the store fit to show: short, and without control characters.
pub fn printable(text: &str) -> String {
    text.chars().take(1024).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
