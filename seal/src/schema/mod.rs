//! What a table is: its columns, its window and its epoch. The owner signs this.

pub mod alteration;
pub mod append_only;
pub mod condition;
pub mod downsampling;
pub mod histogram;
pub mod statistics;
pub mod stream;

use crate::crypto::keys::Salted;
use crate::data::time::Timestamp;
use crate::data::time::WindowLength;
use crate::data::value::{Kind, Value};
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use alteration::Key;
use downsampling::{DownsampledRange, Retention};
use statistics::{Declaration, Derivation, Known};
use std::sync::Arc;
use std::time::Duration;
use timecrypt_core::codec::{self, FormatError, Reader, Writer, require};
use timecrypt_core::ids::{ColumnId, Window};
use timecrypt_core::ladder::ladder;

const FIXED_CHUNK_BYTES: std::ops::RangeInclusive<u32> = 16..=65_536;
/// In place of a fixed size, it says that chunks are compact.
const COMPACT: u32 = 1;
/// The usual epoch is the first level of the ladder that is this long, so a rollup's row is one run.
const LEAST_USUAL_EPOCH_SECONDS: u64 = 30 * 86_400;

/// What a column is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The time of a row.
    Time,
    /// Part of a stream's name. The store learns the tag's name, and not its values.
    Tag,
    /// A value of a row.
    Field,
}

/// A column of a table.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Column {
    /// Its name, which the store sees.
    pub name: String,
    /// Its type.
    pub kind: Kind,
    /// What it is for.
    pub role: Role,
    /// The type that it has in SQL, where that says more than the kind: `numeric(10,2)`, say.
    pub sql_type: Option<String>,
}

impl Column {
    /// A column of any role.
    pub fn new(name: impl Into<String>, kind: Kind, role: Role) -> Self {
        Self { name: name.into(), kind, role, sql_type: None }
    }

    /// The time column.
    pub fn time(name: impl Into<String>) -> Self {
        Self::new(name, Kind::Time, Role::Time)
    }

    /// A tag: text, an integer or a boolean.
    pub fn tag(name: impl Into<String>, kind: Kind) -> Self {
        Self::new(name, kind, Role::Tag)
    }

    /// A field.
    pub fn field(name: impl Into<String>, kind: Kind) -> Self {
        Self::new(name, kind, Role::Field)
    }

    /// Like [`Kind::accept`]. SQL's `json` is text, and takes more than `jsonb` does.
    #[inline(always)]
    #[doc(hidden)]
    pub fn accept<'a>(&self, value: &'a Value<'_>) -> Result<Value<'a>> {
        match (self.kind, &self.sql_type) {
            (Kind::Json, Some(declared)) if declared == "json" => Kind::Text.accept(value),
            (kind, _) => kind.accept(value),
        }
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        check_name("column", &self.name)?;
        let (fits, role) = match self.role {
            Role::Time => (self.kind == Kind::Time, "the time column"),
            Role::Tag => (self.kind.is_integer() || matches!(self.kind, Kind::Text | Kind::Boolean), "a tag"),
            Role::Field => (self.kind != Kind::Time, "a field"),
        };
        if fits {
            Ok(())
        } else {
            Err(Error::usage(format!("{:?} is of type {}, and so cannot be {role}", self.name, self.kind)))
        }
    }
}

pub fn check_name(of: &str, name: &str) -> Result<()> {
    if name.is_empty() || name.contains('\0') {
        Err(Error::usage(format!("the name of a {of} must not be empty or hold a NUL")))
    } else if name.len() > limits::NAME_BYTES {
        Err(Error::limit(format!("the name of a {of} is longer than {} bytes", limits::NAME_BYTES)))
    } else {
        Ok(())
    }
}

/// What to create.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TableSpec {
    /// The table's name, which the store sees.
    pub name: String,
    /// One time column, and any tags and fields.
    pub columns: Vec<Column>,
    /// The unit of keys, grants and digests. It should hold some hundred points of a stream.
    pub window: Duration,
    /// Grants on both sides of a multiple of this do not open the sum between them. The default is
    /// 32 days for the usual windows.
    pub epoch: Option<Duration>,
    /// If set, every chunk is padded to a multiple of this many bytes. While chunks fit, their size
    /// then shows nothing of their points.
    pub chunk_bytes: Option<u32>,
    /// Pads chunks only by up to 12%. They then take less room, and their sizes show how much their values vary.
    pub compact_chunks: bool,
    /// Further statistics to keep beside the points.
    pub statistics: Vec<Declaration>,
    /// What is kept of old data. Without a policy, all of it.
    pub retention: Option<Retention>,
    /// Whether the keys of its streams and times can be destroyed. It then needs an erasure key in each home
    /// that owns or writes it, and that must be backed up.
    pub erasable: bool,
    /// Every write is checked against these.
    pub keys: Vec<Key>,
    drafts: bool,
}

impl TableSpec {
    /// A table with windows of one hour.
    pub fn new(name: impl Into<String>, columns: impl Into<Vec<Column>>) -> Self {
        Self {
            name: name.into(),
            columns: columns.into(),
            window: Duration::from_secs(3600),
            epoch: None,
            chunk_bytes: None,
            compact_chunks: false,
            statistics: Vec::new(),
            retention: None,
            erasable: false,
            keys: Vec::new(),
            drafts: false,
        }
    }

    /// Fails where `Client::create_table` would for its terms, without an identity or a store.
    pub fn check(&self) -> Result<()> {
        Definition::new(self).map(drop)
    }

    /// Makes the tags and fields *drafts*: a draft's kind and role can change until a value is
    /// written to it.
    #[cfg(feature = "internals")]
    #[must_use]
    pub fn drafts(self) -> Self {
        Self { drafts: true, ..self }
    }

    /// Sets the window.
    #[must_use]
    pub fn window(self, window: Duration) -> Self {
        Self { window, ..self }
    }

    /// Sets the epoch, which must be a multiple of the window.
    #[must_use]
    pub fn epoch(self, epoch: Duration) -> Self {
        Self { epoch: Some(epoch), ..self }
    }

    /// Lets its keys be destroyed.
    #[must_use]
    pub fn erasable(self) -> Self {
        Self { erasable: true, ..self }
    }

    /// Adds a statistic.
    #[must_use]
    pub fn statistic(mut self, declaration: Declaration) -> Self {
        self.statistics.push(declaration);
        self
    }

    /// Sets a fixed size for chunks, from 16 bytes to 64 KiB.
    #[must_use]
    pub fn chunk_bytes(self, bytes: u32) -> Self {
        Self { chunk_bytes: Some(bytes), ..self }
    }

    /// Makes chunks as small as their values allow, which shows the store how much those vary.
    #[must_use]
    pub fn compact_chunks(self) -> Self {
        Self { compact_chunks: true, ..self }
    }
}

/// A column with its place in the table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attribute {
    pub column: Column,
    pub id: ColumnId,
    /// The first schema version whose records have it.
    pub since: u32,
    /// It gets one when it is signed into the directory.
    pub salt: Option<[u8; 16]>,
    pub derivation: Option<Arc<Derivation>>,
    pub is_dropped: bool,
}

/// A draft is in no schema version, and has an id that the store does not know.
pub const NEVER: u32 = u32::MAX;

impl Attribute {
    #[inline]
    pub fn salted(&self) -> Salted {
        (self.id, self.salt)
    }

    pub fn is_draft(&self) -> bool {
        self.since == NEVER
    }

    pub fn has_digests(&self) -> bool {
        let is_undeclared = self.derivation.is_some() && self.is_draft();
        self.column.role != Role::Tag
            && (self.column.kind.is_number() || self.column.kind == Kind::Time)
            && !is_undeclared
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Definition {
    pub window: WindowLength,
    /// In windows.
    pub epoch: Option<i64>,
    pub chunk_bytes: Option<u32>,
    pub has_compact_chunks: bool,
    /// Counts the changes that gave columns their ids. A chain has one schema version.
    pub schema: u32,
    /// In the order in which they were declared.
    pub attributes: Vec<Attribute>,
    pub derived: Vec<Attribute>,
    /// The other derived columns, whose declarations this identity cannot open.
    pub unopened: Vec<ColumnId>,
    /// In order.
    pub downsampled: Vec<DownsampledRange>,
    pub retention: Option<Retention>,
    /// The grace period, and the time between signatures of an idle stream, in seconds.
    pub append_only: Option<u32>,
    pub heartbeat: Option<u32>,
    pub keys: Vec<Key>,
    /// The latest names that columns have lost, for clients that still use them.
    pub former_names: Vec<(String, ColumnId)>,
    /// Whether its owner accepts that a search shows one store which windows match.
    pub allows_search: bool,
}

impl Definition {
    pub fn new(spec: &TableSpec) -> Result<Self> {
        let window = WindowLength::new(spec.window)?;
        let windows = |epoch: Duration| {
            let count = i64::try_from(epoch.as_nanos() / spec.window.as_nanos()).ok();
            let count = count.filter(|&count| count > 0 && epoch.as_nanos().is_multiple_of(spec.window.as_nanos()));
            count.ok_or_else(|| Error::usage("an epoch must be a multiple of the window"))
        };
        if spec.columns.iter().filter(|column| column.role == Role::Time).count() != 1 {
            return Err(Error::usage("a table must have exactly one time column"));
        }
        let names: std::collections::HashSet<_> = spec.columns.iter().map(|column| &column.name).collect();
        if names.len() < spec.columns.len() {
            return Err(Error::usage("two columns have the same name"));
        }
        if spec.chunk_bytes.is_some_and(|bytes| !FIXED_CHUNK_BYTES.contains(&bytes)) {
            return Err(Error::usage("a fixed chunk size must be from 16 to 65536 bytes"));
        }
        if spec.chunk_bytes.is_some() && spec.compact_chunks {
            return Err(Error::usage("chunks cannot be compact and have a fixed size"));
        }
        let usual = ladder(window.seconds()).into_iter().find(|&seconds| seconds >= LEAST_USUAL_EPOCH_SECONDS);
        let epoch = spec.epoch.or(usual.map(Duration::from_secs)).map(windows).transpose()?;
        let ((attributes, derived, unopened, downsampled, append_only, heartbeat), retention) =
            (Default::default(), spec.retention.clone());
        let empty = Self {
            window,
            epoch,
            chunk_bytes: spec.chunk_bytes,
            has_compact_chunks: spec.compact_chunks,
            schema: 0,
            attributes,
            derived,
            unopened,
            downsampled,
            retention,
            append_only,
            heartbeat,
            keys: spec.keys.clone(),
            former_names: Vec::new(),
            allows_search: false,
        };
        // A policy must fit the window.
        empty.aged(Timestamp::STORABLE.end)?;
        let definition = empty.with(&spec.columns, spec.drafts)?.with_statistics(&spec.statistics)?;
        definition.check_keys().map(|()| definition)
    }

    /// This definition with `columns` added. A column that it has must match, unless it is a draft.
    pub fn with(&self, columns: &[Column], as_drafts: bool) -> Result<Self> {
        let mut next = self.clone();
        for column in columns {
            column.check()?;
            let at = next
                .attributes
                .iter()
                .position(|attribute| attribute.column.name == column.name)
                .unwrap_or(next.attributes.len());
            if let Some(known) = next.attributes.get(at).filter(|attribute| !attribute.is_draft()) {
                if known.is_dropped {
                    return Err(Error::usage(format!("the name {:?} is reserved", column.name)));
                }
                known.expect(column)?;
                continue;
            }
            let (id, since) = match column.role {
                Role::Time if self.schema > 0 => return Err(Error::usage("a table has only one time column")),
                Role::Time => (ColumnId::TIME, 1),
                _ if as_drafts => (ColumnId(u16::MAX - at as u16), NEVER),
                _ => (ColumnId(next.width().max(1)), self.schema + 1),
            };
            next.schema = if since == NEVER { next.schema } else { since };
            next.attributes.splice(
                at..next.attributes.len().min(at + 1),
                [Attribute { column: column.clone(), id, since, salt: None, derivation: None, is_dropped: false }],
            );
            for (role, what, limit) in [(Role::Tag, "tags", limits::TAGS), (Role::Field, "fields", limits::FIELDS)] {
                if next.attributes.iter().filter(|attribute| attribute.column.role == role).count() > limit {
                    return Err(Error::limit(format!("a table can have at most {limit} {what}")));
                }
            }
        }
        next.forget_taken_names();
        next.check_room().map(|()| next)
    }

    /// The number of column ids in use.
    pub fn width(&self) -> u16 {
        self.attributes
            .iter()
            .chain(&self.derived)
            .filter(|attribute| !attribute.is_draft())
            .map(|attribute| attribute.id)
            .chain(self.unopened.iter().copied())
            .max()
            .map_or(0, |id| id.0 + 1)
    }

    /// Like [`Self::settled`], with the derived columns.
    pub fn numbered(&self) -> Vec<&Attribute> {
        let mut attributes: Vec<_> = self.settled().into_iter().chain(&self.derived).collect();
        attributes.sort_by_key(|attribute| attribute.id);
        attributes
    }

    /// The columns that have ids, in their order.
    pub fn settled(&self) -> Vec<&Attribute> {
        let mut attributes: Vec<_> = self.attributes.iter().filter(|attribute| !attribute.is_draft()).collect();
        attributes.sort_by_key(|attribute| attribute.id);
        attributes
    }

    /// The columns that have chunks, time first.
    pub fn stored(&self) -> Vec<Attribute> {
        self.settled().into_iter().filter(|attribute| attribute.column.role != Role::Tag).cloned().collect()
    }

    pub fn time(&self) -> Attribute {
        let time = self.attributes.iter().find(|attribute| attribute.id == ColumnId::TIME);
        time.cloned().unwrap_or_else(|| unreachable!("a definition has a time column"))
    }

    pub fn attribute(&self, name: &str) -> Result<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.column.name == name).ok_or_else(|| {
            let names: Vec<_> = self.live().map(|attribute| format!("{:?}", attribute.column.name)).collect();
            Error::new(ErrorKind::NotFound, format!("the table has no column {name:?}"))
                .with_hint(format!("It has {}.", names.join(", ")))
        })
    }

    /// The column `name`, which must be a tag or, if not `is_tag`, must not be one.
    pub fn attribute_as(&self, name: &str, is_tag: bool) -> Result<&Attribute> {
        let attribute = self.attribute(name)?;
        match (attribute.column.role == Role::Tag, is_tag) {
            (true, false) => Err(Error::usage(format!("{name:?} is a tag, not a field"))),
            (false, true) => Err(Error::usage(format!("{name:?} is not a tag"))),
            _ => Ok(attribute),
        }
    }

    /// Whether an epoch border lies between two windows.
    pub fn crosses_epoch(&self, from: Window, to: Window) -> bool {
        self.epoch.is_some_and(|epoch| from.0.div_euclid(epoch) != to.0.div_euclid(epoch))
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.put_unsigned(self.window.seconds().into());
        out.put_unsigned(self.epoch.map_or(0, i64::unsigned_abs));
        out.put_unsigned(self.chunk_bytes.unwrap_or(if self.has_compact_chunks { COMPACT } else { 0 }).into());
        out.put_unsigned(self.schema.into());
        out.put_list(&self.attributes, |out, Attribute { column, id, since, .. }| {
            out.put_bytes(column.name.as_bytes());
            out.extend([column.kind as u8, column.role as u8]);
            out.put_bytes(column.sql_type.as_deref().unwrap_or_default().as_bytes());
            out.put_unsigned(id.0.into());
            out.put_unsigned((*since).into());
        });
        self.write_derived(out);
        self.write_downsampled(out);
        out.put_bytes(self.retention.as_ref().map(Retention::to_string).unwrap_or_default().as_bytes());
        [self.append_only, self.heartbeat]
            .iter()
            .for_each(|seconds| out.put_unsigned(seconds.map_or(0, |n| u64::from(n) + 1)));
        self.write_alterations(out);
    }

    pub fn read(reader: &mut Reader<'_>, known: &Known) -> codec::Result<Self> {
        let invalid = FormatError::Invalid("definition");
        let window = WindowLength::new(Duration::from_secs(reader.unsigned()?)).map_err(|_| invalid)?;
        let epoch = Some(reader.number()?).filter(|&epoch| epoch > 0);
        let (padding, schema) = (reader.number()?, reader.number()?);
        let chunk_bytes = Some(padding).filter(|&bytes| bytes > COMPACT);
        require(chunk_bytes.is_none_or(|bytes| FIXED_CHUNK_BYTES.contains(&bytes)), "definition")?;
        let attributes: Vec<Attribute> = reader.list(|reader| {
            let name = reader.text()?.to_owned();
            let kind = Kind::ALL.get(usize::from(reader.byte()?)).ok_or(invalid)?.0;
            let role = *[Role::Time, Role::Tag, Role::Field].get(usize::from(reader.byte()?)).ok_or(invalid)?;
            let sql_type = Some(reader.text()?.to_owned()).filter(|text| !text.is_empty());
            let (column, id) = (Column { name, kind, role, sql_type }, ColumnId(reader.number()?));
            let (since, salt) = (reader.number()?, known.salts.get(&id).copied());
            let attribute = Attribute { column, id, since, salt, derivation: None, is_dropped: false };
            let has_its_id = (role == Role::Time) == (attribute.id == ColumnId::TIME)
                && attribute.is_draft() == (attribute.id.0 >= 0x8000);
            require(attribute.column.check().is_ok() && has_its_id, "definition").map(|()| attribute)
        })?;
        require(attributes.iter().any(|attribute| attribute.id == ColumnId::TIME), "definition")?;
        let (derived, unopened, downsampled, retention, append_only, heartbeat) = Default::default();
        let mut definition = Self {
            window,
            epoch,
            chunk_bytes,
            has_compact_chunks: padding == COMPACT,
            schema,
            attributes,
            derived,
            unopened,
            downsampled,
            retention,
            append_only,
            heartbeat,
            keys: Vec::new(),
            former_names: Vec::new(),
            allows_search: false,
        };
        definition.read_derived(reader, known)?;
        definition.read_downsampled(reader)?;
        let retention = Some(reader.text()?).filter(|text| !text.is_empty()).map(str::parse);
        let mut seconds = || reader.unsigned()?.checked_sub(1).map(u32::try_from).transpose().map_err(|_| invalid);
        (definition.append_only, definition.heartbeat) = (seconds()?, seconds()?);
        definition.retention = retention.transpose().map_err(|_| invalid)?;
        definition.read_alterations(reader).map(|()| definition)
    }
}

impl Attribute {
    /// Fails unless `wanted` has this column's kind and role.
    pub fn expect(&self, wanted: &Column) -> Result<()> {
        let describe = |column: &Column| {
            format!("a {} of type {}", if column.role == Role::Tag { "tag" } else { "field" }, column.kind)
        };
        if (self.column.kind, self.column.role) == (wanted.kind, wanted.role) {
            return Ok(());
        }
        let message = format!("{:?} is {}, not {}", wanted.name, describe(&self.column), describe(wanted));
        Err(Error::new(ErrorKind::AlreadyExists, message)
            .with_hint("A column keeps its type and role. Use another name."))
    }
}
