//! The statements of Telegraf's `postgresql` output.

use crate::twin::{Twin, assert_fails};
use postgres::binary_copy::BinaryCopyInWriter;
use postgres::types::ToSql;
use std::time::{Duration, UNIX_EPOCH};

const CREATE: &str = "CREATE TABLE {{ .table }} ({{ .columns }})";
const COLUMNS: &str = "SELECT column_name::text, data_type::text, col_description(format('%I.%I', table_schema, table_name)::regclass::oid, ordinal_position) \
                       FROM information_schema.columns WHERE table_schema = $1 AND table_name = $2";

/// A column's name, its type or "tag", and its value.
type Cell<'a> = (&'a str, &'a str, &'a (dyn ToSql + Sync));

/// Writes one metric as Telegraf does, within its transaction.
fn write(
    sql: &mut postgres::Client,
    create: &str,
    (schema, name): (&str, &str),
    second: u64,
    cells: &[Cell],
) -> Result<u64, postgres::Error> {
    let (table, time) = (format!("\"{schema}\".\"{name}\""), UNIX_EPOCH + Duration::from_secs(1_750_000_000 + second));
    let cells = [&[("time", "timestamp without time zone", &time as _)], cells].concat();
    sql.batch_execute("savepoint sp_1")?;
    let known: Vec<String> = sql.query(COLUMNS, &[&schema, &name])?.iter().map(|row| row.get(0)).collect();
    let missing: Vec<_> = cells.iter().filter(|(name, ..)| !known.iter().any(|known| known == name)).collect();
    let defined: Vec<_> =
        missing.iter().map(|(name, kind, _)| format!("\"{name}\" {}", kind.replace("tag", "text"))).collect();
    if known.is_empty() {
        sql.execute(&create.replace("{{ .table }}", &table).replace("{{ .columns }}", &defined.join(", ")), &[])?;
    } else if !missing.is_empty() {
        sql.execute(
            &format!("ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {}", defined.join(", ADD COLUMN IF NOT EXISTS ")),
            &[],
        )?;
    }
    for (name, ..) in missing.iter().filter(|(_, kind, _)| *kind == "tag") {
        sql.execute(&format!("COMMENT ON COLUMN {table}.\"{name}\" IS 'tag'"), &[])?;
    }

    let names = cells.iter().map(|(name, ..)| format!("\"{name}\"")).collect::<Vec<_>>().join(", ");
    let described = sql.prepare(&format!("select {names} from {table}"))?;
    let types: Vec<_> = described.columns().iter().map(|column| column.type_().clone()).collect();
    let mut copy =
        BinaryCopyInWriter::new(sql.copy_in(&format!("copy {table} ( {names} ) from stdin binary;"))?, &types);
    copy.write(&cells.iter().map(|(.., value)| *value).collect::<Vec<_>>())?;
    let rows = copy.finish()?;
    sql.batch_execute("release savepoint sp_1").map(|()| rows)
}

fn flush(twin: &mut Twin, create: &str, second: u64, metrics: &[(&str, &[Cell])]) {
    for (schema, create) in [("plain", CREATE), ("encrypted", create)] {
        twin.run("begin");
        for (name, cells) in metrics {
            assert_eq!(write(&mut twin.sql, create, (schema, name), second, cells).unwrap(), 1);
        }
        twin.run("commit");
    }
}

#[test]
fn its_default_statements_work_and_text_fields_stay_fields() {
    let mut twin = Twin::empty();
    let (host, load): (Cell, Cell) = (("host", "tag", &"web1"), ("load", "double precision", &0.5));
    let disk: &[Cell] = &[host, ("free", "bigint", &7_i64), ("ok", "boolean", &true)];
    flush(&mut twin, CREATE, 0, &[("system", &[host, load, ("uptime", "text", &"1 day")]), ("disk", disk)]);
    flush(&mut twin, CREATE, 10, &[("system", &[host, ("rack", "tag", &"r1"), load, ("state", "text", &"fine")])]);
    flush(&mut twin, CREATE, 20, &[("system", &[host, ("uptime", "text", &"2 days")]), ("disk", disk)]);
    assert_eq!(twin.stored(), "disk(time, #host, free, ok) system(time, #host, load, uptime, #rack, state)");
    assert_eq!(twin.agree("TABLE system") + twin.agree("TABLE disk"), 5);
    assert_eq!(twin.agree("SELECT host, rack, avg(load) FROM system GROUP BY 1, 2"), 2);
    assert_eq!(twin.gateway.store.owner.client().table("system").unwrap().streams().len(), 2);
}

#[test]
fn the_shipped_configuration_needs_no_tag_to_keep_text_a_field() {
    let (mut twin, configuration) = (Twin::empty(), include_str!("../../../contrib/telegraf.conf"));
    assert!(configuration.contains("\n  schema = \"encrypted\"\n"));
    let create = configuration.split("'''").nth(1).unwrap();
    let line: Cell = ("line", "text", &"started");
    flush(&mut twin, create, 0, &[("log", &[line])]);
    flush(&mut twin, create, 10, &[("log", &[("host", "tag", &"web1"), line])]);
    assert_eq!((twin.agree("TABLE log"), twin.stored()), (2, "log(time, line, #host)".into()));
}

#[test]
fn it_is_told_to_retry_an_outage_and_to_drop_a_bad_value() {
    let mut twin = Twin::empty();
    let (proxy, table) = (twin.proxy(), ("encrypted", "m"));
    let cells: &[Cell] = &[("host", "tag", &"web1"), ("n", "bigint", &1_i64)];
    flush(&mut twin, CREATE, 0, &[("m", cells)]);

    proxy.cut();
    for (mut sql, name) in [(twin.gateway.sql(), "m"), (twin.gateway.sql(), "new")] {
        sql.batch_execute("begin").unwrap();
        assert_fails(write(&mut sql, CREATE, ("encrypted", name), 10, cells), "57P03", "store");
    }
    // A session that knows the table needs the store only to commit.
    twin.run("begin");
    write(&mut twin.sql, CREATE, table, 10, cells).unwrap();
    twin.refuses("commit", "57P03", "store");
    proxy.resume();
    flush(&mut twin, CREATE, 10, &[("m", cells)]);

    twin.run("begin");
    let long = "x".repeat(20_000);
    assert_fails(write(&mut twin.sql, CREATE, table, 20, &[("host", "tag", &long)]), "54000", "tags");
    twin.run("rollback to savepoint sp_1; commit");
    assert_eq!(twin.agree("TABLE m"), 2);
}

#[test]
fn its_other_templates_work() {
    let mut twin = Twin::with_table();
    for template in [
        "SELECT create_hypertable('\"encrypted\".\"t\"', 'time', chunk_time_interval => INTERVAL '7d')",
        "SELECT * FROM create_hypertable(relation => 't', dimension => by_range('time'), if_not_exists => true)",
        "ALTER TABLE \"encrypted\".\"t\" SET (timescaledb.compress, timescaledb.compress_segmentby = 'host')",
        "SELECT add_compression_policy('\"encrypted\".\"t\"', INTERVAL '14d')",
    ] {
        twin.run(template);
    }
    twin.run("CREATE TABLE m_tag (tag_id bigint, host text, PRIMARY KEY (tag_id))");

    // With tags_as_jsonb and fields_as_jsonb
    twin.run("CREATE TABLE j (time timestamp, tags jsonb, note text, fields jsonb); COMMENT ON COLUMN j.tags IS 'tag'");
    twin.run("INSERT INTO j VALUES (now(), '{\"host\": \"a\"}', 'text', '{\"n\": 1}')");
    assert_eq!(twin.text("SELECT fields ->> 'n' FROM j WHERE tags ->> 'host' = 'a'"), "1");
    assert!(twin.stored().starts_with("j(time, tags, note, fields)"));
}

#[test]
fn a_tag_in_a_plaintext_table_gets_a_warning() {
    let (twin, (sender, notices)) = (Twin::empty(), std::sync::mpsc::channel());
    let mut configuration: postgres::Config = twin.gateway.url.parse().unwrap();
    let mut sql = configuration
        .notice_callback(move |notice| sender.send(notice.to_string()).unwrap())
        .connect(postgres::NoTls)
        .unwrap();
    sql.batch_execute("begin").unwrap();
    for schema in ["encrypted", "public"] {
        write(&mut sql, CREATE, (schema, "m"), 0, &[("host", "tag", &"web1")]).unwrap();
    }
    let notices: Vec<_> = notices.try_iter().collect();
    assert!(matches!(&notices[..], [notice] if notice.contains("public.m is not an encrypted table")), "{notices:?}");
}
