//! The store: a PostgreSQL extension that keeps and sums ciphertext in TimescaleDB.
//!
//! It holds no keys and is not trusted. Its checks keep an honest store tidy and fast; a reader's
//! safety rests on the client's alone.
//!
//! Every SQL object is declared by hand in `src/sql/`, so that upgrade scripts can be as well.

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

extension_sql_file!("sql/digest.sql", name = "digest", bootstrap);
extension_sql_file!("sql/formats.sql", name = "formats");
extension_sql_file!("sql/catalog.sql", name = "catalog", requires = ["formats"]);
extension_sql_file!("sql/rollups.sql", name = "rollups", requires = ["catalog"]);
extension_sql_file!("sql/tables.sql", name = "tables", requires = ["rollups"]);
extension_sql_file!("sql/batches.sql", name = "batches", requires = ["tables"]);
extension_sql_file!("sql/sharing.sql", name = "sharing", requires = ["tables"]);
extension_sql_file!("sql/history.sql", name = "history", requires = ["batches"]);
extension_sql_file!("sql/columnstore.sql", name = "columnstore", requires = ["tables"]);
extension_sql_file!("sql/public_key_types.sql", name = "public_key_types");
extension_sql_file!("sql/public_key_tokens.sql", name = "public_key_tokens", requires = ["public_key_types"]);
extension_sql_file!("sql/oblivious.sql", name = "oblivious", requires = ["batches"]);
extension_sql_file!("sql/partitions.sql", name = "partitions", requires = ["tables"]);
extension_sql_file!("sql/shrinking.sql", name = "shrinking", requires = ["tables"]);
extension_sql_file!("sql/upgrade.sql", name = "upgrade", requires = ["tables"]);
extension_sql_file!("sql/backup.sql", name = "backup", requires = ["tables"]);
extension_sql_file!("sql/monitoring.sql", name = "monitoring", finalize);
