//! The folder `live`, where a live writer keeps its rows until the store has them.
//!
//! Each flush has a file, which its writer holds locked. So one that can be locked is of a writer that has died.

use super::Home;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use timecrypt_core::codec::{self, Format, FormatError, Reader, Writer};
use timecrypt_core::ids::Hash;
use timecrypt_seal::crypto::identity::Identity;
use timecrypt_seal::crypto::prf::{Key, Label};
use timecrypt_seal::crypto::{aead, random};
use timecrypt_seal::data::tagged;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::data::value::{Kind, Value};
use timecrypt_seal::error::{Error, Result};
use timecrypt_seal::schema::{Column, Role};

const FOLDER: &str = "live";
/// The endings of a file's name: while it is being made, filled and written, and if its rows do not fit the table.
const NEW: &str = "new";
const WAITING: &str = "waiting";
const SENT: &str = "sent";
const REFUSED: &str = "refused";

fn key_of(identity: &Identity, table: &Hash, salt: &[u8; 16]) -> Result<Key> {
    Ok(identity.owner_secret()?.derive(Label::WAITING, &[table, salt]))
}

fn read_column(reader: &mut Reader<'_>) -> codec::Result<Column> {
    let (name, kind) = (reader.text()?.to_owned(), Kind::ALL.get(usize::from(reader.byte()?)));
    let role = [Role::Time, Role::Tag, Role::Field].get(usize::from(reader.byte()?)).copied();
    let ((kind, _), role) = kind.zip(role).ok_or(FormatError::Invalid("column"))?;
    let mut column = Column::new(&name, *kind, role);
    column.sql_type = Some(reader.text()?.to_owned()).filter(|name| !name.is_empty());
    Ok(column)
}

/// The rows of one flush.
pub struct WaitingRows {
    path: PathBuf,
    file: File,
    key: Key,
    length: u64,
    /// The number of items that have been sealed, also in vain. Each has a key of its own.
    sealed: u64,
}

impl WaitingRows {
    fn append(&mut self, plain: &[u8]) -> Result<()> {
        let mut item = Vec::new();
        self.sealed += 1;
        item.put_unsigned(self.sealed);
        item.put_bytes(&aead::seal(&self.key.derive(Label::SPOOL, &[&self.sealed.to_le_bytes()]), &[], plain)?);
        self.file.write_all_at(&item, self.length).map_err(|cause| Error::file(&self.path, cause))?;
        self.length += item.len() as u64;
        Ok(())
    }

    /// The row then outlasts the process. It is not synced, since that would take a hundred times as long.
    pub fn push(&mut self, time: Timestamp, tags: &[Value<'_>], fields: &[Value<'_>]) -> Result<()> {
        let mut plain = time.0.to_le_bytes().to_vec();
        [tags, fields].iter().for_each(|values| plain.put_list(*values, tagged::write));
        self.append(&plain)
    }

    fn rename(&mut self, ending: &str) -> Result<()> {
        let path = self.path.with_extension(ending);
        std::fs::rename(&self.path, &path).map_err(|cause| Error::file(&self.path, cause)).map(|()| self.path = path)
    }

    /// Call before the rows may reach the store.
    pub fn note_sent(&mut self) -> Result<()> {
        self.rename(SENT)?;
        // Under its old name it would be written again without a look at the stored rows.
        super::files::sync_parent(&self.path).map_err(|cause| Error::file(&self.path, cause))
    }

    pub fn may_be_stored(&self) -> bool {
        self.path.extension().is_some_and(|ending| ending == SENT)
    }

    /// Keeps them out of the way of later rows, and says where.
    pub fn set_aside(mut self) -> Result<PathBuf> {
        self.rename(REFUSED).map(|()| self.path)
    }

    pub fn remove(self) -> Result<()> {
        std::fs::remove_file(&self.path).map_err(|cause| Error::file(&self.path, cause))
    }

    /// Calls `start` with their writer's mode and their columns, and `push` with its result and each row. The last item may be cut short.
    pub fn read<T>(
        &self,
        start: impl FnOnce(u8, &[Column]) -> Result<T>,
        mut push: impl FnMut(&mut T, Timestamp, &[Value<'_>], &[Value<'_>]) -> Result<()>,
    ) -> Result<T> {
        let bytes = std::fs::read(&self.path).map_err(|cause| Error::file(&self.path, cause))?;
        let mut items = items(&bytes, &self.key);
        let columns = items.next().ok_or_else(|| Error::file(&self.path, "it is damaged"))?;
        let mut reader = Reader::new(&columns);
        let mut rows = start(reader.byte()?, &reader.list::<_, Vec<_>>(read_column)?)?;
        for item in items {
            let mut reader = Reader::new(&item);
            let time = Timestamp(i64::from_le_bytes(reader.array()?));
            let (tags, fields): (Vec<_>, Vec<_>) = (reader.list(tagged::read)?, reader.list(tagged::read)?);
            push(&mut rows, time, &tags, &fields)?;
        }
        Ok(rows)
    }
}

/// The plaintexts of a file, up to the first that does not open.
fn items<'a>(file: &'a [u8], key: &'a Key) -> impl Iterator<Item = Vec<u8>> + 'a {
    let mut reader = Reader::new(file.get(1 + 16..).unwrap_or_default());
    std::iter::from_fn(move || {
        let key = key.derive(Label::SPOOL, &[&reader.unsigned().ok()?.to_le_bytes()]);
        aead::open(&key, &[], reader.bytes().ok()?).ok()
    })
}

impl Home {
    pub(crate) fn begin_waiting(&self, table: &Hash, mode: u8, columns: &[Column]) -> Result<WaitingRows> {
        let salt: [u8; 16] = random()?;
        let name = format!("{}-{:016x}-{}.{NEW}", hex::encode(table), Timestamp::now().0, hex::encode(&salt[..8]));
        let path = self.create_own_folder(FOLDER)?.join(name);
        let made = File::options().write(true).create_new(true).mode(0o600).open(&path).and_then(|file| {
            file.lock()?;
            file.write_all_at(&[&[Format::WAITING.version()], &salt[..]].concat(), 0).map(|()| file)
        });
        let (file, mut plain) = (made.map_err(|cause| Error::file(&path, cause))?, vec![mode]);
        plain.put_list(columns, |out, column| {
            out.put_bytes(column.name.as_bytes());
            out.extend([column.kind as u8, column.role as u8]);
            out.put_bytes(column.sql_type.as_deref().unwrap_or_default().as_bytes());
        });
        let mut rows =
            WaitingRows { path, file, key: key_of(self.identity(), table, &salt)?, length: 1 + 16, sealed: 0 };
        rows.append(&plain)?;
        rows.rename(WAITING).map(|()| rows)
    }

    /// `None` if its writer lives, or another process has taken care of it.
    fn adopt(&self, table: &Hash, path: &Path) -> Result<Option<WaitingRows>> {
        let Some(file) = File::open(path).ok().filter(|file| file.try_lock().is_ok() && path.exists()) else {
            return Ok(None);
        };
        let bytes = std::fs::read(path).map_err(|cause| Error::file(path, cause))?;
        if Format::WAITING.is_newer(&bytes) {
            return Err(Error::file(path, "it has a newer format; upgrade timecrypt"));
        }
        let salt = bytes.get(1..).and_then(|rest| rest.first_chunk()).copied().unwrap_or_default();
        let mut keys = self.identity().all().iter().filter_map(|identity| key_of(identity, table, &salt).ok());
        let key = keys.find(|key| items(&bytes, key).next().is_some()).unwrap_or_default();
        Ok(Some(WaitingRows { path: path.to_owned(), file, key, length: 0, sealed: 0 }))
    }

    /// The oldest rows that a dead writer has left for a table.
    pub(crate) fn abandoned_rows(&self, table: &Hash) -> Result<Option<WaitingRows>> {
        let files = self.folder.join(FOLDER).read_dir().into_iter().flatten().flatten();
        let of_table =
            files.filter(|file| file.file_name().as_encoded_bytes().starts_with(hex::encode(table).as_bytes()));
        let is_due = |path: &PathBuf| path.extension().is_some_and(|ending| ending == WAITING || ending == SENT);
        let paths: std::collections::BTreeSet<_> = of_table.map(|file| file.path()).filter(is_due).collect();
        paths.iter().find_map(|path| self.adopt(table, path).transpose()).transpose()
    }
}
