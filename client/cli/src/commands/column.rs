//! `timecrypt column`

use std::borrow::Cow;
use std::io::{self, BufWriter, Seek, Write};
use std::path::PathBuf;

use timecrypt::public_key::{ColumnKey, EncryptionKey, NumberType, Scheme, SqlColumn};
use timecrypt::{Client, Grantee};

use super::share::Whom;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::input::format::psql::each_row;
use crate::input::format::rows::{Cell, Form, Row};
use crate::input::format::source::{self, Source};
use crate::output::{Format, Line, Printer, Sort, print};
use crate::terminal::{counted, listed, note, quoted, say, shell_word, warn};

#[derive(clap::Subcommand)]
pub enum Column {
    /// Make a column key, and print the public key that writers need
    Keygen {
        /// The column key's name
        name: String,
        /// For the type timecrypt.shareable, which the store can re-encrypt to readers, and not timecrypt.elgamal
        #[arg(long)]
        shareable: bool,
    },
    /// Print the public key that writers need
    PublicKey {
        /// The column key's name
        name: String,
    },
    /// List this identity's column keys, and whom they are shared with
    List {
        /// How to print the list
        #[arg(long, default_value = "table")]
        format: Format,
    },
    /// Encrypt columns of a CSV file, for COPY. Needs no identity and no store
    Encrypt(Encrypt),
    /// Give the store a token with which timecrypt.share re-encrypts to a reader or a group
    Share {
        /// The column key's name
        name: String,
        #[command(flatten)]
        whom: Whom,
        /// Let this role of the store use the token too. These replace the roles that were named before
        #[arg(long = "role", value_name = "ROLE")]
        roles: Vec<String>,
    },
    /// Take a key from a reader or a group, rotate it, and print the new public key
    Revoke {
        /// The column key's name
        name: String,
        #[command(flatten)]
        whom: Whom,
    },
    /// Move a key to a new generation, and print the new public key
    Rotate {
        /// The column key's name
        name: String,
    },
    /// Have the store move a column to the newest generation of its key
    Rekey {
        /// The column key's name
        name: String,
        /// A table, a hypertable or a continuous aggregate
        table: String,
        /// Its column of encrypted values
        column: String,
        /// The generation to move. The store can then link it to the newest [default: the one before the newest]
        #[arg(long)]
        generation: Option<usize>,
        /// The table's schema [default: the role's search path]
        #[arg(long)]
        schema: Option<String>,
    },
    /// Forget which versions of a key were seen, and believe the store anew
    Forget {
        /// The column key's name
        name: String,
    },
}

impl Column {
    pub fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Keygen { name, shareable } => {
                let scheme = if shareable { Scheme::Shareable } else { Scheme::ElGamal };
                let key = context.client()?.create_column_key(&name, scheme)?;
                note(format!("its values go in columns of the type {}, and cannot be verified", scheme.sql_type()));
                print(key.encryption_key())
            }
            Self::PublicKey { name } => print(context.client()?.column_key(&name)?.encryption_key()),
            Self::List { format } => list(&context.client()?, format),
            Self::Encrypt(command) => command.run(),
            Self::Share { name, whom, roles } => {
                let (recipient, roles) = (whom.grantee()?, roles.iter().map(String::as_str).collect::<Vec<_>>());
                context.client()?.share_column_key(&name, &recipient, &roles)?;
                note(format!(
                    "with the token, the recipient can read every value under {} that it gets",
                    quoted(&name)
                ));
                Ok(())
            }
            Self::Revoke { name, whom } => rotate(&context.client()?, &name, &[whom.grantee()?]),
            Self::Rotate { name } => rotate(&context.client()?, &name, &[]),
            Self::Rekey { name, table, column, generation, schema } => {
                let of = SqlColumn::new(schema.as_deref(), &table, &column);
                let rekeyed = context.client()?.rekey_column(&name, generation, of)?;
                let [moved, others] = [rekeyed.moved, rekeyed.others].map(|count| counted(count, "value"));
                say(format!("the store re-keyed {moved} of generation {}", rekeyed.from));
                if rekeyed.others > 0 {
                    warn(format!("it left {others} of other keys or generations; --generation names one"));
                }
                note("old tokens are useless only once the store has discarded the old values and the update token");
                Ok(())
            }
            Self::Forget { name } => Ok(context.client()?.forget_column_key(&name)?),
        }
    }
}

fn rotate(client: &Client, name: &str, revoked: &[Grantee]) -> Result<()> {
    let key = client.rotate_column_key(name, revoked)?;
    for recipient in key.recipients() {
        match recipient {
            Grantee::Key(reader) => note(format!("{reader} has a new token")),
            Grantee::Group(group) => {
                note(format!("the group {} has a new token", quoted(&group)));
                if client.group(&group)?.members.iter().any(|&member| revoked.contains(&member.into())) {
                    warn(format!("the reader is a member of {}, and keeps the key through it", quoted(&group)));
                }
            }
        }
    }
    note(format!(
        "give writers the new public key, and run `timecrypt column rekey {} TABLE COLUMN` for each of its columns",
        shell_word(name)
    ));
    print(key.encryption_key())
}

/// The names of the keys that are shared with a group.
fn keys_of(client: &Client, group: &str) -> Result<Vec<String>> {
    let has_it = |key: &&ColumnKey| key.recipients().contains(&Grantee::Group(group.to_owned()));
    Ok(client.column_keys()?.iter().filter(has_it).map(|key| quoted(key.name())).collect())
}

pub fn explain_arrival(client: &Client, group: &str) -> Result<()> {
    for key in keys_of(client, group)? {
        note(format!("the group's members can read what is under the column key {key}, past values too"));
    }
    Ok(())
}

pub fn explain_departure(client: &Client, group: &str) -> Result<()> {
    for key in keys_of(client, group)? {
        note(format!("a copy of the old token opens the column key {key} until `timecrypt column rotate` and `rekey`"));
    }
    Ok(())
}

fn list(client: &Client, format: Format) -> Result<()> {
    let names = ["name", "type", "generation", "id", "reader", "group"];
    let (mut printer, mut line) = (Printer::new(format, names.map(String::from).into(), false), Line::default());
    for key in client.column_keys()? {
        let recipients = key.recipients();
        for recipient in recipients.iter().map(Some).chain(recipients.is_empty().then_some(None)) {
            line.push(Sort::Text, key.name());
            line.push(Sort::Text, &key.encryption_key().scheme().sql_type());
            line.push(Sort::Number, &key.generation().to_string());
            line.push(Sort::Text, &key.encryption_key().id());
            let (reader, group) = match recipient {
                Some(Grantee::Key(reader)) => (Some(reader.to_string()), None),
                Some(Grantee::Group(group)) => (None, Some(group.as_str())),
                None => (None, None),
            };
            line.push_optional(reader.as_deref());
            line.push_optional(group);
            printer.row(&mut line)?;
        }
    }
    printer.finish()
}

#[derive(clap::Args)]
pub struct Encrypt {
    /// What `timecrypt column public-key` prints. Get it from the owner, never from the store
    public_key: String,
    /// CSV with commas and a header; - is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// A column to encrypt. All others are copied, and the store will see them
    #[arg(long = "column", value_name = "COL", required = true)]
    columns: Vec<String>,
    /// What the columns hold: integer, bigint or numeric:PLACES
    #[arg(long = "type", value_name = "TYPE", default_value = "bigint")]
    kind: String,
}

impl Encrypt {
    /// Nothing is printed until all is encrypted, since COPY would take half a file for a whole one.
    pub fn run(self) -> Result<()> {
        let (key, kind): (EncryptionKey, NumberType) = (self.public_key.parse()?, self.kind.parse()?);
        let source = Source::new(source::open(&self.file)?)?;
        let (mut out, mut header) = (BufWriter::new(tempfile::tempfile().map_err(Error::output)?), None);
        each_row(&source, 0, |row| {
            let cells: Vec<_> = match &header {
                None => {
                    header = Some(self.header(row)?);
                    row.cells().map(copied).collect()
                }
                Some(names) => self.encrypted(row, names, &key, kind)?,
            };
            writeln!(out, "{}", cells.join(",")).map_err(Error::output)
        })?;
        header.ok_or_else(|| Error::failed("the input is empty"))?;
        let mut print = || {
            out.rewind()?;
            io::copy(out.get_mut(), &mut io::stdout().lock()).map(drop)
        };
        print().map_err(Error::output)
    }

    fn header(&self, row: &Row) -> Result<Vec<String>> {
        let names: Vec<_> = row.cells().map(|cell| cell.text.to_owned()).collect();
        match self.columns.iter().find(|column| !names.contains(column)) {
            Some(missing) => Err(Error::usage(format!("the input has no column {}", quoted(missing)))
                .detail(format!("Its header has {}.", listed(&names)))),
            None => Ok(names),
        }
    }

    fn encrypted<'a>(
        &self,
        row: &Row<'a>,
        names: &[String],
        key: &EncryptionKey,
        kind: NumberType,
    ) -> Result<Vec<Cow<'a, str>>> {
        if row.width() != names.len() {
            return Err(Error::failed(format!("line {} has another number of cells than the header", row.line)));
        }
        let convert = |(name, cell): (&String, Cell<'a>)| match cell.text {
            _ if !self.columns.contains(name) => Ok(copied(cell)),
            "" => Ok("".into()),
            number => match key.encrypt(number, kind) {
                Ok(value) => Ok(value.to_string().into()),
                Err(error) => Err(Error::from(error).at(format_args!("line {}, column {}", row.line, quoted(name)))),
            },
        };
        names.iter().zip(row.cells()).map(convert).collect()
    }
}

/// With the quotes that it had, by which COPY tells an empty text from NULL.
fn copied(cell: Cell<'_>) -> Cow<'_, str> {
    match cell.form {
        Form::Bare if !cell.text.contains('"') => cell.text.into(),
        _ => format!("\"{}\"", cell.text.replace('"', "\"\"")).into(),
    }
}
