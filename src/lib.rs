//! The store: a PostgreSQL extension that keeps and sums ciphertext in TimescaleDB.
//!
//! It holds no keys and is not trusted. Its checks keep an honest store tidy and fast; a reader's
//! safety rests on the client's alone.
//!
//! Every SQL object is declared by hand in `src/sql/`, so that upgrade scripts can be as well. The files
//! directly in that folder also go into a stock store, with those of `stock/` in place of `extension/`.

mod clock;
mod digest;
mod error;
mod inspect;
mod oblivious;
mod owner;
mod pg;
mod public_key;
mod read;
mod sharing;
mod spi;
mod unpack;

use pgrx::extension_sql_file;

pgrx::pg_module_magic!();

extension_sql_file!("sql/extension/digest.sql", name = "own_digest", bootstrap);
extension_sql_file!("sql/extension/formats.sql", name = "own_formats", requires = ["own_digest"]);
extension_sql_file!("sql/catalog.sql", name = "catalog", requires = ["own_formats"]);
extension_sql_file!("sql/extension/rollups.sql", name = "own_rollups", requires = ["catalog"]);
extension_sql_file!("sql/extension/tables.sql", name = "own_tables", requires = ["own_rollups"]);
extension_sql_file!("sql/tables.sql", name = "tables", requires = ["own_tables"]);
extension_sql_file!("sql/locks.sql", name = "locks", requires = ["tables"]);
extension_sql_file!("sql/feeds.sql", name = "feeds", requires = ["locks"]);
extension_sql_file!("sql/extension/batches.sql", name = "own_batches", requires = ["feeds"]);
extension_sql_file!("sql/sharing.sql", name = "sharing", requires = ["own_batches"]);
extension_sql_file!("sql/history.sql", name = "history", requires = ["sharing"]);
extension_sql_file!("sql/columnstore.sql", name = "columnstore", requires = ["history"]);
extension_sql_file!("sql/extension/public_key_types.sql", name = "public_key_types", requires = ["columnstore"]);
extension_sql_file!("sql/column_keys.sql", name = "column_keys", requires = ["public_key_types"]);
extension_sql_file!("sql/extension/public_key_tokens.sql", name = "public_key_tokens", requires = ["column_keys"]);
extension_sql_file!("sql/extension/oblivious.sql", name = "own_oblivious", requires = ["public_key_tokens"]);
extension_sql_file!("sql/partitions.sql", name = "partitions", requires = ["own_oblivious"]);
extension_sql_file!("sql/shrinking.sql", name = "shrinking", requires = ["partitions"]);
extension_sql_file!("sql/extension/upgrade.sql", name = "own_upgrade", requires = ["shrinking"]);
extension_sql_file!("sql/backup.sql", name = "backup", requires = ["own_upgrade"]);
extension_sql_file!("sql/extension/takeover.sql", name = "own_takeover", requires = ["backup"]);
extension_sql_file!("sql/monitoring.sql", name = "monitoring", requires = ["own_takeover"]);
extension_sql_file!("sql/extension/monitoring.sql", name = "own_monitoring", finalize);
