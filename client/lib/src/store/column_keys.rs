//! The SQL of public-key columns: their keys' records and tokens, and the re-keying of values.

use super::EachValue;
use super::Store;
use super::connection::Statement;
use postgres_protocol::escape::escape_identifier;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::error::{Error, Result, verify};
use tokio_postgres::types::Type;

/// A column key, by its owner and its name.
pub type KeyName<'a> = (PublicKey, &'a str);

/// A column of the relation that holds its values, both quoted.
pub struct QuotedColumn {
    relation: String,
    column: String,
}

fn about((owner, name): KeyName<'_>, sql: &str) -> Statement {
    Statement::new(sql).bytes(owner.0).bind(Type::TEXT, name.to_owned())
}

fn qualified(schema: Option<&str>, table: &str) -> String {
    schema.into_iter().chain([table]).map(escape_identifier).collect::<Vec<_>>().join(".")
}

impl Store {
    /// The newest record of each key that this role has stored for `owner`.
    pub fn read_key_records(&mut self, owner: PublicKey, visit: EachValue<'_>) -> Result<()> {
        let sql = "SELECT DISTINCT ON (name) record FROM timecrypt.column_keys \
                   WHERE owner_key = $1 AND role = current_user ORDER BY name, version DESC";
        self.0.values(Statement::new(sql).bytes(owner.0), visit)
    }

    /// What anyone has sealed to `reader` as the seed of `key`.
    pub fn read_reader_keys(&mut self, reader: PublicKey, key: &[u8], visit: EachValue<'_>) -> Result<()> {
        let sql = "SELECT sealed FROM timecrypt.reader_keys WHERE reader = $1 AND key = $2";
        self.0.values(Statement::new(sql).bytes(reader.0).bytes(key), visit)
    }

    /// Stores a version of a key's record, and deletes the tokens of all but `recipients`.
    pub fn queue_key_record(
        &mut self,
        key: KeyName<'_>,
        version: u64,
        signed: Vec<u8>,
        recipients: Vec<String>,
    ) -> Result<()> {
        let insert = "INSERT INTO timecrypt.column_keys (owner_key, name, version, record) VALUES ($1, $2, $3, $4)";
        self.0.queue(about(key, insert).bind(Type::INT8, version as i64).bytes(signed))?;
        let delete = "DELETE FROM timecrypt.share_tokens WHERE owner_key = $1 AND name = $2 AND recipient <> ALL ($3)";
        self.0.queue(about(key, delete).bind(Type::TEXT_ARRAY, recipients))
    }

    /// `sealed` has the seed of `key` for each of `readers`.
    pub fn queue_reader_keys(&mut self, key: &[u8], readers: &[PublicKey], sealed: &[Vec<u8>]) -> Result<()> {
        let sql = "INSERT INTO timecrypt.reader_keys (key, reader, sealed) SELECT $1, * FROM unnest($2, $3) ON CONFLICT DO NOTHING";
        self.0.queue(
            Statement::new(sql).bytes(key).byte_arrays(readers.iter().map(|reader| reader.0)).byte_arrays(sealed),
        )
    }

    /// `from` is the generation of the key that the token re-encrypts.
    pub fn queue_share_token(
        &mut self,
        key: KeyName<'_>,
        recipient: String,
        from: &[u8],
        token: Vec<u8>,
    ) -> Result<()> {
        let sql = "INSERT INTO timecrypt.share_tokens (owner_key, name, recipient, key, token) VALUES ($1, $2, $3, $4, $5) \
                   ON CONFLICT (owner_key, name, recipient, role) DO UPDATE SET key = excluded.key, token = excluded.token";
        self.0.queue(about(key, sql).bind(Type::TEXT, recipient).bytes(from).bytes(token))
    }

    /// Sets the roles that may use a token. It fails if one of them does not exist.
    pub fn queue_token_roles(&mut self, key: KeyName<'_>, recipient: String, roles: &[&str]) -> Result<()> {
        let sql = "UPDATE timecrypt.share_tokens \
                   SET usable_by = ARRAY(SELECT pg_catalog.pg_get_userbyid(quote_ident(named)::regrole) FROM pg_catalog.unnest($4) AS named) \
                   WHERE owner_key = $1 AND name = $2 AND recipient = $3 AND role = current_user";
        let roles: Vec<_> = roles.iter().map(|&role| role.to_owned()).collect();
        self.0.queue(about(key, sql).bind(Type::TEXT, recipient).bind(Type::TEXT_ARRAY, roles))
    }

    /// Finds where a column's values are, and lets this transaction update any number of them.
    pub fn begin_rekeying(&mut self, schema: Option<&str>, table: &str, column: &str) -> Result<QuotedColumn> {
        // TimescaleDB stops an UPDATE that decompresses many rows.
        let lift_limit = "SELECT set_config(name, '0', true) FROM pg_settings \
                          WHERE name = 'timescaledb.max_tuples_decompressed_per_dml_transaction'";
        self.0.queue(Statement::new(lift_limit))?;
        // A continuous aggregate is a view, and keeps its rows in a hypertable of its own.
        let sql = "SELECT materialization_hypertable_schema::text, materialization_hypertable_name::text \
                   FROM timescaledb_information.continuous_aggregates, pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
                   WHERE c.oid = $1::regclass::oid AND (view_schema, view_name) = (nspname, relname)";
        let (named, mut stored) = (qualified(schema, table), None);
        self.0.query(Statement::new(sql).bind(Type::TEXT, named.clone()), |row| {
            verify(stored.replace(qualified(row.get(0)?, row.get(1)?)).is_none(), "A view has several hypertables.")
        })?;
        Ok(QuotedColumn { relation: stored.unwrap_or(named), column: escape_identifier(column) })
    }

    fn count(&mut self, statement: Statement) -> Result<u64> {
        let count: i64 = self.0.one(statement, |row| row.get(0))?;
        count.try_into().map_err(|_| Error::unverified("A count is negative."))
    }

    /// The number of values that are under `key`, or else of those that are not.
    pub fn count_values(
        &mut self,
        QuotedColumn { relation, column }: &QuotedColumn,
        key: &[u8],
        is_under: bool,
    ) -> Result<u64> {
        let sql = format!("SELECT count(*) FROM {relation} WHERE (timecrypt.key({column}) = $1) = $2");
        self.count(Statement::new(sql).bytes(key).bind(Type::BOOL, is_under))
    }

    /// Applies an update token to the values under `key`, and gives their number.
    pub fn rekey_values(
        &mut self,
        QuotedColumn { relation, column }: &QuotedColumn,
        key: &[u8],
        token: Vec<u8>,
    ) -> Result<u64> {
        let sql = format!(
            "WITH moved AS (UPDATE {relation} SET {column} = timecrypt.rekey({column}, $2) \
             WHERE timecrypt.key({column}) = $1 RETURNING 1) SELECT count(*) FROM moved"
        );
        self.count(Statement::new(sql).bytes(key).bytes(token))
    }
}
