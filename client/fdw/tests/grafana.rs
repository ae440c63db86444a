//! The dashboard in `contrib/grafana`, on tables as Telegraf makes them.

use crate::twin::Reads::*;
use crate::twin::Twin;
use serde_json::Value;

const DASHBOARD: &str = include_str!("../../../contrib/grafana/dashboards/hosts.json");
const DATA_SOURCE: &str = include_str!("../../../contrib/grafana/provisioning/datasources/timecrypt.yaml");

fn expand(sql: &str, seconds: u32, is_timescaledb: bool) -> String {
    let group = if is_timescaledb {
        format!("time_bucket('{seconds}.000s',time)")
    } else {
        format!("floor(extract(epoch from time)/{seconds})*{seconds}")
    };
    let sql = sql
        .replace("$__timeGroupAlias(time, $__interval)", &format!("{group} AS \"time\""))
        .replace("$__timeFilter(time)", "time BETWEEN '2025-03-01T03:07:13.123Z' AND '2025-03-02T16:41:00.456Z'")
        .replace("$host", "'web1','web3'");
    assert!(!sql.contains('$'), "{sql}");
    sql
}

#[test]
fn every_query_of_the_dashboard_agrees_with_the_plaintext_twin() {
    let mut twin = Twin::empty();
    twin.create(
        "cpu",
        "time timestamp, cpu text, host text, usage_idle float8, usage_system float8, usage_user float8",
        "",
    );
    twin.create("mem", "time timestamp, host text, used_percent float8", "");
    let readings = "generate_series(timestamp '2025-03-01', '2025-03-03', '1 min') t, generate_series(1, 3) h";
    twin.on_both(&format!(
        "SELECT setseed(0);
         INSERT INTO cpu SELECT t, c, 'web' || h, 100 * random(), 9 * random(), 100 * random() FROM {readings}, unnest('{{cpu0, cpu-total}}'::text[]) c ORDER BY 1, 2, 3;
         INSERT INTO mem SELECT t, 'web' || h, 100 * random() FROM {readings} ORDER BY 1, 2"
    ));

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let [variables, panels] =
        [&dashboard["templating"]["list"], &dashboard["panels"]].map(|list| list.as_array().unwrap());
    for user in variables.iter().chain(panels) {
        assert!(DATA_SOURCE.contains(&format!("uid: {}\n", user["datasource"]["uid"].as_str().unwrap())));
    }
    let targets = panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> =
        variables.iter().map(|variable| &variable["query"]).chain(targets.map(|target| &target["rawSql"])).collect();
    let expected = [Edges, Edges, Edges, Statistics, Statistics, Statistics, Statistics, Sorted];
    assert_eq!(queries.len(), expected.len());
    for (query, reads) in queries.into_iter().zip(expected) {
        for (seconds, is_timescaledb) in [(120, false), (120, true), (7200, false), (7200, true)] {
            let sql = expand(query.as_str().unwrap(), seconds, is_timescaledb);
            assert!(twin.agree(&sql) > 0, "{sql}");
            assert_eq!(twin.reads(&sql), Some(reads), "{sql}");
        }
    }

    // What the query builder asks
    let columns = "SELECT column_name, data_type FROM information_schema.columns WHERE table_schema = current_schema AND table_name = 'cpu'";
    assert_eq!(twin.agree(columns), 6);
}
